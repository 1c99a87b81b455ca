"""The structured critic Ĵ(x, η) = β(x, η)·J₀(x), as a network on a model's features.

    J₀(x)   = s·‖φ(x)‖² + ε
    β(x, η) = (s·‖φ(x) + Δφ(x, η)‖² + ε) / J₀(x)

φ and Δφ are a state-dependent matrix times the errors, so both vanish at the equilibrium and are exact for
linear-quadratic problems. Δφ also vanishes at η₀. Hence J₀ > 0, β > 0 and β(x, η₀) = 1 for any weights.

The modules' attribute names are tensor names in critic files, so they can't be renamed.
"""

import torch
from torch import Tensor, nn

from sb3_sca.critic.shape import CriticArchitecture
from sb3_sca.utils.networks import make_mlp

_MIN_RELATIVE_VALUE = 1e-6  # ε / s


class ErrorMap(nn.Module):
    """e ↦ W·diag(gain(inputs))·E·e, which is linear in the errors e. ``spread`` is E, and ``gather`` is W."""

    def __init__(self, n_inputs: int, shape: CriticArchitecture) -> None:
        super().__init__()
        self.gain = make_mlp(n_inputs, shape.width, shape.width)
        self.spread = nn.Linear(shape.n_errors, shape.width, bias=False)
        self.gather = nn.Linear(shape.width, shape.n_outputs, bias=False)
        nn.init.ones_(self.gain[-1].get_parameter("bias"))

    def forward(self, inputs: Tensor, errors: Tensor, gate: Tensor | None = None) -> Tensor:
        hidden = self.gain(inputs) * self.spread(errors)
        return self.gather(hidden if gate is None else hidden * gate)


class StructuredCritic(nn.Module):
    """Maps features (batch_size, errors + context + θ) to Ĵ (batch_size,). Features computed at θ₀ give J₀.

    ``base`` is φ, ``change`` is Δφ and ``scale`` is s. ``gate`` is linear in θ − θ₀, and multiplies Δφ's hidden layer.
    """

    offset: Tensor
    gain: Tensor
    scale: Tensor

    def __init__(self, shape: CriticArchitecture) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("offset", torch.zeros(shape.n_features))
        self.register_buffer("gain", torch.ones(shape.n_features))
        self.register_buffer("scale", torch.ones(()))
        self.base = ErrorMap(shape.n_state, shape)
        self.change = ErrorMap(shape.n_features, shape)
        self.gate = nn.Linear(shape.n_conditions, shape.width, bias=False)
        nn.init.zeros_(self.change.gather.weight)

    def calibrate(self, features: Tensor, nominal_theta: Tensor, scale: float) -> None:
        """Set the input normalization from a sample of ``features``, and s to ``scale``, a typical cost-to-go."""
        n_errors = self.shape.n_errors
        n_state = self.shape.n_state
        self.offset[n_errors:] = torch.cat([features[:, n_errors:n_state].mean(0), nominal_theta])
        rms = (features - self.offset)[:, :n_state].square().mean(0).sqrt()
        is_constant = rms <= 1e-6 * self.offset[:n_state].abs() + 1e-9
        self.gain[:n_state] = torch.where(is_constant, 0.0, 1 / rms)
        self.scale.fill_(scale)

    def normalize_features(self, features: Tensor) -> Tensor:
        return (features - self.offset) * self.gain

    def _compute_quadratic_value(self, phi: Tensor) -> Tensor:
        """Return s·‖phi‖² + ε."""
        return self.scale * ((phi * phi).sum(1) + _MIN_RELATIVE_VALUE)

    def compute_base_value(self, features: Tensor, error_map: nn.Module | None = None) -> Tensor:
        """Return the base critic J₀, which equals ``forward`` at θ₀. A bank passes another ``error_map`` for φ."""
        inputs = self.normalize_features(features)
        phi = (error_map or self.base)(inputs[:, : self.shape.n_state], inputs[:, : self.shape.n_errors])
        return self._compute_quadratic_value(phi)

    def forward(self, features: Tensor) -> Tensor:
        """Return Ĵ(x, η) = β(x, η)·J₀(x) = s·‖φ(x) + Δφ(x, η)‖² + ε."""
        inputs = self.normalize_features(features)
        errors = inputs[:, : self.shape.n_errors]
        gate = self.gate(inputs[:, self.shape.n_state :])
        phi = self.base(inputs[:, : self.shape.n_state], errors)
        return self._compute_quadratic_value(phi + self.change(inputs, errors, gate))
