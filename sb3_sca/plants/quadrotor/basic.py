"""A quadrotor in the + frame that stabilises a position: ``quadrotor``, ``sca/Quadrotor-v0``.

| State | Meaning                                                 | Unit  |
|-------|---------------------------------------------------------|-------|
| 0:3   | position from the goal, world frame, third axis down    | m     |
| 3:6   | velocity, world frame                                   | m/s   |
| 6:15  | R, body to world, row-major                             |       |
| 15:18 | angular velocity Ω, body frame                          | rad/s |

Action i in [−1, 1] sets rotor i's thrust between zero and its maximum.
"""

from typing import Any

import numpy as np

from sb3_sca.config.plant import Parameter, Plant, Symmetry
from sb3_sca.plants.quadrotor import rigid_body
from sb3_sca.plants.quadrotor.guide import QuadrotorGuide
from sb3_sca.plants.quadrotor.rigid_body import GRAVITY, compute_squared_norm
from sb3_sca.plants.quadrotor.symmetry import yaw_frames
from sb3_sca.utils.arrays import Array, Vector

# Exceeding any of these is a crash.
MAX_DISTANCE = 3.0  # [m]
MAX_SPEED = 8.0  # [m/s]
MAX_RATE = 15.0  # [rad/s]

MAX_HOVER_FRACTION = 0.85  # of the weakest rotor's thrust; a condition that needs more to hover is infeasible


def compute_max_thrusts(p: Any) -> Vector:
    thrust = p.max_thrust
    return thrust * p.rotor1_gain, thrust * p.rotor2_gain, thrust * p.rotor3_gain, thrust * p.rotor4_gain


def compute_derivative(x: Array, u: Array, p: Any) -> Vector:
    max_thrusts = compute_max_thrusts(p)
    t1 = max_thrusts[0] * (u[0] + 1) / 2
    t2 = max_thrusts[1] * (u[1] + 1) / 2
    t3 = max_thrusts[2] * (u[2] + 1) / 2
    t4 = max_thrusts[3] * (u[3] + 1) / 2
    moment = (p.arm * (t4 - t2), p.arm * (t1 - t3), p.yaw_arm * (t2 + t4 - t1 - t3))
    return rigid_body.compute_derivative(x, t1 + t2 + t3 + t4, moment, (0.0, 0.0, 0.0), p)


def compute_hover_action(p: Any) -> Vector:
    max1, max2, max3, max4 = compute_max_thrusts(p)
    half_weight = p.mass * GRAVITY / 2
    return half_weight / max1 - 1, half_weight / max2 - 1, half_weight / max3 - 1, half_weight / max4 - 1


def compute_quadratic_cost(x: Array, u: Array, hover: Vector, p: Any) -> float:
    """Return the quadratic stage cost, with the action measured from ``hover``."""
    effort = (u[0] - hover[0]) ** 2 + (u[1] - hover[1]) ** 2 + (u[2] - hover[2]) ** 2 + (u[3] - hover[3]) ** 2
    motion_cost = p.velocity_weight * compute_squared_norm(x, 3) + p.rate_weight * compute_squared_norm(x, 15)
    return p.position_weight * compute_squared_norm(x, 0) + motion_cost + p.action_weight * effort


def compute_cost_bound(p: Any) -> float:
    state_cost = p.position_weight * MAX_DISTANCE**2 + p.velocity_weight * MAX_SPEED**2 + p.rate_weight * MAX_RATE**2
    return state_cost + p.action_weight * 4 * 2**2


def has_crashed(x: Array, r: Array, p: Any) -> bool:
    return (
        compute_squared_norm(x, 0) > MAX_DISTANCE**2
        or compute_squared_norm(x, 3) > MAX_SPEED**2
        or compute_squared_norm(x, 15) > MAX_RATE**2
    )


def compute_equilibrium(x: Array, r: Array, p: Any) -> tuple[Vector, Vector]:
    return rigid_body.compute_hover_state(x, (0.0, 0.0, 1.0)), compute_hover_action(p)


def is_feasible(p: Any) -> Array:
    return p.mass * GRAVITY / 4 <= MAX_HOVER_FRACTION * np.min(compute_max_thrusts(p), axis=0)


def sample_start(rng: np.random.Generator, p: Any) -> Array:
    return rigid_body.sample_states(rng, len(p), distance=1.5, speed=1.0, tilt=0.5, rate=1.0)


PLANT = Plant(
    name="quadrotor",
    dt=0.01,
    parameters={
        "mass": Parameter(1.735, "kg", times=(0.5, 1.8)),
        "inertia_scale": Parameter(1.0, range=(0.5, 6.0), scale="log"),
        "rotor1_gain": Parameter(1.0, range=(0.5, 1.0)),
        "rotor2_gain": Parameter(1.0),
        "rotor3_gain": Parameter(1.0),
        "rotor4_gain": Parameter(1.0),
        "inertia_x": Parameter(0.02, "kg·m²"),
        "inertia_y": Parameter(0.02, "kg·m²"),
        "inertia_z": Parameter(0.04, "kg·m²"),
        "max_thrust": Parameter(2.2 * 1.735 * GRAVITY / 4, "N"),
        "arm": Parameter(0.228, "m"),
        "yaw_arm": Parameter(0.0135, "m"),
        "position_weight": Parameter(1.0, source="cost"),
        "velocity_weight": Parameter(0.05, source="cost"),
        "rate_weight": Parameter(0.02, source="cost"),
        "action_weight": Parameter(0.05, source="cost"),
    },
    derivative=compute_derivative,
    cost=lambda x, u, r, p: compute_quadratic_cost(x, u, compute_hover_action(p), p),
    cost_bound=compute_cost_bound,
    equilibrium=compute_equilibrium,
    start=sample_start,
    starts_in_batches=True,
    crashed=has_crashed,
    feasible=is_feasible,
    errors=lambda x, r, p: rigid_body.compute_body_errors(x, (x[12], x[13], x[14] - 1)),
    retract=rigid_body.retract,
    difference=rigid_body.compute_difference,
    goal_indices=(0, 1, 2),
    goal_rate_indices=(3, 4, 5),
    guide=QuadrotorGuide,
    sensor_noise=rigid_body.SENSOR_NOISE,
    symmetry=Symmetry(yaw_frames()),
    tracked={"x": 0, "y": 1, "z": 2},
    tracked_unit="m",
    draw=rigid_body.draw_quadrotor,
)
