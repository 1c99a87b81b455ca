"""Detect whether an env's observation is noisy, and whether it omits a part of the state."""

from collections.abc import Iterator
from contextlib import closing

import gymnasium
import numpy as np
import torch

from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.adapters.pool import EnvPool, Transitions
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.gym.history import ObserverConfig, find_successors
from sb3_sca.offline.envs.dynamics import convert_to_tensors, make_dynamics, train_dynamics
from sb3_sca.offline.envs.exploration import collect_transitions
from sb3_sca.utils.arrays import Array

_ENV_COUNT = 8
# The test for sensor noise.
_PAIR_COUNT = 12
_PAIR_STEPS = 12
_MIN_Z_SCORE = 4.5  # of the count of sign reversals
_MAX_AUTOCORRELATION = -0.25  # of successive changes, which is −½ for sensor noise and 0 for a random walk
_CLIPPING_CORRECTION = 1.1  # of the standard deviation, for clipping a tenth of a normal sample
# The test for hidden state.
_TRANSITION_COUNT = 6000
_UPDATE_COUNTS = (300, 1200)
_HISTORY_STEPS = 3
_MIN_MARKOV_ERROR = 0.04  # in typical steps; a briefly trained network has less error on smooth Markov dynamics
_MAX_ERROR_RATIO = 0.55  # of the errors with and without the history
# The observer.
_LAGS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_MAX_INPUTS = 400
_MAX_LATENT_SIZE = 16


def _iter_generators(env: gymnasium.Env) -> Iterator[np.random.Generator | np.random.RandomState]:
    yield from (value for value in vars(env).values() if isinstance(value, np.random.Generator | np.random.RandomState))
    if isinstance(env, gymnasium.Wrapper):
        yield from _iter_generators(env.env)


def _run_seeded_rollout(pool: EnvPool, seed: int, skipped_draws: int) -> Array:
    """Return observations (step, env, element), which are NaN after the end of an episode.

    ``seed`` determines η, the initial states and the actions. ``skipped_draws`` changes only the envs' later noise.
    """
    rng = np.random.default_rng(seed)
    eta = pool.space.sample(rng, len(pool))
    pool.reset(seed, eta)
    for env in pool.envs:
        for generator in _iter_generators(env):
            generator.random(skipped_draws)
    is_active = np.ones(len(pool), dtype=bool)
    observations = []
    for actions in rng.uniform(-0.5, 0.5, (_PAIR_STEPS, len(pool), len(pool.actions.low))):
        observations.append(np.where(is_active[:, None], pool.step(actions, eta, is_active).next_states, np.nan))
        is_active &= ~pool.episode_start
    return np.array(observations)


def _estimate_white_noise_std(changes: Array) -> float:
    """Return σ from the ``changes`` (step, pair) of the difference between paired rollouts, or 0 if not significant."""
    magnitudes = np.abs(changes[np.abs(changes) > 0])
    if not len(magnitudes):
        return 0.0
    clip_limit = np.quantile(magnitudes, 0.9)  # so that rare jumps of the state don't mask the noise
    changes = changes.clip(-clip_limit, clip_limit)
    lag_products = changes[1:] * changes[:-1]
    variance = np.nanmean(changes**2)
    signs = np.nan_to_num(np.sign(lag_products))
    is_significant = -signs.sum() > _MIN_Z_SCORE * np.sqrt(np.abs(signs).sum())
    if is_significant and np.nanmean(lag_products) < _MAX_AUTOCORRELATION * variance:
        return float(_CLIPPING_CORRECTION * np.sqrt(variance) / 2)  # each change sums four independent draws
    return 0.0


def estimate_sensor_noise(pool: EnvPool) -> Array:
    """Return each element's σ, from rollouts that differ only in noise. Process noise accumulates; this doesn't."""
    gaps = [_run_seeded_rollout(pool, seed, 0) - _run_seeded_rollout(pool, seed, 1009) for seed in range(_PAIR_COUNT)]
    changes = np.diff(np.concatenate(gaps, axis=1), axis=0)
    return np.array([_estimate_white_noise_std(element) for element in np.moveaxis(changes, 2, 0)])


def _does_history_reduce_error(data: Transitions, update_count: int) -> bool:
    """Train a one-step model, and test whether a linear regression on the previous steps explains its errors."""
    dynamics = make_dynamics(data)
    train_dynamics(dynamics, data, update_count)
    with torch.no_grad():
        predicted = dynamics.predict(*convert_to_tensors(data)[:3]).next_states
    errors = (data.next_states - predicted.numpy()) * dynamics.change.gain.numpy()  # in typical steps
    next_indices = find_successors(data, _ENV_COUNT)
    indices = np.arange(len(errors))
    history: list[Array] = []
    for _ in range(_HISTORY_STEPS):
        has_next = next_indices[indices] >= 0
        history += [errors[indices], data.actions[indices], data.states[indices]]
        history = [block[has_next] for block in history]
        indices = next_indices[indices][has_next]
    inputs = np.column_stack([np.ones(len(indices)), data.states[indices], data.actions[indices], *history])
    if len(indices) < 5 * inputs.shape[1]:  # the episodes are too short
        return False
    targets = errors[indices]
    weights = 1 / np.sqrt(1 + (targets**2).mean(axis=1, keepdims=True) / np.median(errors**2 + 1e-12) / 9)
    residuals = targets - inputs @ np.linalg.lstsq(weights * inputs, weights * targets, rcond=1e-6)[0]
    markov_error = np.median(np.abs(targets), axis=0)
    history_error = np.median(np.abs(residuals), axis=0)
    return markov_error.max() > _MIN_MARKOV_ERROR and history_error.sum() < _MAX_ERROR_RATIO * markov_error.sum()


def _has_hidden_state(pool: EnvPool) -> bool:
    """The history also explains a network's approximation error, so the test must pass after longer training too."""
    data = collect_transitions(pool, np.random.default_rng(0), _TRANSITION_COUNT)
    with torch.random.fork_rng(devices=[]):  # so that this test doesn't change the rest of the fit
        return all(_does_history_reduce_error(data, update_count) for update_count in _UPDATE_COUNTS)


def detect_partial_observability(model: EnvModel, factory: EnvFactory) -> ObserverConfig | None:
    """Return the configuration of the observer that the env needs, or None if its observation is its state."""
    settings = model.task.fit
    if model.is_simulator or settings.teachers or settings.history is False:
        return None
    with closing(EnvPool(factory, _ENV_COUNT)) as pool:
        noise = estimate_sensor_noise(pool)
        if noise.any():
            reason = "the observation is noisy"
        elif settings.history:
            reason = "the task asks for it"
        elif _has_hidden_state(pool):
            reason = "earlier steps tell more about the next than the observation does"
        else:
            return None
    inputs_per_lag = model.n_observed + model.n_action + 1
    lags = list(_LAGS[: max(_MAX_INPUTS // inputs_per_lag, 2)])
    return ObserverConfig(
        reason=reason, noise=noise.tolist(), lags=lags, n_hidden=min(inputs_per_lag, _MAX_LATENT_SIZE)
    )
