"""The task of Yu and Lee (arXiv 2206.01233).

| Env | |
|---|---|
| ``sca/QuadrotorPaper-v1`` | Their training set-up: scaled observations, randomized physics, and some starts at rest |
| ``sca/QuadrotorPaperEval-v1`` | Their evaluation: nominal physics, 2,000 steps, from rest within 0.2 m of the goal |
| ``sca/QuadrotorPaper-v0`` | Their parameters and reward only, with observations in SI units and fixed physics |
"""

from dataclasses import replace
from typing import Any

import numpy as np

from sb3_sca.config.schedules import ScheduleLike
from sb3_sca.config.tasks import TaskLike
from sb3_sca.envs.plant_env import PlantEnv
from sb3_sca.models.compiled.simulator import Simulator, Step
from sb3_sca.plants.quadrotor import basic, paper, paper_v1
from sb3_sca.utils.arrays import Array, Vector

_MIN_THRUST_RATIO = paper.MIN_THRUST / paper.MAX_THRUST


def _to_basic_action(u: Any) -> Vector:
    """Convert the paper's action, where −1 is ``MIN_THRUST``, to the basic quadrotor's, where −1 is zero thrust."""
    return (
        u[0] + (1 - u[0]) * _MIN_THRUST_RATIO,
        u[1] + (1 - u[1]) * _MIN_THRUST_RATIO,
        u[2] + (1 - u[2]) * _MIN_THRUST_RATIO,
        u[3] + (1 - u[3]) * _MIN_THRUST_RATIO,
    )


def _compute_derivative(x: Array, u: Array, p: Any) -> Vector:
    return basic.compute_derivative(x, _to_basic_action(u), p)  # type: ignore[arg-type]


def _compute_cost(x: Array, u: Array, r: Array, p: Any) -> float:
    return basic.compute_quadratic_cost(x, _to_basic_action(u), basic.compute_hover_action(p), p)  # type: ignore[arg-type]


def _compute_equilibrium(x: Array, r: Array, p: Any) -> tuple[Vector, Vector]:
    state, hover = basic.compute_equilibrium(x, r, p)
    span = 1 - _MIN_THRUST_RATIO
    return state, (
        (hover[0] - _MIN_THRUST_RATIO) / span,
        (hover[1] - _MIN_THRUST_RATIO) / span,
        (hover[2] - _MIN_THRUST_RATIO) / span,
        (hover[3] - _MIN_THRUST_RATIO) / span,
    )


PLANT = replace(paper.PLANT, derivative=_compute_derivative, cost=_compute_cost, equilibrium=_compute_equilibrium)


class PaperReward:
    """Replaces the reward of a single or a vector env. With each quantity divided by its limit, it is

        0.1·(2·(1 − ‖x‖) − 0.15‖v‖ − 0.2‖Ω‖ − 0.03‖Δa‖), and −1 for a crash.

    Δa is zero on an episode's first step.
    """

    simulator: Simulator
    _last_actions: Array | float = 0.0

    def use_evaluation_starts(self) -> None:
        self.simulator.use_validation_starts()

    def compute_rewards(self, step: Step, actions: Array) -> Array:
        observations = step.observations
        actions = actions.clip(-1, 1)
        if self.simulator.model.plant.name == PLANT.name:  # only v0 is in SI units
            observations = observations[:, : len(paper_v1.UNITS)] / paper_v1.UNITS
        x, v, omega = (np.linalg.norm(observations[:, start : start + 3], axis=1) for start in paper.LIMITS)
        action_change = np.linalg.norm(actions - self._last_actions, axis=1) * (self.simulator.episode_steps > 1)
        self._last_actions = actions
        return np.where(step.crashed, -1.0, 0.1 * (2 * (1 - x) - 0.15 * v - 0.2 * omega - 0.03 * action_change))


class PaperEnv(PaperReward, PlantEnv):
    """Actions span 0.5 N to 2.2 times the hover thrust, and there is no noise."""


class PaperEvaluationEnv(PaperEnv):
    def __init__(self, task: TaskLike, schedule: ScheduleLike = "constant", **kwargs: Any) -> None:
        super().__init__(task, schedule, **kwargs)
        self.use_evaluation_starts()
