"""SB3 policies whose critic is the frozen, reconfigured β·J₀."""

from importlib import import_module
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_sca.policies.dispatch import PolicyClassDescriptor
from sb3_sca.policies.ppo import StructuredPPOPolicy
from sb3_sca.policies.structured import StructuredSACPolicy, StructuredTD3Policy

__all__ = ["StructuredPPOPolicy", "StructuredSACPolicy", "StructuredTD3Policy"]


def __getattr__(name: str) -> Any:
    if name != "StructuredTQCPolicy":
        raise AttributeError(f"module 'sb3_sca.policies' has no attribute {name!r}")
    return import_module("sb3_sca.policies.tqc").StructuredTQCPolicy  # sb3-contrib is optional


BaseAlgorithm.policy_class = PolicyClassDescriptor()  # type: ignore[assignment]
