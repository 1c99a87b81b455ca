"""Two quadrotor controllers without MPC, and their tuning: SE(3) with integral action, and the same with INDI.

Both use the airframe's parameters including its aerodynamics, the whole path in advance, feedforward up to the snap,
and a lead compensator for the rotor lag. No controller here has an accelerometer, so INDI differentiates and filters
the measured velocities, and estimates the wind from the residual acceleration. The smoothing of the path is tuned too,
which lets both cut a zigzag's corners.
"""

from collections import namedtuple
from typing import NamedTuple

import numpy as np
from flight_simulation import (
    AIRFRAMES,
    DT,
    EXAMPLES,
    SETTLING_STEPS,
    STEPS,
    get_compiled_model,
    get_hover_state,
    sample_noise,
    sample_wind,
)
from numba import njit
from numba.extending import register_jitable
from scipy.ndimage import gaussian_filter1d

from sb3_sca.config.tasks import load_task
from sb3_sca.models.compiled.compiler import RETRACT, STEP
from sb3_sca.models.compiled.kernels import copy_nominal_parameters, set_conditions
from sb3_sca.models.compiled.native import call
from sb3_sca.plants.quadrotor.airframe import compute_aerodynamic_wrench, compute_rotor_wrench
from sb3_sca.plants.quadrotor.rigid_body import (
    add_vectors,
    compute_squared_norm,
    cross,
    get_vector3,
    to_body_frame,
    to_world_frame,
)

for _helper in (
    cross,
    to_body_frame,
    to_world_frame,
    get_vector3,
    add_vectors,
    compute_squared_norm,
    compute_rotor_wrench,
    compute_aerodynamic_wrench,
):
    register_jitable(_helper)
ZERO = (0.0, 0.0, 0.0)
AerodynamicParameters = namedtuple(
    "AerodynamicParameters", "max_thrust rotor_drag axial_drag translational_lift body_drag axial_body_drag"
)


class Gains(NamedTuple):
    position: float = 25.0  # [1/s²]
    velocity: float = 8.0  # [1/s]
    height: float = 40.0
    vertical_velocity: float = 10.0
    integral: float = 1.0  # [1/s], times the gain on position
    tilt: float = 200.0
    rate: float = 25.0
    heading: float = 30.0
    yaw_rate: float = 9.0
    attitude_integral: float = 0.3
    force_filter: float = 15.0  # [rad/s], INDI only
    moment_filter: float = 20.0  # [rad/s], INDI only
    rotor_time: float = 0.02  # [s] the rotor time constant after lead compensation
    drag: float = 1.0  # relative to the airframe's
    smoothing: float = 0.05  # [s]
    advance: float = 0.02  # [s] of the feedforward terms
    max_tilt_tangent: float = 1.5
    aerodynamic_force: float = 0.7  # the weight of the full aerodynamic model against linear drag, at most 1
    aerodynamic_moment: float = 0.7
    wind_filter: float = 1.0  # [rad/s], INDI only


def _load_vehicle_parameters(name):
    params = AIRFRAMES[name]
    max_thrust = params["k_eta"] * params["rotor_speed_max"] ** 2
    drag = 4 * params["k_d"] * get_hover_state(name)[18] * params["rotor_speed_max"]
    arms = abs(params["rotor_pos"]["r1"][0]), params["k_m"] / params["k_eta"]
    task_parameters = load_task(EXAMPLES / f"{name}.yml").parameters
    aerodynamics = AerodynamicParameters(*(task_parameters.get(field, 0.0) for field in AerodynamicParameters._fields))
    return (
        params["mass"],
        (params["Ixx"], params["Iyy"], params["Izz"]),
        max_thrust,
        arms,
        params["tau_m"],
        drag,
        aerodynamics,
    )


def _compute_feedforward(path, gains):
    """Return rows of position, velocity, acceleration, jerk and snap, and of heading, its rate and its acceleration."""
    padded = np.pad(path, ((200, 0), (0, 0)), "reflect", reflect_type="odd")
    sigma = max(gains.smoothing / DT, 0.1)
    smoothed = gaussian_filter1d(padded, sigma, axis=0, truncate=6)
    derivatives = [2 * smoothed - gaussian_filter1d(smoothed, sigma, axis=0, truncate=6)]  # Tukey's twicing
    for _ in range(4):
        derivatives.append(np.gradient(derivatives[-1], DT, axis=0))
    advance_steps, fraction = divmod(min(gains.advance / DT, 30.0), 1)
    for k in (3, 4):
        advanced = np.roll(derivatives[k], -int(advance_steps), 0)
        derivatives[k] = (1 - fraction) * advanced + fraction * np.roll(advanced, -1, 0)
    position_columns = [derivative[200:, :3] for derivative in derivatives]
    heading_columns = [derivative[200:, 3:] for derivative in derivatives[:3]]
    return np.hstack(position_columns + heading_columns)


