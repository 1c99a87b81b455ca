"""The residuals that training learns from the real env, on top of the fitted model and critic."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from sb3_sca.utils.arrays import Array

INPUT_CLIP_LIMIT = (
    6.0  # standardized inputs are clipped to this, so that a residual doesn't extrapolate beyond its data
)


@dataclass(frozen=True, eq=False)
class Residual:
    """A two-layer tanh MLP plus a linear skip connection, evaluated in NumPy from a torch state dict."""

    weights: dict[str, Array]

    def __call__(self, *columns: Array) -> Array:
        weights = self.weights
        inputs = np.concatenate(columns, axis=1, dtype=np.float32)
        inputs = ((inputs - weights["mean"]) * weights["gain"]).clip(-INPUT_CLIP_LIMIT, INPUT_CLIP_LIMIT)
        hidden = np.tanh(inputs @ weights["first.weight"].T + weights["first.bias"])
        hidden = np.tanh(hidden @ weights["second.weight"].T + weights["second.bias"])
        outputs = hidden @ weights["last.weight"].T + weights["last.bias"] + inputs @ weights["bypass.weight"].T
        return (outputs * weights["unit"]).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Correction:
    """The differences between the real env and the fitted model. A part that is None changes nothing."""

    dynamics: Residual | None = None
    """(x, u, θ) ↦ δ. Its weights include its ``error_std``, and ``load``, the equivalent input disturbance."""
    cost: Residual | None = None
    """(x, u, θ) ↦ c, where the corrected cost is weights["kept"]·g + c."""
    value: Residual | None = None
    """The critic's features ↦ v, where the corrected value is weights["kept"]·Ĵ + v."""
    reward_units: Array | None = None
    """(scale, offset): the real reward is scale · the corrected model's reward + offset."""
    actions: Array | None = None
    """(scale, offset): the plant receives scale · the policy's scaled action + offset."""

    def real_reward(self, reward: Array) -> Array:
        """Convert a reward from the model's units to the real env's. ``model_reward`` is the inverse."""
        return reward if self.reward_units is None else self.reward_units[0] * reward + self.reward_units[1]

    def model_reward(self, reward: Array) -> Array:
        return reward if self.reward_units is None else (reward - self.reward_units[1]) / self.reward_units[0]

    def to_arrays(self) -> dict[str, Array]:
        """Flatten to ``{"part.weight": array}``, as saved models store it."""
        arrays: dict[str, Array] = {}
        for name in (field.name for field in fields(self)):
            if isinstance(part := getattr(self, name), Residual):
                arrays |= {f"{name}.{key}": array for key, array in part.weights.items()}
            elif part is not None:
                arrays[name] = part
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> Self:
        parts: dict[str, Any] = {}
        for path, array in arrays.items():
            name, _, key = path.partition(".")
            if key:
                parts.setdefault(name, Residual({})).weights[key] = array
            else:
                parts[name] = array
        return cls(**parts)
