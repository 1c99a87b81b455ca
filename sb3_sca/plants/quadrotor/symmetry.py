"""The yaw symmetry of a rigid body under gravity, and observations that remove it.

A state row is (x, v, R, Ω): position and velocity in the world frame, R (body to world) row-major, and Ω in the body
frame. Then come ``n_vectors`` further world vectors, such as wind, and then any invariant entries.
"""

from functools import partial

import numpy as np

from sb3_sca.config.plant import Frame
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import interruptible, kernel

STATE_SIZE = 18
_MIN_RADIUS = 1e-6  # [m] from the vertical axis; below it, the position's azimuth is rounding noise


@kernel
def _rotate_in_place(row: Array, cos: float, sin: float, n_vectors: int) -> None:
    """Rotate the horizontal components (i, j) of every world vector in ``row``."""
    for k in range(5 + n_vectors):
        if k < 2:
            i, j = 3 * k, 3 * k + 1
        elif k < 5:  # the columns of R are world vectors
            i, j = 4 + k, 7 + k
        else:
            i, j = 3 * k + 3, 3 * k + 4
        row[i], row[j] = cos * row[i] - sin * row[j], sin * row[i] + cos * row[j]


def rotate_yaw(state: Array, angle: float, n_vectors: int = 0) -> Array:
    """Apply the group action g_θ, a rotation about the vertical axis [rad], to one state."""
    rotated = np.array(state, dtype=float)
    _rotate_in_place(rotated, np.cos(angle), np.sin(angle), n_vectors)
    return rotated


@interruptible
@kernel
def to_canonical(states: Array, n_vectors: int) -> Array:
    """Rotate each state until x₂ = 0, and drop x₂: Yu and Lee's (x₁, x₃, v, R, Ω).

    On the vertical axis, where that rule is undefined, the heading is rotated to zero instead.
    """
    out = np.empty((len(states), states.shape[1] - 1))
    for i in range(len(states)):
        row = states[i].astype(np.float64)
        cos, sin = row[0], row[1]  # of the azimuth, not yet normalized
        if np.hypot(cos, sin) < _MIN_RADIUS:
            cos, sin = row[6], row[9]
        if np.hypot(cos, sin) < _MIN_RADIUS:  # the first body axis is vertical, so the second is horizontal
            cos, sin = row[10], -row[7]
        radius = max(np.hypot(cos, sin), _MIN_RADIUS)
        _rotate_in_place(row, cos / radius, -sin / radius, n_vectors)
        out[i, 0] = row[0]
        for j in range(2, len(row)):
            out[i, j - 1] = row[j]
    return out


def from_canonical(observations: Array) -> Array:
    return np.insert(observations, 1, 0.0, axis=1)


@interruptible
@kernel
def to_body(states: Array, n_vectors: int) -> Array:
    """Return (Rᵀx, Rᵀv, Rᵀe₃, Ω): 12 invariants that, unlike the canonical form, are smooth at the goal."""
    out = np.empty((len(states), states.shape[1] - 6))
    for i in range(len(states)):
        row = states[i]
        for j in range(12, len(row)):
            out[i, j - 6] = row[j]
        for k in range(2 + n_vectors):
            source, target = (3 * k, 3 * k) if k < 2 else (3 * k + 12, 3 * k + 6)
            for j in range(3):
                out[i, target + j] = row[6 + j] * row[source] + row[9 + j] * row[source + 1]
                out[i, target + j] += row[12 + j] * row[source + 2]
    return out


def from_body(observations: Array, n_vectors: int) -> Array:
    """Return one state with these invariants. Its yaw is arbitrary."""
    n = len(observations)
    down = observations[:, 6:9]
    horizontal = np.cross(down, np.eye(3)[np.abs(down).argmin(axis=1)])
    horizontal /= np.linalg.norm(horizontal, axis=1, keepdims=True)
    attitude = np.stack([horizontal, np.cross(down, horizontal), down], axis=1)

    def to_world_frame(vectors: Array) -> Array:
        return (vectors.reshape(n, -1, 3) @ attitude.transpose(0, 2, 1)).reshape(n, -1)

    end = 12 + 3 * n_vectors
    parts = [to_world_frame(observations[:, :6]), attitude.reshape(n, 9), observations[:, 9:12]]
    return np.hstack([*parts, to_world_frame(observations[:, 12:end]), observations[:, end:]])


def yaw_frames(n_vectors: int = 0) -> dict[str, Frame]:
    """Return the yaw-invariant observation frames, for states that are followed by ``n_vectors`` world vectors."""
    return {
        "canonical": Frame(partial(to_canonical, n_vectors=n_vectors), from_canonical),
        "body": Frame(partial(to_body, n_vectors=n_vectors), partial(from_body, n_vectors=n_vectors)),
    }
