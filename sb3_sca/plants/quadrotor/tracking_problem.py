"""The optimal control problem of a quadrotor that follows a path.

In a frame that moves along the path, rotated so that the path's thrust direction is that of hover, tracking is
hovering. So the task's cost and the stored critic apply to the state in that frame. The cost gets further terms for
the position error, the heading atan2(R₂₁, R₁₁), the control effort and the task's limits.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from sb3_sca.config.plant import Parameter, Plant
from sb3_sca.plants.quadrotor.rigid_body import (
    add_vectors,
    compute_squared_norm,
    get_vector3,
    subtract_vectors,
    to_body_frame,
    to_world_frame,
)
from sb3_sca.utils.arrays import Array, Vector

# Indices into the reference r, which the governor computes for every step of the horizon.
VELOCITY = 0  # the path's velocity (3)
ANGULAR_VELOCITY = 3  # the path's angular velocity, in the world frame (3)
ROTATION = 6  # from the path's thrust direction to hover's (9); at R's index, so that ``to_world_frame`` applies it
HEADING = 15  # its cosine and sine (2)
STIFFNESS = 17  # the added weight on the position error, relative to ``position_weight``
THROTTLE_RATIO = 18  # the rotor speed at hover divided by that on the path
YAW_SCALE = 19  # 1 / (available yaw acceleration)²
HEADING_SCALE = 20  # the factor on the heading's cost
TASK_COST_SCALE = 21  # the factor on the task's cost
REFERENCE_SIZE = 22

TRACKING_PARAMETERS = ("idle_fraction", "min_tilt_cosine", "max_speed", "max_body_rate", "barrier_weight")

_HEADING_WEIGHT = 6.0  # per rad², relative to ``position_weight``
# The critic ignores the heading, so it must settle within the horizon. These two are multiplied by r[YAW_SCALE].
_YAW_ANGLE_WEIGHT = 15.0
_YAW_RATE_WEIGHT = 2.4
_EFFORT_WEIGHT = 20.0  # relative to the task's; smoother rotor commands cost little accuracy and tolerate latency
_ZERO = (0.0, 0.0, 0.0)


def _to_hover_frame(x: Array, r: Array) -> Vector:
    """Return the rigid body's state in the frame where the path is a hover. Position and velocity are relative."""
    b1 = to_world_frame(r, (x[6], x[9], x[12]))
    b2 = to_world_frame(r, (x[7], x[10], x[13]))
    b3 = to_world_frame(r, (x[8], x[11], x[14]))
    attitude = (b1[0], b2[0], b3[0], b1[1], b2[1], b3[1], b1[2], b2[2], b3[2])
    omega = subtract_vectors(get_vector3(x, 15), to_body_frame(x, get_vector3(r, ANGULAR_VELOCITY)))
    return to_world_frame(r, get_vector3(x, 0)) + to_world_frame(r, get_vector3(x, 3)) + attitude + omega


def _to_hover_frame_with_rotors(x: Array, r: Array) -> Vector:
    ratio = r[THROTTLE_RATIO]
    return _to_hover_frame(x, r) + (ratio * x[18], ratio * x[19], ratio * x[20], ratio * x[21])


def _scale_throttle(u: Vector, ratio: float) -> Vector:
    return ratio * (u[0] + 1) - 1, ratio * (u[1] + 1) - 1, ratio * (u[2] + 1) - 1, ratio * (u[3] + 1) - 1


def _to_plant_action(u: Array, p: Any) -> Vector:
    """Map [−1, 1] to the plant's actions between idle and full throttle."""
    idle = p.idle_fraction
    return u[0] + idle * (1 - u[0]), u[1] + idle * (1 - u[1]), u[2] + idle * (1 - u[2]), u[3] + idle * (1 - u[3])


def _compute_squared_utilizations(x: Array, velocity: Vector, p: Any) -> Vector:
    """Return the squared ratios of tilt, speed and body rate to their limits."""
    tilt = max(1 - x[14], 0.0) / (1 - p.min_tilt_cosine)
    return tilt, compute_squared_norm(velocity, 0) / p.max_speed**2, compute_squared_norm(x, 15) / p.max_body_rate**2


def _compute_limits(x: Array, p: Any) -> Vector:
    tilt, speed, rate = _compute_squared_utilizations(x, get_vector3(x, 3), p)
    return np.sqrt(tilt) - 1, np.sqrt(speed) - 1, np.sqrt(rate) - 1


def _compute_barrier_cost(x: Array, r: Array, p: Any) -> float:
    """Return a smooth penalty that begins before every limit, so that a single Newton step anticipates the limit."""
    velocity = add_vectors(get_vector3(x, 3), get_vector3(r, VELOCITY), 1.0)
    tilt, speed, rate = _compute_squared_utilizations(x, velocity, p)
    return p.barrier_weight * (max(tilt - 0.5, 0.0) ** 3 + max(speed - 0.7, 0.0) ** 3 + max(rate - 0.4, 0.0) ** 3)


def _compute_heading_cost(x: Array, yaw_rate_error: float, r: Array) -> float:
    error_cosine = (x[6] * r[HEADING] + x[9] * r[HEADING + 1]) / np.sqrt(x[6] ** 2 + x[9] ** 2 + 1e-12)
    angle_cost = (_HEADING_WEIGHT + _YAW_ANGLE_WEIGHT * r[YAW_SCALE]) * 2 * (1 - error_cosine)
    return r[HEADING_SCALE] * (angle_cost + _YAW_RATE_WEIGHT * r[YAW_SCALE] * yaw_rate_error**2)


def make_tracking_plant(plant: Plant) -> Plant:
    """Return the tracking problem of a quadrotor ``plant``."""
    assert plant.errors is not None
    task_derivative = plant.derivative
    task_cost = plant.cost
    task_errors = plant.errors
    to_hover_frame = _to_hover_frame_with_rotors if plant.n_hidden else _to_hover_frame

    def compute_cost(x: Array, u: Array, r: Array, p: Any) -> float:
        state = to_hover_frame(x, r)
        action = _scale_throttle(_to_plant_action(u, p), r[THROTTLE_RATIO])
        effort = task_cost(_ZERO + _ZERO + state[6:15] + _ZERO + state[18:], action, r, p)  # at rest at the goal
        scale = r[TASK_COST_SCALE]
        hover_cost = scale * task_cost(state, action, r, p) + np.sqrt(scale) * _EFFORT_WEIGHT * effort
        path_cost = r[STIFFNESS] * compute_squared_norm(x, 0) + _compute_heading_cost(x, state[17], r)
        return hover_cost + p.position_weight * (path_cost + _compute_barrier_cost(x, r, p))

    return replace(
        plant,
        parameters={**plant.parameters, **dict.fromkeys(TRACKING_PARAMETERS, Parameter(0.5))},  # the guide sets them
        derivative=lambda x, u, p: task_derivative(x, _to_plant_action(u, p), p),
        cost=compute_cost,
        errors=lambda x, r, p: task_errors(to_hover_frame(x, r), r, p),
        limits=_compute_limits,
        reference=lambda rng, x, p: np.zeros(REFERENCE_SIZE),
    )
