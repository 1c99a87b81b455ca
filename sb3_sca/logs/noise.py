"""Maximum-likelihood estimation of a log's sensor and process noise, and tests on the filter's innovations."""

from typing import Any, NamedTuple

import numpy as np

from sb3_sca.estimation.ekf.algebra import predict_covariance
from sb3_sca.logs.observer import FilterRecord
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import interruptible, kernel

MAX_RANDOM_WALK_STD = 2e-3  # of θ per step; a faster estimate follows the noise, and predicts worse
_MAX_AUTOCORRELATION = 0.25  # of white innovations


class NoiseSearchConfig(NamedTuple):
    """The steps are in log σ."""

    initial_step_size: float = 0.6
    step_size_growth: float = 1.6  # while a noise level keeps moving in one direction
    max_step_size: float = 12.0
    max_process_step: float = 1.5
    max_sensor_step: float = 0.5  # smaller, since the sensor noise appears to be zero while the model is poor


_CONFIG = NoiseSearchConfig()


class NoiseLevels(NamedTuple):
    sensor_std: Array  # (n_channels,)
    process_std: Array  # (n_tangent,), per step
    random_walk_std: Array  # (n_conditions,): of θ, per step


@interruptible
@kernel
def _run_disturbance_smoother(record: Any, weights: Array) -> tuple[Array, Array]:
    """Return each noise term's smoothed square and its expectation, summed over the steps: sensors first, then z.

    The likelihood is greatest where the two are equal. This is the univariate disturbance smoother of Durbin and
    Koopman, whose r and N are ``adjoint`` and ``adjoint_covariance``, and whose u and D are ``error`` and ``variance``.
    """
    n_steps, n_y, n_z = record.gains.shape
    adjoint = np.zeros(n_z)
    adjoint_covariance = np.zeros((n_z, n_z))
    previous_covariance = np.empty((n_z, n_z))
    weighted_gain = np.empty(n_z)  # N·K
    no_noise = np.zeros(n_z)
    squares = np.zeros(n_y + n_z)
    expected_squares = np.zeros(n_y + n_z)
    for k in range(n_steps - 1, -1, -1):
        for i in range(n_y - 1, -1, -1):
            if np.isnan(record.innovations[k, i]):
                continue
            row = record.measurement_jacobians[k % len(record.measurement_jacobians), i]
            gain = record.gains[k, i]
            variance = 1 / record.innovation_variances[k, i]
            error = record.innovations[k, i] * variance
            for a in range(n_z):
                weighted_gain[a] = 0.0
                for b in range(n_z):
                    weighted_gain[a] += adjoint_covariance[a, b] * gain[b]
                error -= gain[a] * adjoint[a]
                variance += gain[a] * weighted_gain[a]
            for a in range(n_z):
                if row[a]:
                    adjoint[a] += row[a] * error
                    for b in range(n_z):
                        adjoint_covariance[a, b] += row[a] * (variance * row[b] - weighted_gain[b])
                        adjoint_covariance[b, a] -= row[a] * weighted_gain[b]
            squares[i] += weights[k] * error**2
            expected_squares[i] += weights[k] * variance
        for a in range(n_z):
            squares[n_y + a] += weights[k] * adjoint[a] ** 2
            expected_squares[n_y + a] += weights[k] * adjoint_covariance[a, a]
        transposed_jacobian = record.transition_jacobians[k].T.copy()
        adjoint = transposed_jacobian @ adjoint
        predict_covariance(adjoint_covariance, transposed_jacobian, no_noise, n_z, previous_covariance)  # Fᵀ·N·F
        adjoint_covariance, previous_covariance = previous_covariance, adjoint_covariance
    return squares, expected_squares


class NoiseSearch(NamedTuple):
    """A fixed-point iteration that scales each σ by a power of its smoothed square over the expected square."""

    noise: NoiseLevels
    initial_noise: NoiseLevels  # which sets the lower bounds
    step_sizes: Array | float = _CONFIG.initial_step_size
    log_ratios: Array | float = 0.0  # of the previous iteration

    def advance(self, record: FilterRecord, weights: Array) -> NoiseSearch:
        """Return the next iterate. ``record`` is of a filter with ``noise``, and ``weights`` has one entry per step."""
        squares, expected_squares = _run_disturbance_smoother(record, weights)
        ratios = np.divide(squares, expected_squares, out=np.ones_like(squares), where=expected_squares > 0)
        log_ratios = np.log(ratios.clip(1e-3, 1e3))
        grown_step_sizes = np.minimum(_CONFIG.step_size_growth * self.step_sizes, _CONFIG.max_step_size)
        step_sizes = np.where(log_ratios * self.log_ratios > 0, grown_step_sizes, _CONFIG.initial_step_size)
        n_sensors = len(self.noise.sensor_std)
        max_steps = np.where(np.arange(len(squares)) < n_sensors, _CONFIG.max_sensor_step, _CONFIG.max_process_step)
        stds = np.concatenate(self.noise) * np.exp(np.clip(step_sizes * log_ratios, -max_steps, max_steps))
        sensor_std, process_std, random_walk_std = np.split(stds, [n_sensors, n_sensors + len(self.noise.process_std)])
        noise = NoiseLevels(
            np.maximum(sensor_std, 1e-3 * self.initial_noise.sensor_std),
            np.maximum(process_std, 1e-4 * self.initial_noise.process_std),
            random_walk_std.clip(1e-4 * MAX_RANDOM_WALK_STD, MAX_RANDOM_WALK_STD),
        )
        return NoiseSearch(noise, self.initial_noise, step_sizes, log_ratios)


def compute_deviance(record: FilterRecord) -> Array:
    """Return −2·log-likelihood of each step, up to a constant."""
    variances = record.innovation_variances
    return np.nansum(np.log(variances) + record.innovations**2 / variances, axis=1)


def has_white_innovations(record: FilterRecord, channels: Array) -> bool:
    """Return whether the normalized innovations of ``channels`` have little autocorrelation at lags 1 to 3."""
    for innovations in (record.innovations / np.sqrt(record.innovation_variances)).T[channels]:
        innovations = innovations[np.isfinite(innovations)]
        autocovariance = max(abs(innovations[lag:] @ innovations[:-lag]) for lag in (1, 2, 3))
        if autocovariance > _MAX_AUTOCORRELATION * innovations @ innovations:
            return False
    return True
