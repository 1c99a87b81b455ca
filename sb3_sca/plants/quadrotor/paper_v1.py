"""The quadrotor as Yu and Lee's published code sets it up: ``quadrotor-paper-v1``, ``sca/QuadrotorPaper-v1``.

| State | Meaning                                                 | Unit    |
|-------|---------------------------------------------------------|---------|
| 0:3   | position from the goal, world frame, third axis down    | 1 m     |
| 3:6   | velocity, world frame                                   | 2 m/s   |
| 6:15  | R, body to world, row-major                             |         |
| 15:18 | angular velocity Ω, body frame                          | π rad/s |

Each unit is that quantity's limit, so the state is the observation that the authors train on. Action i in [−1, 1] sets
rotor i's thrust between 0.5 N and ``thrust_to_weight`` times a quarter of the weight. Every episode draws each of six
physical parameters from within 10% of its nominal value.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from sb3_sca.config.plant import Parameter
from sb3_sca.plants.quadrotor import basic, paper, rigid_body
from sb3_sca.plants.quadrotor.rigid_body import GRAVITY, get_vector3, scale_vector
from sb3_sca.utils.arrays import Array, Vector

SPEED_UNIT = paper.LIMITS[3]  # [m/s]
RATE_UNIT = paper.LIMITS[15]  # [rad/s]
UNITS = np.repeat([1.0, SPEED_UNIT, 1.0, RATE_UNIT], [3, 3, 9, 3])
EVALUATION_STEPS = 2000
_HOVER_START_PROBABILITY = 0.1  # of an episode starting at rest at the goal
_RELATIVE_RANGE = (0.9, 1.1)


def _compute_thrust_gain(p: Any) -> float:
    """Return the thrust [N] per unit of action."""
    return (p.thrust_to_weight * p.mass * GRAVITY / 4 - paper.MIN_THRUST) / 2


def compute_hover_action(p: Any) -> Vector:
    action = (p.mass * GRAVITY / 4 - paper.MIN_THRUST) / _compute_thrust_gain(p) - 1
    return action, action, action, action


def compute_derivative(x: Array, u: Array, p: Any) -> Vector:
    gain = _compute_thrust_gain(p)
    lift = (4 * paper.MIN_THRUST + gain * (u[0] + u[1] + u[2] + u[3] + 4)) / p.mass
    velocity = scale_vector(get_vector3(x, 3), SPEED_UNIT)
    omega = scale_vector(get_vector3(x, 15), RATE_UNIT)
    gyroscopic = (p.inertia_xy - p.inertia_z) * omega[2]
    acceleration = -lift * x[8] / SPEED_UNIT, -lift * x[11] / SPEED_UNIT, (GRAVITY - lift * x[14]) / SPEED_UNIT
    angular_acceleration = (
        (p.arm * gain * (u[3] - u[1]) + gyroscopic * omega[1]) / (RATE_UNIT * p.inertia_xy),
        (p.arm * gain * (u[0] - u[2]) - gyroscopic * omega[0]) / (RATE_UNIT * p.inertia_xy),
        p.yaw_arm * gain * (u[1] + u[3] - u[0] - u[2]) / (RATE_UNIT * p.inertia_z),
    )
    return velocity + acceleration + rigid_body.compute_attitude_derivative(x, omega) + angular_acceleration


def has_crashed(x: Array, r: Array, p: Any) -> bool:
    norm = max(paper.compute_cylinder_norm(x, 0), paper.compute_cylinder_norm(x, 3), paper.compute_cylinder_norm(x, 15))
    return norm > 1.0 or x[14] < np.cos(paper.MAX_TILT)


def sample_start(rng: np.random.Generator, p: Any) -> Array:
    if rng.random() < _HOVER_START_PROBABILITY:
        return paper.sample_hover_state(rng, 0.0)
    return paper.sample_start(rng, p) / UNITS


PLANT = replace(
    paper.PLANT,
    name="quadrotor-paper-v1",
    parameters={
        "mass": Parameter(paper.MASS, "kg", times=_RELATIVE_RANGE),
        "arm": Parameter(0.23, "m", times=_RELATIVE_RANGE),
        "inertia_xy": Parameter(0.022, "kg·m²", times=_RELATIVE_RANGE),
        "inertia_z": Parameter(0.035, "kg·m²", times=_RELATIVE_RANGE),
        "yaw_arm": Parameter(0.0135, "m", times=_RELATIVE_RANGE),
        "thrust_to_weight": Parameter(2.2, times=_RELATIVE_RANGE),
        # The env's reward isn't smooth, so a fit uses its coefficients on squares, with the action taken from hover.
        "position_weight": Parameter(2.0, source="cost"),
        "velocity_weight": Parameter(0.15, source="cost"),
        "rate_weight": Parameter(0.2, source="cost"),
        "action_weight": Parameter(0.03, source="cost"),
    },
    derivative=compute_derivative,
    cost=lambda x, u, r, p: basic.compute_quadratic_cost(x, u, compute_hover_action(p), p),
    cost_bound=lambda p: 2 * (p.position_weight + p.velocity_weight + p.rate_weight) + 16 * p.action_weight,
    equilibrium=lambda x, r, p: (rigid_body.compute_hover_state(x, (0.0, 0.0, 1.0)), compute_hover_action(p)),
    crashed=has_crashed,
    feasible=None,
    start=sample_start,
    goal_rate_indices=(),  # the velocities aren't in the positions' unit
    horizon=250,
    schedule={"kind": "per_episode"},
)
