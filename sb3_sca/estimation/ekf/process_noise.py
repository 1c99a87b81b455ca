"""Estimation of the model error, as a diagonal process noise Q and a constant bias.

Q is zero until alarms repeat, which a single jump of θ doesn't explain. It then adapts to the state's corrections.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_sca.estimation.ekf.algebra import clip_magnitude, update_ewma
from sb3_sca.estimation.ekf.records import PlantFilter
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel


class ProcessNoiseConfig(NamedTuple):
    """A level is a variance divided by the coordinate's ``resolution``."""

    # Allocation to coordinates
    gramian_horizon: int = 8  # steps
    resolution_update_interval: int = 32  # steps
    min_allocation: float = 1e-3  # of a hidden, driven coordinate
    initial_level: float = 0.01
    min_level: float = 1e-4  # below it, the model counts as exact again

    # Adaptation
    trend_decay: float = 0.8  # of the moving averages of corrections
    correction_clip: float = 10.0  # standard deviations
    steady_trend: float = 3.0  # the limit of the trend under a constant normalized correction of 1
    squared_trend_threshold: float = 6.0  # above it, Q grows
    growth_gain: float = 0.06
    max_growth: float = 3.0  # per step or alarm
    small_error: float = 0.03  # relative to the control authority
    small_error_decay: float = 0.997  # per step; slow, because small errors such as friction recur
    large_error_decay: float = 0.98
    max_sensor_level: float = 4.0  # the largest contribution of sensor noise to the variance of corrections
    bias_gain: float = 0.03

    # Partial update
    min_excitation: float = 0.15  # a condition's effect on the step, relative to its typical effect
    half_weight_ratio: float = 50.0  # the squared effect / Q at which an unexcited condition's weight is ½


CONFIG = ProcessNoiseConfig()


@kernel
def _compute_resolutions(jacobian: Array, measurement_jacobian: Array, channels: Array, coordinates: Array) -> None:
    """Set each ``resolution`` to the inverse of the diagonal of the observability Gramian Σₜ (H·Fᵗ)ᵀ·R⁻¹·(H·Fᵗ)."""
    n_x = len(coordinates)
    first_output = len(channels) - len(measurement_jacobian)
    information = np.zeros(n_x)
    row = np.empty(n_x)  # of H·Fᵗ
    next_row = np.empty(n_x)
    for k in range(len(channels)):
        is_signal = n_x <= k < first_output
        if is_signal or not channels[k].has_sample:
            continue
        for i in range(n_x):
            row[i] = measurement_jacobian[k - first_output, i] if k >= n_x else 1.0 * (i == k)
        for _ in range(CONFIG.gramian_horizon):
            for i in range(n_x):
                information[i] += row[i] ** 2 / channels[k].variance
                next_row[i] = 0.0
                for j in range(n_x):
                    next_row[i] += row[j] * jacobian[j, i]
            row, next_row = next_row, row
    for i in range(n_x):
        coordinates[i].resolution = min(1 / information[i], coordinates[i].start_variance)


@kernel
def _find_velocity_index(jacobian: Array, coordinates: Array, index: int) -> int:
    """Return the other coordinate with the largest effect on coordinate ``index``: for a position, its velocity."""
    velocity_index = index
    largest_effect = 0.0
    for j in range(len(coordinates)):
        effect = jacobian[index, j] ** 2 * coordinates[j].resolution
        if j != index and effect > largest_effect:
            velocity_index = j
            largest_effect = effect
    return velocity_index


@kernel
def _allocate_noise(status: Any, jacobian: Array, channels: Array, coordinates: Array) -> None:
    """Choose the coordinates that get process noise.

    A position integrates its velocity exactly, so it gets noise only if both are measured and can disagree. Hidden
    coordinates get it in proportion to their control authority: noise on the others would make the filter estimate
    spurious motion, to which the controller would react.
    """
    for i in range(len(coordinates)):
        coordinate = coordinates[i]
        if channels[i].has_sample:
            velocity_index = _find_velocity_index(jacobian, coordinates, i)
            coordinate.noise_allocation = max(coordinate.is_driven, channels[velocity_index].has_sample)
        else:
            fraction = coordinate.control_authority**2 / coordinate.resolution / status.control_authority
            coordinate.noise_allocation = coordinate.is_driven * max(fraction, CONFIG.min_allocation)


@kernel
def update_resolutions(plant: PlantFilter) -> None:
    """Recompute the resolutions and the quantities that depend on them, if they have expired."""
    status = plant.status
    if status.step_count < status.resolution_update_step:
        return
    status.resolution_update_step = status.step_count + CONFIG.resolution_update_interval
    _compute_resolutions(plant.jacobian, plant.measurement_jacobian, plant.channels, plant.coordinates)
    status.control_authority = 1e-300
    for i in range(len(plant.coordinates)):
        status.control_authority += plant.coordinates[i].control_authority ** 2 / plant.coordinates[i].resolution
    _allocate_noise(status, plant.jacobian, plant.channels, plant.coordinates)


