"""A single-track car that follows a lane and changes lanes at constant speed: ``vehicle``, ``sca/Vehicle-v0``.

| State | Meaning                                    | Unit  |
|-------|--------------------------------------------|-------|
| 0     | offset to the left of the road's centre    | m     |
| 1     | heading from the road's direction          | rad   |
| 2     | side slip                                  | rad   |
| 3     | yaw rate                                   | rad/s |
| 4     | steering angle                             | rad   |
| 5     | the road's curvature, imposed from outside | 1/m   |

The reference is an offset, and the action is the steering rate over ``steering_rate``. The values are those of
CommonRoad's vehicle 2, a BMW 320i, with its Pacejka tyres. Load raises the yaw inertia and the tyres' peak force in
proportion, but not their cornering stiffness. Offsets are taken to be small beside the road's radius.
"""

from typing import Any

import numpy as np

from sb3_sca.config.plant import Parameter, Plant
from sb3_sca.utils.arrays import Array, Vector

GRAVITY = 9.81  # [m/s²]
# Exceeding any of these is a crash.
MAX_OFFSET = 8.0  # [m]
MAX_HEADING = 1.0  # [rad]
MAX_SLIP = 0.6  # [rad]


def compute_grip(slip_angle: float, p: Any) -> float:
    """Pacejka's formula: return an axle's lateral force divided by its load, at ``slip_angle`` [rad]."""
    stiffness = p.cornering_stiffness / (p.mass * GRAVITY)
    return -p.friction * np.sin(p.tyre_shape * np.arctan(stiffness * slip_angle / (p.tyre_shape * p.friction)))


def compute_slip_angle(grip: float, p: Any) -> float:
    """Invert ``compute_grip`` below its peak."""
    utilization = min(max(grip / p.friction, -0.99), 0.99)
    normalized_slip = -np.tan(np.arcsin(utilization) / p.tyre_shape)
    return normalized_slip * p.tyre_shape * p.friction * p.mass * GRAVITY / p.cornering_stiffness


def compute_derivative(x: Array, u: Array, p: Any) -> Vector:
    slip, yaw_rate, steering = x[2], x[3], x[4]
    v_x = p.speed * np.cos(slip)
    v_y = p.speed * np.sin(slip)
    load_factor = GRAVITY / (p.front + p.rear)  # forces below are per unit mass
    front_force = load_factor * p.rear * compute_grip(np.arctan((v_y + p.front * yaw_rate) / v_x) - steering, p)
    rear_force = load_factor * p.front * compute_grip(np.arctan((v_y - p.rear * yaw_rate) / v_x), p)
    return (
        p.speed * np.sin(x[1] + slip),
        yaw_rate - p.speed * x[5],
        (front_force * np.cos(steering - slip) + rear_force * np.cos(slip)) / p.speed - yaw_rate,
        (p.front * front_force * np.cos(steering) - p.rear * rear_force) / p.gyration_radius**2,
        p.steering_rate * u[0],
        0.0,
    )


def compute_equilibrium(x: Array, r: Array, p: Any) -> tuple[Vector, Vector]:
    """Return steady cornering. Its angles are small, so two fixed-point iterations are enough."""
    curvature = x[5]
    slip = steering = 0.0
    for _ in range(2):
        effective_wheelbase = p.rear * np.cos(steering - slip) / np.cos(steering) + p.front * np.cos(slip)
        rear_grip = p.speed**2 * curvature / GRAVITY * (p.front + p.rear) / effective_wheelbase
        rear_slip = compute_slip_angle(rear_grip, p)
        slip = rear_slip + np.arcsin(p.rear * curvature * np.cos(rear_slip))
        front_course = np.arctan((np.sin(slip) + p.front * curvature) / np.cos(slip))
        steering = front_course - compute_slip_angle(rear_grip / np.cos(steering), p)
    return (r[0], -slip, slip, p.speed * curvature, steering, curvature), (0.0,)


def compute_cost(x: Array, u: Array, r: Array, p: Any) -> float:
    path_cost = p.offset_weight * (x[0] - r[0]) ** 2 + p.course_weight * (x[1] + x[2]) ** 2
    return path_cost + p.yaw_weight * (x[3] - p.speed * x[5]) ** 2 + p.action_weight * u[0] ** 2


def compute_cost_bound(p: Any) -> float:
    path_cost = p.offset_weight * MAX_OFFSET**2 + p.course_weight * (MAX_HEADING + MAX_SLIP) ** 2
    return path_cost + p.yaw_weight * 3**2 + p.action_weight


def has_crashed(x: Array, r: Array, p: Any) -> bool:
    return abs(x[0] - r[0]) > MAX_OFFSET or abs(x[1]) > MAX_HEADING or abs(x[2]) > MAX_SLIP


def sample_start(rng: np.random.Generator, p: Any) -> Array:
    curvature = rng.uniform(-1, 1) * p.max_cornering / p.speed**2
    x_eq, _ = compute_equilibrium(np.array([0, 0, 0, 0, 0, curvature]), np.zeros(1), p)
    return x_eq + rng.uniform(-1, 1, 6) * (p.lane_width / 2, 0.04, 0.01, 0.06, 0.01, 0.0)


PLANT = Plant(
    name="vehicle",
    dt=0.02,
    parameters={
        "mass": Parameter(1093.3, "kg", times=(0.9, 1.7)),
        "friction": Parameter(1.0489, range=(0.3, 1.1), scale="log"),
        "speed": Parameter(20.0, "m/s"),
        "front": Parameter(1.1562, "m"),
        "rear": Parameter(1.4227, "m"),
        "gyration_radius": Parameter(1.2801, "m"),
        "cornering_stiffness": Parameter(21.92 * 1093.3 * GRAVITY, "N/rad"),
        "tyre_shape": Parameter(1.3507),
        "steering_rate": Parameter(0.4, "rad/s"),
        "slip_limit": Parameter(0.1, "rad", source="constraint"),
        "lane_width": Parameter(3.5, "m"),
        "max_cornering": Parameter(1.2, "m/s²"),
        "offset_weight": Parameter(1.0, source="cost"),
        "course_weight": Parameter(10.0, source="cost"),
        "yaw_weight": Parameter(2.0, source="cost"),
        "action_weight": Parameter(1.0, source="cost"),
    },
    derivative=compute_derivative,
    cost=compute_cost,
    cost_bound=compute_cost_bound,
    equilibrium=compute_equilibrium,
    start=sample_start,
    reference=lambda rng, x, p: rng.uniform(-0.5, 0.5, 1) * p.lane_width,
    reference_steps=200,
    limits=lambda x, p: (x[2] / p.slip_limit - 1, -x[2] / p.slip_limit - 1),
    crashed=has_crashed,
    feasible=lambda p: p.max_cornering <= 0.7 * p.friction * GRAVITY,
    context=lambda x, r, p: (x[5],),
    sensor_noise=(0.01, 0.001, 0.001, 0.002, 2e-4, 0.0),
    exogenous=(5,),
    episode_steps=600,
    measurement_names=("offset", "heading", "slip", "yaw_rate", "steering", "curvature"),
    tracked={"offset": 0},
    tracked_unit="m",
)
