"""One step of the joint EKF: the Kalman update, and the response to innovations that are too large.

A single large innovation is rejected as an outlier. A sequence of them raises an alarm, which resets θ's covariance.
Outliers that persist move the state, and alarms that repeat raise the process noise.
"""

from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.ekf import algebra, change_detection, kalman, measurement_noise, process_noise
from sb3_sca.estimation.ekf.records import JumpHypothesis, PlantFilter, Workspace
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel


class StepConfig(NamedTuple):
    # Alarms. The thresholds apply to the decaying count of earlier alarms.
    alarm_decay: float = 0.99  # per step
    process_noise_alarm_count: float = 0.1  # above it, an alarm raises the process noise
    save_alarm_count: float = 0.3  # below it, an alarm saves the estimate
    restore_alarm_count: float = 0.9  # above it, an alarm restores the estimate of unexcited conditions
    alarm_threshold_scale: float = 5.0  # of the outlier threshold, since the linearization is poor after a jump
    settling_steps: int = 3  # after an alarm, in which corrections don't count towards the bias
    jump_age_offset: int = 2  # steps subtracted from a jump's age if the whole state is measured

    # The jump hypothesis is used while the decaying count of false ones is below the maximum.
    false_jump_decay: float = 0.999  # per step
    max_false_jump_count: float = 0.5

    # Model error
    max_process_std_ratio: float = 9.0  # process std / sensor std, above which a channel's samples are always accepted
    significant_noise_level: float = 0.03  # the `process_noise_level` that sets MODEL_ERROR
    large_model_error: float = 0.04  # the `relative_model_error` that sets LARGE_MODEL_ERROR


CONFIG = StepConfig()


@kernel
def _reset_covariance(plant: PlantFilter, covariance: Array, age: int) -> None:
    """Inflate ``covariance`` for a jump of θ that occurred ``age`` steps ago.

    If the whole state is measured, the age is understated. That overestimates the jump at first, so the action
    compensates for the detection delay.
    """
    is_fully_measured = True
    for i in range(len(plant.coordinates)):
        if plant.channels[i].has_sample:
            covariance[i, i] += plant.channels[i].variance
        else:
            is_fully_measured = False
    elapsed_steps = age - 1 - (CONFIG.jump_age_offset if is_fully_measured else 0)
    change_detection.inflate_covariance(
        covariance, plant.previous_jacobian, plant.theta, plant.conditions, elapsed_steps
    )


@kernel
def _handle_detected_change(plant: PlantFilter, age: int) -> None:
    """Reset θ's covariance. If alarms repeat, also raise the process noise and restore the unexcited conditions."""
    status = plant.status
    process_noise.compute_update_weights(status, plant.jacobian, plant.coordinates, plant.conditions)
    if status.has_equations and measurement_noise.is_noise_converged(plant.channels):
        if status.alarm_count > CONFIG.process_noise_alarm_count:
            process_noise.increase_process_noise(status, plant.coordinates, min(status.alarm_count, 1.0))
        if status.alarm_count > CONFIG.restore_alarm_count:
            change_detection.restore_estimate(plant.covariance, plant.theta, plant.conditions)
        elif status.alarm_count < CONFIG.save_alarm_count:
            change_detection.save_estimate(plant.covariance, plant.theta, plant.conditions)
        status.alarm_count += 1
    status.last_alarm_step = status.step_count
    for k in range(len(plant.channels)):
        channel = plant.channels[k]
        channel.trend = 0.0
        channel.run_length = 0.0
        channel.outlier_threshold_scale = max(channel.outlier_threshold_scale, CONFIG.alarm_threshold_scale)
    _reset_covariance(plant, plant.covariance, age)


@kernel
def _evaluate_jump_hypothesis(plant: PlantFilter, work: Workspace, hypothesis: JumpHypothesis, age: int) -> bool:
    """Compute the posterior for a jump of θ ``age`` steps ago. Return whether it explains all the outliers."""
    algebra.copy_leading_block(plant.covariance, hypothesis.covariance)
    for j in range(len(plant.theta)):
        hypothesis.theta[j] = plant.theta[j]
    _reset_covariance(plant, hypothesis.covariance, age)
    events, _ = kalman.compute_posterior(plant, hypothesis.covariance, work, np.bool_(False))
    n_x = len(plant.coordinates)
    algebra.apply_bounded_correction(work.joint, work.correction, n_x, hypothesis.theta, plant.conditions)
    is_finite = kalman.store_posterior(work, hypothesis.covariance, hypothesis.state_correction)
    return is_finite and not events & kalman.OUTLIER


