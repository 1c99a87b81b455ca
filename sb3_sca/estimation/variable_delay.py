"""A delay line whose length is identified online."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from sb3_sca.models.delay import DelayLine
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class VariableDelayLine(DelayLine):
    """The task's delay line, followed by each env's ``extra_delays``, which are less than ``history_length``."""

    def __init__(self, model: Model, n_envs: int, history_length: int) -> None:
        super().__init__(model, n_envs)
        # The outputs of the task's delay line.
        self._action_history = deque(np.zeros((history_length, n_envs, model.n_action)), history_length)
        self.extra_delays = np.zeros(n_envs, dtype=np.int64)
        self._max_extra_delay = 0

    def clear(self, env_indices: Array | slice, states: Array) -> None:
        super().clear(env_indices, states)
        history = np.array(self._action_history)
        history[:, env_indices] = self._get_initial_actions(states)
        self._action_history.extend(history)
        self.set_extra_delays(env_indices, 0)

    def set_extra_delays(self, env_indices: Array | slice | int, delays: Array | int) -> None:
        self.extra_delays[env_indices] = delays
        self._max_extra_delay = int(self.extra_delays.max())

    def push(self, actions: Array) -> Array:
        actions = super().push(actions)
        self._action_history.append(actions.copy())
        if not self._max_extra_delay:
            return actions
        delays = self.extra_delays.tolist()
        return np.array([self._action_history[-1 - delay][env_index] for env_index, delay in enumerate(delays)])

    def iter_pending_actions(self) -> Iterator[tuple[Array, Array | None]]:
        for age in range(self._max_extra_delay, 0, -1):
            yield self._action_history[-age], (self.extra_delays >= age)[:, None]
        yield from super().iter_pending_actions()

    def predict_through_delay(self, states: Array, theta: Array, bias: Array | None = None) -> Array:
        if not (self._max_extra_delay or self.pending):  # the common case, without the cost of the generators
            return states
        return super().predict_through_delay(states, theta, bias)
