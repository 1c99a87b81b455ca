"""A plant augmented with imperfect actuators, which approximate faults and lags that no condition describes.

Each actuator's level follows its command with a first-order lag that all actuators share, and the plant receives the
effective action gain·level + offset. The augmented vectors are

    state = (levels, plant state)    δ = (plant δ, levels)    θ = (plant θ, gains, offsets, lag)
"""

from typing import NamedTuple

import numpy as np

from sb3_sca.config.conditions import Condition, ConditionSpace
from sb3_sca.models.compiled import kernels
from sb3_sca.models.compiled.compiler import DIFFERENCE, RETRACT, STEP
from sb3_sca.models.compiled.kernels import EPSILON
from sb3_sca.models.compiled.native import call
from sb3_sca.models.model import Dynamics, Linearization, Model
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import interruptible, kernel

_MAX_LAG = 10.0  # steps
ONE_STEP_LAG_THETA = 2 / _MAX_LAG - 1
_MAX_ERROR = 0.5  # of an offset, or of a gain from 1
_INITIAL_LEVEL_STD = 0.1


class Lag(NamedTuple):
    time_constant: float  # [steps]
    decay: float  # the fraction of (command − level) that remains after one step
    mean_response: float  # the fraction of it that the level has covered, averaged over that step


@kernel
def decode_lag(theta: Array) -> Lag:
    time_constant = _MAX_LAG / 2 * (1 + theta[-1])
    decay = np.exp(-1 / time_constant)
    return Lag(time_constant, decay, 1 - time_constant * (1 - decay))


@kernel
def decode_actuator(theta: Array, n_action: int, actuator_index: int) -> tuple[float, float]:
    """Return one actuator's gain and offset."""
    gain_index = len(theta) - 1 - 2 * n_action + actuator_index
    return 1 + _MAX_ERROR * theta[gain_index], _MAX_ERROR * theta[gain_index + n_action]


@interruptible
@kernel
def _retract(handle: Array, states: Array, deltas: Array) -> Array:
    plant = handle[0]
    n_action = plant.n_action
    result = np.empty_like(states)
    for i in range(len(states)):
        call(plant.entry, RETRACT, states[i, n_action:], deltas[i], plant.nominal[:], result[i, n_action:])
        for j in range(n_action):
            result[i, j] = states[i, j] + deltas[i, plant.n_tangent + j]
    return result


@interruptible
@kernel
def _compute_difference(handle: Array, states: Array, origins: Array) -> Array:
    plant = handle[0]
    n_action = plant.n_action
    deltas = np.empty((len(states), plant.n_tangent + n_action))
    for i in range(len(states)):
        call(plant.entry, DIFFERENCE, states[i, n_action:], origins[i, n_action:], plant.nominal[:], deltas[i])
        for j in range(n_action):
            deltas[i, plant.n_tangent + j] = states[i, j] - origins[i, j]
    return deltas


@interruptible
@kernel
def _linearize(handle: Array, states: Array, commands: Array, theta: Array) -> tuple[Array, Array, Array]:
    """Return the next states, the signals and the Jacobian, by the chain rule through the effective action."""
    plant = handle[0]
    n_envs, n_action = commands.shape
    n_tangent = plant.n_tangent
    plant_states = np.empty((n_envs, plant.n_state))
    effective_actions = np.empty((n_envs, n_action))
    for i in range(n_envs):
        for k in range(plant.n_state):
            plant_states[i, k] = states[i, n_action + k]
        for j in range(n_action):
            gain, offset = decode_actuator(theta[i], n_action, j)
            mean_level = states[i, j] + decode_lag(theta[i]).mean_response * (commands[i, j] - states[i, j])
            effective_actions[i, j] = gain * mean_level + offset
    next_plant_states, signals, plant_jacobian = kernels.linearize_within_kernel(
        handle, plant_states, effective_actions, theta
    )

    next_states = np.empty_like(states)
    jacobian = np.zeros((n_envs, n_tangent + n_action + plant.n_signals, n_tangent + n_action + theta.shape[1]))
    parameters = kernels.copy_nominal_parameters(plant)
    perturbed_state = np.empty(plant.n_state)
    delta = np.empty(n_tangent)
    gain_column = n_tangent + n_action + plant.n_conditions
    for i in range(n_envs):
        for k in range(plant.n_state):
            next_states[i, n_action + k] = next_plant_states[i, k]
        for row in range(plant_jacobian.shape[1]):
            augmented_row = row + n_action * (row >= n_tangent)
            for column in range(plant_jacobian.shape[2]):
                jacobian[i, augmented_row, column + n_action * (column >= n_tangent)] = plant_jacobian[i, row, column]
        kernels.set_conditions(plant, theta[i], parameters)
        time_constant, decay, response = decode_lag(theta[i])
        response_derivative = _MAX_LAG / 2 * (decay + decay / time_constant - 1)  # with respect to the lag's θ
        for j in range(n_action):
            gain, _ = decode_actuator(theta[i], n_action, j)
            level_error = commands[i, j] - states[i, j]
            effective_actions[i, j] += EPSILON
            call(plant.entry, STEP, plant_states[i], effective_actions[i], parameters, perturbed_state)
            effective_actions[i, j] -= EPSILON
            call(plant.entry, DIFFERENCE, perturbed_state, next_plant_states[i], parameters, delta)
            for k in range(n_tangent):
                sensitivity = delta[k] / EPSILON
                jacobian[i, k, n_tangent + j] = sensitivity * gain * (1 - response)
                jacobian[i, k, gain_column + j] = _MAX_ERROR * sensitivity * (states[i, j] + response * level_error)
                jacobian[i, k, gain_column + n_action + j] = _MAX_ERROR * sensitivity
                jacobian[i, k, -1] += sensitivity * gain * response_derivative * level_error
            next_states[i, j] = commands[i, j] - decay * level_error
            jacobian[i, n_tangent + j, n_tangent + j] = decay
            jacobian[i, n_tangent + j, -1] = -_MAX_LAG / 2 * decay / time_constant**2 * level_error
    return next_states, signals, jacobian


