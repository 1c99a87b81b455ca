"""Structured Critic Adaptation for Stable-Baselines3.

Importing the package registers its Gymnasium envs. Everything else loads on first use, since torch is slow to import.
"""

from importlib import import_module
from typing import Any

from sb3_sca.envs.registration import register_built_ins

_HOMES = {
    "Controller": "deploy.controller",
    "FitFailed": "offline.validation",
    "Parameter": "config.plant",
    "Plant": "config.plant",
    "PlantVecEnv": "envs.vec_env",
    "StructuredA2C": "algorithms.on_policy",
    "StructuredPPO": "algorithms.on_policy",
    "StructuredSAC": "algorithms.off_policy",
    "StructuredTD3": "algorithms.off_policy",
    "StructuredTQC": "algorithms.tqc",
    "StructuredPPOPolicy": "policies",
    "StructuredSACPolicy": "policies",
    "StructuredTD3Policy": "policies",
    "StructuredTQCPolicy": "policies.tqc",
    "Symmetry": "config.plant",
    "Task": "config.tasks",
    "fit": "offline.fit",
    "load_critic": "critic.storage",
    "save_critic": "critic.storage",
    "yaw_frames": "plants.quadrotor.symmetry",
    "register_plant": "envs.registration",
}
__all__ = [name for name in _HOMES if "TQC" not in name]  # TQC needs sb3-contrib


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sb3_sca' has no attribute {name!r}")
    return getattr(import_module(f"sb3_sca.{_HOMES[name]}"), name)


register_built_ins()
