"""A new plant: a gantry crane that moves a hanging load of unknown mass on a rope of unknown length.

sb3-sca run crane --import examples.crane
python -m rl_zoo3.train --algo td3 --env Crane-v0 --gym-packages examples.crane --conf-file zoo_configs/td3.yml
"""

import numpy as np

from sb3_sca import Parameter, Plant, register_plant


def derivative(x, u, p):
    """The state is the trolley's position [m] and speed, and the rope's angle [rad] and rate."""
    sin = np.sin(x[2])
    cos = np.cos(x[2])
    rope_force = p.load * sin * (p.rope * x[3] ** 2 + 9.81 * cos)
    acceleration = (p.force * u[0] + rope_force) / (p.trolley + p.load * sin**2)
    return x[1], acceleration, x[3], -(acceleration * cos + 9.81 * sin) / p.rope


def cost(x, u, r, p):
    return (x[0] + p.rope * np.sin(x[2]) - r[0]) ** 2 + 0.1 * x[1] ** 2 + x[2] ** 2 + 0.1 * u[0] ** 2


CRANE = Plant(
    name="crane",
    dt=0.05,
    parameters={
        "load": Parameter(20.0, "kg", range=(5.0, 80.0), scale="log"),
        "rope": Parameter(2.0, "m", range=(1.0, 4.0)),
        "trolley": Parameter(30.0, "kg"),
        "force": Parameter(150.0, "N"),
    },
    derivative=derivative,
    cost=cost,
    cost_bound=50.0,
    equilibrium=lambda x, r, p: ((r[0], 0, 0, 0), (0,)),
    limits=lambda x, p: (x[1] / 2 - 1, -x[1] / 2 - 1),  # at most 2 m/s
    start=lambda rng, p: rng.uniform(-1, 1, 4) * (2, 0.5, 0.1, 0.1),
    reference=lambda rng, x, p: rng.uniform(-2, 2, 1),
    reference_steps=200,
    sensor_noise=(0.002, 0.005, 0.002, 0.005),
    tracked={"position": 0},
    tracked_unit="m",
)
register_plant(CRANE, "Crane-v0")
