"""Add the corrections and the actor from SB3 training to a critic. J₀ and β themselves are unchanged."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sb3_sca.critic.critic import Critic
from sb3_sca.models.corrected import CorrectedModel
from sb3_sca.models.correction import Correction, Residual
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.onnx_model import OnnxModel


@dataclass(eq=False)
class _CorrectedValue:
    """base_weight·Ĵ + a learned residual, with the interface of ``OnnxModel``."""

    fitted: OnnxModel
    residual: Residual

    @property
    def weights(self) -> dict[str, Array]:
        return self.fitted.weights

    @property
    def graph(self) -> bytes:
        return self.fitted.graph

    def __call__(self, features: Array) -> Array:
        base_weight = self.residual.weights["kept"]
        return (base_weight * self.fitted(features) + self.residual(features)[:, 0]).astype(np.float32)


def apply_correction(critic: Critic, correction: Correction) -> Critic:
    """Return ``critic`` with ``correction`` applied to its model and its value, or ``critic`` if that is empty."""
    model: Any = critic.model
    network: Any = critic.network
    if correction.dynamics or correction.cost:
        model = CorrectedModel(model, correction.dynamics, correction.cost)
    if correction.value:
        network = _CorrectedValue(network, correction.value)
    if model is critic.model and network is critic.network:
        return critic
    return replace(critic, model=model, network=network, fitted=critic, correction=correction)


def replace_policy(critic: Critic, policy: Callable[[Array, Array], Array] | None) -> Critic:
    """Return a critic whose Improve operator is ``policy``, or lookahead if ``policy`` is None."""
    return replace(critic, improve="actor" if policy else "lookahead", fitted=critic.fitted or critic, policy=policy)
