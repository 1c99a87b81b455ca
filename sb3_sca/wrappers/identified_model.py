"""Select the model on which ``IdentifyCondition`` identifies an env."""

import numpy as np
from gymnasium.core import Env
from stable_baselines3.common.vec_env import VecEnv

from sb3_sca.config.tasks import Task, TaskLike
from sb3_sca.critic.critic import Critic
from sb3_sca.models.adapters.attributes import SetterAdapter
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.adapters.vary import VaryCondition
from sb3_sca.models.model import Model
from sb3_sca.offline.cache import build_model
from sb3_sca.wrappers.lookup import get_env_attr, list_wrappers

_HINT = "fit a critic with sb3_sca.fit(make_env), and pass it as critic=..."


def select_model(env: Env | VecEnv, task: TaskLike | Model | None, critic: Critic | None) -> Model:
    """Return the model of ``critic``, or else of ``task``, or else of the env itself."""
    if critic is not None:
        return critic.model
    if isinstance(task, Model):
        return task
    if task is not None:
        return build_model(task)
    return get_env_attr(env, "sca_model") or build_model(_infer_task(env))


def _infer_task(env: Env | VecEnv) -> Task:
    """Return a task from which an identical copy of the wrapped ``env`` can be built."""
    origin = get_env_attr(env, "sca_origin")
    arguments = origin and origin.arguments
    if origin and arguments is None:
        base_env = list_wrappers(env)[-1]
        if isinstance(base_env, Env) and not isinstance(get_env_attr(env, "adapter"), SetterAdapter):
            # Omit the inner wrappers. Training learns their effect as a correction.
            arguments = VaryCondition(base_env, {}, check=False).sca_origin.arguments
    if arguments is None:
        raise ValueError(
            f"No model of this env can be built from its id. Put VaryCondition right around it, or {_HINT}"
        )
    task = get_env_attr(env, "sca_task").replace(env_kwargs=arguments)
    with make_env(task) as rebuilt_env:
        default_values = rebuilt_env.get_wrapper_attr("sca_origin").values
    for name, value in default_values.items():
        if not np.isclose(value, origin.values.get(name, value), equal_nan=True):
            raise ValueError(
                f"This env's {name!r} differs from that of a new {task.name}, which would serve as its model. "
                f"Set it through VaryCondition's nominal=..., or {_HINT}"
            )
    return task
