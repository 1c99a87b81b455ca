"""Classical controllers for electric drives, as stateful action selectors with gains scheduled on η̂."""

import numpy as np

from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.arrays import Array


class CurrentPI:
    """Field-oriented PI current control of a PMSM, with decoupling and back-calculation anti-windup.

    :param gains: The bandwidth [1/step], and the integral gain relative to that of internal model control.
    """

    INITIAL_GAINS = (0.6, 1.0)

    def __init__(self, model: PlantModel, gains: Array) -> None:
        self._model = model
        self._bandwidth, self._integral_gain = gains
        self._integral: Array | float = 0.0

    def __call__(self, states: Array, theta: Array, last_actions: Array | None) -> Array:
        model = self._model
        p = model.parameters(model.space.decode(theta))
        resistance = p.resistance[:, None]
        max_voltage = p.voltage[:, None]
        i_d, i_q, omega = states[:, :3].T
        current_error = states[:, 3:] - states[:, :2]

        omega_electrical = p.pole_pairs * omega
        decoupling = np.column_stack([-omega_electrical * p.l_q * i_q, omega_electrical * (p.l_d * i_d + p.flux)])
        proportional_gain = self._bandwidth / model.plant.dt * np.column_stack([p.l_d, p.l_q])
        desired_voltage = proportional_gain * current_error + self._integral + decoupling + resistance * states[:, :2]
        action = model.project_action(desired_voltage / max_voltage)

        realizable_error = current_error + (action * max_voltage - desired_voltage) / proportional_gain
        self._integral = self._integral + self._integral_gain * self._bandwidth * resistance * realizable_error
        return action


class CascadedServo:
    """Cascaded position, PI speed and current loops of a DC motor, with load and back-EMF feedforward.

    :param gains: The three loops' bandwidths [1/step], the speed integrator's corner frequency relative to the speed
        bandwidth, and the fraction of the available torque that the braking curve assumes.
    """

    INITIAL_GAINS = (0.08, 0.25, 0.7, 0.02, 0.7)

    def __init__(self, model: PlantModel, gains: Array) -> None:
        self._model = model
        self._gains = gains
        self._integral: Array | float = 0.0

    def __call__(self, states: Array, theta: Array, last_actions: Array | None) -> Array:
        model = self._model
        dt = model.plant.dt
        p = model.parameters(model.space.decode(theta))
        position, speed, current, target = states.T
        position_gain, speed_gain, current_gain = self._gains[:3] / dt
        corner_ratio, braking_fraction = self._gains[3:]
        max_current = 0.98 * p.current_limit

        # Position loop: the speed reference is linear near the target, and the braking curve √(2·a·d) far from it.
        distance = target - position
        braking_torque = np.maximum(p.flux * max_current + np.sign(distance) * p.load_torque, 1e-9)
        deceleration = braking_fraction * braking_torque / p.inertia
        knee_speed = deceleration / position_gain
        speed_reference = np.sign(distance) * (
            np.sqrt(knee_speed**2 + 2 * deceleration * np.abs(distance)) - knee_speed
        )

        # Speed loop: the integrator stops while the current reference saturates.
        speed_error = speed_reference - speed
        torque = p.inertia * speed_gain * (speed_error + self._integral) + p.load_torque + p.friction * speed
        current_reference = np.clip(torque / p.flux, -max_current, max_current)
        unsaturated = current_reference == torque / p.flux
        self._integral = self._integral + unsaturated * corner_ratio * speed_gain * dt * speed_error

        voltage = p.inductance * current_gain * (current_reference - current) + p.resistance * current + p.flux * speed
        return model.project_action((voltage / p.voltage)[:, None])
