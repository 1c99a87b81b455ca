"""Closed-loop cost relative to the optimal cost, without noise and with the true η given to the policy."""

from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from sb3_sca.control.action_selectors import ActionSelector, make_action_selector
from sb3_sca.critic.critic import Critic
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.offline.plants.ilqr import optimize_trajectory
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.workers import get_worker_count

_EPISODE_LENGTH_RATIO = 1.6  # to the plant's horizon


class Cases(NamedTuple):
    starts: Array  # (case_count, n_state)
    theta: Array  # (case_count, n_conditions)
    optima: Array  # (case_count,): the optimal discounted costs
    steps: int


class Score(NamedTuple):
    """One entry per case."""

    costs: Array  # discounted, including the terminal cost of a crash
    crashed: Array
    violations: Array  # the number of steps that exceed a state limit
    optima: Array

    @property
    def excess(self) -> float:
        """The relative suboptimality, Σ costs / Σ optima − 1, over the cases without a crash."""
        if self.crashed.all():
            return float("inf")
        return float(self.costs[~self.crashed].sum() / self.optima[~self.crashed].sum() - 1)

    def summarize(self) -> dict[str, float]:
        return {
            "cost": float(self.costs.mean()),
            "excess": self.excess,
            "crashes": int(self.crashed.sum()),
            "violations": int(self.violations.sum()),
        }


def sample_cases(model: PlantModel, rng: np.random.Generator, count: int) -> Cases:
    """Sample conditions and initial states, and compute their optimal costs."""
    eta = model.space.sample(rng, count)
    starts = model.sample_starts(rng, eta)
    theta = model.space.encode(eta)
    steps = int(_EPISODE_LENGTH_RATIO * model.plant.horizon)
    jobs = (delayed(optimize_trajectory)(model, starts[i], theta[i], steps) for i in range(count))
    optima = np.array(
        [trajectory.values[0] for trajectory in Parallel(get_worker_count(default=-1), prefer="threads")(jobs)]
    )
    return Cases(starts, theta, optima, steps)


def evaluate_cases(model: PlantModel, policy: ActionSelector, cases: Cases) -> Score:
    states = cases.starts
    actions = None
    costs = np.zeros(len(states))
    violations = np.zeros(len(states))
    crashed = np.zeros(len(states), dtype=bool)
    for k in range(cases.steps):
        actions = model.project_action(policy(states, cases.theta, actions))
        outcomes = model.outcomes(states, actions[:, None].copy(), cases.theta)
        costs += ~crashed * model.discount**k * model.compute_bellman_target(outcomes, 0.0)[:, 0]
        violations += ~crashed & (outcomes.limits[:, 0] > 0).any(axis=1)
        crashed |= outcomes.terminal[:, 0]
        states = np.where(crashed[:, None], states, model.predict(states, actions, cases.theta))
    return Score(costs, crashed, violations, cases.optima)


def make_fixed_base(critic: Critic) -> ActionSelector:
    """Return the non-adaptive policy, which uses J₀ and the nominal model whatever θ is."""
    select_actions = make_action_selector(critic)
    nominal_theta = critic.model.space.nominal_theta
    return lambda states, theta, guess: select_actions(states, np.tile(nominal_theta, (len(states), 1)), guess)
