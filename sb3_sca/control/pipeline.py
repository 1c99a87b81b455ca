"""The stages of the online loop before and after the policy. ``AdaptiveLoop`` and ``IdentifyCondition`` share them."""

import math

import numpy as np

from sb3_sca.control.mismatch_compensator import MismatchCompensator
from sb3_sca.control.tracking.references import ReferenceManager
from sb3_sca.estimation.estimator import ALL_ENVS, ParameterEstimator
from sb3_sca.estimation.validity_monitor import COVERAGE, RESIDUALS
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class ControlPipeline:
    """Turns measurements into a policy's input, and the policy's scaled actions into commands. Each step is

        pipeline.observe(measured)
        states, theta = pipeline.compute_control_state()
        commands = pipeline.compensate_action(policy(states, theta))

    :param protect: Whether to estimate the error of a plant's equations, and to compensate for it. A wrapped env's
        rejected estimate is moved towards θ₀ instead.
    """

    def __init__(self, model: Model, n_envs: int, references: ReferenceManager, *, protect: bool = True) -> None:
        self.model = model
        self.references = references
        self.estimator = ParameterEstimator(model, n_envs, protect=protect)
        mismatch = self.estimator.mismatch
        self._compensator = MismatchCompensator(model, mismatch) if mismatch else None
        self._replaces_rejected_estimates = protect and (model.state_is_exact or model.state_is_learned)
        self._commands = np.zeros((n_envs, model.n_action))  # the latest ones

    def start(self, measured: Array, env_indices: Array | slice = ALL_ENVS) -> None:
        """Begin an episode in those envs, from their first measurements."""
        self.estimator.start(measured, env_indices)
        self.references.reset_goal_velocity(env_indices)
        if self._compensator:
            self._compensator.reset(env_indices)

    def observe(
        self,
        measured: Array,
        signals: Array | None = None,
        shift: Array | None = None,
        applied: Array | None = None,
        known_theta: Array | None = None,
    ) -> None:
        """Update the estimate and check its validity. See ``ParameterEstimator.update`` for the arguments.

        :param applied: What was sent to the plant, if that wasn't the result of ``compensate_action``.
        :param known_theta: Bypasses identification.
        """
        self.references.update_goal_velocity(shift)
        commands = self._commands if applied is None else applied
        if known_theta is None:
            self.estimator.update(measured, commands, signals, shift)
        else:
            self.estimator.update_with_known_parameters(measured, commands, known_theta, shift)
            if self._compensator:
                self._compensator.reset(ALL_ENVS)

    def compute_control_state(
        self, env_indices: Array | slice = ALL_ENVS, fixed_theta: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the states and θ for a policy that regulates to an equilibrium.

        The states are predicted through the action delay. They are relative to the steady-state target under a model
        error, to a goal that moves at a constant velocity, and to the nominal trajectory along a path.

        :param env_indices: The envs whose nominal trajectory advances by a step.
        :param fixed_theta: Replaces θ̂ in planning that trajectory.
        """
        estimator = self.estimator
        references = self.references
        if compensator := self._get_active_compensator():
            states, theta = compensator.compute_control_state()
        else:
            states, theta = estimator.get_estimate()
            states = estimator.delay_line.predict_through_delay(states, theta)
            if self._replaces_rejected_estimates and estimator.monitor.combined_reasons:
                states, theta = self._replace_rejected_estimates(states, theta)
        if references.goal_velocity is not None:
            states, theta = self.model.to_moving_frame(states, theta, references.goal_velocity)
        if references.trajectory and references.trajectory.is_active:
            planning_theta = theta if fixed_theta is None else fixed_theta
            states = references.trajectory.compute_tracking_error(
                states, planning_theta, references.goals, estimator.action_latency, env_indices
            )
        return states, theta

    def compute_planning_state(self) -> tuple[Array, ...]:
        """Return (states, θ, disturbance) for MPC, which needs no offsets. Call ``compute_control_state`` first."""
        estimator = self.estimator
        if estimator.mismatch:
            estimator.mismatch.request_early_search()
        states, theta = estimator.get_estimate()
        disturbance = estimator.get_disturbance()
        states = estimator.delay_line.predict_through_delay(states, theta, disturbance)
        if compensator := self._get_active_compensator():
            return compensator.replace_faulty_rows(states, theta, disturbance)
        return states, theta, disturbance

    def compensate_action(self, actions: Array, bypass_mask: Array | None = None) -> Array:
        """Return the commands: add the feed-forward and the steady-state offset, and invert actuator faults.

        :param bypass_mask: (n_envs, 1), true for actions from MPC or a fallback, which need no feed-forward or offset.
        """
        commands = actions
        trajectory = self.references.trajectory
        if trajectory and trajectory.is_active:
            commands = self.model.project_action(actions + trajectory.feed_forward)
            if bypass_mask is not None:
                commands = np.where(bypass_mask, actions, commands)
        if compensator := self._get_active_compensator():
            commands = compensator.compensate_action(commands, bypass_mask)
        if not math.isfinite(np.vdot(commands, commands)):  # an extreme measurement can overflow a network
            commands = np.where(np.isfinite(commands), commands, self._commands)
        self._commands = commands
        return commands

    def get_compensated_mask(self) -> Array | None:
        """Return the envs, (n_envs, 1), whose finite actions ``compensate_action`` changes, or ``None`` for none."""
        if self.references.trajectory and self.references.trajectory.is_active:
            return np.ones((len(self._commands), 1), dtype=bool)
        compensator = self._get_active_compensator()
        return compensator.mismatch.active_mask[:, None] if compensator else None

    def get_unexplained_mask(self) -> Array | None:
        """Return the wrapped envs, (n_envs, 1), whose steps the model fails to predict, or ``None`` for none."""
        monitor = self.estimator.monitor
        if not (self._replaces_rejected_estimates and monitor.combined_reasons & RESIDUALS):
            return None
        return monitor.reasons[:, None] & RESIDUALS > 0

    def warm_up_kernels(self) -> None:
        """Run the kernels that only a fault would need. ``start`` must follow."""
        if self._compensator:
            actions = np.zeros_like(self._commands)
            self._compensator.mismatch.simulate_fault(actions)
            self._compensator.compute_control_state()
            self._compensator.compensate_action(actions, None)

    def _replace_rejected_estimates(self, states: Array, theta: Array) -> tuple[Array, Array]:
        """Move θ̂ into the fitted range. Where no condition explains the steps, return θ₀ and the unpredicted state."""
        reasons = self.estimator.monitor.reasons[:, None]
        nominal = self.model.space.nominal_theta
        theta = np.where(reasons & COVERAGE, theta.clip(np.minimum(nominal, -1.0), np.maximum(nominal, 1.0)), theta)
        is_unexplained = reasons & RESIDUALS
        return np.where(is_unexplained, self.estimator.filter.states, states), np.where(is_unexplained, nominal, theta)

    def _get_active_compensator(self) -> MismatchCompensator | None:
        return self._compensator if self._compensator and self._compensator.mismatch.is_active else None
