"""Seeded batches of plants or Gymnasium envs, and ``rollout``, the closed loop that runs a policy on them.

    simulator = make_batch_simulator(model, Scenario(Constant(), steps=500), n=24, seed=0)
    result = rollout(simulator, lambda time_step, active_mask: controller.act(time_step))
    result.cost.sum(axis=0)  # (24,)

The seed fixes the initial states, conditions, goals and noise, so different policies can be compared run by run.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sb3_sca.config.schedules import BatchScheduler, Schedule
from sb3_sca.models.adapters.factory import EnvFactory, make_env
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.compiled.simulator import Simulator
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

_PREVIEW_STEPS = np.arange(128)


@dataclass(frozen=True)
class Scenario:
    """How the condition and the goal change during a rollout."""

    schedule: Schedule
    steps: int
    change_at: int | None = None
    """The step at which η jumps, if it jumps exactly once."""
    goal_moves: tuple[int, ...] = ()
    """The steps at which a plant's goal moves: alternately to a random point of the unit ball, and back."""
    period: int | None = None
    """The number of steps after which the conditions, the references and an env's initial states repeat."""
    eta: Array | None = field(default=None, compare=False)
    """(n, n_conditions): a constant condition for each run, which overrides ``schedule``."""
    follows_path: bool = False
    """Whether each run follows a smooth random path, instead of the plant's goal or references."""
    is_validation: bool = False
    """Whether to draw the initial states from ``Plant.verdict_start``."""

    @property
    def recovery(self) -> slice:
        """The steps from the jump of η to the first goal move, or to the end."""
        return slice(self.change_at, self.goal_moves[0] if self.goal_moves else None)


class TimeStep(NamedTuple):
    """A controller's input, one row per run. Reward, cost, signals and flags belong to the previous transition."""

    measured: Array
    reward: Array
    cost: Array  # the stage cost g of a plant; an env's cost without the objective's offset
    signals: Array  # the observed cost and constraint activity, for conditions that are identified from them
    episode_start: Array  # the env was reset
    ended: Array  # crashed or terminated
    violation: Array  # exceeded a state limit
    goal_shift: Array | None = None
    preview: Array | None = None  # (n, preview steps, width): the reference path from this step on, with absolute goals


def _make_initial_time_step(model: Model, observations: Array) -> TimeStep:
    n = len(observations)
    return TimeStep(
        measured=model.from_observations(observations),
        reward=np.zeros(n),
        cost=np.zeros(n),
        signals=np.full((n, model.n_signals), np.nan),
        episode_start=np.zeros(n, dtype=bool),
        ended=np.zeros(n, dtype=bool),
        violation=np.zeros(n, dtype=bool),
    )


class BatchSimulator(ABC):
    """``n`` runs of one scenario. Only privileged controllers and metrics may read ``states`` and ``theta``."""

    model: Model
    scenario: Scenario
    scheduler: BatchScheduler
    states: Array
    time_step: TimeStep
    max_stage_cost = 0.0  # stays 0 for a task that declares no bound

    @property
    def theta(self) -> Array:
        """The true normalized condition, (n, n_conditions)."""
        return self.model.space.encode(self.scheduler.eta)

    @abstractmethod
    def step(self, actions: Array, active_mask: Array | None = None) -> None:
        """Apply scaled actions, and update ``states`` and ``time_step``. Inactive runs may be skipped."""

    def compute_tracking_error(self) -> Array:
        """Return the norm of each run's tracking error, or NaN if the task defines none."""
        return np.full(len(self.states), np.nan)


class PlantBatchSimulator(BatchSimulator):
    """A crashed plant keeps its last state, and pays ``max_stage_cost`` at every later step."""

    model: PlantModel

    def __init__(self, model: PlantModel, scenario: Scenario, n: int, seed: int) -> None:
        self.model = model
        self.scenario = scenario
        self.max_stage_cost = model.cost_bound
        self._seed = seed
        self._step_count = 0

        # The reference governor is off, so a run that deviates too far from its path crashes.
        path_kwargs: dict[str, Any] = {"path": "random", "preview": 0, "tracking": {"governor": False}}
        self._simulator = Simulator(model.task, n, scenario.schedule, **(path_kwargs if scenario.follows_path else {}))
        if scenario.is_validation:
            self._simulator.use_validation_starts()
        self._simulator.seed(seed)
        self.time_step = _make_initial_time_step(model, self._reset(n))._replace(preview=self._get_preview())
        self.scheduler = self._simulator.scheduler
        self.states = self._simulator.states
        self._next_goal_shift = _sample_unit_ball(np.random.default_rng([seed, 1]), n, max(len(model.goal_indices), 1))

    def _get_preview(self) -> Array | None:
        return (
            self._simulator.path_generator.get_future_rows(_PREVIEW_STEPS) if self._simulator.path_generator else None
        )

    def _reset(self, n: int) -> Array:
        if self.scenario.eta is None:
            return self._simulator.reset(np.arange(n))
        conditions = enumerate(self.scenario.eta.tolist())
        return np.vstack([self._simulator.reset(np.array([run]), eta=eta) for run, eta in conditions])

    def step(self, actions: Array, active_mask: Array | None = None) -> None:
        model = self.model
        crashed = self.time_step.ended
        previous_states = self.states.copy()
        if self.scenario.period and self._step_count % self.scenario.period == 0:
            self._simulator.reference_rng = np.random.default_rng([self._seed, 2])
        step = self._simulator.step(actions)
        self._step_count += 1
        self.states[crashed] = previous_states[crashed]

        goal_shift = step.reference_shift if model.goal_indices else None
        if model.goal_indices and self._step_count in self.scenario.goal_moves:
            goal_shift = self._next_goal_shift
            self._next_goal_shift = -goal_shift
            self._simulator.move_goal(goal_shift, step.observations)

        cost = np.where(crashed, model.cost_bound, step.cost)
        plant_cost = step.cost if step.path_cost is None else step.cost - step.path_cost
        self.time_step = self.time_step._replace(
            measured=model.from_observations(step.observations),
            reward=model.objective.reward(cost),
            cost=cost,
            signals=np.column_stack([plant_cost, step.activity])[:, : model.n_signals],
            ended=crashed | step.crashed,
            violation=~crashed & (step.limits > 0).any(axis=1),
            goal_shift=goal_shift,
            preview=self._get_preview(),
        )

    def compute_tracking_error(self) -> Array:
        return np.linalg.norm(self.model.tracking_errors(self.states, self.theta), axis=1)


