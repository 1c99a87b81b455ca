"""A quadrotor with the parameters of a data sheet: ``quadrotor-airframe``, ``sca/QuadrotorAirframe-v0``.

It adds to ``quadrotor`` any frame angle, a thrust curve, rotor lag, linear drag and wind. The state is that plant's,
followed by the four rotors' speeds as fractions of their maximum, which are not measured. Action i commands the speed
(aᵢ + 1) / 2.

Seen from above, rotor 1 is ``frame_angle`` clockwise of the nose (0 for +, 45 for X), and the others follow clockwise.
Rotors 1 and 3 spin clockwise unless ``counter_rotating`` is 1. At a speed s, thrust is max_thrust·((1 − c)·s + c·s²),
with c the ``thrust_curve``.

These parameters model further effects, and are zero by default:

| Parameter               | Effect                                                                               |
|-------------------------|--------------------------------------------------------------------------------------|
| ``voltage_sensitivity`` | Thrust falls by this many % for each % that ``voltage`` is below ``rated_voltage``   |
| ``flapping``            | The moment for each m/s of air across the rotors, which tilts the vehicle downwind   |
| ``rate_damping``        | The moment against each rad/s of roll or pitch; ``yaw_damping`` is the same for yaw  |
| ``rotor_drag``          | More ``drag``, at full thrust. It acts at each rotor, with the root of its thrust    |
| ``axial_drag``          | What is added to that, or taken from it, for air along the rotors' axis              |
| ``body_drag``           | The force for each (m/s)² of air; ``axial_body_drag`` is added along that axis       |
| ``translational_lift``  | The thrust that is gained for each (m/s)² of air across the rotors                   |
"""

from dataclasses import replace
from typing import Any

import numpy as np

from sb3_sca.config.plant import Parameter
from sb3_sca.plants.quadrotor import basic, rigid_body
from sb3_sca.plants.quadrotor.rigid_body import (
    GRAVITY,
    add_vectors,
    compute_squared_norm,
    cross,
    get_vector3,
    invert_thrust_curve,
    scale_vector,
    subtract_vectors,
    to_body_frame,
    to_world_frame,
)
from sb3_sca.utils.arrays import Array, Vector

_MIN_ROTOR_LAG = 0.004  # [s]; the shortest time constant that two RK4 substeps integrate accurately


def _apply_thrust_curve(speed: float, p: Any) -> float:
    """Return the thrust fraction. It is odd in ``speed``, so that its finite differences at zero don't vanish."""
    return speed * (1 - p.thrust_curve + p.thrust_curve * abs(speed))


def _get_wind(p: Any) -> Vector:
    return p.wind_x, p.wind_y, p.wind_z


def _compute_max_thrusts(p: Any) -> Vector:
    max1, max2, max3, max4 = basic.compute_max_thrusts(p)
    scale = 1 + p.voltage_sensitivity * (p.voltage / p.rated_voltage - 1)
    return scale * max1, scale * max2, scale * max3, scale * max4


def _compute_flapping_moment(x: Array, world_airflow: Vector, p: Any) -> Vector:
    """Return the body moment of blade flapping, which acts like drag above the center of mass."""
    airflow = to_body_frame(x, world_airflow)
    return p.flapping * airflow[1], -p.flapping * airflow[0], 0.0


def compute_rotor_wrench(airflow: Vector, omega: Vector, position: Vector, thrust: float, p: Any) -> Vector:
    """Return the aerodynamic (force, moment) on the rotor at ``position``. All vectors are in the body frame."""
    local_airflow = add_vectors(airflow, cross(omega, position), -1.0)
    drag_scale = np.sqrt(abs(thrust) / p.max_thrust) / 4
    lift = p.translational_lift / 4 * (local_airflow[0] ** 2 + local_airflow[1] ** 2)
    axial_force = drag_scale * p.axial_drag * local_airflow[2] - lift
    force = add_vectors((0.0, 0.0, axial_force), local_airflow, drag_scale * p.rotor_drag)
    return force + cross(position, force)


def compute_aerodynamic_wrench(
    x: Array, world_airflow: Vector, thrusts: Vector, arm_x: float, arm_y: float, p: Any
) -> Vector:
    """Return the (world force, body moment) beyond the linear ``drag``. Rotor 1 is at (``arm_x``, ``arm_y``)."""
    airflow = to_body_frame(x, world_airflow)
    airspeed = np.sqrt(compute_squared_norm(airflow, 0))
    force = add_vectors((0.0, 0.0, airspeed * p.axial_body_drag * airflow[2]), airflow, airspeed * p.body_drag)
    moment: Vector = (0.0, 0.0, 0.0)
    for i in range(4):
        wrench = compute_rotor_wrench(airflow, get_vector3(x, 15), (arm_x, arm_y, 0.0), thrusts[i], p)
        force = add_vectors(force, get_vector3(wrench, 0), 1.0)
        moment = add_vectors(moment, get_vector3(wrench, 3), 1.0)
        arm_x, arm_y = -arm_y, arm_x  # the next rotor is 90° further
    return to_world_frame(x, force) + moment


