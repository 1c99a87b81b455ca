"""The quadrotor's reference governor: makes any path feasible, and computes its feed-forward attitude and rates."""

from typing import NamedTuple

import numpy as np

from sb3_sca.plants.quadrotor import rigid_body, tracking_problem
from sb3_sca.plants.quadrotor.rigid_body import GRAVITY
from sb3_sca.utils.arrays import Array, Vector
from sb3_sca.utils.compiling import kernel

_CAPTURE_DISTANCE = 0.35  # [m]; a nearer path is tracked directly, and one twice as far only by an approach trajectory
_VELOCITY_TIME_CONSTANT = 0.25  # [s] of an approach trajectory
_MIN_LIFT = 0.3 * GRAVITY  # [m/s²] of the feed-forward thrust
# A stiffness above the maximum is realized by scaling the task's cost down instead, so that the critic, the heading and
# the limits keep their relative weight.
_MAX_STIFFNESS = 1000.0
_MIN_STIFFNESS = 15.0
_SATURATION_DISTANCE = 2.6  # [m]; stiffness·distance² is bounded by its square
_MAX_HEADING_ERROR = 0.2  # [rad] between the vehicle and the first governed heading
_MAX_HEADING_CORRECTION = 2.0  # [rad/s]
_HEADING_FADE_DISTANCE = 0.1  # [m] from the path, at which the heading's weight is halved
_MIN_HEADING_SCALE = 0.03

_get_vector3 = kernel(rigid_body.get_vector3)
_add = kernel(rigid_body.add_vectors)
_subtract = kernel(rigid_body.subtract_vectors)
_scale = kernel(rigid_body.scale_vector)
_cross = kernel(rigid_body.cross)


class DragModel(NamedTuple):
    wind: Vector  # [m/s]
    coefficient: float  # per unit of mass [1/s]


class FlightEnvelope(NamedTuple):
    dt: float  # [s]
    agility: float  # in (0, 1]: the tightest of the speed, tilt and body-rate limits, relative to an unlimited flight
    max_speed: float  # [m/s]
    max_acceleration: float  # [m/s²]
    approach_speed: float  # [m/s]; zero disables approach trajectories
    horizontal_braking: float  # [m/s²]
    vertical_braking: float  # [m/s²]
    max_turn_rate: float  # [rad/s] of the heading, and of the tilt during an approach
    yaw_acceleration: float  # [rad/s²]
    stiffness: float
    throttle_exponent: float  # rotor speed is proportional to this power of thrust


@kernel
def _compute_norm(vector: Vector) -> float:
    return np.sqrt(vector[0] ** 2 + vector[1] ** 2 + vector[2] ** 2)


@kernel
def _clip_norm(vector: Vector, max_norm: float) -> Vector:
    return _scale(vector, max_norm / max(_compute_norm(vector), max_norm))


@kernel
def _set_vector3(array: Array, index: int, vector: Vector) -> None:
    array[index], array[index + 1], array[index + 2] = vector


@kernel
def _compute_displacement(start: Array, end: Array) -> Vector:
    return _subtract(_get_vector3(end, 0), _get_vector3(start, 0))


@kernel
def _differentiate_path(operator: Array, k: int, path: Array) -> Vector:
    """Return a smoothed derivative of the path's positions at step ``k``."""
    derivative = (0.0, 0.0, 0.0)
    for i in range(len(path)):
        derivative = _add(derivative, _compute_displacement(path[0], path[i]), operator[k, i])
    return derivative


@kernel
def _limit_slew_rate(path: Array, max_step: float) -> tuple[Array, float]:
    """Limit the path's steps to ``max_step``, and remove its jumps. Also return the largest deviation from ``path``."""
    limited = path.copy()
    backlog = (0.0, 0.0, 0.0)
    max_deviation = 0.0
    for k in range(1, len(path)):
        backlog = _add(backlog, _compute_displacement(path[k - 1], path[k]), 1.0)
        step = _clip_norm(backlog, max_step)
        backlog = _subtract(backlog, step) if _compute_norm(backlog) < _CAPTURE_DISTANCE else (0.0, 0.0, 0.0)
        _set_vector3(limited[k], 0, _add(_get_vector3(limited[k - 1], 0), step, 1.0))
        max_deviation = max(max_deviation, _compute_norm(_compute_displacement(limited[k], path[k])))
    return limited, max_deviation


