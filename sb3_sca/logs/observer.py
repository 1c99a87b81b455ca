"""Kernels that estimate a log's states from its past alone, and predict several steps ahead from them.

The filter is an EKF on z = (δ, θ), built on the online filter's ``predict_covariance`` and
``apply_scalar_measurement``. It has none of that filter's adaptation: its noise is fixed and its gains are recorded,
so that ``apply_gains`` is a smooth function of the plant's parameters, as calibration needs.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_sca.estimation.ekf.algebra import (
    append_output_covariance,
    apply_scalar_measurement,
    copy_leading_block,
    predict_covariance,
)
from sb3_sca.models.compiled import kernels
from sb3_sca.models.compiled.compiler import DIFFERENCE, MEASURE, RETRACT, STEP
from sb3_sca.models.compiled.native import call
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import interruptible, kernel


class ObserverConfig(NamedTuple):
    theta_decay: float = 1 - 1 / 1000  # θ − θ₀ is a first-order Gauss–Markov process with this factor per step
    outlier_threshold: float = 5.0  # [standard deviations of the innovation]
    lost_action_noise_scale: float = 100.0  # multiplies the process noise of a step whose action was lost


CONFIG = ObserverConfig()
# The kernel inside `interruptible`, which other kernels can call.
_predict_measurement = kernels.predict_measurement.__wrapped__  # type: ignore[attr-defined]


class FilterInputs(NamedTuple):
    """n steps: the concatenation of one or more contiguous segments of logs."""

    samples: Array  # (n, ...), as defined in `channels`, with NaN for what is hidden or missing
    has_outputs: bool  # whether they are the outputs of a measurement map
    actions: Array  # (n, n_action): in force after that sample
    action_logged: Array  # (n,), as in `Log`
    action_recent: Array  # (n,), as in `Log`
    segment_ids: Array  # (n,)
    initial_states: Array  # (n_segments, n_state)
    parameter_values: Array  # (n, m): the parameters that were logged
    parameter_slots: Array  # (m,): their indices in the plant's parameter vector p
    exogenous_indices: Array  # the coordinates of δ that the equations don't model, which may jump


class FilterRecord(NamedTuple):
    """What the filter computed at each step. The channels are applied sequentially."""

    gains: Array  # (n, n_channels, n_z)
    innovations: Array  # (n, n_channels), NaN where missing
    innovation_variances: Array  # (n, n_channels)
    transition_jacobians: Array  # (n, n_z, n_z): F of the step that led here, and zero at a segment's start
    measurement_jacobians: Array  # (n or 1, n_channels, n_z): H


@kernel
def _is_segment_start(inputs: Any, k: int) -> bool:
    return k == 0 or inputs.segment_ids[k] != inputs.segment_ids[k - 1]


@kernel
def _set_logged_parameters(inputs: Any, k: int, p: Array) -> None:
    for j in range(len(inputs.parameter_slots)):
        p[inputs.parameter_slots[j]] = inputs.parameter_values[k, j]


@kernel
def _copy_rows(source: Array, target: Array) -> None:
    """``target[: len(source)] = source``, which Numba takes seconds to compile."""
    for i, j in np.ndindex(source.shape):
        target[i, j] = source[i, j]


@kernel
def _decay_theta(theta: Array, nominal_theta: Array, next_theta: Array) -> None:
    for j in range(len(theta)):
        next_theta[j] = nominal_theta[j] + CONFIG.theta_decay * (theta[j] - nominal_theta[j])


@kernel
def _compute_residual(plant: Any, inputs: Any, k: int, state: Array, p: Array, residual: Array) -> None:
    """Write sample k minus its prediction from ``state``."""
    if inputs.has_outputs:
        call(plant.entry, MEASURE, state, state, p, residual)
        for i in range(inputs.samples.shape[1]):
            residual[i] = inputs.samples[k, i] - residual[i]
    else:
        call(plant.entry, DIFFERENCE, inputs.samples[k], state, p, residual)


@kernel
def _inflate_channel_variance(joint: Array, measurement_jacobian: Array, channel: int, variance: float) -> bool:
    """Add ``variance`` to the channel's prediction, by inflating P along its row h of H. Return whether h ≠ 0."""
    row = measurement_jacobian[channel]
    n_z = len(row)
    squared_norm = np.dot(row, row)
    if squared_norm == 0:
        return False
    direction = np.empty(len(joint))  # (h, H·h)
    for i in range(len(joint)):
        direction[i] = row[i] if i < n_z else np.dot(measurement_jacobian[i - n_z], row)
    for i in range(len(joint)):
        for j in range(len(joint)):
            joint[i, j] += variance / squared_norm**2 * (direction[i] * direction[j])
    return True


