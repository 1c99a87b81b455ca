"""A rigid body with thrust along its third axis, on the state (x, v, R, Ω) of ``sb3_sca.plants.quadrotor.symmetry``.

Its tangent coordinates δ are (position, velocity, body-frame rotation, Ω). Vectors are tuples, which Numba
keeps in registers, so ``+`` concatenates them.
"""

from typing import Any

import numpy as np

from sb3_sca.utils.arrays import Array, Vector

GRAVITY = 9.81  # [m/s²]
SENSOR_NOISE = (0.002,) * 3 + (0.01,) * 3 + (0.003,) * 3 + (0.02,) * 3  # [m], [m/s], [rad], [rad/s]


def get_vector3(x: Array | Vector, index: int) -> Vector:
    return x[index], x[index + 1], x[index + 2]


def add_vectors(a: Vector, b: Vector, factor: float) -> Vector:
    """Return a + factor·b."""
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


def subtract_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


def scale_vector(vector: Vector, factor: float) -> Vector:
    return factor * vector[0], factor * vector[1], factor * vector[2]


def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def compute_squared_norm(x: Array | Vector, index: int) -> float:
    """Return the squared norm of x[index : index + 3]."""
    return x[index] ** 2 + x[index + 1] ** 2 + x[index + 2] ** 2


def to_body_frame(x: Array, vector: Vector) -> Vector:
    """Return Rᵀ·vector."""
    return (
        x[6] * vector[0] + x[9] * vector[1] + x[12] * vector[2],
        x[7] * vector[0] + x[10] * vector[1] + x[13] * vector[2],
        x[8] * vector[0] + x[11] * vector[1] + x[14] * vector[2],
    )


def to_world_frame(x: Array, vector: Vector) -> Vector:
    """Return R·vector."""
    return (
        x[6] * vector[0] + x[7] * vector[1] + x[8] * vector[2],
        x[9] * vector[0] + x[10] * vector[1] + x[11] * vector[2],
        x[12] * vector[0] + x[13] * vector[1] + x[14] * vector[2],
    )


def invert_thrust_curve(thrust_fraction: float, curve: float) -> float:
    """Return the rotor speed s, as a fraction of its maximum, for which (1 − curve)·s + curve·s² = thrust_fraction."""
    return 2 * thrust_fraction / (1 - curve + np.sqrt((1 - curve) ** 2 + 4 * curve * abs(thrust_fraction)))


def compute_attitude_derivative(x: Array, omega: Vector) -> Vector:
    """Return dR/dt = R·[Ω]ₓ, row-major."""
    return cross(get_vector3(x, 6), omega) + cross(get_vector3(x, 9), omega) + cross(get_vector3(x, 12), omega)


def compute_derivative(x: Array, thrust: float, moment: Vector, force: Vector, p: Any) -> Vector:
    """The Newton-Euler equations for ``thrust`` [N], a body ``moment`` [N·m] and an external world ``force`` [N]."""
    omega = get_vector3(x, 15)
    acceleration = add_vectors((0.0, 0.0, GRAVITY), add_vectors(force, (x[8], x[11], x[14]), -thrust), 1 / p.mass)
    j1, j2, j3 = scale_vector((p.inertia_x, p.inertia_y, p.inertia_z), p.inertia_scale)
    net_moment = subtract_vectors(moment, cross(omega, (j1 * omega[0], j2 * omega[1], j3 * omega[2])))
    angular_acceleration = net_moment[0] * (1 / j1), net_moment[1] * (1 / j2), net_moment[2] * (1 / j3)
    return get_vector3(x, 3) + acceleration + compute_attitude_derivative(x, omega) + angular_acceleration


def _rotate_row(row: Vector, rotation: Vector, gain: float) -> Vector:
    first_order = cross(row, rotation)
    return add_vectors(row, add_vectors(first_order, cross(first_order, rotation), 0.5), gain)


def _rotate_attitude(x: Array, rotation: Vector) -> Vector:
    """Return R·cayley(rotation). The Cayley transform is exactly orthogonal and needs no trigonometry."""
    gain = 4 / (4 + rotation[0] ** 2 + rotation[1] ** 2 + rotation[2] ** 2)
    return (
        _rotate_row(get_vector3(x, 6), rotation, gain)
        + _rotate_row(get_vector3(x, 9), rotation, gain)
        + _rotate_row(get_vector3(x, 12), rotation, gain)
    )


