"""The trainer's hyperparameters."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sb3_sca.models.adapters.pool import Transitions

_RELATIVE_STEP_RANGE = (0.3, 0.8)  # std(x′ − x) / std(x): Hopper and Walker2d lie below, and HalfCheetah above
_LARGE_STEP_SETTINGS = {"trace_decay": 0.82, "initial_noise": 0.36, "final_noise": 0.14}


@dataclass(frozen=True)
class TrainerConfig:
    """The defaults suit an env whose state changes little in one step."""

    actor_learning_rate: float = 4e-3
    critic_learning_rate: float = 4e-3
    batches_per_epoch: int = 4
    actor_updates: int = 8  # per round
    critic_updates: int = 8  # per round
    critic_buffer_rounds: int = 4
    warm_up_fraction: float = 0.02  # of the rounds, in which only β is trained
    trace_decay: float = 0.94  # λ
    horizon_fraction: float = 0.3  # 1 / (1 − α′), as a fraction of an episode
    initial_noise: float = 0.75  # the exploration σ, relative to the actor's action_std; it decays linearly
    final_noise: float = 0.2
    clip_range: float = 0.2
    advantage_clip: float = 20.0  # in mean absolute deviations, so that one diverging episode doesn't dominate
    action_bound: float = 1.3  # a mean action beyond this is penalized, since the noise no longer affects the plant
    bound_penalty: float = 0.05


def adapt_to_step_size(config: TrainerConfig, data: Transitions) -> TrainerConfig:
    """Lower λ and the noise if one step changes the state much: an action then has a large effect, which shows soon."""
    state_std = data.states.std(axis=0)
    relative_steps = (data.next_states - data.states).std(axis=0)[state_std > 0] / state_std[state_std > 0]
    relative_step = np.median(relative_steps) if len(relative_steps) else 0.0
    changes: dict[str, Any] = {
        name: float(np.interp(relative_step, _RELATIVE_STEP_RANGE, (getattr(config, name), value)))
        for name, value in _LARGE_STEP_SETTINGS.items()
    }
    return replace(config, **changes)
