"""Networks for an env's dynamics, reward and termination, learned from transitions with known η."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sb3_sca.utils.networks import Standardize, make_mlp


class Prediction(NamedTuple):
    next_states: Tensor
    log_std: Tensor  # of the error in the standardized change of state
    rewards: Tensor  # (n, 2): if the episode continues, and if it terminates
    termination_logit: Tensor

    @property
    def termination_probability(self) -> Tensor:
        return self.termination_logit.sigmoid()

    @property
    def reward(self) -> Tensor:
        """The expected reward."""
        return torch.lerp(self.rewards[:, 0], self.rewards[:, 1], self.termination_probability)


class LearnedDynamics(nn.Module):
    """x' = x + Δ(x, u, θ), where Δ is an MLP plus a linear map. It also predicts its error, reward and termination."""

    def __init__(self, n_state: int, n_action: int, n_conditions: int) -> None:
        super().__init__()
        self.n_inputs = n_state + n_action + n_conditions
        self._output_sizes = [n_state, n_state, 2, 1]  # the fields of Prediction
        self.inputs = Standardize(self.n_inputs)
        self.change = Standardize(n_state)
        self.rewards = Standardize(2)
        self.body = make_mlp(self.n_inputs, 128, sum(self._output_sizes), depth=2 if n_state <= 4 else 3)
        self.linear = nn.Linear(self.n_inputs, sum(self._output_sizes), bias=False)

    def predict(self, states: Tensor, actions: Tensor, theta: Tensor) -> Prediction:
        inputs = self.inputs(torch.cat([states, actions, theta], dim=1))
        change, log_std, rewards, logit = (self.body(inputs) + self.linear(inputs)).split(self._output_sizes, dim=1)
        next_states = states + self.change.denormalize(change)
        return Prediction(next_states, log_std.clamp(-9, 3), self.rewards.denormalize(rewards), logit[:, 0])

    def forward(self, rows: Tensor) -> Tensor:
        """Map rows of (state, action, θ) to rows of (next state, error std, reward, termination probability)."""
        n_state = self._output_sizes[0]
        prediction = self.predict(rows[:, :n_state], rows[:, n_state:], rows[:, :0])  # θ stays joined to the action
        error_std = prediction.log_std.exp() * self.change.std
        scalars = [prediction.reward[:, None], prediction.termination_probability[:, None]]
        return torch.cat([prediction.next_states, error_std, *scalars], dim=1)


class RewardTerminationHead(nn.Module):
    """Maps rows of (state, action, next state) to (reward, termination probability), which ``MujocoBatch`` lacks."""

    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        self.inputs = Standardize(n_inputs)
        self.rewards = Standardize(1)
        self.body = make_mlp(n_inputs, 48, 2)
        self.linear = nn.Linear(n_inputs, 2, bias=False)

    def predict(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standardized reward and the termination logit."""
        inputs = self.inputs(rows)
        reward, logit = (self.body(inputs) + self.linear(inputs)).split(1, dim=1)
        return reward, 10 * logit  # termination is a sharp threshold, which needs large logits

    def forward(self, rows: Tensor) -> Tensor:
        reward, logit = self.predict(rows)
        return torch.cat([self.rewards.denormalize(reward), logit.sigmoid()], dim=1)