def _sample_unit_ball(rng: np.random.Generator, n: int, dimension: int) -> Array:
    directions = rng.standard_normal((n, dimension))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.random((n, 1)) ** (1 / dimension)


class EnvBatchSimulator(BatchSimulator):
    """An env whose episode ends is reset, and its run continues."""

    def __init__(self, model: EnvModel, scenario: Scenario, n: int, seed: int, factory: EnvFactory | None) -> None:
        self.model = model
        self.scenario = scenario
        self._pool = model.pool(factory or partial(make_env, model.task), n)
        self._reported_objective = model.objective._replace(offset=0.0)
        self._seed = seed
        self._step_count = 0
        self.scheduler = BatchScheduler(scenario.schedule, model.space, n, np.random.default_rng(seed))
        if scenario.eta is not None:
            for run, eta in enumerate(scenario.eta.tolist()):
                self.scheduler.hold([run], eta)
        self.states = self._pool.reset(seed, self.scheduler.eta)
        self.time_step = _make_initial_time_step(model, self._pool.observations)

    def step(self, actions: Array, active_mask: Array | None = None) -> None:
        step = self._pool.step(actions, self.scheduler.eta, active_mask)
        self.scheduler.tick()
        self._step_count += 1
        if self.scenario.period and self._step_count % self.scenario.period == 0:
            self._pool.reset(self._seed, self.scheduler.eta)
        self.states = self._pool.states
        self.time_step = self.time_step._replace(
            measured=self.model.from_observations(self._pool.observations),
            reward=step.rewards,
            cost=self._reported_objective.cost(step.rewards),
            episode_start=self._pool.episode_start,
            ended=step.terminal,
        )


def make_batch_simulator(
    model: Model, scenario: Scenario, n: int, seed: int, factory: EnvFactory | None = None
) -> BatchSimulator:
    """Return ``n`` runs of ``scenario``. ``factory`` creates the env if ``model.task`` can't."""
    if isinstance(model, PlantModel):
        return PlantBatchSimulator(model, scenario, n, seed)
    assert isinstance(model, EnvModel)
    return EnvBatchSimulator(model, scenario, n, seed, factory)


RolloutPolicy = Callable[[TimeStep, Array], Array]  # (time_step, active_mask) -> scaled actions, (n, n_action)


class Rollout(NamedTuple):
    """Arrays of shape (steps, n), unless noted. Entries outside ``active_mask`` are meaningless."""

    reward: Array
    cost: Array
    ended: Array
    violation: Array
    active_mask: Array
    seconds: Array  # (steps,): the policy's wall time for the whole batch
    records: dict[str, Array]  # (steps, ...): the results of ``record``


def rollout(
    simulator: BatchSimulator,
    policy: RolloutPolicy,
    record: Callable[[], dict[str, Array]] = dict,
    *,
    single_episode: bool = False,
) -> Rollout:
    """Run ``policy`` in closed loop for ``simulator.scenario.steps`` steps.

    :param record: Returns further arrays to store. It is called after the policy acts and before the simulator steps.
    :param single_episode: Deactivate each run when its first episode ends, and stop early when none is active.
    """
    active_mask = np.ones(len(simulator.states), dtype=bool)
    transitions = []
    records = []
    for _ in range(simulator.scenario.steps):
        start_time = time.perf_counter()
        actions = policy(simulator.time_step, active_mask)
        seconds = time.perf_counter() - start_time
        records.append({name: values.copy() for name, values in record().items()})  # filters update in place

        simulator.step(actions, active_mask if single_episode else None)
        result = simulator.time_step
        transitions.append((result.reward, result.cost, result.ended, result.violation, active_mask, seconds))
        if single_episode:
            active_mask = active_mask & ~result.ended & ~result.episode_start
            if not active_mask.any():
                break
    columns = [np.array(column) for column in zip(*transitions, strict=True)]
    stacked_records = {name: np.array([step[name] for step in records]) for name in records[0]}
    return Rollout._make([*columns, stacked_records])
