"""Collect rollouts of the actor with Gaussian exploration noise, over the task's conditions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_sca.models.adapters.pool import Transitions, concatenate_transitions
from sb3_sca.offline.actor_critic.curriculum import Curriculum
from sb3_sca.offline.actor_critic.model_env import VectorEnv
from sb3_sca.offline.actor_critic.networks import ActorCritic
from sb3_sca.offline.agents.agent import Base
from sb3_sca.utils.networks import concatenate_inputs

ROLLOUT_STEPS = 32  # per env and round


class Rollout(NamedTuple):
    """Tensors of (ROLLOUT_STEPS × envs, ...), in step-major order."""

    inputs: Tensor  # (x, θ), normalized
    base_actions: Tensor
    mean_actions: Tensor
    noise: Tensor  # standard normal; the action was mean + σ·noise
    rewards: Tensor
    next_inputs: Tensor  # before any reset
    terminated: Tensor  # as 0 or 1
    truncated: Tensor  # whether the env was reset after the step, or its η jumped


@torch.no_grad()
def collect_rollout(
    envs: VectorEnv, curriculum: Curriculum, networks: ActorCritic, base: Base, noise_std: float
) -> tuple[Rollout, Transitions]:
    """Step every env ROLLOUT_STEPS times. ``networks`` and ``base`` must be on the CPU."""
    steps = []
    transitions = []
    for _ in range(ROLLOUT_STEPS):
        inputs = concatenate_inputs(envs.states, curriculum.theta)
        normalized_inputs = networks.inputs(inputs)
        base_actions = base(inputs[:, : networks.n_state])
        mean_actions = networks.actor(normalized_inputs, base_actions)
        noise = torch.randn_like(mean_actions)
        transitions.append(envs.step((mean_actions + noise_std * noise).double().numpy(), curriculum.eta))
        is_truncated = curriculum.update_conditions(transitions[-1].theta) | envs.episode_start
        steps.append((normalized_inputs, base_actions, mean_actions, noise, torch.from_numpy(is_truncated)))
    inputs, base_actions, mean_actions, noise, truncated = map(torch.cat, zip(*steps, strict=True))
    data = concatenate_transitions(transitions)
    rollout = Rollout(
        inputs,
        base_actions,
        mean_actions,
        noise,
        rewards=torch.from_numpy(data.rewards.astype(np.float32)),
        next_inputs=networks.inputs(concatenate_inputs(data.next_states, data.theta)),
        terminated=torch.from_numpy(data.terminal.astype(np.float32)),
        truncated=truncated,
    )
    return rollout, data
