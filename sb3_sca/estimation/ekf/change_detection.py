"""How θ's covariance grows: by a random walk, by the estimated drift rate, and back to the prior after a jump."""

from typing import Any, NamedTuple

import numpy as np

from sb3_sca.estimation.ekf import kalman
from sb3_sca.estimation.ekf.algebra import update_ewma
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel


class ChangeConfig(NamedTuple):
    """Rates are in θ per step, and σ is θ's standard deviation."""

    # Drift
    trend_decay: float = 0.95  # of the EWMA of θ's normalized corrections
    trend_threshold: float = 2.6  # above it, the rate rises by `rate_growth` per step
    rate_growth: float = 1.2
    min_relative_rate: float = 0.004  # rate / σ when the threshold is exceeded
    max_relative_rate: float = 0.2
    trend_setpoint: float = 0.4  # the rate is regulated so that the trend has this value
    rate_gain: float = 0.05
    max_rate: float = 3e-3  # faster changes are detected as jumps
    min_shared_rate: float = 3e-4  # a faster drift of one condition is assumed for the others too,
    shared_rate_std: float = 0.01  # and in full for those whose σ exceeds this

    # Forgetting. Under weak excitation, the apparent information is partly a linearization artifact.
    forgetting_rate: float = 0.015  # the relative growth of the variance per step
    forgetting_std: float = 0.04  # forgetting fades out below this σ

    # Jumps
    max_jump_age: int = 12  # steps
    jump_time_variance: float = 0.3  # uncorrelated state variance for the unknown jump time, relative to its effect
    restore_std_fraction: float = 0.25  # the smallest σ of a restored estimate, relative to the discarded change


CONFIG = ChangeConfig()


@kernel
def _get_max_variance(condition: Any, theta: float) -> float:
    return condition.prior_variance_scale * kalman.compute_prior_variance(theta)


@kernel
def update_condition_trends(conditions: Array, correction: Array, correction_variance: Array, has_jumped: bool) -> None:
    """Update the EWMA of each condition's normalized corrections. Both arrays are indexed like θ."""
    for j in range(len(conditions)):
        normalized = correction[j] / np.sqrt(correction_variance[j]) if correction_variance[j] > 1e-30 else 0.0
        conditions[j].trend = 0.0 if has_jumped else update_ewma(conditions[j].trend, normalized, CONFIG.trend_decay)


@kernel
def _update_drift_rate(condition: Any, std: float) -> None:
    """Raise the rate while θ's corrections have the same sign, and lower it otherwise."""
    if abs(condition.trend) > CONFIG.trend_threshold:
        rate = max(CONFIG.rate_growth * condition.drift_rate, CONFIG.min_relative_rate * std)
        condition.drift_rate = min(rate, CONFIG.max_relative_rate * std)
        condition.drift_sign = np.sign(condition.trend)
    trend_error = condition.drift_sign * condition.trend - CONFIG.trend_setpoint
    condition.drift_rate = min(condition.drift_rate * (1 + CONFIG.rate_gain * trend_error), CONFIG.max_rate)


@kernel
def add_drift_variance(covariance: Array, theta: Array, conditions: Array) -> None:
    """Add one step of θ's process noise: the random walk, the drift and the forgetting.

    A ramp's error grows linearly, so σ grows by the rate and the variance by 2·σ·rate. The drift of an unexcited
    condition is unobservable, so it is assumed to match the fastest observed one.
    """
    n_x = len(covariance) - len(theta)
    shared_rate = 0.0
    for j in range(len(theta)):
        condition = conditions[j]
        _update_drift_rate(condition, np.sqrt(abs(covariance[n_x + j, n_x + j])))
        if condition.drift_rate > CONFIG.min_shared_rate:
            shared_rate = max(shared_rate, condition.drift_rate * condition.update_weight)
    for j in range(len(theta)):
        condition = conditions[j]
        variance = abs(covariance[n_x + j, n_x + j])
        if variance < _get_max_variance(condition, theta[j]):
            std = np.sqrt(variance)
            rate = max(condition.drift_rate, shared_rate * min(std / CONFIG.shared_rate_std, 1.0))
            forgetting = CONFIG.forgetting_rate * variance**2 / (variance + CONFIG.forgetting_std**2)
            increase = condition.random_walk_variance + 2 * std * rate + forgetting
            covariance[n_x + j, n_x + j] += condition.update_weight * increase


@kernel
def inflate_covariance(covariance: Array, jacobian: Array, theta: Array, conditions: Array, elapsed_steps: int) -> None:
    """Reset θ's variance to the prior's, for a jump that has already acted on the state for ``elapsed_steps``.

    For each condition, P += ΔP·s·sᵀ, where s is the sensitivity of (δ, θ) to that condition over those steps.
    """
    size = len(covariance)
    n_x = size - len(theta)
    sensitivity = np.empty(size)
    next_sensitivity = np.empty(n_x)
    for j in range(len(theta)):
        if not conditions[j].update_weight > 0:
            continue
        increase = max(_get_max_variance(conditions[j], theta[j]) - covariance[n_x + j, n_x + j], 0.0)
        sensitivity[:] = 0.0
        sensitivity[n_x + j] = 1.0
        for _ in range(min(elapsed_steps, CONFIG.max_jump_age)):
            for i in range(n_x):
                next_sensitivity[i] = 0.0
                for k in range(size):
                    next_sensitivity[i] += jacobian[i, k] * sensitivity[k]
            for i in range(n_x):
                sensitivity[i] = next_sensitivity[i]
        for i in range(size):
            if i < n_x:
                covariance[i, i] += CONFIG.jump_time_variance * increase * sensitivity[i] ** 2
            for k in range(size):
                covariance[i, k] += increase * sensitivity[i] * sensitivity[k]


@kernel
def save_estimate(covariance: Array, theta: Array, conditions: Array) -> None:
    n_x = len(covariance) - len(theta)
    for j in range(len(theta)):
        conditions[j].saved_theta = theta[j]
        conditions[j].saved_variance = covariance[n_x + j, n_x + j]


@kernel
def restore_estimate(covariance: Array, theta: Array, conditions: Array) -> None:
    """Restore the saved estimate of each unexcited condition, because a small model error moves those a long way."""
    n_x = len(covariance) - len(theta)
    for j in range(len(theta)):
        condition = conditions[j]
        if not condition.is_excited:
            min_std = CONFIG.restore_std_fraction * (theta[j] - condition.saved_theta)
            condition.saved_variance = max(condition.saved_variance, min_std**2)
            condition.update_weight = 0.0
            theta[j] = condition.saved_theta
            covariance[n_x + j] = 0.0
            covariance[:, n_x + j] = 0.0
            covariance[n_x + j, n_x + j] = condition.saved_variance
