"""Locate the state and θ̂ in an algorithm's observations, after outer wrappers have stacked or extended them."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.discovery import OBSERVATION_KEY
from sb3_sca.wrappers.lookup import get_env_attr


class ObservationSlice(NamedTuple):
    """Columns ``start:start + size`` of the flattened observation, times ``scale``, are our wrappers' output."""

    frame: str | None  # of a CanonicalObservation, if there is one
    size: int
    start: int = 0
    scale: float = 1.0
    """Other than 1 only in models that 0.5.0 or earlier trained behind a ``VecNormalize``, which divides by it."""

    def extract(self, observations: Array) -> Array:
        """Return this slice of a batch of ``observations``."""
        return self.scale * observations.reshape(len(observations), -1)[:, self.start : self.start + self.size]

    def matches(self, observation: Array, expected: Array) -> bool:
        return np.allclose(self.extract(observation[None])[0], expected, rtol=1e-5, atol=1e-7, equal_nan=True)

    def locate(self, observation: Array, expected: Array) -> ObservationSlice:
        """Return the last slice of ``observation`` that equals ``expected``. In a frame stack, that is the newest."""
        for start in reversed(range(np.size(observation) - self.size + 1)):
            if (view := self._replace(start=start)).matches(observation, expected):
                return view
        raise ValueError(
            "A wrapper outside IdentifyCondition changes the observation's values, but the model needs physical units. "
            "Appending numbers and stacking frames is fine, and so is VecNormalize instead of NormalizeObservation."
        )

    def get_theta_columns(self, model: Model) -> Array:
        """Return the indices of θ̂ in the flattened observation."""
        states = model.equilibrium_state[None]
        n_state = (model.frames[self.frame].encode(states) if self.frame else states).shape[1]
        return self.start + n_state + np.arange(len(model.space))


def get_default_view(env: VecEnv) -> ObservationSlice:
    """Return the slice that applies if no outer wrapper changes the observation."""
    return ObservationSlice(get_env_attr(env, "sca_frame"), get_env_attr(env, "sca_observation_space").shape[0])


def measure_view(env: VecEnv) -> ObservationSlice:
    """If an outer wrapper has changed the observation space, take one step to locate the slice."""
    view = get_default_view(env)
    if env.observation_space == get_env_attr(env, "sca_observation_space"):
        return view
    space = env.action_space
    action = (space.low + space.high) / 2 if isinstance(space, spaces.Box) else getattr(space, "start", 0)
    env.reset()
    observations, _, _, infos = env.step(np.array([action] * env.num_envs))
    if not isinstance(observations, np.ndarray):
        raise ValueError(f"A structured policy needs Box observations, but a wrapper gives {env.observation_space}.")
    return view.locate(infos[0].get("terminal_observation", observations[0]), infos[0][OBSERVATION_KEY])
