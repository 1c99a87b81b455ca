"""Estimate the state and its covariance from an episode's first measurement, which may be partial."""

import numpy as np

from sb3_sca.models.model import Dynamics
from sb3_sca.utils.arrays import Array

_ITERATION_COUNT = 6  # for a measurement map, which may be nonlinear
_THETA_PRECISION = 3  # 1 / variance of a θ that is uniform on [−1, 1]


def estimate_initial_state(model: Dynamics, measured: Array) -> tuple[Array, Array, Array]:
    """Condition the distribution of initial states on ``measured``, with an iterated EKF update.

    Hidden states are inferred through their correlations in ``model.start_covariance``.

    :return: The states, their covariances (n, n_tangent, n_tangent), and a mask (n, n_tangent + n_outputs) of the
        coordinates and outputs that were measured.
    """
    n = len(measured)
    n_x = model.n_tangent
    theta = model.tile_nominal_theta(n)
    prior_mean = np.tile(model.equilibrium_state, (n, 1))
    prior_covariance = model.start_covariance
    noise_variance = np.delete(model.measurement_std, np.s_[n_x : n_x + model.n_signals]) ** 2
    identity = np.broadcast_to(np.eye(n_x), (n, n_x, n_x))

    measured_states, measured_outputs = model.split_measurement(measured)
    measured_states = np.where(np.isfinite(measured_states), measured_states, np.nan)
    measured_deltas = model.difference(measured_states, prior_mean)
    # Treat a rotation matrix with any NaN entry as unmeasured: the NaN propagates through δ to all of its entries.
    is_state_measured = np.isfinite(measured_states) & np.isfinite(model.retract(prior_mean, 0 * measured_deltas))

    states = prior_mean
    delta = np.zeros((n, n_x, 1))
    for _ in range(_ITERATION_COUNT if model.n_outputs else 1):
        outputs, output_jacobian = model.predict_measurement(states, theta)
        output_innovation = measured_outputs - outputs + (output_jacobian[:, :, :n_x] @ delta)[:, :, 0]
        innovation = np.hstack([measured_deltas, output_innovation])
        valid_mask = np.isfinite(innovation) & np.isfinite(np.hstack([measured_deltas, output_jacobian.sum(axis=2)]))
        output_jacobian = np.nan_to_num(output_jacobian)
        jacobian = np.concatenate([identity, output_jacobian[:, :, :n_x]], axis=1) * valid_mask[:, :, None]

        # θ is still unknown, so its effect on y counts as measurement noise.
        theta_variance = (output_jacobian[:, :, n_x:] ** 2).sum(axis=2) / _THETA_PRECISION
        variance = noise_variance + np.pad(theta_variance, ((0, 0), (n_x, 0)))
        noise_covariance = variance[:, None] * np.eye(len(noise_variance))
        cross_covariance = jacobian @ prior_covariance
        innovation_covariance = cross_covariance @ jacobian.transpose(0, 2, 1) + noise_covariance
        gain = np.linalg.solve(innovation_covariance, cross_covariance).transpose(0, 2, 1)
        delta = gain @ np.where(valid_mask, innovation, 0.0)[:, :, None]
        states = model.retract(prior_mean, np.ascontiguousarray(delta[:, :, 0]))

    covariance = prior_covariance - gain @ cross_covariance
    covariance = (covariance + covariance.transpose(0, 2, 1)) / 2
    return np.where(is_state_measured, measured_states, states), covariance, valid_mask
