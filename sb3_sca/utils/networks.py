"""Building blocks for the small networks used throughout."""

import numpy as np
import torch
from torch import Tensor, nn

from sb3_sca.utils.arrays import Array


def make_mlp(
    n_inputs: int, width: int, n_outputs: int, depth: int = 2, activation: type[nn.Module] = nn.SiLU
) -> nn.Sequential:
    """Return an MLP with ``depth`` hidden layers. Its linear layers have the even indices, which name their tensors."""
    layers: list[nn.Module] = []
    for index in range(depth):
        layers += [nn.Linear(width if index else n_inputs, width), activation()]
    return nn.Sequential(*layers, nn.Linear(width, n_outputs))


def concatenate_inputs(states: Array, theta: Array) -> Tensor:
    """Return rows of (state, θ), the input of a wrapped env's networks."""
    return torch.tensor(np.hstack([states, theta]), dtype=torch.float32)


class Standardize(nn.Module):
    """Maps each column of a sample to zero mean and unit variance, and a constant column to zero."""

    mean: Tensor
    std: Tensor
    gain: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name in ("mean", "std", "gain"):
            self.register_buffer(name, torch.zeros(size))

    def calibrate(self, sample: Tensor) -> None:
        self.mean = sample.mean(0)
        self.std = sample.std(0)
        self.gain = torch.where(self.std > 1e-6 * self.mean.abs() + 1e-9, 1 / self.std, 0.0)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * self.gain

    def denormalize(self, standardized: Tensor) -> Tensor:
        return self.mean + self.std * standardized


def freeze_parameters(module: nn.Module) -> None:
    """Turn every parameter into a buffer, so that neither an optimizer nor a Polyak update changes it."""
    for submodule in module.modules():
        for name, parameter in list(submodule.named_parameters(recurse=False)):
            delattr(submodule, name)
            submodule.register_buffer(name, parameter.detach())
