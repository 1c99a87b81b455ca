"""Estimate effects that a plant's equations omit: an additive disturbance, actuator faults and an action delay."""

from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.actuator_faults import ActuatorFaultEstimator
from sb3_sca.estimation.delay_estimator import DelayEstimator
from sb3_sca.estimation.ekf import kalman
from sb3_sca.estimation.ekf.joint_ekf import JointEKF
from sb3_sca.estimation.validity_monitor import REJECTED, ValidityMonitor
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class MismatchConfig(NamedTuple):
    max_alarm_count: float = 2.5  # of the primary filter's decaying count; above it, the filter has failed
    early_search_steps: int = 24  # at the start of an episode under MPC
    select_log_ratio: float = 5.0  # the log-likelihood ratio above which the actuator filter is selected
    deselect_log_ratio: float = -10.0


CONFIG = MismatchConfig()


class MismatchEstimator:
    """Does nothing until the ``primary`` filter reports a model error. Then it runs the actuator filter beside it.

    While the primary filter fails, this searches for a delay, and selects the actuator filter if that predicts better.
    ``MismatchCompensator`` acts on the results.
    """

    def __init__(self, model: Model, primary: JointEKF) -> None:
        n_envs = len(primary.theta)
        self._primary = primary
        self.actuators = ActuatorFaultEstimator(model, n_envs)
        self.delay_estimator = DelayEstimator(model, n_envs)
        self.active_mask = np.zeros(n_envs, dtype=bool)
        """The envs with a known model error, in which the actuator filter runs."""
        self.is_active = False
        """Whether there is any such env."""
        self.fault_mask = np.zeros(n_envs, dtype=bool)
        """The active envs in which the actuator filter is selected."""
        self._is_early_search_requested = False

    def reset(self, env_indices: Array | slice) -> None:
        self.delay_estimator.discard_samples(env_indices)
        if self.is_active:
            self.active_mask[env_indices] = False
            self.fault_mask[env_indices] = False
            self.is_active = bool(self.active_mask.any())

    def request_early_search(self) -> None:
        """Search for a delay in the next update if the episode is young or the model has any error.

        MPC is sensitive to delay, so it can't wait for the filter to fail: early on, θ's variance masks a delay.
        """
        self._is_early_search_requested = True

    def update(
        self, applied: Array, measured: Array, signals: Array | None, shift: Array | None, monitor: ValidityMonitor
    ) -> None:
        """Process the step that the primary filter and ``monitor`` have just processed."""
        primary = self._primary
        self.delay_estimator.record_sample(measured, signals, shift)
        if self._is_early_search_requested:
            self._is_early_search_requested = False
            is_early = primary.statuses["step_count"] <= CONFIG.early_search_steps
            self._search_delays(is_early | (primary.events & kalman.MODEL_ERROR > 0), monitor)
        if self.is_active:
            self.actuators.update(applied, measured, signals, shift, primary)
        elif not primary.combined_events & kalman.MODEL_ERROR:
            return

        is_failing = self._detect_primary_failure(monitor)
        self._search_delays(is_failing, monitor)
        self.fault_mask = self.active_mask & is_failing & self._is_actuator_filter_better()
        monitor.reject_estimates(self.fault_mask)

        active_mask = (primary.events & kalman.MODEL_ERROR > 0) | self.fault_mask
        activated_indices = np.flatnonzero(active_mask & ~self.active_mask)
        if len(activated_indices):
            self.actuators.initialize_from(primary, activated_indices, applied)
        self.active_mask = active_mask
        self.is_active = bool(active_mask.any())

    def get_estimate(self) -> tuple[Array, Array, Array]:
        """Return the states, θ and disturbance of each env's selected filter. Inactive envs have no disturbance."""
        states, theta = self._primary.get_control_estimate()
        disturbance = self._primary.get_disturbance() * self.active_mask[:, None]
        if self.fault_mask.any():
            fault_mask = self.fault_mask[:, None]
            fault_states, fault_theta, fault_disturbance = self.actuators.get_plant_estimate()
            states = np.where(fault_mask, fault_states, states)
            theta = np.where(fault_mask, fault_theta, theta)
            disturbance = np.where(fault_mask, fault_disturbance, disturbance)
        return states, theta, disturbance

    def simulate_fault(self, actions: Array) -> None:
        """Select the actuator filter in every env, so that a warm-up runs its kernels. ``reset`` must follow."""
        primary = self._primary
        self.actuators.initialize_from(primary, np.arange(len(actions)), actions)
        self.actuators.update(actions, primary.states, None, None, primary)
        self.active_mask[:] = True
        self.fault_mask[:] = True
        self.is_active = True

    def _detect_primary_failure(self, monitor: ValidityMonitor) -> Array:
        primary = self._primary
        return (
            (primary.events & kalman.LARGE_MODEL_ERROR > 0)
            | (primary.statuses["alarm_count"] > CONFIG.max_alarm_count)
            | (monitor.reasons & REJECTED > 0)
            | self.actuators.is_lagging()  # a compensated lag causes few residuals near an equilibrium
        )

    def _is_actuator_filter_better(self) -> Array:
        """Test the likelihood ratio with hysteresis. While the model error is large, any advantage suffices."""
        select_threshold = np.where(self._primary.events & kalman.LARGE_MODEL_ERROR, 0.0, CONFIG.select_log_ratio)
        threshold = np.where(self.fault_mask, CONFIG.deselect_log_ratio, select_threshold)
        return self.actuators.log_likelihood_ratio > threshold

    def _search_delays(self, env_mask: Array, monitor: ValidityMonitor) -> None:
        if not env_mask.any():
            return
        if changed_indices := self.delay_estimator.search_delays(env_mask, self._primary):
            self.active_mask[changed_indices] = False  # the actuator filter had attributed the delay to the actuators
            monitor.reset(np.array(changed_indices))
