"""The EKF's prediction and measurement update for one plant, and the event flags that all estimators report."""

from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.ekf import algebra, measurement_noise
from sb3_sca.estimation.ekf.records import PlantFilter, Workspace
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel

COVARIANCE_RESET = 1  # a change of the plant was detected, and θ's covariance was inflated
MISSING = 2  # an expected sample is NaN
DIVERGED = 4  # the filter has diverged, and restarts from the measurement
OUTLIER = 8  # a sample was rejected
MODEL_ERROR = 16  # the estimated process noise is significant
LARGE_MODEL_ERROR = 32  # the current model error is large relative to the control authority
JUMP_SUSPECTED = 64  # a jump of θ would explain the rejected samples, and this step's action assumes one
EXACT_PREDICTION = 128  # a wrapped env's simulator has reproduced the step at θ̂
PROJECTED = 256  # a wrapped env's θ̂ has passed its bounds, and was projected onto them


class UpdateConfig(NamedTuple):
    max_likelihood_z: float = 5.0  # limits the effect of an outlier on the log-likelihood
    divergence_z: float = 1e5  # no change of θ explains a larger accepted innovation


CONFIG = UpdateConfig()


@kernel
def compute_prior_variance(theta: float) -> float:
    """Return the mean squared distance from ``theta`` to a condition drawn uniformly from [−1, 1]."""
    return 1 / 3 + min(theta**2, 1.0)


@kernel
def _add_process_noise(plant: PlantFilter, joint: Array) -> None:
    """Add the estimated Q, and the variance of unknown initial actions and of coordinates that had no sample yet."""
    for i in range(len(plant.coordinates)):
        joint[i, i] += plant.coordinates[i].process_variance
        if plant.status.step_count <= plant.status.action_delay:
            joint[i, i] += plant.coordinates[i].control_authority ** 2 / 3  # an action that is uniform in [−1, 1]
        if not plant.channels[i].has_sample and np.isfinite(plant.residual[i]):
            joint[i, i] += plant.residual[i] ** 2


@kernel
def _inflate_state_variance(plant: PlantFilter, joint: Array) -> None:
    """Accept persistent outliers, and add enough state variance for the estimate to follow them."""
    n_x = len(plant.coordinates)
    first_output = len(plant.channels) - len(plant.measurement_jacobian)
    for k in range(len(plant.channels)):
        if not measurement_noise.has_persistent_outliers(plant.channels[k]):
            continue
        measurement_noise.accept_outliers(plant.channels[k])
        if k < n_x:
            joint[k, k] += plant.residual[k] ** 2
            continue
        gradient = plant.measurement_jacobian[k - first_output]
        squared_norm = 1e-300
        for i in range(n_x):
            squared_norm += gradient[i] ** 2
        for i in range(n_x):  # the minimum-norm change of δ that explains the residual
            joint[i, i] += (plant.residual[k] * gradient[i] / squared_norm) ** 2


@kernel
def _apply_measurements(plant: PlantFilter, work: Workspace) -> tuple[int, float]:
    """Apply every sample except the outliers. Return the event flags and the samples' log-likelihood."""
    events = 0
    log_likelihood = 0.0
    has_any_sample = False
    work.correction[:] = 0.0
    for k in range(len(plant.channels)):
        channel = plant.channels[k]
        if not np.isfinite(plant.residual[k]):
            channel.z = np.nan
            if channel.has_sample and channel.is_expected:
                events |= MISSING
            continue
        has_any_sample = True
        index = algebra.get_joint_index(k, len(plant.coordinates), len(plant.covariance))
        innovation_variance = max(work.joint[index, index], 0.0) + channel.variance
        innovation_std = np.sqrt(innovation_variance)
        channel.z = (plant.residual[k] - work.correction[index]) / innovation_std
        channel.noise_fraction = channel.variance / innovation_variance
        log_likelihood -= min(channel.z**2, CONFIG.max_likelihood_z**2) / 2 + np.log(innovation_std)
        if measurement_noise.is_outlier(channel):
            events |= OUTLIER
            continue
        if abs(channel.z) > CONFIG.divergence_z:
            events |= DIVERGED
        algebra.apply_scalar_measurement(work.joint, work.correction, index, channel.z, innovation_std, work.column)
    if not has_any_sample:
        events |= MISSING
    return events, log_likelihood


@kernel
def compute_posterior(plant: PlantFilter, covariance: Array, work: Workspace, after_alarm: bool) -> tuple[int, float]:
    """Predict from ``covariance`` and apply the measurements, into ``work``. Return the flags and the log-likelihood.

    The estimate is unchanged until ``store_posterior``, so a step can be repeated under another hypothesis.
    """
    algebra.predict_covariance(covariance, plant.jacobian, plant.process_std, len(plant.coordinates), work.joint)
    _add_process_noise(plant, work.joint)
    if after_alarm:
        _inflate_state_variance(plant, work.joint)
    algebra.append_output_covariance(work.joint, plant.measurement_jacobian)
    for i in range(len(covariance)):
        work.correction_variance[i] = work.joint[i, i]
    events, log_likelihood = _apply_measurements(plant, work)
    for i in range(len(covariance)):
        work.correction_variance[i] -= work.joint[i, i]
    return events, log_likelihood


@kernel
def store_posterior(work: Workspace, covariance: Array, state_correction: Array) -> bool:
    """Copy the posterior out of ``work``. Return whether it is finite."""
    algebra.copy_leading_block(work.joint, covariance)
    for i in range(len(state_correction)):
        state_correction[i] = work.correction[i]
    total = 0.0
    for i in range(len(covariance)):
        total += work.correction[i] + work.joint[i, i]
    return np.isfinite(total)
