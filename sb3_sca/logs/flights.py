"""Convert a flight log to the quadrotors' measurement (x, v, R, Ω), with z down, and find the steps to exclude."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from sb3_sca.config.log_layout import Attitude, LogLayout
from sb3_sca.utils.arrays import Array

MEASUREMENT_SIZE = 18
QUANTITIES = {
    "position [m]": ("x", "y", "z"),
    "velocity [m/s]": ("v_x", "v_y", "v_z"),
    "attitude [rad]": ("roll", "pitch", "yaw"),
    "angular velocity [rad/s]": ("roll_rate", "pitch_rate", "yaw_rate"),
}
UNITS = {"position": "m", "velocity": "m/s", "attitude": "rad", "angular_velocity": "rad/s"}
CHANNELS = tuple(name for names in QUANTITIES.values() for name in names)  # the coordinates of δ
UNLOGGED_ANGLE_STD = 0.5  # [rad] An unlogged angle is measured as zero with this noise, which keeps estimates upright.
_FLU_TO_FRD = np.array([1.0, -1.0, -1.0])  # forward-left-up to forward-right-down


class GroundConfig(NamedTuple):
    """A vehicle rests if its rotors idle and its height holds throughout a window."""

    window_seconds: float = 0.2
    max_idle_action: float = -0.5  # scaled to [−1, 1]
    max_height_change: float = 0.03  # [m]


class ResetConfig(NamedTuple):
    """A reset of the vehicle's state estimator is a lasting jump that is far larger than its neighbors."""

    trend_samples: int = 9  # over which the local rate of change is a median
    persistence_samples: int = 7  # a median over these removes outliers of up to 3 samples, and preserves a step
    neighbor_samples: int = 201
    neighbor_rank: int = -9  # a jump is compared with the ninth largest among its neighbors
    min_neighbor_ratio: float = 8.0


_GROUND = GroundConfig()
_RESETS = ResetConfig()
# The smallest reset, by column of the measurement: position [m], velocity [m/s], and the heading vector.
_MIN_JUMPS = {0: 0.05, 1: 0.05, 2: 0.05, 3: 0.2, 4: 0.2, 5: 0.2, 6: 0.05, 9: 0.05}


def unwrap_attitude(attitude: Attitude, columns: list[Array]) -> None:
    """Remove jumps of 2π in Euler angles and sign flips of quaternions, in place, so that they can be interpolated."""
    if attitude.format == "euler":
        for angles in columns:
            angles[np.isfinite(angles)] = np.unwrap(angles[np.isfinite(angles)])
    elif attitude.format != "matrix":
        is_complete = np.isfinite(sum(columns))
        dot_products = sum(column[is_complete][1:] * column[is_complete][:-1] for column in columns)
        signs = np.cumprod(np.append(1.0, np.where(np.less(dot_products, 0), -1.0, 1.0)))
        for column in columns:
            column[is_complete] *= signs[: is_complete.sum()]


def _to_rotation_matrices(attitude: Attitude, values: Array) -> Array:
    """Return (n, 3, 3), with NaN where ``values`` are missing."""
    if attitude.format == "matrix":
        return values.reshape(-1, 3, 3)
    matrices = np.full((len(values), 3, 3), np.nan)
    if attitude.format == "euler":
        values = np.where([name is None for name in attitude.columns], 0.0, values)
        is_valid = np.isfinite(values).all(axis=1)
        if is_valid.any():
            _check_radians(values[is_valid])
            matrices[is_valid] = Rotation.from_euler("xyz", values[is_valid]).as_matrix()
    else:
        is_valid = np.isfinite(values).all(axis=1) & (np.linalg.norm(values, axis=1) > 0)
        matrices[is_valid] = Rotation.from_quat(values[is_valid], scalar_first=attitude.format == "wxyz").as_matrix()
    return matrices


def _check_radians(angles: Array) -> None:
    changes = np.abs(np.diff(angles, axis=0)).max(axis=1)
    if (len(changes) and np.median(changes) > 1) or np.median(np.abs(angles[:, 1])) > np.pi / 2:
        raise ValueError("The logged attitude is too large for radians. Give `unit: deg` in `attitude`.")


