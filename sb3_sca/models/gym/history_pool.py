"""An ``EnvPool`` whose states depend on the history of observations and actions."""

from collections.abc import Callable

import numpy as np

from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.adapters.pool import EnvPool, Transitions
from sb3_sca.models.gym.history import History
from sb3_sca.utils.arrays import Array


class HistoryPool(EnvPool):
    """The states are ``encode(history features, true θ)``, or without ``encode`` the features themselves."""

    def __init__(
        self,
        make_env: EnvFactory,
        env_count: int,
        lags: list[int],
        encode: Callable[[Array, Array], Array] | None = None,
    ) -> None:
        super().__init__(make_env, env_count)
        self._lags = lags
        self._encode = encode

    def _compute_states(self, theta: Array) -> Array:
        features = self._history.rows()
        return self._encode(features, theta) if self._encode else features

    def reset(self, seed: int, eta: Array) -> Array:
        super().reset(seed, eta)
        self._history = History(self._lags, len(self), self.observations.shape[1], len(self.actions.low))
        self._history.start(slice(None), self.observations)
        self.states = self._compute_states(self.space.encode(eta))
        return self.states

    def step(self, actions: Array, eta: Array, active_mask: Array | None = None) -> Transitions:
        step = super().step(actions, eta, active_mask)
        states = self._compute_states(step.theta)
        self._history.push(step.actions, step.next_states)
        next_states = self._compute_states(step.theta)
        self.states = next_states
        if self.episode_start.any():
            self._history.start(self.episode_start, self.observations[self.episode_start])
            self.states = np.where(self.episode_start[:, None], self._compute_states(step.theta), next_states)
        return step._replace(states=states, next_states=next_states)
