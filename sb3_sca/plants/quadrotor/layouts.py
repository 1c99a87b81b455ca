"""The observation layouts of other simulators' quadrotors, and their conversion to the built-in state."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import NonNegativeInt, model_validator
from scipy.spatial.transform import Rotation

from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import Settings, match_name

Axes = Literal["world", "body"]
_Z_UP_SIGNS = np.array([1.0, -1.0, -1.0])  # forward-left-up to forward-right-down


class Layout(Settings):
    """The start index of every vector in an observation. All other entries are assumed to be yaw-invariant.

    The attitude maps body vectors to world vectors. The defaults are the built-in quadrotor's.
    """

    position: NonNegativeInt = 0
    velocity: NonNegativeInt = 3
    attitude: NonNegativeInt = 6
    angular_velocity: NonNegativeInt = 15
    attitude_format: Literal["matrix", "matrix_by_columns", "quaternion_wxyz", "quaternion_xyzw"] = "matrix"
    velocity_frame: Axes = "world"
    angular_velocity_frame: Axes = "body"
    z_up: bool = False
    world_vectors: tuple[NonNegativeInt, ...] = ()
    """Further vectors in the world frame, such as wind."""
    goal: tuple[float, float, float] | NonNegativeInt = (0.0, 0.0, 0.0)
    """The goal's position, or the index at which the observation holds it."""

    @property
    def _attitude_end(self) -> int:
        return self.attitude + (9 if self.attitude_format.startswith("matrix") else 4)

    @property
    def used(self) -> list[int]:
        """The indices of all entries that the layout describes."""
        goal = [self.goal] if isinstance(self.goal, int) else []
        vectors = [self.position, self.velocity, self.angular_velocity, *self.world_vectors, *goal]
        return [*range(self.attitude, self._attitude_end), *(start + i for start in vectors for i in range(3))]

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if overlap := sorted({index for index in self.used if self.used.count(index) > 1}):
            raise ValueError(f"The layout puts two quantities at the indices {overlap}.")
        return self

    def _get_rotation_matrices(self, observations: Array) -> Array:
        attitude = observations[:, self.attitude : self._attitude_end]
        if self.attitude_format.startswith("quaternion"):
            return Rotation.from_quat(attitude, scalar_first=self.attitude_format == "quaternion_wxyz").as_matrix()
        return attitude.reshape(-1, 3, 3).transpose((0, 1, 2) if self.attitude_format == "matrix" else (0, 2, 1))

    def _get_goals(self, observations: Array) -> Array:
        return observations[:, self.goal : self.goal + 3] if isinstance(self.goal, int) else np.array(self.goal)

    def standardize(self, observations: Array) -> Array:
        """Convert a batch to (x, v, R, Ω, world vectors, other entries), with z down and x relative to the goal."""
        observations = observations.astype(float)
        position, velocity, omega, *world_vectors = (
            observations[:, start : start + 3]
            for start in (self.position, self.velocity, self.angular_velocity, *self.world_vectors)
        )
        matrices = self._get_rotation_matrices(observations)
        if self.velocity_frame == "body":
            velocity = np.einsum("nij,nj->ni", matrices, velocity)
        if self.angular_velocity_frame == "world":
            omega = np.einsum("nij,ni->nj", matrices, omega)
        signs = _Z_UP_SIGNS if self.z_up else np.ones(3)
        position = signs * (position - self._get_goals(observations))
        attitude = (matrices * np.outer(signs, signs)).reshape(-1, 9)
        world_vectors = [signs * vector for vector in world_vectors]
        other_entries = np.delete(observations, self.used, axis=1)
        return np.hstack([position, signs * velocity, attitude, signs * omega, *world_vectors, other_entries])

    def rotate(self, observation: Array, angle: float) -> Array:
        """Return ``observation`` rotated by ``angle`` [rad] about the vertical axis through the goal."""
        rotated = observation.astype(float)
        rotation = Rotation.from_euler("z", angle)
        goal = self._get_goals(rotated[None]).ravel()
        position = slice(self.position, self.position + 3)
        rotated[position] = goal + rotation.apply(rotated[position] - goal)
        frames = {self.velocity: self.velocity_frame, self.angular_velocity: self.angular_velocity_frame}
        for start in (*self.world_vectors, *(start for start, frame in frames.items() if frame == "world")):
            rotated[start : start + 3] = rotation.apply(rotated[start : start + 3])
        matrix = rotation.as_matrix() @ self._get_rotation_matrices(rotated[None])[0]
        if self.attitude_format.startswith("quaternion"):
            attitude = Rotation.from_matrix(matrix).as_quat(scalar_first=self.attitude_format == "quaternion_wxyz")
        else:
            attitude = matrix.ravel("C" if self.attitude_format == "matrix" else "F")
        rotated[self.attitude : self._attitude_end] = attitude
        return rotated


PRESETS: dict[str, dict[str, Any]] = {
    "rotorpy": {"attitude_format": "quaternion_xyzw", "angular_velocity": 10, "z_up": True},
    "pyflyt": {  # QuadX-Hover, with its default quaternions
        "angular_velocity": 0,
        "attitude": 3,
        "attitude_format": "quaternion_xyzw",
        "velocity": 7,
        "velocity_frame": "body",
        "position": 10,
        "z_up": True,
        "goal": (0.0, 0.0, 1.0),
    },
}
LayoutLike = Layout | str | Mapping[str, Any]


def parse_layout(spec: LayoutLike) -> Layout:
    """Accept a layout, a preset's name, or settings, which may start from a ``preset``."""
    if isinstance(spec, Layout):
        return spec
    settings = {"preset": spec} if isinstance(spec, str) else dict(spec)
    if "preset" in settings:
        name = match_name("sb3-sca", "layout preset", settings.pop("preset"), PRESETS)
        settings = PRESETS[name] | settings
    return Layout.parse(settings)