@register_jitable
def _dot(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@register_jitable
def _store(memory, offset, vector):
    memory[offset], memory[offset + 1], memory[offset + 2] = vector


@register_jitable
def _subtract(a, b):
    return add_vectors(a, b, -1.0)


@register_jitable
def _scale(vector, factor):
    return add_vectors(ZERO, vector, factor)


@register_jitable
def _accumulate(memory, offset, vector, factor):
    _store(memory, offset, add_vectors(get_vector3(memory, offset), vector, factor))


@register_jitable
def _apply_low_pass(memory, offset, sample, rate):
    """Update two first-order filters in series, stored at ``offset``, and return the output of the second."""
    gain = 1 - np.exp(-rate * DT)
    _accumulate(memory, offset, _subtract(sample, get_vector3(memory, offset)), gain)
    _accumulate(memory, offset + 3, _subtract(get_vector3(memory, offset), get_vector3(memory, offset + 3)), gain)
    return get_vector3(memory, offset + 3)


# Offsets into the controller's state, `memory`. Its last entry is 0 before the first step.
_SPEEDS = 0  # estimated rotor speeds
_PREVIOUS = 4  # linear and angular velocity at the previous step
_EXPECTED = 10  # predicted linear and angular acceleration
_FORCE = 16  # INDI's low-pass filters
_MOMENT = 22
_INTEGRAL = 28  # of the position and attitude errors
_WIND = 34
_MEMORY_SIZE = 38
_SIGNS = np.array([[-1.0, 1, 1], [-1, -1, -1], [1, -1, 1], [1, 1, -1]])  # each rotor's roll, pitch and yaw


@njit(cache=True, error_model="numpy")
def _compute_action(y, path, gains, vehicle, indi, memory, action):
    mass, inertia, max_thrust, arms, lag, drag, aerodynamics = vehicle
    velocity = get_vector3(y, 3)
    omega = get_vector3(y, 15)
    down = (y[8], y[11], y[14])

    # INDI: the disturbances are the filtered differences between measured and predicted accelerations.
    force_disturbance = ZERO
    moment_disturbance = ZERO
    if indi and memory[-1]:
        measured_acceleration = _scale(_subtract(velocity, get_vector3(memory, _PREVIOUS)), 1 / DT)
        residual = _subtract(measured_acceleration, get_vector3(memory, _EXPECTED))
        force_disturbance = _apply_low_pass(memory, _FORCE, residual, gains.force_filter)
        measured_acceleration = _scale(_subtract(omega, get_vector3(memory, _PREVIOUS + 3)), 1 / DT)
        residual = _subtract(measured_acceleration, get_vector3(memory, _EXPECTED + 3))
        moment_disturbance = _apply_low_pass(memory, _MOMENT, residual, gains.moment_filter)
        _accumulate(
            memory, _WIND, (force_disturbance[0], force_disturbance[1], 0.0), gains.wind_filter * DT * mass / drag
        )

    # The aerodynamic model.
    model_weight = min(gains.aerodynamic_force, 1.0)
    thrusts = max_thrust * memory[_SPEEDS : _SPEEDS + 4] ** 2
    wrench = compute_aerodynamic_wrench(
        y, _subtract(get_vector3(memory, _WIND), velocity), thrusts, arms[0], arms[0], aerodynamics
    )
    aerodynamic_moment = _scale(get_vector3(wrench, 3), min(gains.aerodynamic_moment, 1.0))
    aerodynamic_acceleration = _scale(get_vector3(wrench, 0), model_weight / mass)
    aerodynamic_acceleration = add_vectors(
        aerodynamic_acceleration, get_vector3(memory, _WIND), (1 - model_weight) * drag / mass
    )

    # The position loop gives the thrust's direction.
    error = _subtract(get_vector3(path, 0), get_vector3(y, 0))
    velocity_error = _subtract(get_vector3(path, 3), velocity)
    _accumulate(memory, _INTEGRAL, error, gains.integral * DT)
    error = add_vectors(error, get_vector3(memory, _INTEGRAL), 1.0)
    drag_rate = gains.drag * drag / mass
    feedback = (
        gains.position * error[0] + gains.velocity * velocity_error[0],
        gains.position * error[1] + gains.velocity * velocity_error[1],
        gains.height * error[2] + gains.vertical_velocity * velocity_error[2],
    )
    desired_acceleration = add_vectors(feedback, get_vector3(path, 6), 1.0)
    desired_acceleration = add_vectors(desired_acceleration, get_vector3(path, 3), (1 - model_weight) * drag_rate)
    desired_acceleration = _subtract(_subtract(desired_acceleration, force_disturbance), aerodynamic_acceleration)
    lift = max(9.81 - desired_acceleration[2], 3.0)
    tilt_scale = min(
        1.0, gains.max_tilt_tangent * lift / (np.hypot(desired_acceleration[0], desired_acceleration[1]) + 1e-9)
    )
    specific_thrust = (-tilt_scale * desired_acceleration[0], -tilt_scale * desired_acceleration[1], lift)
    thrust_norm = np.sqrt(_dot(specific_thrust, specific_thrust))
    axis = _scale(specific_thrust, 1 / thrust_norm)

    # The attitude loop, with separate gains for tilt and heading.
    tilt = cross((0.0, 0.0, 1.0), to_body_frame(y, axis))
    heading_error = (path[15] - np.arctan2(y[9], y[6]) + np.pi) % (2 * np.pi) - np.pi
    jerk = add_vectors(get_vector3(path, 9), get_vector3(path, 6), drag_rate)
    snap = add_vectors(get_vector3(path, 12), get_vector3(path, 9), drag_rate)
    feedforward_rate = to_body_frame(y, _scale(cross(jerk, axis), 1 / thrust_norm))
    feedforward_acceleration = to_body_frame(y, _scale(cross(snap, axis), 1 / thrust_norm))
    yaw_rate = (path[16] * (y[6] ** 2 + y[9] ** 2) - omega[1] * y[13]) / max(y[14], 0.3)
    angles = (tilt[0], tilt[1], heading_error)
    _accumulate(memory, _INTEGRAL + 3, angles, gains.attitude_integral * DT)
    angles = add_vectors(angles, get_vector3(memory, _INTEGRAL + 3), 1.0)
    angular_acceleration = (
        gains.tilt * angles[0]
        + gains.rate * (feedforward_rate[0] - omega[0])
        + feedforward_acceleration[0]
        + omega[2] * feedforward_rate[1]
        - moment_disturbance[0],
        gains.tilt * angles[1]
        + gains.rate * (feedforward_rate[1] - omega[1])
        + feedforward_acceleration[1]
        - omega[2] * feedforward_rate[0]
        - moment_disturbance[1],
        gains.heading * angles[2] + gains.yaw_rate * (yaw_rate - omega[2]) + path[17] - moment_disturbance[2],
    )
    gyroscopic = cross(omega, (inertia[0] * omega[0], inertia[1] * omega[1], inertia[2] * omega[2]))
    gyroscopic = _subtract(gyroscopic, aerodynamic_moment)
    torque = add_vectors(
        (
            inertia[0] * angular_acceleration[0],
            inertia[1] * angular_acceleration[1],
            inertia[2] * angular_acceleration[2],
        ),
        gyroscopic,
        1.0,
    )

    # Thrust allocation, in which tilt has priority over heading.
    mean_thrust = min(mass * lift / max(down[2], 0.3) / 4, 0.95 * max_thrust)
    yaw_margin = 0.7 * min(mean_thrust, max_thrust - mean_thrust)
    thrust_offsets = (
        torque[0] / (4 * arms[0]),
        torque[1] / (4 * arms[0]),
        min(max(torque[2] / (4 * arms[1]), -yaw_margin), yaw_margin),
    )

    # Lead compensation of the rotor lag, and the accelerations that the commands will produce.
    decay = np.exp(-DT / lag)
    thrust = 0.0
    produced_moment = ZERO
    lead = max((1 - np.exp(-DT / gains.rotor_time)) / (1 - decay), 1.0)
    for i in range(4):
        speed = memory[_SPEEDS + i]
        target = np.sqrt(max(mean_thrust + _dot(thrust_offsets, get_vector3(_SIGNS[i], 0)), 0.0) / max_thrust)
        command = min(max(speed + lead * (target - speed), 0.0), 1.0)
        action[i] = 2 * command - 1
        memory[_SPEEDS + i] = command + (speed - command) * decay
        rotor_thrust = max_thrust * (command + (speed - command) * (1 - decay) * lag / DT) ** 2
        thrust = thrust + rotor_thrust
        produced_moment = add_vectors(produced_moment, get_vector3(_SIGNS[i], 0), rotor_thrust)
    produced_moment = add_vectors(
        (arms[0] * produced_moment[0], arms[0] * produced_moment[1], arms[1] * produced_moment[2]), gyroscopic, -1.0
    )
    axis_rate = add_vectors(_scale((y[6], y[9], y[12]), omega[1]), (y[7], y[10], y[13]), -omega[0])
    midpoint_axis = add_vectors(down, axis_rate, DT / 2)
    expected = add_vectors(add_vectors((0.0, 0.0, 9.81), midpoint_axis, -thrust / mass), aerodynamic_acceleration, 1.0)
    _store(memory, _EXPECTED, add_vectors(expected, velocity, (model_weight - 1) * drag_rate))
    _store(
        memory,
        _EXPECTED + 3,
        (produced_moment[0] / inertia[0], produced_moment[1] / inertia[1], produced_moment[2] / inertia[2]),
    )
    _store(memory, _PREVIOUS, velocity)
    _store(memory, _PREVIOUS + 3, omega)
    memory[-1] = 1.0


def _allocate_memory(name):
    return np.r_[get_hover_state(name)[18:], np.zeros(_MEMORY_SIZE - 4)]


def make_policy(name, path, gains, indi):
    feedforward = _compute_feedforward(path, gains)
    vehicle = _load_vehicle_parameters(name)
    memory = _allocate_memory(name)

    def act(measurement, k):
        action = np.empty(4)
        _compute_action(measurement, feedforward[k], gains, vehicle, indi, memory, action)
        return action

    return act


@njit(cache=True, error_model="numpy")
def _compute_tuning_loss(handle, wind, state, noise, path, feedforward, gains, vehicle, indi, memory):
    """Return the position RMSE on the compiled model, plus 10% per degree of RMS heading error above 2°."""
    plant = handle[0]
    measurement = state.copy()
    action = np.empty(4)
    position_error_sum = 0.0
    heading_error_sum = 0.0
    p = copy_nominal_parameters(plant)
    set_conditions(plant, wind, p)
    for k in range(len(noise)):
        error = add_vectors(get_vector3(state, 0), get_vector3(path[k], 0), -1.0)
        if not _dot(error, error) < 9:
            return 10.0 + len(noise) - k
        if k >= SETTLING_STEPS:
            position_error_sum += _dot(error, error)
            heading_error_sum += ((path[k, 3] - np.arctan2(state[9], state[6]) + np.pi) % (2 * np.pi) - np.pi) ** 2
        call(plant.entry, RETRACT, state, noise[k], p, measurement)
        _compute_action(measurement, feedforward[k], gains, vehicle, indi, memory, action)
        call(plant.entry, STEP, state, action, p, state)
    n = len(noise) - SETTLING_STEPS
    return np.sqrt(position_error_sum / n) * (1 + 0.1 * max(np.degrees(np.sqrt(heading_error_sum / n)) - 2, 0.0))


def tune_gains(name, paths, indi, generations=50, population=24):
    """The cross-entropy method on the logarithms of the gains, over ``paths``, a mapping from seeds to paths."""
    rng = np.random.default_rng(0)
    vehicle = _load_vehicle_parameters(name)
    handle = get_compiled_model(name).kernel_handle
    cases = [(sample_wind(seed)[:2].copy(), sample_noise(seed, STEPS), path) for seed, path in paths.items()]

    def compute_loss(log_gains):
        gains = Gains(*np.exp(log_gains).tolist())
        if gains.smoothing > 0.3:
            return np.inf
        scores = []
        for wind, noise, path in cases:
            feedforward = _compute_feedforward(path, gains)
            memory = _allocate_memory(name)
            scores.append(
                _compute_tuning_loss(
                    handle, wind, get_hover_state(name), noise, path, feedforward, gains, vehicle, indi, memory
                )
            )
        return np.log(scores).mean()

    mean = np.log(Gains())
    std = np.full(len(Gains()), 0.6)
    best = (np.inf, None)
    for _ in range(generations):
        candidates = mean + std * rng.standard_normal((population, len(mean)))
        losses = np.array([compute_loss(candidate) for candidate in candidates])
        elite = candidates[losses.argsort()[: population // 4]]
        best = min(best, (losses.min(), elite[0]), key=lambda loss_and_gains: loss_and_gains[0])
        std = 0.7 * std + 0.3 * np.sqrt(((elite - mean) ** 2).mean(axis=0))
        mean = elite.mean(axis=0)
    return Gains(*np.exp(best[1]).tolist()), float(np.exp(best[0]))
