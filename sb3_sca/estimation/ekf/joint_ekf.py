"""An extended Kalman filter on the state and θ together, which also estimates the sensor noise and the model error."""

import copy

import numpy as np

from sb3_sca.estimation.ekf import kalman, records
from sb3_sca.estimation.ekf.residuals import compute_output_residuals, compute_residuals
from sb3_sca.estimation.ekf.step import update_batch
from sb3_sca.estimation.parameter_filter import ParameterFilter
from sb3_sca.models.initial_state import estimate_initial_state
from sb3_sca.models.model import Dynamics
from sb3_sca.utils.arrays import Array

_BATCHED_ATTRIBUTES = (
    *("states", "theta", "covariance", "events", "statuses", "channels", "coordinates", "conditions"),
    *("_previous_jacobian", "_empty_measurement_jacobian", "_state_corrections", "_hypotheses"),
)
_AUTHORITY_UPDATE_INTERVAL = 16  # steps


def _make_initial_records(
    model: Dynamics, random_walk_std: float, prior_variance_scale: Array | float
) -> tuple[Array, Array, Array, Array]:
    """Return one plant's status, channels, coordinates and conditions at the start of an episode."""
    n_x = model.n_tangent
    has_equations = model.kernel_handle is not None

    status = np.zeros((), records.STATUS)
    status["has_equations"] = has_equations
    status["action_delay"] = model.action_delay

    channels = np.zeros(len(model.measurement_std), records.CHANNEL)
    channels["declared_variance"] = channels["variance"] = model.measurement_std**2
    channels["difference_variance"] = 1.0
    channels["is_sensor"] = 1.0
    channels["is_sensor"][n_x : n_x + model.n_signals] = 0.0
    channels["is_expected"] = 1.0
    channels["is_expected"][n_x - model.n_hidden : n_x + model.n_signals] = 0.0
    channels["has_sample"] = channels["is_expected"]

    coordinates = np.zeros(n_x, records.COORDINATE)
    coordinates["start_variance"] = coordinates["resolution"] = model.start_covariance.diagonal()

    conditions = np.zeros(len(model.space), records.CONDITION)
    conditions["low"], conditions["high"] = model.space.theta_bounds
    conditions["random_walk_variance"] = random_walk_std**2
    conditions["prior_variance_scale"] = prior_variance_scale

    if has_equations:
        coordinates["is_driven"] = model.is_driven
        coordinates["control_authority"] = model.compute_control_authority(
            model.equilibrium_state[None], model.space.nominal_theta[None]
        )
        conditions["typical_sensitivity"] = model.parameter_sensitivities
    return status, channels, coordinates, conditions


