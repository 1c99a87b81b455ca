"""Rebuild a critic's networks as torch modules from their weights. A deployed controller doesn't import this."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from sb3_sca.critic.actor import MlpActor
from sb3_sca.critic.critic import Critic
from sb3_sca.critic.families import make_network
from sb3_sca.critic.network import StructuredCritic
from sb3_sca.critic.shape import CriticArchitecture
from sb3_sca.models.gym.learned import LearnedDynamics
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.networks import freeze_parameters
from sb3_sca.utils.onnx_export import export_onnx_model
from sb3_sca.utils.onnx_model import OnnxModel


def _restore_module[Module: nn.Module](make_module: Callable[[], Module], weights: Mapping[str, Array]) -> Module:
    """Return a frozen module with a copy of ``weights``."""
    with torch.device("meta"):  # no memory or random numbers for weights that are about to be replaced
        module = make_module()
    freeze_parameters(module)
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, assign=True)
    return module


def build_value_module(critic: Critic) -> StructuredCritic:
    """Return Ĵ as a frozen, differentiable module. ``critic`` must not be from an agent."""
    assert critic.shape is not None
    return _restore_module(partial(make_network, critic.model.task.fit.family, critic.shape), critic.network.weights)


def export_format_1_graphs(description: dict[str, Any], weights: dict[str, dict[str, Array]]) -> dict[str, OnnxModel]:
    """Export the networks of a critic file in format 1, which holds their ``weights`` but no ONNX graphs."""
    shape = CriticArchitecture.parse(description["shape"])
    n_action = len(description["env"]["action_low"]) if description["env"] else 0
    n_actor_inputs = shape.n_context + shape.n_conditions
    factories: dict[str, Callable[[], nn.Module]] = {
        "critic": partial(make_network, description["task"]["fit"]["family"], shape),
        "actor": partial(MlpActor, n_actor_inputs, n_action),
        "dynamics": partial(LearnedDynamics, shape.n_context, n_action, shape.n_conditions),
    }
    input_sizes = {"critic": shape.n_features, "actor": n_actor_inputs, "dynamics": n_actor_inputs + n_action}
    modules = {name: _restore_module(factories[name], weights[name]) for name in weights}
    return {name: export_onnx_model(module, input_sizes[name]) for name, module in modules.items()}