class ActuatorAugmentedDynamics(Dynamics):
    """The actuators' levels are additional hidden states, and their parameters are additional conditions."""

    def __init__(self, base: Model) -> None:
        self._base = base
        n_action = base.n_action
        errors = [Condition(f"actuator {index}", 0.0, -_MAX_ERROR, _MAX_ERROR) for index in range(2 * n_action)]
        self.space = ConditionSpace("", [*base.space.conditions, *errors, Condition("lag", 2.0, 0.0, _MAX_LAG)])
        self.space.theta_bounds[0, -1] = -0.999  # the time constant must stay positive
        self.n_tangent = base.n_tangent + n_action
        self.n_hidden = base.n_hidden + n_action
        self.n_reference = base.n_reference
        self.n_signals = base.n_signals
        self.n_outputs = base.n_outputs
        self.goal_indices = tuple(n_action + index for index in base.goal_indices)
        self.measured_indices = n_action + base.measured_indices
        self.equilibrium_state = np.pad(base.equilibrium_state, (n_action, 0))
        self.measurement_std = np.insert(base.measurement_std, base.n_tangent, [_INITIAL_LEVEL_STD] * n_action)
        self._error_std = np.insert(base.error_std, [base.n_tangent] * n_action, 0.0, axis=1)

    @property
    def kernel_handle(self) -> Array | None:  # type: ignore[override]
        return self._base.kernel_handle  # not stored, because it holds an address that differs in another process

    @property
    def start_covariance(self) -> Array:
        return np.diag(np.append(self._base.start_covariance.diagonal(), np.ones(self._base.n_action)))

    @property
    def is_driven(self) -> Array:
        return np.append(self._base.is_driven, np.zeros(self._base.n_action, dtype=bool))

    @property
    def parameter_sensitivities(self) -> Array:
        return np.pad(self._base.parameter_sensitivities, (0, 2 * self._base.n_action + 1))

    def _get_base_inputs(self, states: Array, theta: Array) -> tuple[Array, Array]:
        return states[:, self._base.n_action :].copy(), theta[:, : len(self._base.space)].copy()

    def compute_control_authority(self, states: Array, theta: Array) -> Array:
        authority = self._base.compute_control_authority(*self._get_base_inputs(states, theta))
        return np.hstack([authority, np.zeros((len(authority), self._base.n_action))])

    def predict_measurement(self, states: Array, theta: Array) -> tuple[Array, Array]:
        base = self._base
        outputs, jacobian = base.predict_measurement(*self._get_base_inputs(states, theta))
        zero_columns = [base.n_tangent] * base.n_action + [jacobian.shape[2]] * (2 * base.n_action + 1)
        return outputs, np.insert(jacobian, zero_columns, 0.0, axis=2)

    def retract(self, states: Array, deltas: Array) -> Array:
        return _retract(self.kernel_handle, states, deltas)

    def difference(self, states: Array, origins: Array) -> Array:
        return _compute_difference(self.kernel_handle, states, origins)

    def linearize(self, states: Array, actions: Array, theta: Array) -> Linearization:
        next_states, signals, jacobian = _linearize(self.kernel_handle, states, actions, theta)
        return Linearization(next_states, signals, jacobian, self._error_std)
