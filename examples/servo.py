"""A plant with one sensor: a motor that turns a load through a flexible shaft, with an encoder on the motor alone.

sb3-sca run servo --import examples.servo
"""

import numpy as np

from sb3_sca import Parameter, Plant, register_plant

SLIP_SPEED = 0.01  # [rad/s] the speed at which dry friction saturates


def derivative(x, u, p):
    """The state is the motor's and the load's angle [rad], and then their speeds."""
    shaft_torque = p.stiffness * (x[0] - x[1]) + p.damping * (x[2] - x[3])
    motor_torque = p.torque * u[0] - shaft_torque - p.motor_friction * np.tanh(x[2] / SLIP_SPEED)
    load_torque = shaft_torque - p.load_friction * np.tanh(x[3] / SLIP_SPEED)
    return x[2], x[3], motor_torque / p.motor_inertia, load_torque / p.load_inertia


def start(rng, p):
    angle = rng.uniform(-1, 1)
    speed = rng.uniform(-2, 2)
    return np.array([angle, angle, speed, speed]) + rng.uniform(-1, 1, 4) * (0.02, 0, 1, 0)


SERVO = Plant(
    name="servo",
    dt=0.004,
    parameters={
        "load_inertia": Parameter(0.004, "kg·m²", range=(0.002, 0.016), scale="log"),
        "stiffness": Parameter(20.0, "N·m/rad", range=(10.0, 40.0), scale="log"),
        "motor_inertia": Parameter(0.002, "kg·m²"),
        "damping": Parameter(0.01, "N·m·s"),
        "torque": Parameter(2.0, "N·m"),
        "motor_friction": Parameter(0.0, "N·m"),  # set this in the env only, to test an unmodeled effect
        "load_friction": Parameter(0.0, "N·m"),
    },
    derivative=derivative,
    measure=lambda x, p: (x[0],),
    measurement_names=("motor_angle",),
    sensor_noise=2e-4,
    cost=lambda x, u, r, p: (x[1] - r[0]) ** 2 + 2e-4 * x[3] ** 2 + 0.03 * u[0] ** 2,
    cost_bound=10.0,
    equilibrium=lambda x, r, p: ((r[0], r[0], 0.0, 0.0), (0.0,)),
    errors=lambda x, r, p: (x[1] - r[0], x[0] - x[1], x[2], x[3]),
    start=start,
    reference=lambda rng, x, p: rng.uniform(-1, 1, 1),
    reference_steps=250,
    horizon=150,
    tracked={"load": 1},
    tracked_unit="rad",
)
register_plant(SERVO, "Servo-v0")
