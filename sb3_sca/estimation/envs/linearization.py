"""Linearize an env's model about an uncertain estimate of (x, θ), and measure the error of doing so."""

from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.envs.algebra import compute_square_root, get_diagonal, make_diagonal
from sb3_sca.models.gym.dynamics import MAX_ABS_VALUE
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.utils.arrays import Array

_STATE_STEP = 0.5  # of finite differences, in standard deviations of the estimate
_SAMPLE_PAIRS = 2  # antithetic samples of the estimate, at which the linearization is compared with the model
_SAMPLE_PERIOD = 64  # steps, after which the samples repeat


class LocalModel(NamedTuple):
    jacobian: Array  # (n, n_state, n_state + n_theta)
    error_variance: Array  # (n, n_state): the error that the model itself states
    nonlinearity: Array  # (n, n_state, n_state): the covariance of the linearization's error


def _remove_invalid(values: Array) -> Array:
    return np.where(np.abs(values) < MAX_ABS_VALUE, values, 0.0)


class Linearizer:
    """The samples depend only on an env's step count, so an env's estimate doesn't depend on the rest of its batch."""

    def __init__(self, model: EnvModel) -> None:
        self._model = model
        self._resolution = np.array(model.metadata.resolution)
        size = model.n_state + len(model.space)
        samples = np.random.default_rng(0).standard_normal((_SAMPLE_PERIOD, _SAMPLE_PAIRS, size))
        self._samples = np.concatenate([samples, -samples], axis=1)

    def linearize(
        self, states: Array, actions: Array, theta: Array, covariance: Array, step_counts: Array
    ) -> LocalModel:
        """Differentiate in θ, and in those entries of x that are uncertain. Each costs one step of the model."""
        model = self._model
        n_state = model.n_state
        center, _, jacobian, error_std = model.linearize(states, actions, theta)
        state_std = np.sqrt(np.abs(get_diagonal(covariance)[:, :n_state]))
        rows, columns = np.nonzero(state_std > self._resolution)
        if len(rows):
            signs = (-1.0) ** (step_counts[rows] + columns)  # alternating, so that one-sided errors cancel
            steps = (_STATE_STEP * signs * state_std[rows, columns])[:, None]
            perturbed = model.predict(states[rows] + steps * np.eye(n_state)[columns], actions[rows], theta[rows])
            jacobian[rows, :, columns] = (perturbed - center[rows]) / steps
        jacobian = _remove_invalid(jacobian)

        # Near a contact, the samples fall on both sides of it, and the step then says little about θ.
        offsets = self._samples[step_counts % _SAMPLE_PERIOD] @ compute_square_root(covariance).mT
        sample_count = offsets.shape[1]
        sampled_theta = (theta[:, None] + offsets[..., n_state:]).clip(*model.space.theta_bounds)
        offsets[..., n_state:] = sampled_theta - theta[:, None]
        sampled = model.predict(
            np.concatenate(states[:, None] + offsets[..., :n_state]),
            actions.repeat(sample_count, axis=0),
            np.concatenate(sampled_theta),
        ).reshape(len(states), sample_count, n_state)
        errors = _remove_invalid(sampled - center[:, None] - offsets @ jacobian.mT)
        nonlinearity = errors.mT @ errors / sample_count
        nonlinearity += make_diagonal(get_diagonal(nonlinearity))  # so few samples don't span the error's directions
        return LocalModel(jacobian, _remove_invalid(error_std) ** 2, nonlinearity)
