"""The hyperparameters of an unmodified SB3 algorithm on a task, in rl-zoo's format.

``zoo-configs`` writes them to ``ALGO_vanilla.yml``, and ``compare`` trains its peers with them.
"""

import ast
import math
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule

from sb3_sca.config.tasks import Task
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.offline.agents.zoo_run import find_run

Hyperparameters = dict[str, Any]
N_ENVS = 8  # for a plant
OFF_POLICY_ALGORITHMS = ("td3", "sac", "tqc")
_PLANT_STEPS = 400_000
_MIN_UPDATE_COUNT = 20_000  # short runs on a plant get more gradient steps per env step, up to one
_EXPRESSION_KEYS = {"policy_kwargs", "normalize", "monitor_kwargs", "replay_buffer_class", "replay_buffer_kwargs"}
_DATA_NODES = ast.Expression, ast.Constant, ast.Dict, ast.List, ast.Tuple, ast.keyword, ast.UnaryOp, ast.USub, ast.Load
# The entries that configure rl-zoo or need its wrappers, and so aren't passed to the algorithm.
_ZOO_KEYS = {"policy", "n_timesteps", "n_envs", "noise_type", "noise_std", "frame_stack", "env_wrapper"}
_ZOO_KEYS |= {"vec_env_wrapper", *_EXPRESSION_KEYS} - {"policy_kwargs"}


class VanillaSettings(NamedTuple):
    hyperparameters: Hyperparameters
    source: str  # a noun phrase, without any of the user's text


def _is_data_node(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "dict"
    if isinstance(node, ast.Attribute):
        return not node.attr.startswith("_")
    return isinstance(node, (ast.Name, *_DATA_NODES))


def _check_expression(key: str, text: str) -> None:
    """rl-zoo passes ``text`` to ``eval``, so it may hold only literals, class names and calls of ``dict``."""
    with suppress(SyntaxError):
        if all(map(_is_data_node, ast.walk(ast.parse(text.strip(), mode="eval")))):
            return
    raise ValueError(f"{key}={text!r:.200} in the rl-zoo config may hold only literals, class names and dict(...).")


def _make_plant_settings(task: Task, algorithm: str, steps: int) -> Hyperparameters:
    """Return the settings that benchmarks/vanilla.py selected. They assume ``ShapedReward``."""
    settings: Hyperparameters = {"n_timesteps": steps, "n_envs": N_ENVS}
    if algorithm not in OFF_POLICY_ALGORITHMS:
        return settings
    settings |= {
        "policy_kwargs": {"net_arch": [64, 64]},
        "learning_rate": "lin_0.002",
        "buffer_size": steps,
        "learning_starts": min(4000, steps // 20),
        "gradient_steps": min(math.ceil(_MIN_UPDATE_COUNT * N_ENVS / steps), N_ENVS),
    }
    if algorithm == "td3":
        settings |= {"noise_type": "normal", "noise_std": 0.1}
    else:
        settings["ent_coef"] = "auto_0.01"  # shaped rewards are small
    if PlantModel(task).frames:  # a quadrotor
        settings["n_steps"] = 4
        if algorithm == "td3":
            settings |= {"tau": 0.02, "learning_rate": "lin_0.0015", "noise_std": 0.3}
    return settings


def _read_agent_settings(task: Task, algorithm: str) -> VanillaSettings | None:
    """Return the config of the task's agent, if rl-zoo trained it with ``algorithm``."""
    try:
        run = find_run(task.agent) if task.agent else None
    except FileNotFoundError:  # a critic file outlives its agent
        return None
    if run is None or not run.config or run.arguments.get("algo") != algorithm:
        return None
    settings = {key: value for key, value in run.config.items() if key not in ("callback", "env_kwargs")}
    if (episode_count := settings.pop("n_episodes_rollout", -1)) > 0:  # SB3 before 1.0
        settings["train_freq"] = [episode_count, "episode"]
    return VanillaSettings(settings, "the agent's own rl-zoo config")


def _read_tuned_settings(env_id: str, algorithm: str) -> VanillaSettings:
    """Return rl-zoo's entry for ``env_id``, or else for another version of that env, or else its default entry."""
    package = find_spec("rl_zoo3")  # importing it would replace Gymnasium's TimeLimit
    if package is None:
        warnings.warn(f"{algorithm} gets SB3's defaults. The `zoo` extra installs the tuned settings.", stacklevel=2)
        return VanillaSettings({"n_timesteps": 1_000_000}, "SB3's defaults")
    entries = yaml.safe_load((Path(str(package.origin)).parent / "hyperparams" / f"{algorithm}.yml").read_bytes())
    versions = [key for key in entries if key.startswith(f"{env_id.rsplit('-v', 1)[0]}-v")]
    if not versions:
        return VanillaSettings(entries["default"], "rl-zoo's defaults, since it has no tuned settings for this env")
    key = env_id if env_id in versions else max(versions)
    return VanillaSettings(entries[key], f"rl-zoo's tuned settings for {key}")


def load_vanilla_settings(task: Task, algorithm: str, steps: int | None = None) -> VanillaSettings:
    """Return the best known settings of ``algorithm``, such as ``"sac"``. ``steps`` replaces their training budget."""
    if task.plant:
        settings = _make_plant_settings(task, algorithm, steps or _PLANT_STEPS)
        source = "sb3-sca's settings for plants"
    else:
        settings, source = _read_agent_settings(task, algorithm) or _read_tuned_settings(task.name, algorithm)
    settings = {"policy": "MlpPolicy", "n_envs": 1, "gamma": task.discount, **settings}
    settings["n_timesteps"] = steps or int(settings["n_timesteps"])
    if steps and "learning_starts" in settings:
        settings["learning_starts"] = min(settings["learning_starts"], steps // 2)
    for key in _EXPRESSION_KEYS:
        if isinstance(settings.get(key), str):
            _check_expression(key, settings[key])
    return VanillaSettings(settings, source)


def to_algorithm_kwargs(settings: Hyperparameters, n_action: int) -> dict[str, Any]:
    """Convert the result of ``load_vanilla_settings`` to an off-policy algorithm's arguments, as rl-zoo does."""
    kwargs = {key: value for key, value in settings.items() if key not in _ZOO_KEYS}
    if isinstance(expression := kwargs.get("policy_kwargs"), str):
        _check_expression("policy_kwargs", expression)
        kwargs["policy_kwargs"] = eval(expression, {"__builtins__": {"dict": dict}, "nn": torch.nn, "th": torch})
    if isinstance(schedule := kwargs.get("learning_rate"), str):
        kwargs["learning_rate"] = LinearSchedule(float(schedule.removeprefix("lin_")), 0.0, 1.0)
    if isinstance(kwargs.get("train_freq"), list):
        kwargs["train_freq"] = tuple(kwargs["train_freq"])
    if noise_type := settings.get("noise_type"):
        noise_class = NormalActionNoise if "normal" in noise_type else OrnsteinUhlenbeckActionNoise
        kwargs["action_noise"] = noise_class(np.zeros(n_action), np.full(n_action, settings["noise_std"]))
    return kwargs
