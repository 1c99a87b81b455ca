"""Check that an env matches the model with which ``IdentifyCondition`` estimates its condition."""

import warnings
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_sca.config.env_kwargs import replace_paths_with_hashes
from sb3_sca.config.tasks import Task
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.adapters.vary import VaryCondition
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.lookup import AnyEnv, get_env_attr, list_wrappers

_MISMATCH_HINT = "If the mismatch is deliberate, pass allow_mismatch=True to IdentifyCondition."
_PROBE_FRACTIONS = np.array([[0.25], [0.75], [0.5], [0.3]])  # of the action range: two define a line, two test it


class ActionUnits(NamedTuple):
    """The plant receives gain·action + offset."""

    gain: Array
    offset: Array


def _apply_action_wrappers(env: AnyEnv, action: Array) -> Array:
    wrappers = list_wrappers(env)
    for wrapper in wrappers:
        if isinstance(wrapper, gymnasium.ActionWrapper):
            action = wrapper.action(action)
    innermost = wrappers[-1]
    if isinstance(innermost, VecEnv) and innermost.env_is_wrapped(gymnasium.ActionWrapper)[0]:  # in a subprocess
        action = innermost.env_method("action", action, indices=[0])[0]
    return action


def measure_action_units(env: AnyEnv, model: Model, allow_mismatch: bool) -> ActionUnits | None:
    """Measure how the env's action wrappers rescale an action, if they do. Any other effect counts as dynamics."""
    space = env.action_space
    if not (isinstance(space, Box) and space.shape == (model.n_action,)):
        if len(model.read_actions(deepcopy(space).sample(), f"env's action, from {space},")) != 1:
            raise ValueError(f"The env takes actions from {space}, which {model.task.name} doesn't.")
        return None
    model_bounds = np.array([model.action_low, model.action_high])
    env_bounds = np.array([space.low, space.high]) if space.is_bounded() else model_bounds
    low, high = env_bounds
    inputs = (low + _PROBE_FRACTIONS * (high - low)).astype(space.dtype)
    outputs = np.array([_apply_action_wrappers(env, action) for action in inputs], dtype=float)
    gain = (outputs[1] - outputs[0]) / (inputs[1] - inputs[0])
    offset = outputs[0] - gain * inputs[0]
    tolerance = 1e-5 * np.ptp(model_bounds, axis=0)
    is_affine = gain.all() and (np.abs(gain * inputs + offset - outputs) <= tolerance).all()
    if np.allclose(env_bounds, model_bounds):  # then an offset alone is an input disturbance, not a change of units
        return ActionUnits(gain, offset) if is_affine and not np.allclose(gain, 1) else None
    if is_affine and not np.allclose(outputs, inputs):
        return ActionUnits(gain, offset)
    if not allow_mismatch:
        raise ValueError(
            f"{model.task.name} takes actions from {model.action_low} to {model.action_high}, but the env takes "
            f"{space}, and no ActionWrapper maps one linearly onto the other. "
            f"Put that wrapper outside IdentifyCondition. {_MISMATCH_HINT}"
        )
    return None


def _describe_differences(
    expected: dict[str, Any], actual: dict[str, Any], model_task: Task, env_task: Task | None
) -> list[str]:
    """Describe the constant settings that differ, and the conditions of the env that the model lacks."""
    model_conditions = model_task.conditions or {}
    env_conditions = (env_task and env_task.conditions) or {}
    differences = [
        f"{name} is {actual[name]}, where the model has {value}"
        for name, value in expected.items()
        if name not in model_conditions and name not in env_conditions
        if name in actual and actual[name] != value and value == value  # NaN is a placeholder
    ]
    unidentified = [f"{name} varies, but isn't identified" for name in env_conditions if name not in model_conditions]
    return differences + unidentified


def _get_plant_settings(task: Task) -> dict[str, Any]:
    return task.parameters | {"the plant": task.name, "dt": task.dt, "action_delay": task.action_delay}


def _find_constants(env: VaryCondition) -> dict[str, Any]:
    """Return the env's numeric attributes that a reset and a step leave unchanged. The others are state."""
    env.reset(seed=0)
    env.step(env.action_space.sample())
    return {name: value for name, value in env.sca_origin.values.items() if env.adapter.get_value(name) == value}


