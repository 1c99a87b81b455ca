"""Compensate for the model errors that ``MismatchEstimator`` has found, in a policy's input and in its action."""

import numpy as np

from sb3_sca.control.steady_state_target import SteadyStateTargetCalculator
from sb3_sca.estimation.actuator_model import decode_actuator, decode_lag
from sb3_sca.estimation.mismatch_estimator import MismatchEstimator
from sb3_sca.models.compiled.kernels import project_action
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import interruptible, kernel

_MAX_LEAD_GAIN = 2.0  # the most by which lag compensation amplifies (desired level − level)


@interruptible
@kernel
def _compute_actuator_outputs(handle: Array, augmented_states: Array, theta: Array) -> tuple[Array, Array]:
    """Return the effective actions now, and the lag in steps, (n_envs, 1), that ``invert_actuators`` can't remove."""
    n_envs = len(augmented_states)
    n_action = handle[0].n_action
    effective_actions = np.empty((n_envs, n_action))
    remaining_lag = np.empty((n_envs, 1))
    for i in range(n_envs):
        for j in range(n_action):
            gain, offset = decode_actuator(theta[i], n_action, j)
            effective_actions[i, j] = gain * augmented_states[i, j] + offset
        remaining_lag[i, 0] = max(1 / (_MAX_LEAD_GAIN * decode_lag(theta[i]).mean_response) - 1, 0.0)
    return effective_actions, remaining_lag


@interruptible
@kernel
def invert_actuators(handle: Array, augmented_states: Array, theta: Array, desired_actions: Array) -> Array:
    """Return the commands whose effective actions are nearest to ``desired_actions``. θ is the augmented one."""
    n_envs, n_action = desired_actions.shape
    commands = np.empty_like(desired_actions)
    for i in range(n_envs):
        lead_gain = min(1 / decode_lag(theta[i]).mean_response, _MAX_LEAD_GAIN)
        for j in range(n_action):
            gain, offset = decode_actuator(theta[i], n_action, j)
            level = augmented_states[i, j]
            commands[i, j] = level + lead_gain * ((desired_actions[i, j] - offset) / gain - level)
        project_action(handle[0], commands[i])
    return commands


class MismatchCompensator:
    """Applies steady-state offsets, and inverts identified actuator faults. Used while ``mismatch.is_active``.

    In each step, ``compute_control_state`` comes before the other methods.
    """

    def __init__(self, model: Model, mismatch: MismatchEstimator) -> None:
        n_envs = len(mismatch.active_mask)
        self.mismatch = mismatch
        self._model = model
        self._targets = SteadyStateTargetCalculator(model, n_envs)
        self._action_offsets = np.zeros((n_envs, model.n_action))
        self._augmented_states = mismatch.actuators.filter.states  # predicted through the delay
        self._fault_estimate: tuple[Array, Array, Array] | None = None  # states, θ, disturbance; None without a fault

    def reset(self, env_indices: Array | slice) -> None:
        self._targets.reset(env_indices)

    def compute_control_state(self) -> tuple[Array, Array]:
        """Return the states at which the next command takes effect, relative to the steady-state target, and θ."""
        mismatch = self.mismatch
        states, theta, disturbance = mismatch.get_estimate()
        state_offsets, self._action_offsets = self._targets.compute_offsets(
            states, theta, disturbance, mismatch.active_mask
        )
        states = mismatch.delay_estimator.predict_through_delay(states, theta, disturbance)
        self._fault_estimate = None
        if mismatch.fault_mask.any():
            states = np.where(mismatch.fault_mask[:, None], self._predict_through_lag(theta, disturbance), states)
            self._fault_estimate = states, theta, disturbance
        return self._model.retract(states, -state_offsets), theta

    def replace_faulty_rows(self, *estimate: Array) -> tuple[Array, ...]:
        """Return the primary filter's (states, θ, disturbance), with the actuator filter's where that is selected."""
        if self._fault_estimate is None:
            return estimate
        fault_mask = self.mismatch.fault_mask[:, None]
        return tuple(np.where(fault_mask, *pair) for pair in zip(self._fault_estimate, estimate, strict=True))

    def compensate_action(self, actions: Array, bypass_mask: Array | None) -> Array:
        """Return the commands for ``actions``. The rows in ``bypass_mask`` get no steady-state offset."""
        actions = actions + (self._action_offsets if bypass_mask is None else self._action_offsets * ~bypass_mask)
        if self._fault_estimate is not None:
            theta = self.mismatch.actuators.filter.theta
            commands = invert_actuators(self._model.kernel_handle, self._augmented_states, theta, actions)
            actions = np.where(self.mismatch.fault_mask[:, None], commands, actions)
        return self._model.project_action(actions)

    def _predict_through_lag(self, theta: Array, disturbance: Array) -> Array:
        """Predict through the delay, then extrapolate over the uncompensated lag, which acts like more delay."""
        model = self._model
        actuators = self.mismatch.actuators
        self._augmented_states = actuators.predict_through_delay(self.mismatch.delay_estimator)
        states = self._augmented_states[:, model.n_action :].copy()
        actions, lag_steps = _compute_actuator_outputs(
            model.kernel_handle, self._augmented_states, actuators.filter.theta
        )
        change_per_step = model.difference(model.predict(states, actions, theta), states) + disturbance
        return model.retract(states, lag_steps * change_per_step)
