"""The networks around a frozen base: a residual on its policy, and β on its critic. Their inputs are rows of (x, θ)."""

import torch
from torch import Tensor, nn

from sb3_sca.offline.agents.agent import Base
from sb3_sca.utils.networks import Standardize, make_mlp

_WIDTH = 128
_GATE_RADIUS = 0.1  # in θ
_INPUT_CLIP = 8.0  # in standard deviations
_GAIN_SCALE = 0.5  # of the output that multiplies the base's action
_OUTPUT_SCALE = 0.3
_CEILING_MARGIN = 0.5  # as a fraction of the range of returns
_MIN_BASE_VALUE = 0.02  # as a fraction of that range; an agent's critic is arbitrary outside its training distribution


def _make_zero_mlp(n_inputs: int, n_outputs: int) -> nn.Sequential:
    """Return an MLP whose output starts at zero."""
    mlp = make_mlp(n_inputs, _WIDTH, n_outputs)
    for parameter in mlp[-1].parameters():
        nn.init.zeros_(parameter)
    return mlp


class InputNormalizer(Standardize):
    """Clips each state as the env clips its observation, and standardizes rows of (x, θ) as in ``sample``."""

    limits: Tensor

    def __init__(self, sample: Tensor, state_limits: Tensor) -> None:
        super().__init__(sample.shape[1])
        padding = (0, sample.shape[1] - len(state_limits))
        self.register_buffer("limits", nn.functional.pad(state_limits.float(), padding, value=1e30).clamp(max=1e30))
        self.calibrate(sample.clamp(-self.limits, self.limits))

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.clamp(-self.limits, self.limits)).clamp(-_INPUT_CLIP, _INPUT_CLIP)


class ResidualActor(nn.Module):
    """π(x, θ) = (1 + k(x, θ))·π₀(x) + Δ(x, θ), in scaled actions, which may exceed their bounds. It starts as π₀.

    :param action_std: The standard deviation of the base's actions, which is the unit of Δ.
    """

    def __init__(self, n_inputs: int, n_action: int, action_std: float) -> None:
        super().__init__()
        self.action_std = action_std
        self.body = _make_zero_mlp(n_inputs + n_action, 2 * n_action)

    def forward(self, normalized_inputs: Tensor, base_actions: Tensor) -> Tensor:
        gain, offset = self.body(torch.cat([normalized_inputs, base_actions], dim=1)).chunk(2, dim=1)
        return (1 + _GAIN_SCALE * gain) * base_actions + self.action_std * offset


class ReconfiguredCritic(nn.Module):
    """Ĵ(x, η) = β(x, η)·J₀(x), where J₀ = C − V₀ is the base's return V₀ as a cost-to-go. It starts with β = 1.

    :param low: The lower end of the range of returns.
    :param high: Its upper end so far.
    """

    low: Tensor
    high: Tensor

    def __init__(self, n_inputs: int, low: float, high: float) -> None:
        super().__init__()
        self.register_buffer("low", torch.tensor(low))
        self.register_buffer("high", torch.tensor(max(high, low + 1e-3 * abs(low) + 1e-6)))
        self.body = _make_zero_mlp(n_inputs + 1, 2)
        self.linear = nn.Linear(n_inputs + 1, 2, bias=False)
        nn.init.zeros_(self.linear.weight)

    @property
    def return_range(self) -> Tensor:
        return self.high - self.low

    @property
    def ceiling(self) -> Tensor:
        """C, which lies above every return, so that costs-to-go are positive."""
        return self.high + _CEILING_MARGIN * self.return_range

    def extend_range(self, returns: Tensor) -> None:
        """Keep C above ``returns``, which rise as the actor improves."""
        self.high = torch.maximum(self.high, returns.quantile(0.99))

    def compute_base_value(self, base_returns: Tensor) -> Tensor:
        """Return J₀(x)."""
        return torch.maximum(self.ceiling - base_returns, _MIN_BASE_VALUE * self.return_range)

    def _compute_outputs(self, normalized_inputs: Tensor, base_values: Tensor) -> Tensor:
        """The network reads log J₀ too, so that it can cancel J₀'s errors away from η₀."""
        features = torch.cat([normalized_inputs, 2 * (base_values[:, None] / self.return_range).log()], dim=1)
        return (_OUTPUT_SCALE * (self.body(features) + self.linear(features))).clamp(-4, 4)

    def compute_log_beta(self, normalized_inputs: Tensor, base_values: Tensor) -> Tensor:
        """Return log β(x, η), given J₀(x)."""
        return self._compute_outputs(normalized_inputs, base_values)[:, 0]

    def forward(self, normalized_inputs: Tensor, base_returns: Tensor) -> Tensor:
        """Return (batch_size, 2): the discounted return V = C − β·J₀, and W, the mean of V over a longer horizon."""
        base_values = self.compute_base_value(base_returns)
        log_beta, later_output = self._compute_outputs(normalized_inputs, base_values).unbind(1)
        later_returns = self.low + self.return_range * (0.5 + later_output)
        return torch.stack([self.ceiling - log_beta.exp() * base_values, later_returns], dim=1)


class ActorCritic(nn.Module):
    """Everything that the trainer learns, and saves. The base isn't part of it.

    :param sample: Rows of (x, θ) that the base visits.
    :param return_range: The lowest and the highest of the base's returns.
    """

    def __init__(
        self, sample: Tensor, state_limits: Tensor, n_action: int, action_std: float, return_range: tuple[float, float]
    ) -> None:
        super().__init__()
        self.n_state = len(state_limits)
        self.inputs = InputNormalizer(sample, state_limits)
        self.actor = ResidualActor(sample.shape[1], n_action, action_std)
        self.critic = ReconfiguredCritic(sample.shape[1], *return_range)


class _Deployed(nn.Module):
    """The trained networks on their base. Given ``nominal_theta``, their effect fades to zero at θ₀."""

    def __init__(self, networks: ActorCritic, base: Base, nominal_theta: Tensor | None) -> None:
        super().__init__()
        self.networks = networks
        self.base = base
        self.nominal_theta = nominal_theta

    def compute_gate(self, inputs: Tensor) -> Tensor | float:
        """Return 1 − exp(−‖θ − θ₀‖² / r²), which is 0 at θ₀ and 1 far from it, as (batch_size, 1)."""
        if self.nominal_theta is None:
            return 1.0
        squared_distances = (inputs[:, self.networks.n_state :] - self.nominal_theta).square().sum(1, keepdim=True)
        return 1 - (-squared_distances / _GATE_RADIUS**2).exp()


class DeployedActor(_Deployed):
    """Maps rows of (x, θ) to scaled actions."""

    def forward(self, inputs: Tensor) -> Tensor:
        networks = self.networks
        base_actions = self.base(inputs[:, : networks.n_state])
        actions = networks.actor(networks.inputs(inputs), base_actions)
        return base_actions + self.compute_gate(inputs) * (actions - base_actions)


class DeployedCritic(_Deployed):
    """Maps a wrapped env's features (1, x, θ) to β(x, η)·J₀(x)."""

    def forward(self, features: Tensor) -> Tensor:
        networks = self.networks
        inputs = features[:, 1:]
        base_values = networks.critic.compute_base_value(self.base.value(inputs[:, : networks.n_state]))
        log_beta = networks.critic.compute_log_beta(networks.inputs(inputs), base_values)
        return (log_beta[:, None] * self.compute_gate(inputs)).exp()[:, 0] * base_values
