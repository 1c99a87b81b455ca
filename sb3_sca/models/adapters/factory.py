"""Build the env that a task names."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from sb3_sca.config.tasks import Task
from sb3_sca.models.adapters.mujoco_log import suppress_mujoco_log
from sb3_sca.models.adapters.vary import VaryCondition

EnvFactory = Callable[[], gymnasium.Env]
_DEFAULT_EPISODE_STEPS = 1000
_PACKAGES = {  # that register envs on import, with the prefixes of their ids
    "gym_electric_motor": ("Cont-", "Finite-"),
    "gymnasium_robotics": ("PointMaze", "AntMaze", "Fetch", "Hand", "Adroit", "Franka"),
}


def _require_no_module_attribute(env: gymnasium.Env, name: str) -> None:
    """Reject a dotted ``name`` that passes through a module: using it could import code or change a global."""
    owner: Any = env.unwrapped
    for attribute in name.split(".")[:-1]:
        owner = getattr(owner, attribute, None)
        if isinstance(owner, ModuleType):
            raise ValueError(f"The parameter {name!r} belongs to the module {owner.__name__}, not to the env.")


def make_env(task: Task, *, check: bool = False, **overrides: Any) -> VaryCondition:
    """Return the task's env, wrapped in ``VaryCondition``. ``check`` and ``overrides`` are that wrapper's arguments."""
    env_id = task.name
    kwargs: dict[str, Any] = dict(task.env_kwargs)
    for package, prefixes in _PACKAGES.items():
        if env_id not in gymnasium.registry and env_id.startswith(prefixes):
            with suppress(ModuleNotFoundError):
                import_module(package)
    try:
        if isinstance(entry_point := gymnasium.spec(env_id).entry_point, str):
            load_env_creator(entry_point)  # imports MuJoCo, if the env uses it
        if "gym_electric_motor" in str(entry_point):
            kwargs["visualization"] = ()
        with suppress_mujoco_log():  # each of a fit's many copies would repeat the XML compiler's warnings
            env = gymnasium.make(env_id, **kwargs | {"disable_env_checker": True})
    except (gymnasium.error.Error, TypeError) as error:
        hint = "If your module registers it, import that first (on the command line, with --import MODULE)."
        raise ValueError(f"{env_id} can't be made. {error} {hint}") from None
    for name in (*(task.conditions or {}), *task.parameters):
        _require_no_module_attribute(env, name)
    settings: Any = {"schedule": task.schedule or "per_episode", "nominal": task.parameters, "setter": task.setter}
    return VaryCondition(env, task.conditions or {}, check=check, **settings | overrides)


def get_env_task(env: gymnasium.Env) -> Task:
    """Return the resolved task of an env that is wrapped in ``VaryCondition``."""
    if not env.has_wrapper_attr("sca_task"):
        raise ValueError("The env must be wrapped in VaryCondition, which declares its conditions.")
    return env.get_wrapper_attr("sca_task")


def get_episode_steps(env: gymnasium.Env) -> int:
    has_time_limit = env.has_wrapper_attr("_max_episode_steps")
    return env.get_wrapper_attr("_max_episode_steps") if has_time_limit else _DEFAULT_EPISODE_STEPS


def get_control_period(env: gymnasium.Env) -> float | None:
    """Return the duration of one step [s], if the env declares it."""
    simulation = getattr(env.get_wrapper_attr("adapter"), "simulation", env.unwrapped)
    simulation = getattr(simulation, "physical_system", simulation)  # gym-electric-motor
    for name in ("dt", "tau"):
        if isinstance(period := getattr(simulation, name, None), float):
            return float(period)
    frame_rate = env.metadata.get("render_fps")
    return 1 / frame_rate if frame_rate else None
