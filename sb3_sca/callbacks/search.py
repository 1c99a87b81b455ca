"""rl-zoo's ``-optimize``, over the settings that a structured policy doesn't fix."""

import sys
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback


def _sample_off_policy(trial: Any, *_: Any) -> dict[str, Any]:
    return {
        "learning_rate": trial.suggest_float("learning_rate", 1e-5, 5e-3, log=True),
        "batch_size": trial.suggest_categorical("batch_size", [64, 128, 256, 512]),
        "gradient_steps": trial.suggest_int("gradient_steps", 1, 4),
    }


def _sample_a2c(trial: Any, *_: Any) -> dict[str, Any]:
    return {
        "learning_rate": trial.suggest_float("learning_rate", 1e-5, 2e-3, log=True),
        "n_steps": trial.suggest_categorical("n_steps", [32, 64, 128, 256, 512]),
        "gae_lambda": trial.suggest_float("gae_lambda", 0.8, 1.0),
    }


def _sample_ppo(trial: Any, *_: Any) -> dict[str, Any]:
    return _sample_a2c(trial) | {
        "n_epochs": trial.suggest_categorical("n_epochs", [1, 5, 10]),
        "clip_range": trial.suggest_categorical("clip_range", [0.1, 0.2, 0.3]),
    }


_SAMPLERS = dict.fromkeys(["td3", "ddpg", "sac", "tqc"], _sample_off_policy) | {"a2c": _sample_a2c, "ppo": _sample_ppo}


class StructuredSearch(BaseCallback):
    """List it among a zoo config's callbacks, which is the only place where the zoo runs a plugin's code in time.

    The zoo's own search samples ``gamma``, which the critic fixes, and replaces ``policy_kwargs``, which name the
    critic. This installs a search that keeps the config's values of both. It does nothing during training.
    """

    def __init__(self, verbose: int = 0) -> None:
        super().__init__(verbose)
        if zoo := sys.modules.get("rl_zoo3.hyperparams_opt"):
            zoo.HYPERPARAMS_SAMPLER.update(_SAMPLERS)
            zoo.HYPERPARAMS_CONVERTER.update(dict.fromkeys(_SAMPLERS, dict))

    def _on_step(self) -> bool:
        return True
