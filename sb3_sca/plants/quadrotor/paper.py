"""The quadrotor with the parameters of Yu and Lee's published code, for ``sca/QuadrotorPaper-v0``.

Their limits hold per axis, which breaks the yaw symmetry. Here they are cylinders about the vertical axis.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from sb3_sca.config.plant import Parameter
from sb3_sca.config.tracking import Guide
from sb3_sca.plants.quadrotor import basic, rigid_body
from sb3_sca.utils.arrays import Array

MASS = 1.85  # [kg]
MIN_THRUST = 0.5  # [N]
MAX_THRUST = 2.2 * MASS * rigid_body.GRAVITY / 4  # [N]
LIMITS = {0: 1.0, 3: 2.0, 15: np.pi}  # of x [m], v [m/s] and Ω [rad/s], by their index in the state
MAX_TILT = np.radians(85)
_EVALUATION_RADIUS = 0.2  # [m]


def compute_cylinder_norm(x: Array, index: int) -> float:
    """Return the larger of the horizontal and the vertical magnitude of x[index : index + 3]."""
    return max(np.hypot(x[index], x[index + 1]), abs(x[index + 2]))


def has_crashed(x: Array, r: Array, p: Any) -> bool:
    return (
        compute_cylinder_norm(x, 0) > 1.0
        or compute_cylinder_norm(x, 3) > 2.0
        or compute_cylinder_norm(x, 15) > np.pi
        or x[14] < np.cos(MAX_TILT)
    )


def _sample_unit_cylinder(rng: np.random.Generator) -> Array:
    """Sample a point uniformly from the vertical cylinder of radius and half-height 1."""
    radius = np.sqrt(rng.random())
    angle = rng.uniform(0, 2 * np.pi)
    return np.array([radius * np.cos(angle), radius * np.sin(angle), rng.uniform(-1, 1)])


def sample_start(rng: np.random.Generator, p: Any) -> Array:
    state = np.empty(18)
    for index, limit in LIMITS.items():
        state[index : index + 3] = _sample_unit_cylinder(rng) * (limit / 2)
    angles = rng.uniform(-1, 1, 3) * (180, 50, 50)
    state[6:15] = Rotation.from_euler("ZYX", angles, degrees=True).as_matrix().ravel()
    return state


def sample_hover_state(rng: np.random.Generator, radius: float) -> Array:
    """Sample a state at rest with any yaw, in a cylinder whose radius and half-height are ``radius``."""
    state = rigid_body.sample_states(rng, 1, distance=0.0, speed=0.0, tilt=0.0, rate=0.0)[0]
    state[:3] = radius * _sample_unit_cylinder(rng)
    return state


_NOMINAL_VALUES = {
    "mass": MASS,
    "arm": 0.23,
    "max_thrust": MAX_THRUST,
    "inertia_x": 0.022,
    "inertia_y": 0.022,
    "inertia_z": 0.035,
}
PLANT = replace(
    basic.PLANT,
    name="quadrotor-paper",
    dt=0.005,
    parameters={
        name: Parameter(_NOMINAL_VALUES.get(name, parameter.nominal), parameter.unit)
        for name, parameter in basic.PLANT.parameters.items()
    },
    crashed=has_crashed,
    guide=Guide,  # QuadrotorGuide assumes much wider initial states and limits
    start=sample_start,
    verdict_start=lambda rng, p: sample_hover_state(rng, _EVALUATION_RADIUS),  # many training starts must crash
    starts_in_batches=False,
    sensor_noise=0.0,
    episode_steps=5000,
    horizon=500,
    schedule={"kind": "constant"},
)