def retract(x: Array, delta: Array) -> Vector:
    position = add_vectors(get_vector3(x, 0), get_vector3(delta, 0), 1.0)
    velocity = add_vectors(get_vector3(x, 3), get_vector3(delta, 3), 1.0)
    omega = add_vectors(get_vector3(x, 15), get_vector3(delta, 9), 1.0)
    return position + velocity + _rotate_attitude(x, get_vector3(delta, 6)) + omega


def compute_difference(y: Array, x: Array) -> Vector:
    """Return the δ for which retract(x, δ) = y."""
    axis: Vector = (0.0, 0.0, 0.0)
    trace = 0.0
    for row in (6, 9, 12):
        axis = add_vectors(axis, cross(get_vector3(y, row), get_vector3(x, row)), 1.0)
        trace += x[row] * y[row] + x[row + 1] * y[row + 1] + x[row + 2] * y[row + 2]
    position = subtract_vectors(get_vector3(y, 0), get_vector3(x, 0))
    velocity = subtract_vectors(get_vector3(y, 3), get_vector3(x, 3))
    omega = subtract_vectors(get_vector3(y, 15), get_vector3(x, 15))
    return position + velocity + scale_vector(axis, 2 / max(1 + trace, 1e-6)) + omega


def compute_hover_state(x: Array, down: Vector) -> Vector:
    """Return rest at the goal, after the shortest rotation of the third body axis onto the unit vector ``down``."""
    target = to_body_frame(x, down)
    scale = 2 / max(1 + target[2], 1e-6)
    attitude = _rotate_attitude(x, (-scale * target[1], scale * target[0], 0.0))
    return (0.0, 0.0, 0.0, 0.0, 0.0, 0.0) + attitude + (0.0, 0.0, 0.0)


def compute_body_errors(x: Array, tilt: Vector) -> Vector:
    """Return (Rᵀ·position, Rᵀ·velocity, tilt, Ω), which are smooth, yaw-invariant, and zero at hover."""
    return to_body_frame(x, get_vector3(x, 0)) + to_body_frame(x, get_vector3(x, 3)) + tilt + get_vector3(x, 15)


def sample_states(
    rng: np.random.Generator, count: int, distance: float, speed: float, tilt: float, rate: float
) -> Array:
    """Sample x, v and Ω uniformly from balls, a tilt of up to ``tilt`` [rad] about a horizontal axis, and any yaw."""
    directions = rng.standard_normal((3, 3, count))
    yaw, tilt_direction, tilt_angle = rng.random((3, count)) * [[2 * np.pi], [2 * np.pi], [tilt]]
    radii = np.cbrt(rng.random((3, 1, count))) * np.reshape([distance, speed, rate], (3, 1, 1))
    states = np.zeros((18, count))
    states[0:3], states[3:6], states[15:18] = directions * radii / np.sqrt((directions**2).sum(axis=1, keepdims=True))
    states[[6, 10]] = np.cos(yaw)
    states[7] = -np.sin(yaw)
    states[9] = np.sin(yaw)
    states[14] = 1.0
    norm = 2 * np.tan(tilt_angle / 2)
    states[6:15] = _rotate_attitude(states, (norm * np.cos(tilt_direction), norm * np.sin(tilt_direction), 0.0))
    return states.T.copy()


def draw_quadrotor(figure: Any, x: Array, r: Array, p: Any) -> None:
    """Draw the vehicle and its goal from the side and from above. The tip of the first body axis is red."""
    tips = x[:3] + p.arm * np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]]) @ x[6:15].reshape(3, 3).T
    for axes, title, vertical_index in zip(figure.subplots(1, 2), ("side", "top"), (2, 1), strict=True):
        axes.plot(0, 0, "g+", markersize=14)
        for arm in (tips[:2], tips[2:]):
            axes.plot(arm[:, 0], arm[:, vertical_index], "k-o", markersize=4)
        axes.plot(tips[0, 0], tips[0, vertical_index], "ro", markersize=5)
        axes.set(title=f"{title} [m]", xlim=(-2, 2), ylim=(2, -2), aspect="equal")