@kernel
def _apply_measurements(
    inputs: Any, record: Any, k: int, residual: Array, sensor_std: Array, is_outlier: Array, joint: Array
) -> Array:
    """Update ``joint`` with the channels of step k, record the gains, and return the correction of z.

    An outlier gets a variance that puts it at the threshold. If the channel's previous sample was an outlier too, or
    the channel is exogenous, the estimate is taken to be wrong instead, and its covariance is inflated.
    """
    n_y, n_z = record.gains.shape[1:]
    measurement_jacobian = record.measurement_jacobians[k if inputs.has_outputs else 0]
    correction = np.zeros(len(joint))
    scratch = np.empty(len(joint))
    for i in range(n_y):
        if not np.isfinite(residual[i]):
            continue
        index = n_z + i if inputs.has_outputs else i
        innovation = residual[i] - correction[index]
        variance = max(joint[index, index], 0.0) + sensor_std[i] ** 2
        threshold_variance = (innovation / CONFIG.outlier_threshold) ** 2
        may_jump = is_outlier[i] or (not inputs.has_outputs and i in inputs.exogenous_indices)
        is_outlier[i] = threshold_variance > variance
        if is_outlier[i]:
            is_inflated = may_jump and _inflate_channel_variance(joint, measurement_jacobian, i, threshold_variance)
            variance = variance + threshold_variance if is_inflated else threshold_variance
        record.innovations[k, i] = innovation
        record.innovation_variances[k, i] = variance
        for j in range(n_z):
            record.gains[k, i, j] = joint[index, j] / variance
        std = np.sqrt(variance)
        apply_scalar_measurement(joint, correction, index, innovation / std, std, scratch)
    return correction


@kernel
def _apply_correction(plant: Any, p: Array, predicted: Array, correction: Array, state: Array, theta: Array) -> None:
    call(plant.entry, RETRACT, predicted, correction, p, state)
    for j in range(len(theta)):
        theta[j] += correction[plant.n_tangent + j]


@interruptible
@kernel
def run_filter(
    handle: Array,
    inputs: Any,
    nominal_theta: Array,
    initial_std: Array,
    process_std: Array,
    sensor_std: Array,
    record: Any,
) -> None:
    """Run the EKF over ``inputs`` and fill ``record``. ``initial_std`` and ``process_std`` are those of z."""
    plant = handle[0]
    n_steps, n_y, n_z = record.gains.shape
    n_x = plant.n_tangent
    p = plant.nominal[:]  # a view, so that the linearizations read the logged parameters from `handle`
    state = np.empty((1, plant.n_state))
    theta = np.empty((1, len(nominal_theta)))
    covariance = np.empty((n_z, n_z))
    joint_size = n_z + n_y if inputs.has_outputs else n_z
    joint = np.empty((joint_size, joint_size))  # the covariance of (z, outputs)
    residual = np.empty(max(n_x, n_y))
    is_outlier = np.zeros(n_y, dtype=np.bool_)
    lost_action_std = process_std.copy()
    for i in range(n_x):
        lost_action_std[i] = np.hypot(CONFIG.lost_action_noise_scale * process_std[i], initial_std[i])
    for k in range(n_steps):
        jacobian = record.transition_jacobians[k]
        if _is_segment_start(inputs, k):  # F = 0, so P = Q
            predicted = inputs.initial_states[inputs.segment_ids[k]]
            _decay_theta(nominal_theta, nominal_theta, theta[0])
            covariance[:] = 0.0
            noise_std = initial_std
        else:
            _set_logged_parameters(inputs, k - 1, p)
            next_states, _, jacobians = kernels.linearize_within_kernel(handle, state, inputs.actions[k - 1 : k], theta)
            predicted = next_states[0]
            _copy_rows(jacobians[0, :n_x], jacobian)
            for i in range(n_x, n_z):
                jacobian[i, i] = CONFIG.theta_decay
            _decay_theta(theta[0], nominal_theta, theta[0])
            noise_std = process_std if inputs.action_recent[k - 1] else lost_action_std
        predict_covariance(covariance, jacobian, noise_std, n_z, joint)  # θ decays, so all of z counts as state
        kernels.set_conditions(plant, theta[0], p)
        if inputs.has_outputs:
            _, jacobians = _predict_measurement(handle, predicted.reshape(1, -1), theta, n_y)
            _copy_rows(jacobians[0], record.measurement_jacobians[k])
            append_output_covariance(joint, record.measurement_jacobians[k])
        _compute_residual(plant, inputs, k, predicted, p, residual)
        correction = _apply_measurements(inputs, record, k, residual, sensor_std, is_outlier, joint)
        _apply_correction(plant, p, predicted, correction, state[0], theta[0])
        copy_leading_block(joint, covariance)


