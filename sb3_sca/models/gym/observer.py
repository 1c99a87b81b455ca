"""A network that estimates the latent state of a partially observed env from its history and θ."""

import torch
from torch import Tensor, nn

from sb3_sca.models.gym.history import FORECAST_STEPS, ObserverConfig
from sb3_sca.utils.networks import Standardize, make_mlp


class Observer(nn.Module):
    """The state is the denoised observation, followed by latent components that help to predict the next ones.

    The network isn't recurrent, so a better θ̂ corrects the whole state at once.
    """

    noise: Tensor  # the std of the measurement noise
    step_std: Tensor  # the std of one step's change, which is the unit of the forecast error
    least_std: Tensor  # the lower bound of the forecast error's std

    def __init__(self, config: ObserverConfig, n_history: int, n_conditions: int) -> None:
        super().__init__()
        self.n_observed = len(config.noise)
        self.n_inputs = n_history + n_conditions
        forecast_size = FORECAST_STEPS * self.n_observed
        self._input_sizes = [n_history, n_conditions]
        self._output_sizes = [self.n_observed, config.n_hidden, forecast_size]
        self.inputs = Standardize(self.n_inputs)
        self.body = make_mlp(self.n_inputs, 96, sum(self._output_sizes))
        self.linear = nn.Linear(self.n_inputs, sum(self._output_sizes), bias=False)
        self.register_buffer("noise", torch.tensor(config.noise))
        self.register_buffer("step_std", torch.zeros(forecast_size))
        self.register_buffer("least_std", torch.zeros(forecast_size))

    def read(self, histories: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states, and the log std of the forecast error at each horizon, in units of ``step_std``."""
        inputs = self.inputs(torch.cat([histories, theta], dim=1))
        noise, latent, log_std = (self.body(inputs) + self.linear(inputs)).split(self._output_sizes, dim=1)
        log_std = (3 * log_std).clamp(-9, 4)  # its range is wider than that of the other outputs
        denoised = histories[:, : self.n_observed] - self.noise * noise
        return torch.cat([denoised, latent], dim=1), log_std

    def states(self, histories: Tensor, theta: Tensor) -> Tensor:
        return self.read(histories, theta)[0]

    def forward(self, rows: Tensor) -> Tensor:
        """Map rows of (history features, θ) to rows of (state, std of the forecast error at each horizon)."""
        states, log_std = self.read(*rows.split(self._input_sizes, dim=1))
        return torch.cat([states, log_std.exp() * self.step_std + self.least_std], dim=1)