def _describe_env_differences(env: AnyEnv, model_task: Task, model_env: VaryCondition) -> list[str]:
    innermost = list_wrappers(env)[-1]
    env_task = get_env_attr(env, "sca_task")
    origin = get_env_attr(env, "sca_origin")
    if origin is None and isinstance(innermost, gymnasium.Env):
        origin = VaryCondition(innermost, {}, check=False).sca_origin

    expected = _find_constants(model_env)
    actual: dict[str, Any] = dict(origin.values) if origin else {}
    if isinstance(innermost, gymnasium.Env):  # its attributes may have been edited since `origin` was recorded
        current = {name: getattr(innermost, name, None) for name in actual}
    else:
        current = {name: get_env_attr(env, name) for name in expected}
    actual |= {name: value for name, value in current.items() if isinstance(value, int | float)}
    expected |= model_task.parameters
    actual |= env_task.parameters if env_task else {}

    has_same_id = getattr(get_env_attr(env, "spec"), "id", None) == model_task.name
    if has_same_id and origin and origin.arguments is not None and model_env.sca_origin.arguments is not None:
        expected_arguments = replace_paths_with_hashes(model_env.sca_origin.arguments)
        actual_arguments = replace_paths_with_hashes(origin.arguments)
        for name in {*expected_arguments, *actual_arguments} - set(expected):
            expected[name] = expected_arguments.get(name, "unset")
            actual[name] = actual_arguments.get(name, "unset")
    return _describe_differences(expected, actual, model_task, env_task)


def _check_observation_units(env: AnyEnv, env_name: str, model_space: gymnasium.Space | None) -> None:
    """Raise a ``ValueError`` if a wrapper rescales the observation. It may append components."""
    space = env.observation_space
    is_rescaled = any(
        isinstance(wrapper, gymnasium.wrappers.NormalizeObservation)
        or (isinstance(wrapper, VecNormalize) and wrapper.norm_obs)
        for wrapper in list_wrappers(env)
    )
    if isinstance(model_space, Box) and isinstance(space, Box) and len(model_space.shape) == len(space.shape) == 1:
        size = min(model_space.shape[0], space.shape[0])
        expected_bounds = [model_space.low[:size], model_space.high[:size]]
        is_rescaled |= not np.allclose([space.low[:size], space.high[:size]], expected_bounds)
    if is_rescaled:
        raise ValueError(
            f"IdentifyCondition needs observations in {env_name}'s own units, but the env gives {space}. "
            f"Put it inside any wrapper that normalizes or rescales them. {_MISMATCH_HINT}"
        )


def check_env_matches_model(env: AnyEnv, model: Model) -> None:
    """Raise a ``ValueError`` that names each setting in which ``env`` is known to differ from ``model``.

    For a plant's parameters, only warn: its validity monitor detects the mismatch online, and has a fallback.
    """
    task = model.get_resolved_task()
    if (plant_model := get_env_attr(env, "sca_model")) is not None:
        _check_observation_units(env, task.name, get_env_attr(env, "simulator").observation_space)
        env_task = plant_model.get_resolved_task()
        differences = _describe_differences(_get_plant_settings(task), _get_plant_settings(env_task), task, env_task)
        if differences:
            message = f"In this env {'; '.join(differences)}. The estimate may be biased. {_MISMATCH_HINT}"
            warnings.warn(message, stacklevel=4)
        return
    if task.env is None:  # a plant's model on another simulator
        return _check_observation_units(env, task.name, None)
    try:
        model_env = make_env(task)
    except ValueError:  # the critic was fitted through a factory function, so its env can't be rebuilt
        return _check_observation_units(env, task.name, None)
    with model_env:
        has_same_size = gymnasium.spaces.flatdim(model_env.observation_space) == model.n_observed
        _check_observation_units(env, task.name, model_env.observation_space if has_same_size else None)
        if differences := _describe_env_differences(env, task, model_env):
            raise ValueError(
                f"This env isn't the {task.name} that the model describes: {'; '.join(differences)}. "
                f"Fit a critic for this env, or declare what differs as a condition. {_MISMATCH_HINT}"
            )