@kernel
def increase_process_noise(status: Any, coordinates: Array, weight: float) -> None:
    """After an alarm, raise Q to at least its initial level, and further where the corrections have a trend."""
    for i in range(len(coordinates)):
        coordinate = coordinates[i]
        growth = 1 + weight * min(coordinate.trend**2 / 3, CONFIG.max_growth - 1)
        min_variance = coordinate.noise_allocation * weight * CONFIG.initial_level * coordinate.resolution
        coordinate.process_variance = growth * max(coordinate.process_variance, min_variance)
        level = coordinate.process_variance / coordinate.resolution
        status.process_noise_level = max(status.process_noise_level, level)


@kernel
def update_state_trends(coordinates: Array, correction: Array, correction_variance: Array) -> None:
    """Update the EWMA of each coordinate's normalized corrections."""
    for i in range(len(coordinates)):
        coordinate = coordinates[i]
        normalized = correction[i] / np.sqrt(correction_variance[i]) if correction_variance[i] > 1e-30 else 0.0
        coordinate.normalized_correction = clip_magnitude(normalized, CONFIG.correction_clip)
        coordinate.trend = update_ewma(coordinate.trend, coordinate.normalized_correction, CONFIG.trend_decay)


@kernel
def update_bias(coordinates: Array, correction: Array) -> None:
    """Update the fast and the slow moving average of each coordinate's corrections."""
    for i in range(len(coordinates)):
        coordinate = coordinates[i]
        coordinate.mean_correction += (1 - CONFIG.trend_decay) * (correction[i] - coordinate.mean_correction)
        coordinate.bias += CONFIG.bias_gain * (correction[i] - coordinate.bias)


@kernel
def compute_relative_model_error(status: Any, coordinates: Array, correction_variance: Array) -> float:
    """Return the norm of the mean corrections in excess of their 2σ noise, relative to the control authority."""
    noise_gain = 4 * (1 - CONFIG.trend_decay) / (1 + CONFIG.trend_decay)  # (2σ)² of the average of unit white noise
    total = 0.0
    for i in range(len(coordinates)):
        coordinate = coordinates[i]
        noise = noise_gain * min(correction_variance[i], CONFIG.max_sensor_level * coordinate.resolution)
        total += max(coordinate.mean_correction**2 - noise, 0.0) / coordinate.resolution
    return np.sqrt(total / status.control_authority)


@kernel
def adapt_process_noise(status: Any, coordinates: Array) -> None:
    """Raise Q where the corrections have a trend, and let it decay elsewhere."""
    status.process_noise_level = 0.0
    for i in range(len(coordinates)):
        coordinate = coordinates[i]
        # A trend counts only as far as the latest correction still supports it.
        supported = CONFIG.steady_trend * coordinate.trend * coordinate.normalized_correction
        excess = max(min(coordinate.trend**2, supported) - CONFIG.squared_trend_threshold, 0.0)
        growth = min(1 + CONFIG.growth_gain * excess, CONFIG.max_growth)
        small_variance = CONFIG.small_error**2 * status.control_authority * coordinate.resolution
        decay = CONFIG.large_error_decay if coordinate.process_variance > small_variance else CONFIG.small_error_decay
        coordinate.process_variance = min(coordinate.process_variance * growth * decay, coordinate.start_variance)
        level = coordinate.process_variance / coordinate.resolution
        status.process_noise_level = max(status.process_noise_level, level)
    if status.process_noise_level < CONFIG.min_level:
        status.process_noise_level = 0.0
        status.relative_model_error = 0.0
        for i in range(len(coordinates)):
            coordinates[i].process_variance = 0.0
            coordinates[i].mean_correction = 0.0
            coordinates[i].bias = 0.0


@kernel
def compute_update_weights(status: Any, jacobian: Array, coordinates: Array, conditions: Array) -> None:
    """Set each condition's ``is_excited`` and its weight in the partial update.

    This is a dead zone: the weight tends to 0 for an unexcited condition whose effect is below the model error.
    """
    n_x = len(coordinates)
    for j in range(len(conditions)):
        condition = conditions[j]
        sensitivity = 0.0
        effect_level = 0.0
        for i in range(n_x):
            sensitivity += jacobian[i, n_x + j] ** 2 / coordinates[i].start_variance
            effect_level += jacobian[i, n_x + j] ** 2 / coordinates[i].resolution
        condition.is_excited = sensitivity >= CONFIG.min_excitation**2 * condition.typical_sensitivity
        if condition.is_excited:
            condition.update_weight = 1.0
        else:
            ratio = CONFIG.half_weight_ratio * status.process_noise_level / (effect_level + 1e-30)
            condition.update_weight = 1 / (1 + ratio**2)