class JointEKF(ParameterFilter):
    """Estimates the state and θ of ``n`` plants from their measurements and actions.

    ``events`` holds each plant's ``kalman`` flags for the latest update, and ``combined_events`` their union.
    ``statuses``, ``channels``, ``coordinates`` and ``conditions`` hold each plant's ``records``.

    :param random_walk_std: The minimum process noise of each coordinate of θ, per step.
    :param prior_variance_scale: The fraction of the prior variance that each coordinate of θ has at the start of an
        episode and after a jump.
    """

    def __init__(
        self, model: Dynamics, n: int, random_walk_std: float = 1e-5, prior_variance_scale: Array | float = 1.0
    ) -> None:
        self.model = model
        n_x = model.n_tangent
        size = n_x + len(model.space)
        self._initial_records = _make_initial_records(model, random_walk_std, prior_variance_scale)
        self.statuses, self.channels, self.coordinates, self.conditions = (
            np.repeat(record[None], n, axis=0) for record in self._initial_records
        )
        prior = prior_variance_scale * np.array(
            [kalman.compute_prior_variance(theta) for theta in model.space.nominal_theta]
        )
        self._initial_covariance = np.diag(np.append(model.measurement_std[:n_x] ** 2, prior))
        self.states = np.tile(model.equilibrium_state, (n, 1))
        self.theta = np.tile(model.space.nominal_theta, (n, 1))
        self.covariance = np.tile(self._initial_covariance, (n, 1, 1))
        self.events = np.zeros(n, dtype=np.int64)
        self.combined_events = 0
        self._state_corrections = np.zeros((n, n_x))
        self._hypotheses = np.zeros((n, size + 1, size))  # the jump hypothesis: a covariance, then the row (δ, θ)
        self._previous_jacobian = np.zeros((n, n_x + model.n_signals, size))
        self._empty_measurement_jacobian = np.empty((n, 0, size))
        self._is_unmeasured = np.zeros(n, dtype=bool)  # no channel has had a sample in this episode
        self._is_any_unmeasured = False

    def get_disturbance(self) -> Array:
        return self.coordinates["bias"]

    @property
    def noise_std(self) -> Array:
        """The estimated measurement noise, (n, n_channels)."""
        return np.sqrt(self.channels["variance"])

    def start(self, indices: Array | slice, measured: Array) -> None:
        """Restart the plants at ``indices`` from their ``measured`` states and the prior of θ."""
        model = self.model
        n_x = model.n_tangent
        self.theta[indices] = model.space.nominal_theta
        self.covariance[indices] = self._initial_covariance
        self._previous_jacobian[indices] = 0.0
        batches = self.statuses, self.channels, self.coordinates, self.conditions
        for batch, initial_record in zip(batches, self._initial_records, strict=True):
            batch[indices] = initial_record
        if model.is_full_state(measured):
            self.states[indices] = measured
            self._is_unmeasured[indices] = False
        else:
            states, state_covariance, has_sample = estimate_initial_state(model, measured)
            self.states[indices] = states
            self.covariance[indices, :n_x, :n_x] = state_covariance
            self.channels["has_sample"][indices] *= np.insert(has_sample, [n_x] * model.n_signals, False, axis=1)
            self._is_unmeasured[indices] = ~has_sample.any(axis=1)
        self._is_any_unmeasured = bool(self._is_unmeasured.any())
        self.events[indices] = self._is_unmeasured[indices] * kalman.MISSING

    def update(self, actions: Array, measured: Array, signals: Array | None = None) -> None:
        """Predict with the scaled ``actions``, and correct with what was ``measured`` after them (NaN if missing)."""
        if self.combined_events & kalman.JUMP_SUSPECTED:
            self._update_after_suspected_jump(actions, measured, signals)
        else:
            self._run_step(actions, measured, signals)
        if self.combined_events & kalman.MODEL_ERROR:
            self._update_control_authority()
        if self.combined_events & kalman.DIVERGED or self._is_any_unmeasured:
            indices = np.flatnonzero(self._is_unmeasured | self._has_event(kalman.DIVERGED))
            self.start(indices, measured[indices])

    def get_control_estimate(self) -> tuple[Array, Array]:
        """Return the states and θ for the controller: the jump hypothesis where a jump is suspected."""
        if not self.combined_events & kalman.JUMP_SUSPECTED:
            return self.states, self.theta
        is_suspected = self._has_event(kalman.JUMP_SUSPECTED)[:, None]
        corrections, theta = np.split(self._hypotheses[:, -1], [self.model.n_tangent], axis=1)
        states = self.model.retract(self.states, corrections - self._state_corrections)
        return np.where(is_suspected, states, self.states), np.where(is_suspected, theta, self.theta)

    def set_estimate(self, index: int, theta: Array, theta_std: Array) -> None:
        """Replace one plant's estimate of θ by an uncorrelated one."""
        n_x = self.model.n_tangent
        self.events[index] &= ~kalman.JUMP_SUSPECTED
        self.theta[index] = theta
        self.covariance[index, n_x:] = 0.0
        self.covariance[index, :, n_x:] = 0.0
        self.covariance[index, n_x:, n_x:] = np.diag(theta_std**2)

    def _has_event(self, flag: int) -> Array:
        return self.events & flag > 0

    def _run_step(self, actions: Array, measured: Array, signals: Array | None) -> None:
        model = self.model
        predicted = model.linearize(self.states, actions, self.theta)
        if model.n_outputs:
            residuals, measurement_jacobian = compute_output_residuals(model, predicted, self.theta, measured, signals)
        else:
            residuals = compute_residuals(model, predicted, measured, signals)
            measurement_jacobian = self._empty_measurement_jacobian
        self.combined_events = update_batch(
            self.covariance,
            self.theta,
            self.statuses,
            self.channels,
            self.coordinates,
            self.conditions,
            predicted.jacobian,
            self._previous_jacobian,
            measurement_jacobian,
            predicted.error_std,
            residuals,
            self._state_corrections,
            self._hypotheses,
            self.events,
        )
        self.states = model.retract(predicted.state, self._state_corrections)
        self._previous_jacobian = predicted.jacobian
        if model.n_reference:  # references are exact, so they bypass the filter
            reference = np.s_[:, -model.n_reference :]
            np.copyto(self.states[reference], measured[reference], where=np.isfinite(measured[reference]))

    def _update_after_suspected_jump(self, actions: Array, measured: Array, signals: Array | None) -> None:
        """Run the step without the jump. Where an alarm confirms the jump, repeat the step from the jump hypothesis."""
        was_suspected = self._has_event(kalman.JUMP_SUSPECTED)
        covariance = self._hypotheses[:, :-1].copy()
        states, theta = self.get_control_estimate()
        self._run_step(actions, measured, signals)
        indices = np.flatnonzero(was_suspected & self._has_event(kalman.COVARIANCE_RESET))
        if not len(indices):
            return
        branch = copy.copy(self)
        for name in _BATCHED_ATTRIBUTES:
            setattr(branch, name, getattr(self, name)[indices])
        branch.states = states[indices]
        branch.theta = theta[indices]
        branch.covariance = covariance[indices]
        branch.statuses["step_count"] -= 1
        branch.statuses["was_jump_suspected"] = 0.0
        branch.channels["previous_z"] = 0.0
        branch._run_step(actions[indices], measured[indices], None if signals is None else signals[indices])
        branch.events |= kalman.COVARIANCE_RESET
        for name in _BATCHED_ATTRIBUTES:
            getattr(self, name)[indices] = getattr(branch, name)
        self.combined_events |= branch.combined_events

    def _update_control_authority(self) -> None:
        """The model error is measured relative to the control authority, which depends on θ."""
        is_due = self.statuses["step_count"] % _AUTHORITY_UPDATE_INTERVAL == 0
        indices = np.flatnonzero(is_due & self._has_event(kalman.MODEL_ERROR))
        if len(indices):
            self.coordinates["control_authority"][indices] = self.model.compute_control_authority(
                self.states[indices], self.theta[indices]
            )
