"""The measurement residual, which the EKF and the windowed solver both minimize."""

import numpy as np

from sb3_sca.models.model import Dynamics, Linearization
from sb3_sca.utils.arrays import Array


def compute_residuals(model: Dynamics, predicted: Linearization, measured: Array, signals: Array | None) -> Array:
    """Return measured minus predicted, (n, n_tangent + n_signals), with NaN where there is no information.

    ``signals`` holds the observed cost, then each constraint's activity: its depth in the penalty band, or zero. A
    constraint that is inactive in both the measurement and the prediction gives no information about its limit.
    """
    state_residual = model.difference(measured, predicted.state)
    if not model.n_signals:
        return state_residual
    if signals is None:
        signals = np.full_like(predicted.signals, np.nan)
    signal_residual = signals - predicted.signals
    is_inactive = (signals[:, 1:] <= 0) & (predicted.signals[:, 1:] <= 0)
    signal_residual[:, 1:][is_inactive] = np.nan
    return np.hstack([state_residual, signal_residual])


def compute_output_residuals(
    model: Dynamics, predicted: Linearization, theta: Array, measured: Array, signals: Array | None
) -> tuple[Array, Array]:
    """Return the residuals with y − h(x; θ) appended, and the Jacobian of the measurement map h in (δ, θ)."""
    measured_states, measured_outputs = model.split_measurement(measured)
    predicted_outputs, measurement_jacobian = model.predict_measurement(predicted.state, theta)
    residuals = compute_residuals(model, predicted, measured_states, signals)
    return np.hstack([residuals, measured_outputs - predicted_outputs]), measurement_jacobian
