"""The trainable form of a correction's ``Residual``."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from sb3_sca.models.correction import INPUT_CLIP_LIMIT, Residual
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import compute_robust_loss, run_regression
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.networks import make_mlp

_WIDTH = 64
_STORED_LAYER_NAMES = {"body.0": "first", "body.2": "second", "body.4": "last"}


def to_tensor(array: Array) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)


def is_significantly_positive(gains: Array, standard_errors: float) -> Array:
    """Return whether each column's mean is more than ``standard_errors`` above zero."""
    return gains.mean(axis=0) > standard_errors * gains.std(axis=0, ddof=1) / np.sqrt(len(gains))


def _get_stored_name(name: str) -> str:
    layer, _, parameter = name.rpartition(".")
    return f"{_STORED_LAYER_NAMES[layer]}.{parameter}" if layer in _STORED_LAYER_NAMES else name


class ResidualModule(nn.Module):
    """An MLP with a linear bypass, whose output starts at zero.

    :param sample: Inputs, (n, n_inputs), that set their standardization.
    :param output_scale: The typical size of each output. It is stored as ``unit``.
    """

    mean: Tensor
    gain: Tensor
    unit: Tensor

    def __init__(self, sample: Array, output_scale: Array) -> None:
        super().__init__()
        std = sample.std(axis=0)
        is_varying = std > 1e-6 * np.abs(sample).max(axis=0) + 1e-9
        self.register_buffer("mean", to_tensor(sample.mean(axis=0)))
        self.register_buffer("gain", to_tensor(np.divide(1, std, out=np.zeros(len(std)), where=is_varying)))
        self.register_buffer("unit", to_tensor(output_scale))
        self.body = make_mlp(len(std), _WIDTH, len(output_scale), activation=nn.Tanh)
        self.bypass = nn.Linear(len(std), len(output_scale), bias=False)
        for parameter in (*self.body[-1].parameters(), self.bypass.weight):
            nn.init.zeros_(parameter)

    def forward(self, rows: Tensor) -> Tensor:
        inputs = ((rows - self.mean) * self.gain).clamp(-INPUT_CLIP_LIMIT, INPUT_CLIP_LIMIT)
        return self.unit * (self.body(inputs) + self.bypass(inputs))

    def fit(self, inputs: Array, targets: Array, batches: Array, learning_rate: float, epsilon: float) -> None:
        """Regress ``targets`` on ``inputs``, with one update for each row of indices in ``batches``."""
        input_tensor = to_tensor(inputs)
        target_tensor = to_tensor(targets)

        def compute_loss(batch: Array) -> Tensor:
            errors = (self(input_tensor[batch]) - target_tensor[batch]) / self.unit
            return compute_robust_loss(errors.square(), epsilon)

        run_regression(Soap(self.parameters(), learning_rate, len(batches)), compute_loss, batches)

    def load_residual(self, residual: Residual | None) -> Self:
        if residual is not None:
            weights = {name: to_tensor(residual.weights[_get_stored_name(name)]) for name in self.state_dict()}
            self.load_state_dict(weights)
        return self

    def to_residual(self, **extra_weights: Array | float) -> Residual:
        weights = {_get_stored_name(name): tensor.numpy().copy() for name, tensor in self.state_dict().items()}
        return Residual(weights | {name: np.array(value, dtype=np.float32) for name, value in extra_weights.items()})
