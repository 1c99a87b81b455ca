"""Access attributes and methods through any stack of Gymnasium and SB3 wrappers."""

from typing import Any, cast

import gymnasium
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, unwrap_vec_normalize

from sb3_sca.models.matching import require_same_problem
from sb3_sca.models.model import Model

AnyEnv = gymnasium.Env | VecEnv


def get_env_attr(env: AnyEnv, name: str) -> Any:
    """Return the outermost attribute called ``name``, or ``None``. For a vector env, use its first env."""
    if isinstance(env, gymnasium.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    if isinstance(env, VecEnvWrapper):
        return vars(env)[name] if name in vars(env) else get_env_attr(env.venv, name)
    return env.get_attr(name, [0])[0] if env.has_attr(name) else None


def get_env_attrs(env: AnyEnv | VectorEnv, name: str) -> list[Any]:
    """Return the attribute called ``name`` of every env of a vector env, or an empty list if one lacks it."""
    if isinstance(env, gymnasium.Env):
        return [env.get_wrapper_attr(name)] if env.has_wrapper_attr(name) else []
    if isinstance(env, VecEnvWrapper):
        return [vars(env)[name]] if name in vars(env) else get_env_attrs(env.venv, name)
    if isinstance(env, VecEnv):
        return env.get_attr(name) if env.has_attr(name) else []
    vector_env: Any = env.unwrapped
    return list(vector_env.get_attr(name)) if all(vector_env.call("has_wrapper_attr", name)) else []


def call_env_method(env: AnyEnv | VectorEnv, name: str, *arguments: Any) -> None:
    """Call a method on an env, or on each of a vector env's."""
    if isinstance(env, gymnasium.Env):
        env.get_wrapper_attr(name)(*arguments)
    elif isinstance(env, VecEnv):
        env.env_method(name, *arguments)
    else:
        cast(Any, env.unwrapped).call(name, *arguments)


def list_wrappers(env: AnyEnv) -> list[AnyEnv]:
    """Return ``env`` and what it wraps, from the outside in, as far as they are in this process."""
    if isinstance(env, VecEnvWrapper):
        return [env, *list_wrappers(env.venv)]
    if isinstance(env, DummyVecEnv):
        return [env, *list_wrappers(env.envs[0])]
    return [env, *list_wrappers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def disable_normalization(env: VecEnv) -> None:
    """Make the env's ``VecNormalize`` pass values through. The model needs physical units."""
    if (normalizer := unwrap_vec_normalize(env)) is not None:
        normalizer.norm_obs = False
        normalizer.norm_reward = False


def _make_missing_estimate_error(env: AnyEnv | VectorEnv, caller: str) -> ValueError:
    shape = env.observation_space.shape
    return ValueError(f"The observation, of shape {shape}, has no estimate for {caller}. Add IdentifyCondition.")


def get_identified_model(env: AnyEnv, caller: str) -> Model:
    """Return the model of the env's ``IdentifyCondition``. If there is none, the error message names ``caller``."""
    if (model := get_env_attr(env, "sca_identified_model")) is None:
        raise _make_missing_estimate_error(env, caller)
    return model


def sync_parameter_order(env: AnyEnv | VectorEnv, model: Model) -> bool:
    """Make every env of ``env`` encode η as ``model`` does, or raise a ``ValueError`` that names the difference.

    The conditions may be in another order, since rl-zoo sorts them when it saves a config. Return whether they were.
    """
    if not (tasks := get_env_attrs(env, "sca_identified_task")):
        raise _make_missing_estimate_error(env, "a structured policy")
    can_reorder = not (model.frame_conditions and get_env_attrs(env, "sca_frame"))  # a frame has fixed their indices
    fitted_task = model.get_resolved_task()
    is_reordered = False
    for task in tasks:
        is_permuted = tuple(task.conditions) != model.space.names and set(task.conditions) == set(model.space.names)
        if can_reorder and is_permuted:
            task = task.model_copy(update={"conditions": {name: task.conditions[name] for name in model.space.names}})
            is_reordered = True
        require_same_problem(fitted_task, task)
    if is_reordered:
        call_env_method(env, "set_model", model)
    return is_reordered