@interruptible
@kernel
def apply_gains(handle: Array, inputs: Any, nominal_theta: Array, record: Any) -> tuple[Array, Array]:
    """Return the state and θ at each step, from a filter with the fixed gains of ``record``."""
    plant = handle[0]
    n_steps, n_y, n_z = record.gains.shape
    p = kernels.copy_nominal_parameters(plant)
    states = np.empty((n_steps, plant.n_state))
    thetas = np.empty((n_steps, len(nominal_theta)))
    next_state = np.empty(plant.n_state)
    residual = np.empty(max(plant.n_tangent, n_y))
    correction = np.empty(n_z)
    for k in range(n_steps):
        if _is_segment_start(inputs, k):
            predicted = inputs.initial_states[inputs.segment_ids[k]]
            _decay_theta(nominal_theta, nominal_theta, thetas[k])
        else:
            _set_logged_parameters(inputs, k - 1, p)
            kernels.set_conditions(plant, thetas[k - 1], p)
            call(plant.entry, STEP, states[k - 1], inputs.actions[k - 1], p, next_state)
            predicted = next_state
            _decay_theta(thetas[k - 1], nominal_theta, thetas[k])
        if inputs.has_outputs:
            kernels.set_conditions(plant, thetas[k], p)
        _compute_residual(plant, inputs, k, predicted, p, residual)
        correction[:] = 0.0
        for i in range(n_y):
            if np.isfinite(residual[i]):
                explained = (
                    np.dot(record.measurement_jacobians[k, i], correction) if inputs.has_outputs else correction[i]
                )
                for j in range(n_z):
                    correction[j] += record.gains[k, i, j] * (residual[i] - explained)
        _apply_correction(plant, p, predicted, correction, states[k], thetas[k])
    return states, thetas


@interruptible
@kernel
def compute_prediction_errors(
    handle: Array, inputs: Any, states: Array, thetas: Array, starts: Array, horizons: Array
) -> Array:
    """Return measured minus predicted, (n_starts, n_horizons, n_channels or n_tangent), for open-loop predictions.

    θ and the logged parameters keep their values at the start. Only the exogenous coordinates follow the log.
    """
    plant = handle[0]
    p = kernels.copy_nominal_parameters(plant)
    errors = np.empty((len(starts), len(horizons), inputs.samples.shape[1] if inputs.has_outputs else plant.n_tangent))
    state = np.empty(plant.n_state)
    next_state = np.empty(plant.n_state)
    difference = np.empty(plant.n_tangent)
    exogenous_shift = np.zeros(plant.n_tangent)
    for start_index in range(len(starts)):
        k = start = starts[start_index]
        _set_logged_parameters(inputs, start, p)
        kernels.set_conditions(plant, thetas[start], p)
        for i in range(len(state)):
            state[i] = states[start, i]
        for horizon_index in range(len(horizons)):
            while k < start + horizons[horizon_index]:
                call(plant.entry, STEP, state, inputs.actions[k], p, next_state)
                k += 1
                if len(inputs.exogenous_indices):
                    call(plant.entry, DIFFERENCE, states[k], next_state, p, difference)
                    for i in inputs.exogenous_indices:
                        exogenous_shift[i] = difference[i]
                    call(plant.entry, RETRACT, next_state, exogenous_shift, p, state)
                else:
                    state, next_state = next_state, state
            _compute_residual(plant, inputs, k, state, p, errors[start_index, horizon_index])
    return errors
