"""The off-policy actor's features extractor, structured like a gain-scheduled feedback law."""

from typing import Any

import gymnasium
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_sca.critic.critic import Critic
from sb3_sca.policies.reader import ObservationDecoder, to_array
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.networks import make_mlp

_WIDTH = 64
_MAX_TANH = 0.995  # the actor's tanh still has a gradient here


class FeedbackFeatures(BaseFeaturesExtractor):
    """Returns atanh(u₀), followed by (1 + schedule(x, θ)) ⊙ spread(e), where e are the tracking errors.

    u₀ is the critic's initial action. For a plant it holds the equilibrium, so a linear layer on these features is
    feed-forward plus gain-scheduled feedback, with no steady-state offset. For a wrapped env u₀ is the stored actor's
    action and e = 1, so the layer learns a residual.
    """

    offset: Tensor
    gain: Tensor
    action_gain: Tensor
    """The policy multiplies the actor's tanh by this, so that it reaches the action bounds where u₀ does."""

    def __init__(self, observation_space: gymnasium.Space, critic: Critic, decoder: ObservationDecoder) -> None:
        super().__init__(observation_space, critic.model.n_action + _WIDTH)
        self.critic = critic
        self._decoder = decoder
        self.register_buffer("action_gain", torch.tensor(1 / _MAX_TANH))
        self.register_buffer("offset", torch.tensor(critic.network.weights["offset"]))
        self.register_buffer("gain", torch.tensor(critic.network.weights["gain"]))
        self.schedule = make_mlp(len(self.offset), _WIDTH, _WIDTH)
        self.spread = nn.Linear(critic.model.n_errors, _WIDTH, bias=False)
        with torch.no_grad():  # start near constant gains, which generalize to states that replay lacks
            self.schedule[0].get_parameter("weight").mul_(0.3)
            self.schedule[-1].get_parameter("weight").mul_(0.1)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if prefix + "gain" in state_dict:
            state_dict.setdefault(prefix + "action_gain", torch.tensor(1.0))  # saved by 0.5.0 or earlier
        super()._load_from_state_dict(state_dict, prefix, *args)

    def combine(self, critic_features: Tensor, initial_actions: Tensor) -> Tensor:
        inputs = (critic_features - self.offset) * self.gain
        feed_forward = (initial_actions / self.action_gain).clamp(-_MAX_TANH, _MAX_TANH).atanh()
        feedback = self.spread(inputs[:, : self.spread.in_features])
        return torch.cat([feed_forward, feedback.addcmul(self.schedule(inputs), feedback)], dim=1)

    def compute_features(self, states: Array, theta: Array) -> Tensor:
        critic_features = self.offset.new_tensor(self.critic.model.features(states, theta))
        return self.combine(critic_features, self.offset.new_tensor(self.critic.get_initial_action(states, theta)))

    def forward(self, observations: Tensor) -> Tensor:
        return self.compute_features(*self._decoder.decode(to_array(observations)))


def initialize_as_identity(head: nn.Module) -> None:
    """Make the linear layer in ``head``, which reads ``FeedbackFeatures``, pass atanh(u₀) through."""
    layer = next(module for module in head.modules() if isinstance(module, nn.Linear))
    nn.init.eye_(layer.weight)
    nn.init.zeros_(layer.bias)
