"""Apply the `env_wrapper` and `vec_env_wrapper` entries of an rl-zoo config to one env."""

from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


class WrapperEntry(NamedTuple):
    name: str
    kwargs: dict[str, Any]
    is_vectorized: bool


class _SingleEnv(gymnasium.Env[Any, Any]):
    """A VecEnv of one env, with Gymnasium's interface."""

    def __init__(self, vec_env: VecEnv) -> None:
        self._vec_env = vec_env
        self.observation_space = vec_env.observation_space
        self.action_space = vec_env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._vec_env.seed(seed)
        self._vec_env.reset()
        return None, {}  # only steps are compared

    def step(self, action: Any) -> Any:
        batch, (reward,), (done,), (info,) = self._vec_env.step(np.array([action]))
        observation = {key: values[0] for key, values in batch.items()} if isinstance(batch, dict) else batch[0]
        truncated = done and info.get("TimeLimit.truncated", False)
        return info.get("terminal_observation", observation), reward, done and not truncated, truncated, info


def list_wrapper_entries(config: dict[str, Any]) -> list[WrapperEntry]:
    """Return the wrappers in `config`, innermost first."""
    entries = []
    for option in ("env_wrapper", "vec_env_wrapper"):
        value = config.get(option) or []
        for item in value if isinstance(value, list) else [value]:
            for name, kwargs in item.items() if isinstance(item, dict) else [(item, None)]:
                entries.append(WrapperEntry(str(name), kwargs or {}, option == "vec_env_wrapper"))
    return entries


def _import_module(name: str) -> Any:
    if name.partition(".")[0] == "gym":
        return import_module("gymnasium" + name.removeprefix("gym"))
    if name == "rl_zoo3.wrappers" and (package := find_spec("rl_zoo3")):
        # Importing the rl_zoo3 package would replace Gymnasium's TimeLimit in this process.
        spec: Any = spec_from_file_location(name, Path(str(package.origin)).with_name("wrappers.py"))
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    return import_module(name)


def apply_wrappers(env: Any, entries: list[WrapperEntry]) -> gymnasium.Env:
    """Wrap `env` as rl-zoo does. TimeFeatureWrapper's feature is held at 1, as in its test mode."""
    for name, kwargs, is_vectorized in entries:
        module_name, _, class_name = name.rpartition(".")
        if class_name == "TimeFeatureWrapper":
            module_name = "sb3_contrib.common.wrappers"
            kwargs = {"test_mode": True}
        if is_vectorized and not isinstance(env, VecEnv):
            env = DummyVecEnv([lambda env=env: env])  # type: ignore[misc]
        env = getattr(_import_module(module_name), class_name)(env, **kwargs)
    return _SingleEnv(env) if isinstance(env, VecEnv) else env
