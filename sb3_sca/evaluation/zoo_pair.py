"""A structured and a vanilla rl-zoo config for one task, and the commands that run them."""

import inspect
import json
import math
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import gymnasium
import yaml

from sb3_sca.config.tasks import Task
from sb3_sca.envs.registration import BUILT_IN
from sb3_sca.evaluation.baselines.vanilla_settings import OFF_POLICY_ALGORITHMS, Hyperparameters, load_vanilla_settings
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.adapters.vary import VaryCondition
from sb3_sca.offline.agents.zoo_wrappers import list_wrapper_entries


class ZooPair(NamedTuple):
    env_id: str
    structured: Hyperparameters
    vanilla: Hyperparameters
    vanilla_source: str

    def to_yaml(self, settings: Hyperparameters) -> bytes:
        return yaml.safe_dump({self.env_id: settings}, default_flow_style=None, sort_keys=False, width=120).encode()

    def list_env_arguments(self, modules: list[str]) -> list[str]:
        """Return the options with which ``rl_zoo3.train`` finds the env, given the names of the user's ``modules``."""
        packages = ["sb3_sca", *modules]
        if isinstance(entry_point := gymnasium.spec(self.env_id).entry_point, str):
            packages.append(entry_point.partition(":")[0].partition(".")[0])  # such as gymnasium_robotics
        packages = [name for name in dict.fromkeys(packages) if name != "gymnasium"]
        arguments = ["--env", self.env_id, "--gym-packages", *packages]
        if env_kwargs := self.vanilla.get("env_kwargs"):  # a config's env_kwargs don't reach the evaluation env
            arguments += ["--eval-env-kwargs", *(f"{name}:{_to_literal(value)}" for name, value in env_kwargs.items())]
        return arguments


def _to_literal(value: Any) -> str:
    """Return the Python literal of a JSON ``value``. rl-zoo passes it to ``eval``, where ``inf`` is undefined."""
    if isinstance(value, list):
        return f"[{', '.join(map(_to_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_to_literal(key)}: {_to_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)  # double quotes stay readable inside the shell's single quotes
    return f'float("{value}")' if isinstance(value, float) and math.isinf(value) else repr(value)


def _find_plant_env_id(plant_name: str) -> str:
    if plant_name in BUILT_IN:
        return BUILT_IN[plant_name].env_id
    for env_id, spec in gymnasium.registry.items():
        arguments = spec.entry_point.args if isinstance(spec.entry_point, partial) else ()
        if arguments and getattr(arguments[0], "name", None) == plant_name:
            return env_id
    raise ValueError(f"rl-zoo needs an env id for the plant {plant_name!r}. Pass one to register_plant as `env_id`.")


def _load_structured_settings(task: Task, env_id: str, algorithm: str) -> Hyperparameters:
    """Return the shipped config's entry for the plant, or the one that it has for wrapped envs."""
    config_name = "ppo" if algorithm == "a2c" else algorithm
    entries = yaml.safe_load((files("sb3_sca.zoo_configs") / f"{config_name}.yml").read_bytes())
    settings = entries.get(env_id, entries["default"]) if task.plant else entries["Pendulum-v1"]
    return settings | {"policy_kwargs": {"critic": "from_env"}, "gamma": task.discount}


def _list_training_wrappers(settings: Hyperparameters, *, vectorized: bool) -> list[Any]:
    """Return the wrappers in ``settings`` under their current names, without those that declare a task."""
    wrappers = []
    for name, kwargs, is_vectorized in list_wrapper_entries(settings):
        if name.endswith(".TimeFeatureWrapper"):
            name = "sb3_contrib.common.wrappers.TimeFeatureWrapper"
        elif name.startswith("gym."):
            name = "gymnasium" + name.removeprefix("gym")
        if is_vectorized == vectorized and not name.startswith("sb3_sca."):
            wrappers.append({name: kwargs} if kwargs else name)
    return wrappers


def _make_condition_wrapper(task: Task, algorithm: str) -> dict[str, Any]:
    """Return the ``env_wrapper`` entry that varies an env as ``task`` declares."""
    with make_env(task) as env:
        if algorithm in OFF_POLICY_ALGORITHMS and not isinstance(env.action_space, gymnasium.spaces.Box):
            raise ValueError(f"--algo {algorithm} needs Box actions, but {task.name} has {env.action_space}. Use ppo.")
    settings = task.model_dump(mode="json", exclude_none=True)
    names = inspect.signature(VaryCondition).parameters.keys() - {"env"}  # the task settings have the same names
    arguments = {name: value for name, value in settings.items() if name in names}
    return {"sb3_sca.wrappers.VaryCondition": arguments | {"nominal": task.parameters}}


def make_zoo_pair(task: Task, task_source: str, algorithm: str, critic_path: str | None = None) -> ZooPair:
    """Return two configs that train ``algorithm`` on the same env, and evaluate it on the same episodes.

    :param task: A resolved task.
    :param task_source: The name of its plant, or the absolute path of its file.
    :param critic_path: A critic file. Without one, the structured run fits the task on first use.
    """
    env_id = _find_plant_env_id(task.plant) if task.plant else task.name
    structured = _load_structured_settings(task, env_id, algorithm)
    tuned, source = load_vanilla_settings(task, algorithm)
    vanilla = tuned | {"callback": [entry for entry in structured["callback"] if "AdaptationMetrics" in str(entry)]}
    if task.plant:
        env_kwargs = {} if task_source == task.plant else {"task": task_source}
        structured["policy_kwargs"] = {"critic": critic_path or "from_env"}
        vanilla["vec_env_wrapper"] = ["sb3_sca.wrappers.ShapedReward"]
    else:
        env_kwargs = task.env_kwargs
        vary = _make_condition_wrapper(task, algorithm)
        identify = {"sb3_sca.wrappers.IdentifyCondition": {"critic": critic_path or task_source}}
        structured["env_wrapper"] = [vary, identify]
        vanilla["env_wrapper"] = [vary, *_list_training_wrappers(tuned, vectorized=False)]
        if "vec_env_wrapper" in tuned:
            vanilla["vec_env_wrapper"] = _list_training_wrappers(tuned, vectorized=True)
    for name in env_kwargs:
        if not name.isidentifier():
            raise ValueError(f"rl-zoo can't pass {name!r} in env_kwargs. Each name must be a Python identifier.")
    shared = {"env_kwargs": env_kwargs} if env_kwargs else {}
    return ZooPair(env_id, structured | shared, vanilla | shared, source)
