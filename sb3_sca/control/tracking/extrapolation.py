"""Extrapolate a reference beyond its known rows.

Only the steps at which it changed count as samples, so setpoints may arrive at any rate. Several fading-memory
polynomial filters run over them, and the one with the least forecast error is used: a fast cubic on clean samples, a
slow one on noisy samples, and a constant on waypoints.
"""

import numpy as np

from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel

# Each filter's number of coefficients, and its forgetting factor per sample.
_FILTERS = ((1, 1e-3), (2, 0.5), (2, 0.9), (3, 0.5), (3, 0.87), (4, 0.15), (4, 0.6), (4, 0.85), (4, 0.94))
_MAX_SAMPLE_GAP = 25  # steps; after a longer one, a new motion begins
_JUMP_SPEED_RATIO = 6.0  # to the fastest of the three previous samples; above it, a new motion begins
_FORECAST_STEPS = 10.0  # how far ahead forecasts are scored, and the polynomials' unit of time
_PRIOR_VARIANCE = 1e8  # of a coefficient, relative to a sample's


@kernel
def _find_sample_steps(path: Array, known_count: int) -> Array:
    """Return the steps at which the reference changed, since its latest jump or pause."""
    steps = np.empty(known_count, dtype=np.int64)
    squared_speeds = np.zeros(known_count + 3)
    count = 0
    for step in range(1, known_count):
        squared_speed = 0.0
        for j in range(path.shape[1]):
            squared_speed += (path[step, j] - path[step - 1, j]) ** 2
        if squared_speed == 0:
            continue
        if count:
            gap = step - steps[count - 1]
            squared_speed /= gap**2
            is_jump = count > 2 and squared_speed > _JUMP_SPEED_RATIO**2 * max(squared_speeds[count - 3 : count])
            if is_jump or gap > _MAX_SAMPLE_GAP:
                count = 0
        steps[count] = step
        squared_speeds[count] = squared_speed if count else 0.0
        count += 1
    return steps[:count]


@kernel
def _shift_polynomials(coefficients: Array, time: float) -> None:
    """Replace each column's polynomial p(t) by p(t + time), in place."""
    for first in range(len(coefficients) - 1):
        for i in range(len(coefficients) - 2, first - 1, -1):
            for j in range(coefficients.shape[1]):
                coefficients[i, j] += time * coefficients[i + 1, j]


@kernel
def _evaluate_polynomial(coefficients: Array, column: int, step_count: int) -> float:
    value = 0.0
    for i in range(len(coefficients) - 1, -1, -1):
        value = value * step_count / _FORECAST_STEPS + coefficients[i, column]
    return value


@kernel
def _fit_polynomials(path: Array, steps: Array, order: int, forgetting_factor: float) -> tuple[Array, float]:
    """Fit path − path[steps[0]] by recursive least squares.

    Return the coefficients about the last sample, and the squared forecast error over the later half of the samples.
    """
    coefficients = np.zeros((order, path.shape[1]))
    gain = np.empty(order)
    covariance = np.zeros((order, order))
    for i in range(order):
        covariance[i, i] = _PRIOR_VARIANCE
    origin = path[steps[0]]
    last_sample = len(steps) - 1
    target_sample = 0
    forecast_error = 0.0
    for sample in range(len(steps)):
        # Predict: move the time origin to this sample. Two shifts and transposes give F·P·Fᵀ.
        time = (steps[sample] - steps[max(sample - 1, 0)]) / _FORECAST_STEPS
        _shift_polynomials(coefficients, time)
        for _ in range(2):
            _shift_polynomials(covariance, time)
            for i in range(order):
                for j in range(i):
                    covariance[i, j], covariance[j, i] = covariance[j, i], covariance[i, j]

        # Correct: the sample measures the constant coefficient.
        innovation_variance = covariance[0, 0] + forgetting_factor
        for i in range(order):
            gain[i] = covariance[i, 0] / innovation_variance
        for j in range(path.shape[1]):
            innovation = path[steps[sample], j] - origin[j] - coefficients[0, j]
            for i in range(order):
                coefficients[i, j] += gain[i] * innovation
        for i in range(order):
            for j in range(i + 1):
                covariance[i, j] = (covariance[i, j] - gain[i] * gain[j] * innovation_variance) / forgetting_factor
                covariance[j, i] = covariance[i, j]

        while target_sample < last_sample and steps[target_sample] < steps[sample] + _FORECAST_STEPS:
            target_sample += 1
        if last_sample // 2 <= sample < last_sample:
            for j in range(path.shape[1]):
                forecast = _evaluate_polynomial(coefficients, j, steps[target_sample] - steps[sample])
                forecast_error += (path[steps[target_sample], j] - origin[j] - forecast) ** 2
    return coefficients, forecast_error


@kernel
def extrapolate_path(path: Array, known_count: int) -> None:
    """Extrapolate ``path`` in place. Its first ``known_count`` rows are known, and the rest repeat the last of them."""
    steps = _find_sample_steps(path, known_count)
    max_gap = 0
    for sample in range(1, len(steps)):
        max_gap = max(max_gap, steps[sample] - steps[sample - 1])
    if len(steps) < 3 or known_count - 1 - steps[-1] > 2 * max_gap:  # it isn't moving yet, or has stopped
        return
    best_coefficients = np.empty((0, 0))
    min_error = np.inf
    for order, forgetting_factor in _FILTERS:
        if order <= (len(steps) + 1) // 2:
            coefficients, error = _fit_polynomials(path, steps, order, forgetting_factor)
            if error < min_error:
                best_coefficients = coefficients
                min_error = error
    if len(best_coefficients) > 1:
        for step in range(steps[-1] + 1, len(path)):
            for j in range(path.shape[1]):
                path[step, j] = path[steps[0], j] + _evaluate_polynomial(best_coefficients, j, step - steps[-1])
