"""Observations with a quadrotor's yaw symmetry removed."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_sca.models.model import Model
from sb3_sca.plants.quadrotor.layouts import LayoutLike, parse_layout
from sb3_sca.plants.quadrotor.symmetry import STATE_SIZE, to_canonical, yaw_frames
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import match_name
from sb3_sca.wrappers.discovery import OBSERVATION_KEY, ObservationSource
from sb3_sca.wrappers.lookup import get_env_attr


def _find_wind_columns(model: Model | None, frame: str) -> list[int]:
    """Return the columns of the horizontal wind that an inner ``IdentifyCondition`` estimates with ``model``."""
    if model is None or not model.frame_conditions:
        return []
    indices = list(model.frame_conditions)
    space = model.space
    is_isotropic = len(indices) >= 2 and not space.center[indices].any() and not np.ptp(space.half_width[indices])
    if frame != "canonical" or not is_isotropic:
        raise ValueError(
            "The estimated wind can rotate with the state only in the canonical frame, and if both horizontal "
            "components have the same range around zero. Structured policies are yaw-invariant without this wrapper."
        )
    return [model.n_state + index for index in indices]


class _YawReducer:
    """Maps a batch of ``env``'s observations to ``frame``, for both wrappers."""

    def __init__(self, env: gymnasium.Env | VecEnv, frame: str, layout: LayoutLike | None) -> None:
        frame = match_name("CanonicalObservation", "frame", frame, yaw_frames())
        self._layout = None if layout is None else parse_layout(layout)
        space = env.observation_space
        if not isinstance(space, gymnasium.spaces.Box) or len(space.shape) != 1:
            raise ValueError(f"CanonicalObservation needs observations that are one flat Box, but the env has {space}.")
        self._size = space.shape[0]
        model = get_env_attr(env, "sca_model")
        if model is not None and frame not in model.frames:
            raise ValueError(f"{model.task.name} has no yaw symmetry for CanonicalObservation to remove.")
        if get_env_attr(env, "sca_frame") is not None:
            raise ValueError("The env's observation shape is already reduced by another CanonicalObservation.")
        min_size = max(self._layout.used) + 1 if self._layout else STATE_SIZE
        if self._size < min_size:
            raise ValueError(
                f"CanonicalObservation needs observations that start with {min_size} numbers for (x, v, R, Ω), "
                f"but their shape is ({self._size},). For another simulator's quadrotor, give its layout."
            )

        # World-frame 3-vectors that follow the state rotate with it.
        n_vectors = len(self._layout.world_vectors) if self._layout else (get_env_attr(env, "sca_n_preview") or 0) // 3
        frames = model.frames if model and not (self._layout or n_vectors) else yaw_frames(n_vectors)
        self._encode = frames[frame].encode
        identified_model = get_env_attr(env, "sca_identified_model")
        self._wind_columns = _find_wind_columns(identified_model, frame)
        self.has_estimate = identified_model is not None
        bound = np.finfo(np.float32).max
        self.space = gymnasium.spaces.Box(-bound, bound, self(np.ones((1, self._size)))[0].shape, np.float32)

    def __call__(self, observations: Array) -> Array:
        if observations.shape[1:] != (self._size,):
            raise ValueError(f"The observation must have shape ({self._size},), not {observations.shape[1:]}.")
        states = self._layout.standardize(observations) if self._layout else observations
        reduced = self._encode(states).astype(np.float32)
        if self._wind_columns:
            with_wind = np.column_stack([states[:, :STATE_SIZE], states[:, self._wind_columns], np.zeros(len(states))])
            reduced_columns = [column - 1 for column in self._wind_columns]  # the canonical frame drops x₂
            reduced[:, reduced_columns] = to_canonical(with_wind, 1)[:, -3:-1]
        return reduced


class CanonicalObservation(gymnasium.ObservationWrapper, gymnasium.utils.RecordConstructorArgs, ObservationSource):
    """Maps all states that differ by a rotation about the vertical axis to one observation.

    A path's preview rotates with the state. Components that an inner wrapper appended are unchanged. For a vector
    env, such as rotorpy's ``QuadrotorEnv``, the constructor returns a ``VecCanonicalObservation``.

    :param frame: ``"canonical"`` gives Yu and Lee's 17 numbers (x₁, x₃, v, R, Ω), after rotating x₂ to zero.
        ``"body"`` gives the 12 numbers (Rᵀx, Rᵀv, Rᵀe₃, Ω), which are also smooth at the goal.
    :param layout: For another simulator: ``"rotorpy"``, ``"pyflyt"``, or a ``Layout`` or its settings.
    """

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> Any:
        return VecCanonicalObservation(env, *args, **kwargs) if isinstance(env, VecEnv) else super().__new__(cls)

    def __init__(self, env: gymnasium.Env, frame: str = "canonical", layout: LayoutLike | None = None) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, frame=frame, layout=layout)
        super().__init__(env)
        self._reduce = _YawReducer(env, frame, layout)
        self.observation_space = self.sca_observation_space = self._reduce.space
        self.sca_frame = frame

    def observation(self, observation: Array) -> Array:
        reduced = self._reduce(np.asarray(observation)[None])
        return (self.record_observations(reduced) if self._reduce.has_estimate else reduced)[0]

    def step(self, action: Any) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        if self._reduce.has_estimate:
            info[OBSERVATION_KEY] = observation.copy()
        return observation, reward, terminated, truncated, info


class VecCanonicalObservation(VecEnvWrapper, ObservationSource):
    """``CanonicalObservation`` for a whole vector env, in one batch."""

    def __init__(self, venv: VecEnv, frame: str = "canonical", layout: LayoutLike | None = None) -> None:
        self._reduce = _YawReducer(venv, frame, layout)
        self.sca_frame = frame
        self.sca_observation_space = self._reduce.space
        super().__init__(venv, self._reduce.space)

    def _reduce_batch(self, observations: Any) -> Array:
        reduced = self._reduce(np.asarray(observations))
        return self.record_observations(reduced) if self._reduce.has_estimate else reduced

    def reset(self) -> Array:
        return self._reduce_batch(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        reduced = self._reduce_batch(observations)
        for index in np.flatnonzero(dones):
            terminal_observation = infos[index]["terminal_observation"]
            if terminal_observation.ndim == 2:  # rotorpy gives each env the whole batch
                terminal_observation = terminal_observation[index]
            infos[index]["terminal_observation"] = self._reduce(terminal_observation[None])[0]
        if self._reduce.has_estimate:
            for info, observation in zip(infos, reduced.copy(), strict=True):
                info[OBSERVATION_KEY] = info.get("terminal_observation", observation)
        return reduced, rewards, dones, infos
