"""A vector env for any task."""

from functools import partial

import gymnasium
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_sca.config.schedules import ScheduleLike
from sb3_sca.config.tasks import Task
from sb3_sca.envs.vec_env import PlantVecEnv
from sb3_sca.models.adapters.factory import make_env


def make_vec_env(task: Task, n_envs: int, schedule: ScheduleLike | None = None) -> VecEnv:
    """Return a ``PlantVecEnv`` for a plant, or else a ``DummyVecEnv``. ``schedule`` replaces the task's."""
    if task.plant is not None:
        return PlantVecEnv(task, n_envs, schedule)
    if not task.conditions:
        return DummyVecEnv([partial(gymnasium.make, task.name, **task.env_kwargs)] * n_envs)
    return DummyVecEnv([partial(make_env, task, schedule=schedule or task.schedule or "per_episode")] * n_envs)
