"""Evaluate controllers on one episode per condition, with common random numbers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sb3_sca.config.schedules import Constant
from sb3_sca.control.action_selectors import ActionSelector, make_action_selector
from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.critic.critic import Critic
from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.model import Model
from sb3_sca.models.simulation import (
    BatchSimulator,
    Rollout,
    RolloutPolicy,
    Scenario,
    TimeStep,
    make_batch_simulator,
    rollout,
)
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.determinism import run_deterministically

_BURN_IN_FRACTION = 0.2  # of an episode, excluded from the identification error


class Episodes(NamedTuple):
    """One entry per episode."""

    returns: Array
    costs: Array  # a plant's Σg, plus its cost bound per violation and per step after a crash; an env's −return
    ended: Array  # crashed or terminated
    violations: Array  # the number of steps beyond a state limit
    errors: Array  # (n, n_conditions): the mean |η̂ − η| as a fraction of the range, or NaN without an estimate


def _summarize_episodes(result: Rollout, step_count: int, max_stage_cost: float) -> Episodes:
    per_step = np.stack([result.reward, result.cost, result.ended, result.violation], axis=1, dtype=float)
    returns, costs, ended, violations = np.sum(per_step * result.active_mask[:, None], axis=0)
    lengths = result.active_mask.sum(axis=0)
    costs = costs + (step_count - lengths + violations) * max_stage_cost

    step_indices = np.arange(len(per_step))[:, None]
    scored_mask = (result.active_mask & (step_indices >= np.floor(_BURN_IN_FRACTION * lengths)))[:, :, None]
    errors = np.sum(result.records["identification_error"] * scored_mask, axis=0) / scored_mask.sum(axis=0)
    return Episodes(returns, costs, ended > 0, violations, errors)


class _MaskedSelector:
    """Passes NaN for the states of finished episodes, which an expensive action selector then skips."""

    def __init__(self, selector: ActionSelector, n: int) -> None:
        self._selector = selector
        self.active_mask = np.ones(n, dtype=bool)

    def __call__(self, states: Array, theta: Array, last_actions: Array | None) -> Array:
        return self._selector(np.where(self.active_mask[:, None], states, np.nan), theta, last_actions)


class Evaluator:
    """Runs every controller on the same ``n`` initial states, conditions and noise sequences.

    :param factory: Creates the env if ``model.task`` can't.
    """

    def __init__(self, model: Model, scenario: Scenario, n: int, seed: int, factory: EnvFactory | None = None) -> None:
        self.scenario = scenario
        self.n = n
        self._model = model
        self._seed = seed
        self._factory = factory

    @classmethod
    def from_conditions(
        cls, model: Model, eta: Array, steps: int, seed: int, factory: EnvFactory | None = None
    ) -> Evaluator:
        """Return an evaluator with one episode at each row of ``eta``."""
        return cls(model, Scenario(Constant(), steps, eta=eta), len(eta), seed, factory)

    def run(self, policy: RolloutPolicy, get_estimate: Callable[[], Array] | None = None) -> Episodes:
        """Run ``policy``. ``get_estimate`` returns its current θ̂, if it has one."""
        return self._run(lambda simulator: policy, get_estimate)

    def _run(
        self, make_policy: Callable[[BatchSimulator], RolloutPolicy], get_estimate: Callable[[], Array] | None = None
    ) -> Episodes:
        def record() -> dict[str, Array]:
            estimate = get_estimate() if get_estimate else np.nan
            return {"identification_error": np.abs(estimate - simulator.theta) / 2}  # θ spans [−1, 1]

        with run_deterministically(self._seed):  # some envs use the global random generators
            simulator = make_batch_simulator(self._model, self.scenario, self.n, self._seed, self._factory)
            result = rollout(simulator, make_policy(simulator), record, single_episode=True)
        return _summarize_episodes(result, self.scenario.steps, simulator.max_stage_cost)

    def run_with_estimate(self, critic: Critic, improve: ActionSelector | None = None) -> Episodes:
        """Run the adaptive loop of ``Controller``. ``improve`` replaces the critic's action selector."""
        selector = _MaskedSelector(improve or make_action_selector(critic), self.n)
        loop = AdaptiveLoop(critic.model, selector, self.n, critic)

        def act(time_step: TimeStep, active_mask: Array) -> Array:
            selector.active_mask = active_mask
            return loop.act(np.where(active_mask[:, None], time_step.measured, np.nan), time_step.signals)

        return self.run(act, lambda: loop.estimator.filter.theta)

    def run_with_parameters(self, critic: Critic, *, truth: bool) -> Episodes:
        """Run the critic's action selector without identification: at the true η if ``truth``, and else at η₀."""
        selector = _MaskedSelector(make_action_selector(critic), self.n)
        loop = AdaptiveLoop(critic.model, selector, self.n)
        nominal_theta = np.tile(critic.model.space.nominal_theta, (self.n, 1))

        def act(simulator: BatchSimulator, time_step: TimeStep, active_mask: Array) -> Array:
            selector.active_mask = active_mask
            return loop.act_with_parameters(time_step.measured, simulator.theta if truth else nominal_theta)

        return self._run(lambda simulator: partial(act, simulator))

    def run_constant_action(self, actions: Array) -> Episodes:
        """Hold each row of ``actions`` for whole episodes, and return the result with the lowest mean cost."""
        results = [self.run(lambda *_, action=action: np.tile(action, (self.n, 1))) for action in actions]
        return min(results, key=lambda episodes: episodes.costs.mean())
