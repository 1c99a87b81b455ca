"""Export the layers of a structured policy's actor that SB3 trained."""

from copy import deepcopy
from typing import Any

from stable_baselines3.td3.policies import Actor as TD3Actor
from torch import Tensor, nn

from sb3_sca.policies.features import FeedbackFeatures
from sb3_sca.policies.structured import StructuredPolicy
from sb3_sca.utils.onnx_export import to_onnx


class _DeterministicActor(nn.Module):
    def __init__(self, trunk: FeedbackFeatures, head: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = head

    def forward(self, features: Tensor, initial_action: Tensor) -> Tensor:
        return (self.trunk.action_gain * self.head(self.trunk.combine(features, initial_action))).clamp(-1, 1)


def export_trained_layers(policy: StructuredPolicy) -> bytes:
    """Return a graph from the critic's features and its initial action to the scaled action."""
    actor: Any = policy.actor
    if not isinstance(actor.features_extractor, FeedbackFeatures):
        raise ValueError("Only an actor with the default features extractor can be exported.")
    head = actor.mu if isinstance(actor, TD3Actor) else nn.Sequential(actor.latent_pi, actor.mu, nn.Tanh())
    critic = policy.structured
    model = critic.model
    memo = {id(critic): critic, id(model): model}  # copy only the layers, because the policy may be on a GPU
    module = deepcopy(_DeterministicActor(actor.features_extractor, head), memo).cpu()
    input_sizes = {"features": model.n_errors + model.n_context + len(model.space), "initial_action": model.n_action}
    return to_onnx(module, input_sizes, "output")