@kernel
def _compute_braking(direction: Vector, envelope: FlightEnvelope) -> float:
    """Return the deceleration along ``direction``. With little spare thrust, it is still large horizontally."""
    vertical = direction[2] ** 2 / max(_compute_norm(direction) ** 2, 1e-18)
    return 1 / np.sqrt((1 - vertical) / envelope.horizontal_braking**2 + vertical / envelope.vertical_braking**2)


@kernel
def _compute_closing_speed(distance: float, braking: float, lag: float) -> float:
    """Return the speed from which ``braking`` stops within ``distance``, after a delay of ``lag`` / ``braking``."""
    return np.sqrt(2 * braking * distance + lag**2) - lag


@kernel
def _plan_approach(
    path: Array, limited_path: Array, state: Array, drag: DragModel, operators: Array, envelope: FlightEnvelope
) -> Array:
    """Return a jerk-limited trajectory from ``state`` that moves with ``limited_path`` and converges to ``path``."""
    approach = limited_path.copy()
    position = _get_vector3(state, 0)
    velocity = _get_vector3(state, 3)
    thrust = _scale((state[8], state[11], 0.0), -GRAVITY / max(state[14], 0.5))  # horizontal, per unit of mass
    acceleration = _add(thrust, (drag.wind[0] - velocity[0], drag.wind[1] - velocity[1], 0.0), drag.coefficient)
    max_jerk = GRAVITY * envelope.max_turn_rate
    time_constant = max(_VELOCITY_TIME_CONSTANT, 2 * envelope.horizontal_braking / max_jerk)
    for k in range(len(path)):
        _set_vector3(approach[k], 0, position)
        error = _subtract(_get_vector3(path[k], 0), position)
        distance = _compute_norm(error)
        braking = _compute_braking(error, envelope)
        speed = min(_compute_closing_speed(distance, braking, 1.5 * time_constant * braking), envelope.approach_speed)
        target_velocity = _add(_differentiate_path(operators[0], k, limited_path), error, speed / max(distance, 1e-9))
        command = _scale(_subtract(_clip_norm(target_velocity, envelope.max_speed), velocity), 1 / time_constant)
        command = _clip_norm(command, 1.3 * _compute_braking(command, envelope))
        command = _add(command, _differentiate_path(operators[1], k, limited_path), 1.0)
        command = _clip_norm(command, envelope.max_acceleration)
        acceleration = _add(acceleration, _clip_norm(_subtract(command, acceleration), max_jerk * envelope.dt), 1.0)
        max_speed = max(envelope.max_speed, _compute_norm(velocity))
        velocity = _clip_norm(_add(velocity, acceleration, envelope.dt), max_speed)
        position = _add(position, velocity, envelope.dt)
    return approach


@kernel
def _govern_headings(path: Array, state: Array, default_heading: float, envelope: FlightEnvelope) -> Array:
    """Return headings that start near the vehicle's, and converge to the path's at a bounded rate."""
    has_heading = path.shape[1] > 3
    heading = np.arctan2(state[9], state[6])
    error = ((path[0, 3] if has_heading else default_heading) - heading + np.pi) % (2 * np.pi) - np.pi
    max_error = min(_MAX_HEADING_ERROR, _VELOCITY_TIME_CONSTANT**2 * envelope.yaw_acceleration / 2)
    max_step = envelope.max_turn_rate * envelope.dt
    lag = _VELOCITY_TIME_CONSTANT * envelope.yaw_acceleration
    headings = np.empty(len(path))
    headings[0] = heading + min(max(error, -max_error), max_error)
    backlog = heading + error - headings[0]
    for k in range(1, len(path)):
        closing_speed = _compute_closing_speed(abs(backlog), envelope.yaw_acceleration, lag)
        max_correction = min(_MAX_HEADING_CORRECTION, closing_speed) * envelope.dt
        path_step = path[k, 3] - path[k - 1, 3] if has_heading else 0.0
        step = min(max(path_step + min(max(backlog, -max_correction), max_correction), -max_step), max_step)
        headings[k] = headings[k - 1] + step
        backlog = backlog + path_step - step
    return headings


@kernel
def _set_rotation(array: Array, index: int, source: Vector, target: Vector) -> None:
    """Write the shortest rotation from the unit vector ``source`` to ``target``, row-major (Rodrigues' formula)."""
    axis = _cross(source, target)
    cos = source[0] * target[0] + source[1] * target[1] + source[2] * target[2]
    for i, row in enumerate(((cos, -axis[2], axis[1]), (axis[2], cos, -axis[0]), (-axis[1], axis[0], cos))):
        _set_vector3(array, index + 3 * i, _add(row, axis, axis[i] / (1 + cos)))


