"""Collect transitions from an env under known, changing conditions."""

import math
from collections.abc import Callable

import numpy as np

from sb3_sca.models.adapters.pool import EnvPool, Transitions, concatenate_transitions
from sb3_sca.utils.arrays import Array

Policy = Callable[[Array, Array], Array]  # from states and θ to scaled actions
_MEAN_CONDITION_STEPS = 150
_MAX_MEAN_HOLD_STEPS = 60


def collect_transitions(
    pool: EnvPool,
    rng: np.random.Generator,
    transition_count: int,
    policy: Policy | None = None,
    fixed_eta: Array | None = None,
) -> Transitions:
    """Act at random, or add noise to ``policy``, with a scale and a correlation time that differ between the envs.

    The noise is piecewise constant and often saturates, since white noise doesn't excite a slow plant.

    :param fixed_eta: One η for all transitions. By default, η is resampled at each reset and at random steps.
    """
    n_envs = len(pool)
    space = pool.space
    action_shape = (n_envs, len(pool.actions.low))
    eta = space.sample(rng, n_envs, range_scale=1.05)
    if fixed_eta is not None:
        eta[:] = fixed_eta
    pool.reset(int(rng.integers(2**31)), eta)
    mean_hold_steps = _MAX_MEAN_HOLD_STEPS ** np.linspace(0, 1, n_envs)[:, None]
    noise_scale = rng.permutation(np.geomspace(0.03, 1, n_envs))[:, None]
    noise = np.zeros(action_shape)
    steps = []
    for _ in range(math.ceil(transition_count / n_envs)):
        if fixed_eta is None:
            has_jump = pool.episode_start | (rng.random(n_envs) < 1 / _MEAN_CONDITION_STEPS)
            if has_jump.any():
                eta[has_jump] = space.sample(rng, int(has_jump.sum()), range_scale=1.05)
        is_resampled = (rng.random(action_shape) < 1 / mean_hold_steps) | pool.episode_start[:, None]
        noise = np.where(is_resampled, rng.uniform(-1.5, 1.5, action_shape), noise)
        actions = noise if policy is None else policy(pool.states, space.encode(eta)) + noise_scale * noise
        # White noise decorrelates the action from the state, so that their effects can be separated.
        steps.append(pool.step(np.clip(actions + 0.1 * rng.standard_normal(action_shape), -1, 1), eta))
    return concatenate_transitions(steps)
