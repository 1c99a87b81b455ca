"""Convert between SB3's observations and the model's states and θ̂."""

import numpy as np
from torch import Tensor

from sb3_sca.critic.critic import Critic
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.view import ObservationSlice


def to_array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.detach().cpu().numpy(), dtype=np.float64)


class ObservationDecoder:
    """All parts of a policy share one decoder, so ``set_env`` has only one ``view`` to replace."""

    def __init__(self, critic: Critic, view: ObservationSlice) -> None:
        self.view = view
        self._model = critic.model
        self._adapts = critic.adapts

    def decode_estimates(self, observations: Array) -> tuple[Array, Array]:
        """Return the states, (n, n_state), and θ̂, (n, n_conditions), that ``IdentifyCondition`` wrote."""
        model = self._model
        rows = self.view.extract(observations)
        if self.view.frame is not None:
            rows = model.frames[self.view.frame].decode(rows)
        states = rows[:, : model.n_state]
        theta = rows[:, model.n_state : model.n_state + len(model.space)]
        return states.copy(), theta.copy()

    def get_control_theta(self, theta: Array) -> Array:
        """Return ``theta``, or θ₀ if the fit found adapting worse than the fixed base."""
        return theta if self._adapts else np.tile(self._model.space.nominal_theta, (len(theta), 1))

    def decode(self, observations: Array) -> tuple[Array, Array]:
        """Return the states and the θ that the policy acts on."""
        states, theta = self.decode_estimates(observations)
        return states, self.get_control_theta(theta)

    def encode(self, states: Array, theta: Array, shape: tuple[int, ...]) -> Array:
        """Return observations that decode to ``states`` and ``theta``. Their other entries are zero."""
        view = self.view
        rows = np.hstack([states, theta])
        if view.frame is not None:
            rows = self._model.frames[view.frame].encode(rows)
        observations = np.zeros((len(rows), np.prod(shape)), dtype=np.float32)
        observations[:, view.start : view.start + rows.shape[1]] = rows / view.scale
        return observations.reshape(-1, *shape)
