"""Estimate each channel's sensor noise R and process noise Q from a Kalman filter's innovations.

Both make innovations large, but sensor noise also makes successive ones anticorrelated. A disturbance smoother with a
lag of one step therefore tells them apart: each variance grows while its standardized smoothed disturbance is large.
"""

from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.envs.algebra import get_diagonal
from sb3_sca.utils.arrays import Array


class NoiseConfig(NamedTuple):
    initial_ratio: float = 0.1  # Q / R
    min_std: float = 0.1  # relative to the model's resolution
    rate_steps: float = 5.0  # the learning rate of the log-variances is 1 / (1 + steps / this)
    min_rate: float = 0.1
    max_z: float = 3.0  # limits the effect of an outlier
    max_scale: float = 20.0  # the same, for the scale of a whole step
    scale_gain: float = 0.5  # of the logarithm of that scale
    split_gain: float = 5.0  # of the evidence, pooled over channels, that moves variance between R and Q
    reduction: float = 0.1  # the alternative hypothesis is that all variances are smaller by this factor
    min_log_ratio: float = 5.0  # the cumulative log-likelihood ratio at which it is accepted


CONFIG = NoiseConfig()
_MEAN_ABS_Z = np.sqrt(2 / np.pi)  # of a standard normal variable
_SENSOR, _PROCESS = range(2)


class KalmanStep(NamedTuple):
    """One measurement update for a batch. The estimate is (x, θ), and x is measured."""

    jacobian: Array  # (n, n_state, size): ∂x'/∂(x, θ)
    residual: Array  # (n, n_state): the innovation ν, or 0 for an unused channel
    information: Array  # (n, n_state, n_state): the inverse of its covariance, S⁻¹
    gain: Array  # (n, size, n_state)
    scale: Array  # (n,): the factor ≥ 1 by which S was inflated to fit ν


class NoiseEstimator:
    """``variances`` is (n_envs, 2, n_state): the diagonals of R and Q.

    :param resolution: How closely the model reproduces a step of an env without noise.
    :param initial_noise: The initial √R, relative to ``state_std``.
    """

    def __init__(self, n_envs: int, n_theta: int, state_std: Array, resolution: Array, initial_noise: float) -> None:
        n_state = len(resolution)
        self._negligible_variance = resolution**2
        self._bounds = (CONFIG.min_std * resolution) ** 2, state_std**2
        self._initial_variances = np.outer([1.0, CONFIG.initial_ratio], (initial_noise * state_std) ** 2).clip(
            *self._bounds
        )
        self.variances = np.tile(self._initial_variances, (n_envs, 1, 1))
        self._step_counts = np.zeros(n_envs)
        self._log_ratios = np.zeros(n_envs)
        # Of the previous step: S⁻¹·ν, its variance, and the gain.
        self._scores = np.zeros((n_envs, 1, n_state))
        self._score_variances = np.zeros((n_envs, 1, n_state))
        self._gains = np.zeros((n_envs, n_state + n_theta, n_state))

    @property
    def sensor_variance(self) -> Array:
        return self.variances[:, _SENSOR]

    @property
    def process_variance(self) -> Array:
        return self.variances[:, _PROCESS]

    @property
    def is_negligible(self) -> Array:
        """Whether each env's noise is below the model's resolution."""
        return np.asarray((self.variances <= self._negligible_variance).all(axis=(1, 2)))

    def reset(self, env_indices: Array | slice) -> None:
        self.variances[env_indices] = self._initial_variances
        self._step_counts[env_indices] = 0
        self._log_ratios[env_indices] = 0.0
        self._score_variances[env_indices] = 0.0

    def record_exact_step(self, env_mask: Array) -> None:
        """Set the variances to their minimum, in envs whose step the model has reproduced."""
        self.variances[env_mask] = self._bounds[0]
        self._score_variances[env_mask] = 0.0

    def reduce_overestimates(self, env_indices: Array, residual: Array, information: Array) -> None:
        """Run a CUSUM test for much less noise. Noise can't hide, so this may be far faster than ``update``."""
        variances = self.variances[env_indices]
        total_variance = variances.sum(axis=1)
        # The parts of νᵀ·S⁻¹·ν and of its degrees of freedom that the estimate's own uncertainty doesn't explain.
        chi_square = (total_variance * np.matvec(information, residual) ** 2).sum(axis=1)
        degrees_of_freedom = (total_variance * get_diagonal(information)).sum(axis=1)
        log_ratios = -(degrees_of_freedom * np.log(CONFIG.reduction) + chi_square * (1 / CONFIG.reduction - 1)) / 2
        log_ratios = (self._log_ratios[env_indices] + log_ratios).clip(0.0, CONFIG.min_log_ratio)
        variances[log_ratios == CONFIG.min_log_ratio] *= CONFIG.reduction
        self.variances[env_indices] = variances.clip(*self._bounds)
        self._log_ratios[env_indices] = log_ratios

    def update(self, env_indices: Array, step: KalmanStep) -> None:
        """Take one step of stochastic approximation in the log-variances."""
        scores = np.matvec(step.information, step.residual)[:, None]
        excess = self._compute_excess_disturbances(env_indices, step, scores)
        variances = self.variances[env_indices]
        gradient = excess + CONFIG.scale_gain * np.log(step.scale.clip(max=CONFIG.max_scale))[:, None, None]

        # The likelihood is far less curved along R + Q = constant, so that direction gets a larger gain.
        split = CONFIG.split_gain * (excess[:, _PROCESS] - excess[:, _SENSOR]).mean(axis=1, keepdims=True)
        shares = variances / variances.sum(axis=1, keepdims=True)
        gradient[:, _SENSOR] -= split * shares[:, _PROCESS]
        gradient[:, _PROCESS] += split * shares[:, _SENSOR]

        rates = np.maximum(1 / (1 + self._step_counts[env_indices] / CONFIG.rate_steps), CONFIG.min_rate)
        self.variances[env_indices] = (variances * np.exp(rates[:, None, None] * gradient)).clip(*self._bounds)
        self._step_counts[env_indices] += 1
        self._scores[env_indices] = scores
        self._score_variances[env_indices, 0] = get_diagonal(step.information)
        self._gains[env_indices] = step.gain

    def _compute_excess_disturbances(self, env_indices: Array, step: KalmanStep, scores: Array) -> Array:
        """Return |z| − E|z| for the previous step's smoothed sensor and process disturbances, (n, 2, n_state)."""
        gains = self._gains[env_indices]
        # The effect of each disturbance on this step's innovation.
        effects = step.jacobian[:, None] @ np.stack([-gains, np.eye(*gains.shape[1:]) - gains], axis=1)
        smoothed = self._scores[env_indices] + np.vecmat(scores, effects)
        variance = self._score_variances[env_indices] + (effects * (step.information[:, None] @ effects)).sum(axis=2)
        was_measured = self._score_variances[env_indices] > 0
        z = np.abs(smoothed) / np.sqrt(np.where(was_measured & (variance > 0), variance, 1.0))
        return was_measured * (z.clip(max=CONFIG.max_z) - _MEAN_ABS_Z)