def assemble_measurements(layout: LogLayout, quantities: dict[str, Array]) -> Array:
    """Return the measurements (n, 18) for ``quantities``, which are in SI units and in the log's frames."""
    n_rows = len(next(iter(quantities.values())))
    missing = np.full((n_rows, 3), np.nan)
    position = quantities.get("position", missing)
    velocity = quantities.get("velocity", missing)
    angular_velocity = quantities.get("angular_velocity", missing)
    rotation = np.full((n_rows, 3, 3), np.nan)
    if layout.attitude:
        rotation = _to_rotation_matrices(layout.attitude, quantities["attitude"])
    if layout.velocity and layout.velocity.frame == "body":
        velocity = np.einsum("nij,nj->ni", rotation, velocity)
    if layout.angular_velocity and layout.angular_velocity.frame == "world":
        angular_velocity = np.einsum("nij,ni->nj", rotation, angular_velocity)
    signs = _FLU_TO_FRD if layout.z_up else np.ones(3)
    rotation = rotation * np.outer(signs, signs)
    return np.hstack([signs * position, signs * velocity, rotation.reshape(-1, 9), signs * angular_velocity])


def get_unlogged_angles(layout: LogLayout) -> list[int]:
    """Return the coordinates of δ whose Euler angle wasn't logged."""
    names = layout.attitude.columns if layout.attitude else []
    return [CHANNELS.index("roll") + axis for axis, name in enumerate(names) if name is None]


def detect_ground_contact(measurements: Array, actions: Array, dt: float, clearance: float) -> Array:
    """Return the mask of steps at rest, and of the adjacent steps within ``clearance`` [m] of that height."""
    steps = np.arange(len(actions))
    measured_steps = np.flatnonzero(np.isfinite(measurements[:, 2]))
    height = np.interp(steps, measured_steps, measurements[measured_steps, 2]) if len(measured_steps) else 0.0 * steps
    window = max(round(_GROUND.window_seconds / dt), 2)
    height_change = ndimage.maximum_filter1d(height, window) - ndimage.minimum_filter1d(height, window)
    is_idle = ndimage.maximum_filter1d(actions.mean(axis=1), window) < _GROUND.max_idle_action
    at_rest = is_idle & (height_change < _GROUND.max_height_change)
    on_ground = at_rest.copy()
    for (rest,) in ndimage.find_objects(ndimage.label(at_rest)[0]):
        for edge, direction in ((rest.start, -1), (rest.stop - 1, 1)):
            step = edge + direction
            while 0 <= step < len(height) and not on_ground[step] and abs(height[step] - height[edge]) < clearance:
                on_ground[step] = True
                step += direction
    return on_ground


def _find_jumps(steps: Array, values: Array, min_jump: float) -> Array:
    """Return each index i at which ``values`` shifts lastingly from i to i + 1, beyond its local rate of change."""
    changes = np.diff(values)
    if len(changes) < _RESETS.trend_samples or np.abs(changes).max() < min_jump:
        return np.empty(0, dtype=int)
    intervals = np.diff(steps)
    rates = ndimage.median_filter(changes / intervals, _RESETS.trend_samples, mode="mirror")
    offsets = np.append(0, np.cumsum(changes - rates * intervals))
    jumps = np.abs(np.diff(ndimage.median_filter(offsets, _RESETS.persistence_samples, mode="nearest")))
    # The error of extrapolating a rate grows with the square of the interval, which is longer where samples were lost.
    jumps /= np.maximum(intervals / np.median(intervals), 1) ** 2
    typical_jumps = ndimage.rank_filter(jumps, _RESETS.neighbor_rank, _RESETS.neighbor_samples, mode="mirror")
    return np.flatnonzero(jumps > np.maximum(_RESETS.min_neighbor_ratio * typical_jumps, min_jump))


def detect_resets(measurements: Array) -> Array:
    """Return the mask of steps during which the logged position, velocity or heading jumps."""
    mask = np.zeros(len(measurements), dtype=bool)
    for column, min_jump in _MIN_JUMPS.items():
        steps = np.flatnonzero(np.isfinite(measurements[:, column]))
        for index in _find_jumps(steps, measurements[steps, column], min_jump):
            mask[steps[index] : steps[index + 1] + 1] = True
    return mask
