"""Register plants as tasks and as Gymnasium envs."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium

from sb3_sca.config.registry import add_built_in, add_plant, plant_names

if TYPE_CHECKING:
    from sb3_sca.config.plant import Plant


class BuiltIn(NamedTuple):
    """The data needed to register a plant without importing it, which keeps ``import sb3_sca`` fast."""

    env_id: str
    episode_steps: int
    module: str
    env_class: str = "plant_env:PlantEnv"

    def load_plant(self) -> Plant:
        return import_module(f"sb3_sca.{self.module}").PLANT


BUILT_IN = {
    "quadrotor": BuiltIn("sca/Quadrotor-v0", 500, "plants.quadrotor.basic"),
    "pmsm": BuiltIn("sca/PMSM-v0", 400, "plants.pmsm"),
    "dc-motor": BuiltIn("sca/DCMotor-v0", 500, "plants.dc_motor"),
    "vehicle": BuiltIn("sca/Vehicle-v0", 600, "plants.vehicle"),
    "quadrotor-airframe": BuiltIn("sca/QuadrotorAirframe-v0", 500, "plants.quadrotor.airframe"),
    "quadrotor-paper": BuiltIn("sca/QuadrotorPaper-v0", 5000, "envs.paper_env", "paper_env:PaperEnv"),
    "quadrotor-paper-v1": BuiltIn("sca/QuadrotorPaper-v1", 5000, "plants.quadrotor.paper_v1", "paper_env:PaperEnv"),
}


def _register_env(env_id: str, env_class: str, episode_steps: int, **kwargs: Any) -> None:
    gymnasium.register(env_id, f"sb3_sca.envs.{env_class}", max_episode_steps=episode_steps, kwargs=kwargs)


def register_built_ins() -> None:
    for name, entry in BUILT_IN.items():
        add_built_in(name, entry.load_plant)
        _register_env(entry.env_id, entry.env_class, entry.episode_steps, task=name)
    _register_env("sca/QuadrotorPaperEval-v1", "paper_env:PaperEvaluationEnv", 2000, task="quadrotor-paper-v1")
    _register_env("sca/QuadrotorPath-v0", "plant_env:PlantEnv", 500, task="quadrotor", path="random")


def _make_env(plant: Plant, **kwargs: Any) -> gymnasium.Env:
    from sb3_sca.envs.plant_env import PlantEnv

    if plant.name not in plant_names():  # a subprocess gets the env's spec, but not the registry
        add_plant(plant)
    return PlantEnv(**{"task": plant.name} | kwargs)


def register_plant(plant: Plant, env_id: str | None = None) -> None:
    """Register ``plant`` as a task under its name, and as a Gymnasium env under ``env_id``."""
    add_plant(plant)
    if env_id is not None:
        gymnasium.register(env_id, partial(_make_env, plant), max_episode_steps=plant.episode_steps)
