"""The alternatives to a multiplicative β, which ``fit.family`` selects. All of them give J₀ at θ₀."""

import torch
from torch import Tensor, nn

from sb3_sca.critic.network import ErrorMap, StructuredCritic
from sb3_sca.critic.shape import CriticArchitecture

BANK_SIZE = 8  # critics besides J₀


class AdditiveCritic(StructuredCritic):
    """Ĵ = J₀ + Δ(x, η), where Δ is an inner product of two error maps. A floor of J₀ / 100 keeps it positive."""

    def __init__(self, shape: CriticArchitecture) -> None:
        super().__init__(shape)
        self.partner = ErrorMap(shape.n_state, shape)

    def forward(self, features: Tensor) -> Tensor:
        inputs = self.normalize_features(features)
        base_value = self.compute_base_value(features)
        errors = inputs[:, : self.shape.n_errors]
        gate = self.gate(inputs[:, self.shape.n_state :])
        products = self.change(inputs, errors, gate) * self.partner(inputs[:, : self.shape.n_state], errors)
        return torch.maximum(base_value + self.scale * products.sum(1), base_value / 100)


class BankCritic(StructuredCritic):
    """One critic per anchor condition, J₀ first. log Ĵ is interpolated with the positive weights of a linear spline."""

    anchors: Tensor
    spline: Tensor

    def __init__(self, shape: CriticArchitecture) -> None:
        super().__init__(shape)
        del self.change, self.gate
        self.members = nn.ModuleList(ErrorMap(shape.n_state, shape) for _ in range(BANK_SIZE))
        self.register_buffer("anchors", torch.zeros(BANK_SIZE + 1, shape.n_conditions))
        self.register_buffer("spline", torch.zeros(BANK_SIZE + 2 + shape.n_conditions, BANK_SIZE + 1))

    def _compute_basis(self, theta: Tensor) -> Tensor:
        """Return the polyharmonic spline's basis functions: (‖θ − anchor‖ for each anchor, 1, θ)."""
        distances = ((theta[:, None] - self.anchors).square().sum(2) + 1e-12).sqrt()
        return torch.cat([distances, torch.ones_like(theta[:, :1]), theta], dim=1)

    def set_anchors(self, anchors: Tensor) -> None:
        """Solve for the spline whose weights at anchor i select critic i. ``anchors`` are rows of θ, with θ₀ first."""
        self.anchors = anchors
        basis = self._compute_basis(anchors)
        moment_constraints = nn.functional.pad(basis[:, len(anchors) :].T, (0, basis.shape[1] - len(anchors)))
        self.spline = torch.linalg.pinv(torch.cat([basis, moment_constraints]).double())[:, : len(anchors)].float()

    def forward(self, features: Tensor) -> Tensor:
        values = torch.stack([self.compute_base_value(features, phi) for phi in (self.base, *self.members)], dim=1)
        # A negative weight can make Q concave in the action, which destabilizes the plant.
        weights = (self._compute_basis(features[:, self.shape.n_state :]) @ self.spline).clamp(min=0)
        return ((weights * values.log()).sum(1) / weights.sum(1)).exp()


def make_network(family: str, shape: CriticArchitecture) -> StructuredCritic:
    """Return an untrained network. ``joint`` differs from ``multiplicative`` only in how it is trained."""
    return {"additive": AdditiveCritic, "bank": BankCritic}.get(family, StructuredCritic)(shape)
