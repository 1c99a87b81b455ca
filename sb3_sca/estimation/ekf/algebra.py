"""The Kalman filter's linear algebra, for one plant. The package's docstring defines the notation."""

from typing import NamedTuple

import numpy as np

from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel


class LinearizationConfig(NamedTuple):
    max_error_fraction: float = 0.3  # the linearization error's variance, relative to that of θ's first-order effect


CONFIG = LinearizationConfig()


@kernel
def get_joint_index(channel_index: int, n_x: int, size: int) -> int:
    """Return a channel's index in the joint vector. ``size`` is that of (δ, θ)."""
    return channel_index if channel_index < n_x else channel_index - n_x + size


@kernel
def predict_covariance(covariance: Array, jacobian: Array, process_std: Array, n_x: int, joint: Array) -> None:
    """Write F·P·Fᵀ + Q, the covariance of (next δ, θ, signals), to ``joint``.

    ``jacobian`` is (n_x + n_signals, n_x + n_theta): F without θ's rows, which are the identity. Q is diagonal. Besides
    ``process_std``², it has a linearization error: the variance of θ's first-order effect times the trace of P_θθ.
    """
    row_count, size = jacobian.shape
    theta_trace = 0.0
    for i in range(n_x, size):
        theta_trace += covariance[i, i]
        for j in range(n_x, size):
            joint[i, j] = covariance[i, j]
    product = np.empty(size)  # one row of F·P
    for row in range(row_count):
        a = get_joint_index(row, n_x, size)
        product[:] = 0.0
        for i in range(size):
            derivative = jacobian[row, i]
            if derivative != 0:  # F is sparse
                for j in range(size):
                    product[j] += derivative * covariance[i, j]
        for other_row in range(row + 1):
            b = get_joint_index(other_row, n_x, size)
            total = 0.0
            for j in range(size):
                total += product[j] * jacobian[other_row, j]
            joint[a, b] = joint[b, a] = total
        effect_variance = 0.0
        for i in range(n_x, size):
            joint[a, i] = joint[i, a] = product[i]
            for j in range(n_x, size):
                effect_variance += jacobian[row, i] * covariance[i, j] * jacobian[row, j]
        joint[a, a] += process_std[row] ** 2 + min(theta_trace, CONFIG.max_error_fraction) * effect_variance


@kernel
def append_output_covariance(joint: Array, measurement_jacobian: Array) -> None:
    """Fill the last rows and columns of ``joint`` with the covariance of y = H·(δ, θ)."""
    output_count, size = measurement_jacobian.shape
    first_output = len(joint) - output_count
    for k in range(output_count):
        for j in range(first_output + k + 1):
            total = 0.0
            for i in range(size):
                total += measurement_jacobian[k, i] * joint[i, j]
            joint[first_output + k, j] = joint[j, first_output + k] = total


@kernel
def apply_scalar_measurement(
    joint: Array, correction: Array, index: int, normalized_innovation: float, innovation_std: float, column: Array
) -> None:
    """The Kalman update for a measurement of entry ``index``: correction += c·z and P −= c·cᵀ, with c = P[index] / σ.

    Sequential scalar updates need no matrix inverse, and any channel can be skipped. ``column`` is scratch space for c.
    """
    size = len(correction)
    for i in range(size):
        column[i] = joint[index, i] / innovation_std
    for i in range(size):
        gain = column[i]
        correction[i] += gain * normalized_innovation
        for j in range(size):
            joint[i, j] -= gain * column[j]


@kernel
def apply_partial_update(joint: Array, correction: Array, prior: Array, conditions: Array) -> None:
    """The partial-update Schmidt filter: keep only the fraction w = ``update_weight`` of each condition's correction.

    The covariance of θ becomes P⁺ + (1 − wᵢ)(1 − wⱼ)(P⁻ − P⁺), where P⁻ is ``prior``.
    """
    n_x = len(prior) - len(conditions)
    for i in range(n_x, len(prior)):
        correction[i] *= conditions[i - n_x].update_weight
        for j in range(n_x, len(prior)):
            prior_weight = (1 - conditions[i - n_x].update_weight) * (1 - conditions[j - n_x].update_weight)
            joint[i, j] += prior_weight * (prior[i, j] - joint[i, j])


@kernel
def apply_bounded_correction(joint: Array, correction: Array, n_x: int, theta: Array, conditions: Array) -> None:
    """Add θ's correction to ``theta``, and project the estimate onto θ's bounds.

    The projection follows the covariance, so that correlated entries of ``correction`` still fit the measurements.
    """
    for j in range(len(theta)):
        unbounded = theta[j] + correction[n_x + j]
        excess = unbounded - min(max(unbounded, conditions[j].low), conditions[j].high)
        if excess != 0 and joint[n_x + j, n_x + j] > 0:
            for i in range(len(correction)):
                correction[i] -= joint[n_x + j, i] / joint[n_x + j, n_x + j] * excess
    for j in range(len(theta)):
        theta[j] = min(max(theta[j] + correction[n_x + j], conditions[j].low), conditions[j].high)


@kernel
def copy_leading_block(source: Array, target: Array) -> None:
    """Fill the square matrix ``target`` from the upper left block of ``source``."""
    for i in range(len(target)):
        for j in range(len(target)):
            target[i, j] = source[i, j]


@kernel
def update_ewma(average: float, sample: float, decay: float) -> float:
    """Return an exponentially weighted moving average, scaled to have unit variance for unit white noise."""
    return decay * average + np.sqrt(1 - decay**2) * sample


@kernel
def clip_magnitude(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)
