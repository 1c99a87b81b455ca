"""Build the policy of a saved model, from any SB3 release. This unpickles its class, so the file must be trusted."""

import io
import pickle
import warnings
import zipfile
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from sb3_sca.offline.agents.unpickling import explain_errors, rebuild_space
from sb3_sca.offline.agents.zoo_run import ZooRun

_UNSUPPORTED_MODULES = {
    "sbx.": "It is an SBX model, whose networks are in JAX. Only PyTorch models from SB3 and sb3-contrib can be run.",
    "sb3_sca.": "It has a structured policy, which is already adaptive. Give an agent with a standard SB3 policy.",
    "sb3_contrib.common.recurrent.": "It has a recurrent policy, but J₀ must depend on the current state only.",
    "sb3_contrib.common.maskable.": "It is a MaskablePPO model, and the controller can't apply its action masks.",
}


def _check_module(module: str) -> None:
    for prefix, reason in _UNSUPPORTED_MODULES.items():
        if module.startswith(prefix):
            raise ValueError(reason)


def _split_shared_layers(net_arch: list[Any], weights: dict[str, Tensor]) -> dict[str, list[int]]:
    """Copy the layers that actor and critic shared before SB3 1.8 into both, in `weights`. Return the new net_arch."""
    shared_sizes = [size for size in net_arch if isinstance(size, int)]
    separate_sizes = net_arch[-1] if isinstance(net_arch[-1], dict) else {}
    layers = {name: weights.pop(name) for name in list(weights) if name.startswith("mlp_extractor.")}
    for name, tensor in layers.items():
        _, network, index, parameter = name.split(".")
        if network == "shared_net":
            weights[f"mlp_extractor.policy_net.{index}.{parameter}"] = tensor
            weights[f"mlp_extractor.value_net.{index}.{parameter}"] = tensor
        else:  # each layer is a Linear and an activation
            weights[f"mlp_extractor.{network}.{int(index) + 2 * len(shared_sizes)}.{parameter}"] = tensor
    return {network: shared_sizes + separate_sizes.get(network, []) for network in ("pi", "vf")}


def _build_policy(run: ZooRun) -> Any:
    for name in ("policy_class", "policy_kwargs", "observation_space", "action_space"):
        if name not in run.data:
            raise ValueError(f"It has no {name}, which every SB3 model has.")
    _check_module(run.data["policy_class"].get("__module__", ""))  # before the import, since SBX may not be installed
    policy_class = run.read_attribute("policy_class", pickle.loads)
    for base_class in policy_class.__mro__:
        _check_module(base_class.__module__)
    with zipfile.ZipFile(run.model) as archive:
        # weights_only=True can't read the format from before PyTorch 1.6.
        weights = torch.load(io.BytesIO(archive.read("policy.pth")), map_location="cpu", weights_only=False)
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise ValueError("Its weights include NaN or infinity.")
    options = dict(run.read_attribute("policy_kwargs", pickle.loads))
    for name in ("device", "sde_net_arch"):  # arguments of older releases
        options.pop(name, None)
    if issubclass(policy_class, ActorCriticPolicy):
        options["use_sde"] = run.data["use_sde"]
    if "mlp_extractor.shared_net.0.weight" in weights:
        options["net_arch"] = _split_shared_layers(options["net_arch"], weights)
    observation_space = rebuild_space(run.read_attribute("observation_space"))
    action_space = rebuild_space(run.read_attribute("action_space"))
    policy = policy_class(observation_space, action_space, lambda _: 0.0, **options)
    if not any(hasattr(policy, name) for name in ("value_net", "critic", "q_net", "quantile_net")):
        raise ValueError(f"Its {policy_class.__name__} has no critic, from which J₀ would come.")
    # Before SB3 1.7, a shared features extractor was saved without its `pi_` and `vf_` aliases.
    aliases = [name for name in policy.state_dict() if name.startswith(("pi_features_", "vf_features_"))]
    policy.load_state_dict(weights | {name: weights[name[3:]] for name in aliases if name not in weights})
    return policy.requires_grad_(False).eval()


def load_policy(run: ZooRun) -> Any:
    """Return the frozen policy, on the CPU. The global random state is unchanged."""
    with (
        explain_errors(f"{run.model} can't be used as an agent"),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
    ):
        return _build_policy(run)
