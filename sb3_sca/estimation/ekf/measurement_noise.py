"""Tests on each channel's normalized innovations z: noise estimation, outlier rejection and change detection.

Noise makes successive innovations differ, a glitch makes a single one large, and a change of the plant makes successive
ones large with the same sign.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_sca.estimation.ekf.algebra import clip_magnitude, update_ewma
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel


class InnovationConfig(NamedTuple):
    """Thresholds on z are in standard deviations."""

    # Noise estimation
    z_clip: float = 3.0  # limits the effect of a glitch on the estimate
    min_sample_count: float = 5.0
    max_sample_count: float = 200.0
    min_variance_ratio: float = 1 / 16  # estimated / declared
    max_variance_ratio: float = 1e8
    difference_decay: float = 0.9  # of `difference_variance`
    converged_difference_variance: float = 2.5  # above it, alarms may come from underestimated noise
    restart_difference_variance: float = 3.0  # above it, the estimate restarts from `min_sample_count`

    # Outlier rejection
    outlier_threshold: float = 4.5
    threshold_scale_decay: float = 0.8  # of `outlier_threshold_scale`, per accepted sample
    max_threshold_scale: float = 100.0
    min_consistent_z: float = 2.5  # an outlier is consistent with the previous z if that exceeds this,
    min_consistent_ratio: float = 0.5  # and if z / previous z is between these two
    max_consistent_ratio: float = 4.0
    max_consistent_outliers: int = 3  # at either of these counts, the outliers are accepted
    max_outliers: int = 8

    # Change detection
    trend_decay: float = 0.8
    trend_threshold: float = 4.6
    min_growth_ratio: float = 1.5  # z / previous z after a jump of θ, whose effect accumulates
    growth_tolerance: float = 4.0
    run_threshold: float = 1.5  # the smallest |z| that counts towards `run_length`


CONFIG = InnovationConfig()


@kernel
def is_outlier(channel: Any) -> bool:
    threshold = CONFIG.outlier_threshold * max(channel.outlier_threshold_scale, 1.0)
    return channel.is_sensor > 0 and channel.has_sample > 0 and not abs(channel.z) <= threshold


@kernel
def has_persistent_outliers(channel: Any) -> bool:
    """Return whether the outliers have lasted too long to be glitches, so that the state or its frame has moved."""
    is_consistent = channel.consistent_outlier_count >= CONFIG.max_consistent_outliers
    return is_consistent or channel.outlier_count >= CONFIG.max_outliers


@kernel
def accept_outliers(channel: Any) -> None:
    """Raise the outlier threshold above the current z, from where it decays."""
    channel.outlier_threshold_scale = min(abs(channel.z), CONFIG.max_threshold_scale)
    channel.consistent_outlier_count = 0.0
    channel.outlier_count = 0.0


@kernel
def _update_noise_variance(channel: Any) -> None:
    """Scale R towards E[½(z − previous z)²] = 1. The difference cancels slowly varying model errors."""
    difference = clip_magnitude(channel.z, CONFIG.z_clip) - clip_magnitude(channel.previous_z, CONFIG.z_clip)
    sample = difference**2 / 2
    channel.difference_variance += (1 - CONFIG.difference_decay) * (sample - channel.difference_variance)
    gain = channel.noise_fraction
    if channel.difference_variance > CONFIG.restart_difference_variance:
        channel.sample_count = CONFIG.min_sample_count
        if sample >= 1:
            gain = 1.0
    else:
        channel.sample_count = min(channel.sample_count + 1, CONFIG.max_sample_count)
    variance = channel.variance * (1 + gain * (sample - 1) / max(channel.sample_count, CONFIG.min_sample_count))
    variance = max(variance, CONFIG.min_variance_ratio * channel.declared_variance)
    channel.variance = min(variance, CONFIG.max_variance_ratio * channel.declared_variance)


@kernel
def is_noise_converged(channels: Array) -> bool:
    """Return whether every channel's recent innovations are consistent with its noise estimate."""
    largest = 0.0
    for k in range(len(channels)):
        largest = max(largest, channels[k].difference_variance)
    return largest < CONFIG.converged_difference_variance


@kernel
def _test_outlier_sequence(channel: Any, was_jump_suspected: bool) -> bool:
    """Count an outlier. Return whether the sequence of outliers indicates a change of the plant."""
    is_consistent = (
        abs(channel.previous_z) > CONFIG.min_consistent_z
        and CONFIG.min_consistent_ratio < channel.z / channel.previous_z < CONFIG.max_consistent_ratio
    )
    channel.consistent_outlier_count = channel.consistent_outlier_count + 1 if is_consistent else 1.0
    channel.outlier_count += 1
    is_growing = abs(channel.z) > CONFIG.min_growth_ratio * abs(channel.previous_z) - CONFIG.growth_tolerance
    return has_persistent_outliers(channel) or (is_consistent and (is_growing or was_jump_suspected))


@kernel
def _test_trend(channel: Any) -> bool:
    """Add an accepted sample to the EWMA control chart of z. Return whether that indicates a change of the plant."""
    channel.consistent_outlier_count = 0.0
    channel.outlier_count = 0.0
    channel.outlier_threshold_scale *= CONFIG.threshold_scale_decay
    channel.trend = update_ewma(channel.trend, channel.z, CONFIG.trend_decay)
    return abs(channel.trend) > CONFIG.trend_threshold


@kernel
def process_innovations(channels: Array, was_jump_suspected: bool) -> int:
    """Update each channel's statistics. Return the age in steps of a detected change of the plant, or 0 if none."""
    age = 0.0
    for k in range(len(channels)):
        channel = channels[k]
        if channel.run_length > 0:
            channel.run_length += 1
        if np.isnan(channel.z):
            continue
        if abs(channel.z) < CONFIG.run_threshold:
            channel.run_length = 0.0
        elif channel.z * channel.previous_z < 0 or channel.run_length == 0:
            channel.run_length = 1.0
        if channel.is_sensor and channel.has_sample:
            _update_noise_variance(channel)
        has_changed = (
            _test_outlier_sequence(channel, was_jump_suspected) if is_outlier(channel) else _test_trend(channel)
        )
        if has_changed:
            age = max(age, channel.run_length, 1.0)
        channel.previous_z = channel.z
        channel.has_sample = 1.0
    return int(age)


@kernel
def get_suspected_jump_age(channels: Array) -> int:
    """Return the age in steps of the change that the rejected samples would indicate if accepted, or 0 if none."""
    age = 0.0
    for k in range(len(channels)):
        channel = channels[k]
        trend = update_ewma(channel.trend, channel.z, CONFIG.trend_decay)
        if channel.outlier_count and abs(trend) > CONFIG.trend_threshold:
            age = max(age, channel.run_length)
    return int(age)
