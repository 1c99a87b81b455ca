"""Read policies that release 0.2 saved."""

from collections.abc import Mapping

import gymnasium
import numpy as np
from torch import Tensor

from sb3_sca.critic.critic import Critic
from sb3_sca.wrappers.view import ObservationSlice

_CRITIC_PREFIX = "critic.network."
_TARGET_PREFIX = "critic_target.network."


def infer_view(critic: Critic, space: gymnasium.Space) -> ObservationSlice:
    """Those files store no view. They allowed no outer wrappers, and each frame has a different observation size."""
    model = critic.model
    row = np.append(model.equilibrium_state, model.space.nominal_theta)[None]
    sizes = {None: row.size} | {name: frame.encode(row).size for name, frame in model.frames.items()}
    for frame_name, size in sizes.items():
        if space.shape == (size,):
            return ObservationSlice(frame_name, size)
    raise ValueError(f"Observations of shape {space.shape} don't match a critic for {model.task.name}.")


def remove_critic_weights(state: Mapping[str, Tensor], critic: Critic) -> tuple[dict[str, Tensor], bool]:
    """Those state dicts hold the critic's weights. Return the rest, and whether the weights are ``critic``'s."""
    is_same_critic = all(
        np.array_equal(tensor.cpu().numpy(), critic.network.weights.get(name.removeprefix(_CRITIC_PREFIX), ()))
        for name, tensor in state.items()
        if name.startswith(_CRITIC_PREFIX)
    )
    rest = {name: tensor for name, tensor in state.items() if not name.startswith((_CRITIC_PREFIX, _TARGET_PREFIX))}
    return rest, is_same_critic