def compute_derivative(x: Array, u: Array, p: Any) -> Vector:
    max_thrusts = _compute_max_thrusts(p)
    t1 = max_thrusts[0] * _apply_thrust_curve(x[18], p)
    t2 = max_thrusts[1] * _apply_thrust_curve(x[19], p)
    t3 = max_thrusts[2] * _apply_thrust_curve(x[20], p)
    t4 = max_thrusts[3] * _apply_thrust_curve(x[21], p)
    arm_x = p.arm * np.cos(np.radians(p.frame_angle))
    arm_y = p.arm * np.sin(np.radians(p.frame_angle))
    yaw_moment = (1 - 2 * p.counter_rotating) * p.yaw_arm * (t2 + t4 - t1 - t3)
    moment: Vector = (arm_x * (t4 - t2) - arm_y * (t1 - t3), arm_x * (t1 - t3) + arm_y * (t4 - t2), yaw_moment)

    airflow = subtract_vectors(_get_wind(p), get_vector3(x, 3))
    force = scale_vector(airflow, p.drag)
    moment = add_vectors(moment, _compute_flapping_moment(x, airflow, p), 1.0)
    moment = subtract_vectors(moment, (p.rate_damping * x[15], p.rate_damping * x[16], p.yaw_damping * x[17]))
    if p.rotor_drag or p.axial_drag or p.translational_lift or p.body_drag or p.axial_body_drag:
        wrench = compute_aerodynamic_wrench(x, airflow, (t1, t2, t3, t4), arm_x, arm_y, p)
        force = add_vectors(force, get_vector3(wrench, 0), 1.0)
        moment = add_vectors(moment, get_vector3(wrench, 3), 1.0)

    bandwidth = 1 / max(p.rotor_lag, _MIN_ROTOR_LAG)
    rotor_accelerations = (
        bandwidth * ((u[0] + 1) / 2 - x[18]),
        bandwidth * ((u[1] + 1) / 2 - x[19]),
        bandwidth * ((u[2] + 1) / 2 - x[20]),
        bandwidth * ((u[3] + 1) / 2 - x[21]),
    )
    return rigid_body.compute_derivative(x, t1 + t2 + t3 + t4, moment, force, p) + rotor_accelerations


def _compute_hover_load(p: Any) -> tuple[Vector, float]:
    """Return the direction and the magnitude [N] of the force that the rotors balance at hover: weight and wind.

    Rotor drag is proportional to s = √(thrust / max_thrust). Every iteration updates the direction, and then solves the
    force balance along it, which is quadratic in s.
    """
    wind = _get_wind(p)
    weight = p.mass * GRAVITY
    max_thrust = 4 * p.max_thrust
    squared_airspeed = compute_squared_norm(wind, 0)
    airspeed = np.sqrt(squared_airspeed + 1e-12)
    drag = p.drag + p.body_drag * airspeed
    s = np.sqrt(weight / max_thrust)
    down: Vector = (0.0, 0.0, 1.0)
    for _ in range(3):
        force = add_vectors((0.0, 0.0, weight), wind, drag + s * p.rotor_drag)
        down = scale_vector(force, 1 / np.sqrt(compute_squared_norm(force, 0)))
        axial_wind = wind[0] * down[0] + wind[1] * down[1] + wind[2] * down[2]
        lift = p.translational_lift * (squared_airspeed - axial_wind**2)
        constant_term = weight * down[2] + (drag + p.axial_body_drag * airspeed) * axial_wind - lift
        half_linear_term = (p.rotor_drag + p.axial_drag) * axial_wind / (2 * max_thrust)
        s = half_linear_term + np.sqrt(abs(half_linear_term**2 + constant_term / max_thrust))
    return down, max_thrust * s**2


def _compute_hover_speeds(x: Array, p: Any) -> Vector:
    """Return the rotor speeds that carry the load, and balance the wind's moment at the attitude of ``x``."""
    max_thrusts = _compute_max_thrusts(p)
    mean_thrust = _compute_hover_load(p)[1] / 4
    moment = _compute_flapping_moment(x, _get_wind(p), p)
    cos = np.cos(np.radians(p.frame_angle)) / (2 * p.arm)
    sin = np.sin(np.radians(p.frame_angle)) / (2 * p.arm)
    differential_13 = sin * moment[0] - cos * moment[1]
    differential_24 = cos * moment[0] + sin * moment[1]
    return (
        invert_thrust_curve((mean_thrust + differential_13) / max_thrusts[0], p.thrust_curve),
        invert_thrust_curve((mean_thrust + differential_24) / max_thrusts[1], p.thrust_curve),
        invert_thrust_curve((mean_thrust - differential_13) / max_thrusts[2], p.thrust_curve),
        invert_thrust_curve((mean_thrust - differential_24) / max_thrusts[3], p.thrust_curve),
    )


