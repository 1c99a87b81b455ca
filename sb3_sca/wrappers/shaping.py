"""Reward shaping for model-free baselines. A plant's default reward is nearly flat around the goal."""

from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.lookup import get_env_attr


class Shaping(NamedTuple):
    """exp(−sharpness·g / cost_bound) within the state limits, and −violation_penalty beyond them."""

    sharpness: float = 24.0
    violation_penalty: float = 1.0


# Chosen by benchmarks/peer_shaping.py.
TUNED = {"pmsm": Shaping(100, 1), "dc-motor": Shaping(24, 1), "vehicle": Shaping(24, 0)}


def get_shaping(model: Model) -> Shaping | None:
    """Return the shaping for a plant, or ``None`` for a wrapped env, whose reward isn't shaped."""
    return TUNED.get(model.task.plant, Shaping()) if model.task.plant else None


def shape_rewards(model: Model, rewards: Array, violations: Array) -> Array:
    if (shaping := get_shaping(model)) is None:
        return rewards
    shaped = np.exp(shaping.sharpness * (rewards - 1))  # rewards = 1 − g / cost_bound
    return np.where(violations & (model.n_limits > 0), -shaping.violation_penalty, shaped)


class ShapedReward(VecEnvWrapper):
    """Reward small tracking errors more sharply, for vanilla algorithms. An inner monitor reports unshaped returns."""

    def __init__(self, venv: VecEnv, model: Model | None = None) -> None:
        super().__init__(venv)
        self.training = True  # False passes rewards through, for evaluation
        self._model = model or get_env_attr(venv, "sca_model")
        if self._model is None:
            raise ValueError("ShapedReward needs the env of a plant, such as sca/Quadrotor-v0.")

    def reset(self) -> Array:
        return np.asarray(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        if not self.training:
            return observations, rewards, dones, infos
        violations = np.array([info.get("violation", False) for info in infos])
        return observations, shape_rewards(self._model, rewards, violations), dones, infos
