"""A permanently excited DC servo that moves to a position and stops there: ``dc-motor``, ``sca/DCMotor-v0``.

| State | Meaning          | Unit  |
|-------|------------------|-------|
| 0     | position         | rad   |
| 1     | speed            | rad/s |
| 2     | armature current | A     |

The reference is a position, and the action is the armature voltage over ``voltage``. The motor is gym-electric-motor's
default, in series with a choke that raises its inductance from 19 µH to 200 µH.
"""

from typing import Any

import numpy as np

from sb3_sca.config.plant import Parameter, Plant
from sb3_sca.utils.arrays import Array, Vector


def compute_derivative(x: Array, u: Array, p: Any) -> Vector:
    torque = p.flux * x[2] - p.friction * x[1] - p.load_torque
    inductor_voltage = p.voltage * u[0] - p.resistance * x[2] - p.flux * x[1]
    return x[1], torque / p.inertia, inductor_voltage / p.inductance


def compute_equilibrium(x: Array, r: Array, p: Any) -> tuple[Vector, Vector]:
    current = p.load_torque / p.flux
    return (r[0], 0.0, current), (p.resistance * current / p.voltage,)


def compute_cost(x: Array, u: Array, r: Array, p: Any) -> float:
    x_eq, u_eq = compute_equilibrium(x, r, p)
    motion_cost = p.position_weight * (x[0] - r[0]) ** 2 + p.speed_weight * x[1] ** 2
    return motion_cost + p.current_weight * (x[2] - x_eq[2]) ** 2 + p.action_weight * (u[0] - u_eq[0]) ** 2


def compute_cost_bound(p: Any) -> float:
    """Return the cost of a full stroke at the current limit. The motor never crashes, so it only scales rewards."""
    return p.position_weight * (2 * p.stroke) ** 2 + p.current_weight * p.current_limit**2 + p.action_weight


def sample_start(rng: np.random.Generator, p: Any) -> Array:
    return rng.uniform(-1, 1, 3) * (p.stroke, 10.0, p.current_limit / 2)


PLANT = Plant(
    name="dc-motor",
    dt=1e-3,
    parameters={
        "resistance": Parameter(16e-3, "Ω", times=(0.7, 2.0)),
        "inertia": Parameter(0.025, "kg·m²", times=(0.5, 4.0), scale="log"),
        "friction": Parameter(0.01, "N·m·s", range=(0.0, 0.3)),
        "load_torque": Parameter(0.0, "N·m", range=(-10.0, 10.0)),
        "inductance": Parameter(200e-6, "H"),
        "flux": Parameter(0.165, "N·m/A"),
        "voltage": Parameter(24.0, "V"),
        "current_limit": Parameter(210.0, "A", source="constraint"),
        "stroke": Parameter(0.5, "rad"),
        "position_weight": Parameter(1.0, source="cost"),
        "speed_weight": Parameter(2e-5, source="cost"),
        "current_weight": Parameter(1e-7, source="cost"),
        "action_weight": Parameter(0.01, source="cost"),
    },
    derivative=compute_derivative,
    cost=compute_cost,
    cost_bound=compute_cost_bound,
    equilibrium=compute_equilibrium,
    start=sample_start,
    reference=lambda rng, x, p: rng.uniform(-p.stroke, p.stroke, 1),
    reference_steps=250,
    limits=lambda x, p: (x[2] / p.current_limit - 1, -x[2] / p.current_limit - 1),
    feasible=lambda p: np.abs(p.load_torque) <= 0.7 * p.flux * p.current_limit,
    errors=lambda x, r, p: (x[0] - r[0], x[1], x[2] - p.load_torque / p.flux),
    sensor_noise=(5e-4, 0.02, 0.5),
    substeps=2,
    horizon=300,
    measurement_names=("position", "speed", "current"),
    tracked={"position": 0},
    tracked_unit="rad",
)