def _compute_hover_action(x: Array, p: Any) -> Vector:
    speeds = _compute_hover_speeds(x, p)
    return 2 * speeds[0] - 1, 2 * speeds[1] - 1, 2 * speeds[2] - 1, 2 * speeds[3] - 1


def compute_equilibrium(x: Array, r: Array, p: Any) -> tuple[Vector, Vector]:
    body: Any = rigid_body.compute_hover_state(x, _compute_hover_load(p)[0])
    return body + _compute_hover_speeds(body, p), _compute_hover_action(body, p)


def is_feasible(p: Any) -> Array:
    differential_thrust = abs(p.flapping) * np.hypot(p.wind_x, p.wind_y) / (2 * p.arm)
    return p.mass * GRAVITY / 4 + differential_thrust <= p.hover_share * np.min(_compute_max_thrusts(p), axis=0)


def compute_errors(x: Array, r: Array, p: Any) -> Vector:
    tilt = subtract_vectors(to_body_frame(x, _compute_hover_load(p)[0]), (0.0, 0.0, 1.0))
    speeds = _compute_hover_speeds(x, p)
    rotor_errors = x[18] - speeds[0], x[19] - speeds[1], x[20] - speeds[2], x[21] - speeds[3]
    return rigid_body.compute_body_errors(x, tilt) + rotor_errors


def compute_body_wind(x: Array, p: Any) -> Vector:
    """Return the horizontal wind along the first two body axes, which is invariant under yaw rotations."""
    wind = to_body_frame(x, (p.wind_x, p.wind_y, 0.0))
    return wind[0], wind[1]


def retract(x: Array, delta: Array) -> Vector:
    return rigid_body.retract(x, delta) + (x[18] + delta[12], x[19] + delta[13], x[20] + delta[14], x[21] + delta[15])


def compute_difference(y: Array, x: Array) -> Vector:
    return rigid_body.compute_difference(y, x) + (y[18] - x[18], y[19] - x[19], y[20] - x[20], y[21] - x[21])


def sample_start(rng: np.random.Generator, p: Any) -> Array:
    """Rotor speeds use a separate random stream, so that a seed gives the same body states as in ``quadrotor``."""
    body = basic.sample_start(rng, p)
    rotor_speeds = rng.spawn(1)[0].normal(np.transpose(_compute_hover_speeds(body.T, p)), 0.08)
    return np.hstack([body, rotor_speeds.clip(0, 1)])


PLANT = replace(
    basic.PLANT,
    name="quadrotor-airframe",
    parameters={
        **basic.PLANT.parameters,
        "mass": Parameter(1.735, "kg", times=(0.7, 1.5)),
        "inertia_scale": Parameter(1.0, scale="log"),
        **{f"rotor{i}_gain": Parameter(1.0, range=(0.6, 1.1)) for i in range(1, 5)},
        "frame_angle": Parameter(0.0, "°"),
        "counter_rotating": Parameter(0.0),
        "thrust_curve": Parameter(0.0),
        "rotor_lag": Parameter(0.03, "s", scale="log"),
        "drag": Parameter(0.4, "N·s/m"),
        "wind_x": Parameter(0.0, "m/s", range=(-6.0, 6.0)),
        "wind_y": Parameter(0.0, "m/s", range=(-6.0, 6.0)),
        "wind_z": Parameter(0.0, "m/s"),
        "hover_share": Parameter(basic.MAX_HOVER_FRACTION),
        "voltage": Parameter(14.8, "V"),
        "rated_voltage": Parameter(14.8, "V"),
        "voltage_sensitivity": Parameter(0.0),
        "flapping": Parameter(0.0, "N·s"),
        "rate_damping": Parameter(0.0, "N·m·s"),
        "yaw_damping": Parameter(0.0, "N·m·s"),
        "rotor_drag": Parameter(0.0, "N·s/m"),
        "axial_drag": Parameter(0.0, "N·s/m"),
        "body_drag": Parameter(0.0, "N·s²/m²"),
        "axial_body_drag": Parameter(0.0, "N·s²/m²"),
        "translational_lift": Parameter(0.0, "N·s²/m²"),
    },
    derivative=compute_derivative,
    cost=lambda x, u, r, p: basic.compute_quadratic_cost(x, u, _compute_hover_action(x, p), p),
    feasible=is_feasible,
    equilibrium=compute_equilibrium,
    start=sample_start,
    errors=compute_errors,
    retract=retract,
    difference=compute_difference,
    goal_rate_parameters=("wind_x", "wind_y"),  # in a moving goal's frame, its velocity adds to the wind
    symmetry=basic.PLANT.symmetry._replace(parameters=("wind_x", "wind_y"), seen=compute_body_wind),
    n_hidden=4,
    sensor_noise=rigid_body.SENSOR_NOISE,
    substeps=2,
    fit={"trajectories": 2500, "updates": 6000, "width": 96},
)
