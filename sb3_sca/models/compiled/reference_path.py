"""Reference paths for simulated plants. A path is an array (steps, width), with one reference per step."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_sca.config.tracking import MAX_ABS_VALUE
from sb3_sca.models.compiled.governor import Governor
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import as_count, match_name

PathLike = str | ArrayLike | Callable[[np.random.Generator], ArrayLike]
_RANDOM_PATH_NAMES = "random", "random_with_heading"
_RANDOM_PATH_EPISODES = 4  # the length of a random path
_WAYPOINT_SPACING = 0.4  # as a fraction of the plant's horizon
_PREVIEW_SPACING = 0.04  # likewise
_SPLINE_DEGREE = 3
_MAX_ANGLE_CHANGE = 0.6  # [rad] between waypoints
_ANGLE_WEIGHT = 0.1  # [1/rad²] in the cost
_MAX_PREVIEW_POINTS = 1000


def interpolate_waypoints(waypoints: Array, steps_per_waypoint: int) -> Array:
    """Return a cubic B-spline that starts and ends at rest. It stays within the waypoints' convex hull."""
    from scipy.ndimage import uniform_filter1d  # slow to import

    path = np.pad(waypoints, ((1, 2), (0, 0)), "edge").repeat(steps_per_waypoint, axis=0)
    for _ in range(_SPLINE_DEGREE):
        path = uniform_filter1d(path, steps_per_waypoint, axis=0, mode="nearest")
    return path[steps_per_waypoint // 2 :]


class PathGenerator:
    """Holds a path for each of ``n`` envs. Its columns are the plant's reference or goal, then any angles.

    :param path: The path of every episode, a function from a random generator to one, or one of
        ``_RANDOM_PATH_NAMES``.
    :param preview: How many points of the path an observation holds, starting with the current one.
    """

    def __init__(self, model: PlantModel, n: int, path: PathLike, preview: int) -> None:
        self._model = model
        self._guide = model.make_guide()
        self._goal_indices = list(model.goal_indices)
        self._reference_size = model.n_reference or len(self._goal_indices)
        if not self._reference_size:
            raise ValueError(f"{model.task.name} has no goal or reference, so it can't follow a path.")

        self._valid_widths = sorted({self._reference_size, self._reference_size + len(self._guide.angles)})
        if isinstance(path, str):
            path = match_name(model.task.name, "path", path, _RANDOM_PATH_NAMES[: len(self._valid_widths)])
            self.width = self._valid_widths[_RANDOM_PATH_NAMES.index(path)]
        elif callable(path):
            self.width = self.validate_path(path(np.random.default_rng(0))).shape[1]
        else:
            path = self.validate_path(path)
            self.width = path.shape[1]
        self._valid_widths = [self.width]  # the observation space depends on it
        self._source = path

        point_count = as_count(preview, "preview", minimum=0)
        if point_count > _MAX_PREVIEW_POINTS:
            raise ValueError(f"The preview can have at most {_MAX_PREVIEW_POINTS} points, not {preview}.")
        self._preview_steps = max(round(_PREVIEW_SPACING * model.plant.horizon), 1) * np.arange(point_count)
        self._governor = Governor(model, self._guide.reach) if self._guide.governs else None
        self._pending_paths: dict[int, Array] = {}
        self.paths = [np.zeros((1, self.width))] * n
        """Each env's path from the current step on."""
        self.reference = np.zeros((n, self._reference_size))
        """Each path's current row, after the governor has limited it."""
        self.replaced_indices: list[int] = []
        """The envs whose path was replaced at the end of the last step."""

    def validate_path(self, path: Any) -> Array:
        """Validate a user's ``path``, and return it as a float64 array (steps, width)."""
        rows = np.array(path, dtype=np.float64, ndmin=2)
        if rows.ndim != 2 or not len(rows) or rows.shape[1] not in self._valid_widths:
            shapes = " or ".join(f"(steps, {width})" for width in self._valid_widths)
            raise ValueError(f"A path of this env must have shape {shapes}, not {np.shape(path)}.")
        is_valid = (np.abs(rows) < MAX_ABS_VALUE).all(axis=1)
        if not is_valid.all():
            index = is_valid.argmin()
            raise ValueError(
                f"A path's numbers must be finite and under {MAX_ABS_VALUE:g}, but row {index} is {rows[index]}."
            )
        return rows

    def _sample_path(self, rng: np.random.Generator, state: Array, eta: Array) -> Array:
        """Interpolate waypoints that are drawn like the plant's references, or else like its initial positions."""
        model = self._model
        n_x = model.n_state - model.n_reference
        steps_per_waypoint = max(round(_WAYPOINT_SPACING * model.plant.horizon), 2)
        waypoint_count = math.ceil(_RANDOM_PATH_EPISODES * model.episode_steps / steps_per_waypoint)
        if model.plant.reference:
            p = model.parameters(eta[None])[0]
            references = [model.plant.reference(rng, state[:n_x], p) for _ in range(waypoint_count)]
            waypoints = np.vstack([state[n_x:], *references])
        else:
            positions = model.sample_starts(rng, np.tile(eta, (waypoint_count, 1)))[:, self._goal_indices]
            waypoints = np.pad(positions, ((1, 0), (0, 0)))  # the path starts at the origin
        if angle_count := self.width - self._reference_size:
            increments = rng.uniform(-_MAX_ANGLE_CHANGE, _MAX_ANGLE_CHANGE, (waypoint_count, angle_count))
            angles = np.vstack([self._guide.angles_of(state[None]), increments]).cumsum(axis=0)
            waypoints = np.hstack([waypoints, angles])
        return interpolate_waypoints(waypoints, steps_per_waypoint)

    def start_episode(
        self, env_index: int, rng: np.random.Generator, state: Array, eta: Array, path: Array | None
    ) -> None:
        """Set the env's path. If ``state`` has a reference, overwrite that with the path's first row."""
        if path is None and isinstance(self._source, str):
            path = self._sample_path(rng, state, eta)
        elif path is None:
            path = self.validate_path(self._source(rng) if callable(self._source) else self._source)
        self.paths[env_index] = path
        self.reference[env_index] = path[0, : self._reference_size]
        self._pending_paths.pop(env_index, None)
        if not self._goal_indices:
            state[-self._reference_size :] = self.reference[env_index]

    def replace(self, env_indices: list[int], path: ArrayLike) -> None:
        """Follow ``path`` from the end of the next step."""
        self._pending_paths |= dict.fromkeys(env_indices, self.validate_path(path))

    def get_future_rows(self, steps: Array, env_indices: Array | None = None) -> Array:
        """Return each path's rows at ``steps`` from now, (n, len(steps), width). The last row repeats."""
        paths = self.paths if env_indices is None else [self.paths[index] for index in env_indices]
        return np.array([path.take(steps, axis=0, mode="clip") for path in paths])

    def compute_cost(self, states: Array, actions: Array, theta: Array) -> Array:
        """Return the task's cost with velocities relative to the path's, plus a term for each of the path's angles."""
        model = self._model
        current_rows, next_rows = self.get_future_rows(np.arange(2)).swapaxes(0, 1)
        relative_states = states.copy()
        if velocity_indices := model.plant.goal_rate_indices:
            relative_states[:, velocity_indices] -= (next_rows - current_rows)[:, : len(velocity_indices)] / model.dt
        cost = model.cost(relative_states, model.project_action(actions), theta)
        if self.width > self._reference_size:
            angle_errors = self._guide.angles_of(states) - current_rows[:, self._reference_size :]
            cost += _ANGLE_WEIGHT * 2 * (1 - np.cos(angle_errors)).sum(axis=1)
        return np.fmin(cost, model.cost_bound)

    def advance(self, states: Array) -> Array:
        """Advance every path by one step, and return the change of ``reference``."""
        self.paths = [path[1:] if len(path) > 1 else path for path in self.paths]
        for env_index, path in self._pending_paths.items():
            self.paths[env_index] = path
        self.replaced_indices = list(self._pending_paths)
        self._pending_paths = {}

        previous_reference = self.reference
        self.reference = np.array([path[0, : self._reference_size] for path in self.paths])
        if self._governor:
            origin = previous_reference if self._goal_indices else 0  # positions are relative to the goal
            achieved = self._governor.get_achieved_reference(states) + origin
            self.reference = self._governor.clip_distance(self.reference, achieved)
        return self.reference - previous_reference

    def get_preview(self, env_indices: Array | None = None) -> Array:
        """Return the paths' part of the observations, (n, n_preview). Positions are relative to the goal."""
        rows = self.get_future_rows(self._preview_steps, env_indices)
        if self._goal_indices:
            goals = self.reference if env_indices is None else self.reference[env_indices]
            rows[:, :, : self._reference_size] -= goals[:, None]
        return self._guide.shown(rows).reshape(len(rows), -1).astype(np.float32)
