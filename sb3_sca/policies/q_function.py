"""The Q-function that the state critic and the model imply."""

import numpy as np
import torch
from torch import Tensor, nn

from sb3_sca.critic.critic import Critic
from sb3_sca.policies.reader import ObservationDecoder, to_array

_DIFFERENCE_STEP = 0.05  # of a scaled action; Q is float32, and nearly quadratic in the action


class StructuredQ(nn.Module):
    """Q(x, u, η̂) = −(g(x, u; η̂) + γ·β·J₀(f(x, u; η̂), η̂)), behind the interface of SB3's ``ContinuousCritic``.

    :param source: The critic, with the correction that training has learned.
    """

    optimizer: torch.optim.Optimizer

    def __init__(self, source: Critic, decoder: ObservationDecoder, n_critics: int) -> None:
        super().__init__()
        self.source = source
        self.n_critics = n_critics
        self._decoder = decoder
        # SB3's policies build an optimizer for the critic, which needs a parameter. Nothing reads or updates it.
        self.inert = nn.Parameter(torch.zeros(()))

    def compute_q_values(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Return Q, (batch_size,). The model isn't in torch, so ∂Q/∂u comes from finite differences."""
        critic = self.source.batched
        states, theta = self._decoder.decode(to_array(observations))
        if critic.model.action_set == "disc":
            actions = actions / actions.norm(dim=1, keepdim=True).clamp(min=1.0)
        centers = to_array(actions).clip(-1, 1)
        if not actions.requires_grad:
            return -actions.new_tensor(critic.compute_q_values(states, centers[:, None], theta)[:, 0])

        # Rows alternate between forward and backward differences. Their biases cancel over a batch, at half the cost
        # of central differences.
        batch_size, n_action = actions.shape
        steps = np.resize([_DIFFERENCE_STEP, -_DIFFERENCE_STEP], (batch_size, 1))
        steps = np.where(np.abs(centers + steps) > 1, -steps, steps)
        candidates = centers[:, None] + steps[:, None] * np.eye(n_action + 1, n_action, k=-1)
        costs = critic.compute_q_values(states, candidates, theta, smooth=True)
        cost_gradients = actions.new_tensor((costs[:, 1:] - costs[:, :1]) / steps)
        return -actions.new_tensor(costs[:, 0]) - ((actions - actions.detach()) * cost_gradients).sum(1)

    def q1_forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        return self.compute_q_values(observations, actions)[:, None]

    def forward(self, observations: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
        return (self.q1_forward(observations, actions),) * self.n_critics

    def set_training_mode(self, mode: bool) -> None:
        self.training = mode