@kernel
def _begin_step(plant: PlantFilter) -> None:
    """Advance the counters, set this step's update weights, and add θ's process noise."""
    status = plant.status
    status.step_count += 1
    status.alarm_count *= CONFIG.alarm_decay
    status.false_jump_count *= CONFIG.false_jump_decay
    for i in range(len(plant.coordinates)):
        channel = plant.channels[i]
        channel.is_sensor = plant.process_std[i] ** 2 < CONFIG.max_process_std_ratio**2 * channel.declared_variance
    if status.process_noise_level:
        process_noise.compute_update_weights(status, plant.jacobian, plant.coordinates, plant.conditions)
    else:
        for j in range(len(plant.conditions)):
            plant.conditions[j].update_weight = 1.0
    change_detection.add_drift_variance(plant.covariance, plant.theta, plant.conditions)


@kernel
def _update_model_error(plant: PlantFilter, work: Workspace) -> int:
    """Adapt the bias and the process noise to this step's corrections. Return the flags that describe them."""
    status = plant.status
    coordinates = plant.coordinates
    if status.step_count > status.last_alarm_step + CONFIG.settling_steps:
        process_noise.update_bias(coordinates, work.correction)
    status.relative_model_error = process_noise.compute_relative_model_error(
        status, coordinates, work.correction_variance
    )
    process_noise.adapt_process_noise(status, coordinates)
    events = 0
    if status.process_noise_level > CONFIG.significant_noise_level:
        events |= kalman.MODEL_ERROR
    if status.relative_model_error > CONFIG.large_model_error:
        events |= kalman.LARGE_MODEL_ERROR
    return events


@kernel
def _update_plant(plant: PlantFilter, work: Workspace, state_correction: Array, hypothesis: JumpHypothesis) -> int:
    """Run one filter step for one plant. Return its event flags."""
    status = plant.status
    n_x = len(state_correction)
    _begin_step(plant)
    # np.bool_ stops Numba from compiling the kernel once per literal.
    events, status.log_likelihood = kalman.compute_posterior(plant, plant.covariance, work, np.bool_(False))

    # Test the innovations. After an alarm or a suspected jump, the posterior has to be recomputed.
    change_age = measurement_noise.process_innovations(plant.channels, status.was_jump_suspected > 0)
    if status.was_jump_suspected and not change_age:
        status.false_jump_count += 1
    if change_age or status.process_noise_level:
        process_noise.update_resolutions(plant)
    if change_age:
        _handle_detected_change(plant, change_age)
        events, _ = kalman.compute_posterior(plant, plant.covariance, work, np.bool_(True))
        events |= kalman.COVARIANCE_RESET
    elif events & kalman.OUTLIER and status.false_jump_count < CONFIG.max_false_jump_count:
        jump_age = measurement_noise.get_suspected_jump_age(plant.channels)
        if jump_age:
            is_plausible = _evaluate_jump_hypothesis(plant, work, hypothesis, jump_age)
            events, _ = kalman.compute_posterior(plant, plant.covariance, work, np.bool_(False))
            if is_plausible:
                events |= kalman.JUMP_SUSPECTED
    status.was_jump_suspected = events & kalman.JUMP_SUSPECTED > 0

    # Apply the correction, and adapt to it.
    algebra.apply_partial_update(work.joint, work.correction, plant.covariance, plant.conditions)
    change_detection.update_condition_trends(
        plant.conditions, work.correction[n_x:], work.correction_variance[n_x:], change_age > 0
    )
    algebra.apply_bounded_correction(work.joint, work.correction, n_x, plant.theta, plant.conditions)
    process_noise.update_state_trends(plant.coordinates, work.correction, work.correction_variance)
    if status.process_noise_level:
        events |= _update_model_error(plant, work)
    if not kalman.store_posterior(work, plant.covariance, state_correction):
        events |= kalman.DIVERGED
    return events


@kernel
def update_batch(
    covariances: Array,
    thetas: Array,
    statuses: Array,
    channels: Array,
    coordinates: Array,
    conditions: Array,
    jacobians: Array,
    previous_jacobians: Array,
    measurement_jacobians: Array,
    process_stds: Array,
    residuals: Array,
    state_corrections: Array,
    hypotheses: Array,
    events: Array,
) -> int:
    """Run one filter step for each plant, in place. Return the union of the plants' event flags.

    The arguments are batches of ``PlantFilter``'s fields, followed by three outputs. ``process_stds`` may have a single
    row for all plants. Each of ``hypotheses`` is a covariance, with (δ, θ) as an additional last row.
    """
    size = channels.shape[1] + thetas.shape[1]
    n_x = state_corrections.shape[1]
    work = Workspace(np.empty((size, size)), np.empty(size), np.empty(size), np.empty(size))
    combined_events = 0
    for i in range(len(thetas)):
        plant = PlantFilter(
            covariances[i],
            thetas[i],
            statuses[i],
            channels[i],
            coordinates[i],
            conditions[i],
            jacobians[i],
            previous_jacobians[i],
            measurement_jacobians[i],
            process_stds[i % len(process_stds)],
            residuals[i],
        )
        hypothesis = JumpHypothesis(hypotheses[i, -1, :n_x], hypotheses[i, -1, n_x:], hypotheses[i, :-1])
        events[i] = _update_plant(plant, work, state_corrections[i], hypothesis)
        combined_events |= events[i]
    return combined_events
