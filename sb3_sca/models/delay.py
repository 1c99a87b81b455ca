"""An actuator that applies each action some steps late, as an inverter or a radio link does."""

from collections.abc import Iterator

import numpy as np

from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class DelayLine:
    """A FIFO queue of ``model.action_delay`` actions for ``n`` envs. Without a delay, actions pass through."""

    def __init__(self, model: Model, n: int) -> None:
        self._model = model
        self.pending = [np.zeros((n, model.n_action)) for _ in range(model.action_delay)]  # the oldest first

    def clear(self, env_indices: Array | slice, states: Array) -> None:
        """Start episodes at ``states``, by filling the queue with the equilibrium action at η₀."""
        if self.pending:
            initial_actions = self._get_initial_actions(states)
            for actions in self.pending:
                actions[env_indices] = initial_actions

    def _get_initial_actions(self, states: Array) -> Array:
        model = self._model
        actions = model.get_equilibrium_action(states, model.tile_nominal_theta(len(states)))
        return model.project_action(np.nan_to_num(actions))

    def push(self, actions: Array) -> Array:
        """Enqueue ``actions``, and return those that take effect in this step."""
        if not self.pending:
            return actions
        self.pending.append(actions.copy())
        return self.pending.pop(0)

    def iter_pending_actions(self) -> Iterator[tuple[Array, Array | None]]:
        """Yield (actions, mask), oldest first. The mask (n, 1) selects the envs that they apply to; None means all."""
        return ((actions, None) for actions in self.pending)

    def predict_through_delay(self, states: Array, theta: Array, bias: Array | None = None) -> Array:
        """Predict the states at which the next action takes effect. ``bias`` is a δ that is added at each step."""
        for actions, mask in self.iter_pending_actions():
            next_states = self._model.predict(states, actions, theta)
            if bias is not None:
                next_states = self._model.retract(next_states, bias)
            states = next_states if mask is None else np.where(mask, next_states, states)
        return states
