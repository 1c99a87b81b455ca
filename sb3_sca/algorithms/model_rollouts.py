"""Roll a policy out on its corrected model."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sb3_sca.models.corrected import CorrectedModel
from sb3_sca.models.model import Model, Outcomes
from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.utils.arrays import Array

_MIN_SURVIVAL = 0.01  # the model doesn't describe what follows a termination, so such rollouts are stopped


class RolloutStep(NamedTuple):
    indices: Array
    """The rollouts that are still running. The other fields have one row for each."""
    outcomes: Outcomes
    survival: Array
    """The probability that the episode lasted until this step."""


def rollout_model(
    policy: StructuredPolicy,
    model: Model,
    states: Array,
    theta: Array,
    step_count: int,
    first_action_noise: Array | None = None,
) -> Iterator[RolloutStep]:
    """Yield up to ``step_count`` steps of the policy's actor on ``model`` with the policy's correction."""
    corrected_model = CorrectedModel(model, policy.correction.dynamics, policy.correction.cost)
    indices = np.arange(len(states))
    survival = np.ones(len(states))
    for step in range(step_count):
        actions = policy.act(states, policy.reader.get_control_theta(theta[indices]))
        if step == 0 and first_action_noise is not None:
            actions = model.project_action(actions + first_action_noise)
        states, outcomes = corrected_model.advance(states, actions[:, None], theta[indices])
        yield RolloutStep(indices, outcomes, survival)
        survival = survival * (1 - outcomes.terminal[:, 0]) * np.isfinite(states).all(axis=1)
        is_running = survival > _MIN_SURVIVAL
        if not is_running.any():
            return
        indices, states, survival = indices[is_running], states[is_running], survival[is_running]
