"""The recent observations and actions of an env whose observation is noisy or partial."""

from itertools import pairwise

import numpy as np
from pydantic import Field

from sb3_sca.models.adapters.pool import Transitions
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import Settings

FORECAST_STEPS = 3
"""The prediction horizon of identification. η's effect grows with the horizon, while the state's error doesn't."""


class ObserverConfig(Settings):
    """The measured noise of a partially observed env, and the structure of its latent state."""

    reason: str
    noise: list[float]
    """The standard deviation of each observation component's noise."""
    lags: list[int]
    """The boundaries [steps] of the windows over which the history is averaged. Older windows are longer."""
    n_hidden: int
    """The number of latent components that follow the observed ones in the state."""
    usual_std: list[float] = Field(default_factory=list)
    """The typical prediction error of each observation component, after training."""


def find_successors(data: Transitions, n_envs: int) -> Array:
    """Return the index of the transition that continues each one in a pool's ``data``, or −1 if none does."""
    continues = (data.next_states[:-n_envs] == data.states[n_envs:]).all(axis=1) & ~data.terminal[:-n_envs]
    indices = np.where(continues, np.arange(n_envs, len(data.states)), -1)
    return np.append(indices, np.full(n_envs, -1))


class History:
    """Buffers for ``env_count`` envs, newest step first. They are padded with an episode's first observation."""

    def __init__(self, lags: list[int], env_count: int, n_observed: int, n_action: int) -> None:
        self._length = lags[-1]
        # (len(lags), length): averages the steps of each window
        self._mean_weights = np.zeros((len(lags), self._length))
        for window_index, (start, stop) in enumerate(pairwise([0, *lags])):
            self._mean_weights[window_index, start:stop] = 1 / (stop - start)
        # (len(lags) + 1, length + 1): the newest observation, then the differences between successive window means
        levels = np.zeros((len(lags) + 1, self._length + 1))
        levels[0, 0] = 1.0
        levels[1:, 1:] = self._mean_weights
        self._difference_weights = np.vstack([levels[:1], -np.diff(levels, axis=0)])
        capacity = self._length + FORECAST_STEPS
        self.observations = np.zeros((env_count, capacity, n_observed))
        self._actions = np.zeros((env_count, capacity, n_action + 1))  # the last column is 1 if valid, 0 if padding

    def start(self, env_indices: Array | slice, observations: Array) -> None:
        self.observations[env_indices] = observations[:, None]
        self._actions[env_indices] = 0.0

    def push(self, actions: Array, observations: Array) -> None:
        self.observations[:, 1:] = self.observations[:, :-1]
        self.observations[:, 0] = observations
        self._actions[:, 1:] = self._actions[:, :-1]
        self._actions[:, 0, :-1] = actions
        self._actions[:, 0, -1] = 1.0

    def rows(self, lag: int = 0) -> Array:
        """Return the features as of ``lag`` steps ago: the observation, its window differences, the mean actions."""
        differences = self._difference_weights @ self.observations[:, lag : lag + self._length + 1]
        mean_actions = self._mean_weights @ self._actions[:, lag : lag + self._length]
        parts = [part.reshape(len(part), -1) for part in (differences, mean_actions)]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def get_forecast_inputs(self, actions: Array) -> Array:
        """Return the features of ``FORECAST_STEPS - 1`` steps ago, then the actions since, ending with ``actions``.

        Each action is followed by its validity flag.
        """
        lag = FORECAST_STEPS - 1
        past_actions = self._actions[:, lag - 1 :: -1].reshape(len(actions), -1)  # oldest first
        return np.hstack([self.rows(lag), past_actions, actions, np.ones((len(actions), 1))])