@kernel
def _saturate_stiffness(stiffness: float, distance: float, agility: float) -> float:
    saturated = stiffness / (1 + stiffness * (distance / (_SATURATION_DISTANCE * agility)) ** 2)
    return max(saturated, min(_MIN_STIFFNESS, stiffness))


@kernel
def compute_reference_offsets(
    path: Array,
    state: Array,
    default_heading: float,
    drag: DragModel,
    operators: Array,
    envelope: FlightEnvelope,
    offsets: Array,
) -> None:
    """Govern ``path``, whose rows are (x, y, z) or (x, y, z, heading), and fill ``offsets``, (horizon + 1, n_state).

    :param operators: (3, n, n): maps n positions to smoothed velocities, accelerations and jerks.
    """
    governed, distance = _limit_slew_rate(path, envelope.max_speed * envelope.dt)
    distance = max(distance, _compute_norm(_compute_displacement(state, path[0])))
    capture_distance = _CAPTURE_DISTANCE * np.sqrt(envelope.agility)
    if distance > capture_distance and envelope.approach_speed > 0:
        approach = _plan_approach(path, governed, state, drag, operators, envelope)
        blend = min(distance / capture_distance - 1, 1.0)
        for k in range(len(path)):
            for j in range(3):
                governed[k, j] = (1 - blend) * governed[k, j] + blend * approach[k, j]
    headings = _govern_headings(path, state, default_heading, envelope)
    stiffness = _saturate_stiffness(min(envelope.stiffness, _MAX_STIFFNESS), distance, envelope.agility)
    task_cost_scale = (1 + stiffness) / (1 + _saturate_stiffness(envelope.stiffness, distance, envelope.agility))
    heading_scale = max(1 / (1 + (distance / _HEADING_FADE_DISTANCE) ** 2), _MIN_HEADING_SCALE)
    hover_load = _add((0.0, 0.0, GRAVITY), drag.wind, drag.coefficient)  # a load is minus the thrust per unit of mass
    hover_norm = _compute_norm(hover_load)
    for k in range(len(offsets)):
        # Differential flatness: the thrust direction follows from the acceleration, and its rate from the jerk.
        velocity = _differentiate_path(operators[0], k, governed)
        acceleration = _differentiate_path(operators[1], k, governed)
        jerk = _add(_differentiate_path(operators[2], k, governed), acceleration, drag.coefficient)
        load = _add(hover_load, velocity, -drag.coefficient)
        load = _subtract(load, _clip_norm(acceleration, envelope.max_acceleration))
        load = (load[0], load[1], max(load[2], _MIN_LIFT))
        load_norm = _compute_norm(load)
        down = _scale(load, 1 / load_norm)
        yaw_rate = 0.0
        for i in range(len(path)):
            yaw_rate += operators[0, k, i] * (headings[i] - headings[0])
        omega = _add(_cross(jerk, _scale(down, 1 / load_norm)), down, yaw_rate)

        _set_vector3(offsets[k], 0, _scale(_get_vector3(governed[k], 0), -1.0))
        _set_vector3(offsets[k], 3, _scale(velocity, -1.0))
        r = offsets[k][-tracking_problem.REFERENCE_SIZE :]
        _set_vector3(r, tracking_problem.VELOCITY, velocity)
        _set_vector3(r, tracking_problem.ANGULAR_VELOCITY, _clip_norm(omega, 1.4 * envelope.max_turn_rate))
        _set_rotation(r, tracking_problem.ROTATION, down, _scale(hover_load, 1 / hover_norm))
        r[tracking_problem.HEADING] = np.cos(headings[k])
        r[tracking_problem.HEADING + 1] = np.sin(headings[k])
        r[tracking_problem.STIFFNESS] = stiffness
        r[tracking_problem.THROTTLE_RATIO] = (hover_norm / load_norm) ** envelope.throttle_exponent
        r[tracking_problem.YAW_SCALE] = 1 / envelope.yaw_acceleration**2
        r[tracking_problem.HEADING_SCALE] = heading_scale
        r[tracking_problem.TASK_COST_SCALE] = task_cost_scale
