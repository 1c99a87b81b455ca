"""Online identification: the filter, its validity monitor, the action delay and the model's error."""

import numpy as np

from sb3_sca.estimation.ekf.joint_ekf import JointEKF
from sb3_sca.estimation.envs.delay import EnvDelayEstimator
from sb3_sca.estimation.envs.env_filter import EnvFilter
from sb3_sca.estimation.latent_state_estimator import LatentStateEstimator
from sb3_sca.estimation.mismatch_estimator import MismatchEstimator
from sb3_sca.estimation.parameter_filter import ParameterFilter
from sb3_sca.estimation.validity_monitor import ValidityMonitor
from sb3_sca.estimation.variable_delay import VariableDelayLine
from sb3_sca.models.delay import DelayLine
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

ALL_ENVS = slice(None)
_KNOWN_THETA_STD = 0.02  # of a θ that the user gave, when identification resumes from it


class ParameterEstimator:
    """Estimates the state and θ of ``n_envs`` envs. It never chooses or changes an action.

    ``measured`` holds rows from ``Model.from_observations``, or full states, with NaN for hidden and missing entries.
    Actions are scaled to [−1, 1].

    :param protect: Whether to also estimate the error of a plant's equations. See ``MismatchEstimator``.
    """

    filter: ParameterFilter
    monitor: ValidityMonitor
    mismatch: MismatchEstimator | None = None
    applied: Array
    """The actions that took effect in the step before the latest measurement."""

    def __init__(self, model: Model, n_envs: int, *, protect: bool = True) -> None:
        self.model = model
        self.delay_line = DelayLine(model, n_envs)
        if model.state_is_learned:
            self.filter = LatentStateEstimator(model, n_envs)
        elif model.state_is_exact:
            self.filter = EnvFilter(model, n_envs)
            self.delay_line = EnvDelayEstimator(self.filter)
        else:
            self.filter = JointEKF(model, n_envs)
            if protect and model.kernel_handle is not None:
                self.mismatch = MismatchEstimator(model, self.filter)
                self.delay_line = self.mismatch.delay_estimator
        self.monitor = ValidityMonitor(self.filter)
        self.applied = np.zeros((n_envs, model.n_action))
        self._is_theta_known = False
        self._is_filter_bypassed = False  # θ is known, and the states are the raw measurements

    def start(self, measured: Array, env_indices: Array | slice = ALL_ENVS) -> None:
        """Begin an episode in those envs, from their first measurements."""
        self.filter.start(env_indices, measured)
        self.monitor.reset(env_indices)
        self.delay_line.clear(env_indices, self.filter.states[env_indices])
        if self.mismatch:
            self.mismatch.reset(env_indices)
        self._is_theta_known = False
        self._is_filter_bypassed = False

    def update(self, measured: Array, applied: Array, signals: Array | None = None, shift: Array | None = None) -> None:
        """Update the estimate with one step's measurements, and check its validity.

        :param applied: The commands that were sent before these measurements. They take effect after any delay.
        :param signals: The observed cost and constraint activity, if they identify a condition.
        :param shift: The goal's displacement, (n_envs, n_goal). ``measured`` is relative to the new goal.
        """
        self._begin_step(applied, shift)
        if self._is_theta_known:
            self._resume_filtering(self.filter.theta.clip(*self.model.space.theta_bounds))
        if isinstance(self.delay_line, EnvDelayEstimator):
            self.delay_line.update_filter(self.applied, measured)
        else:
            self.filter.update(self.applied, measured, signals)
        self.monitor.check_residuals()
        if self.mismatch:
            self.mismatch.update(self.applied, measured, signals, shift, self.monitor)

    def update_with_known_parameters(
        self, measured: Array, applied: Array, theta: Array, shift: Array | None = None
    ) -> None:
        """Like ``update``, with θ known. A full measurement is used unfiltered, and the filter fills any gaps."""
        self._begin_step(applied, shift)
        model = self.model
        theta = theta.copy()
        if model.is_full_state(measured):
            self.filter.states = measured.copy()
            self.filter.events[:] = 0
            self._is_filter_bypassed = True
        else:
            self._resume_filtering(theta)
            self.filter.update(self.applied, measured)
            if not model.n_outputs and not model.state_is_learned:
                is_measured = np.isfinite(measured)
                is_complete = is_measured[:, model.measured_indices].all(axis=1, keepdims=True)
                np.copyto(self.filter.states, measured, where=is_measured & is_complete)
        self.set_parameters(theta)

    def set_parameters(self, theta: Array) -> None:
        """Replace the estimate by a known θ."""
        self.filter.theta[:] = theta
        self._is_theta_known = True
        if not self._is_filter_bypassed:
            self.filter.recompute_states()
        if self.mismatch:
            self.mismatch.reset(ALL_ENVS)
        self.monitor.check_known_parameters(theta)

    def get_estimate(self) -> tuple[Array, Array]:
        """Return the states and θ to act on, at the time of the latest measurement."""
        if self._is_theta_known:
            return self.filter.states, self.filter.theta
        return self.filter.get_control_estimate()

    def get_disturbance(self) -> Array:
        """Return the estimated additive model error per step, (n_envs, n_tangent). It is zero while θ is known."""
        return self.filter.get_disturbance() * (not self._is_theta_known)

    @property
    def action_latency(self) -> Array:
        """Each env's delay in steps: the task's ``action_delay`` plus any that was identified."""
        if isinstance(self.delay_line, VariableDelayLine):
            return self.model.action_delay + self.delay_line.extra_delays
        return np.full(len(self.applied), self.model.action_delay)

    def _begin_step(self, commands: Array, shift: Array | None) -> None:
        self.applied = self.delay_line.push(commands)
        if shift is not None:
            self.filter.states[:, self.model.goal_indices] -= shift

    def _resume_filtering(self, theta: Array) -> None:
        """Continue from a given θ. If it was wrong, the filter detects that as a jump."""
        if self._is_filter_bypassed:
            self.filter.start(ALL_ENVS, self.filter.states)
        for env_index, env_theta in enumerate(theta):
            self.filter.set_estimate(env_index, env_theta, np.full(len(env_theta), _KNOWN_THETA_STD))
        self._is_theta_known = False
        self._is_filter_bypassed = False
