"""Fit a wrapped env with no agent: learn its dynamics, get per-condition critics, and distill them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_sca.config.tasks import Task
from sb3_sca.critic.actor import MlpActor
from sb3_sca.critic.critic import Critic
from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.adapters.pool import concatenate_transitions
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.gym.history import ObserverConfig
from sb3_sca.offline.envs.distillation import TensorFunction, clone_behavior, estimate_return_upper_bound, make_labels
from sb3_sca.offline.envs.exploration import collect_transitions
from sb3_sca.offline.envs.probe import find_confounded_conditions
from sb3_sca.offline.envs.selection import select_operator
from sb3_sca.offline.envs.teachers import Teachers
from sb3_sca.offline.envs.trainers import DynamicsTrainer, LatentDynamicsTrainer, MarkovDynamicsTrainer
from sb3_sca.offline.envs.value_iteration import ValueIteration, sample_theta
from sb3_sca.offline.plants.labels import Labels
from sb3_sca.offline.structure import fit_structure
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.networks import concatenate_inputs, freeze_parameters
from sb3_sca.utils.onnx_export import export_onnx_model
from sb3_sca.utils.progress import show_progress

_ROUND_COUNT = 6  # of data collection and value iteration
_RANDOM_FRACTION = 0.3  # of the transitions, which are collected under random actions
_LABELED_ROLLOUTS = 24_000
_MIN_LOOKAHEAD_GAIN = 0.1  # as a fraction of the actor's gain; lookahead is slower, and a smaller gain is often noise


class SolvedPolicy(NamedTuple):
    """A policy for all conditions and its returns. Both are functions of rows of (state, θ)."""

    compute_returns: TensorFunction
    actor: MlpActor
    sample_inputs: Callable[[Array | None, float], Tensor]  # the rows to label, with the arguments of a ``Labeler``


def _run_value_iteration(
    task: Task, trainer: DynamicsTrainer, rng: np.random.Generator, progress: bool
) -> SolvedPolicy:
    """Alternate sweeps with new data from the current actor, so that the model is accurate on the actor's states."""
    settings = task.fit
    space = trainer.pool.space
    sweeps_per_round = math.ceil(settings.sweeps / _ROUND_COUNT)
    sweep_count = sweeps_per_round * _ROUND_COUNT
    data = trainer.encode_sample()
    sample = concatenate_inputs(data.states, data.theta)
    solver = ValueIteration(trainer.dynamics, space, sample, task.discount, sweep_count)

    def act(states: Array, theta: Array) -> Array:
        return solver.actor(concatenate_inputs(states, theta)).detach().numpy()

    with show_progress("Value iteration", sweep_count, show=progress) as advance:
        for round_index in range(_ROUND_COUNT):
            if round_index:
                trainer.collect(rng, int((1 - _RANDOM_FRACTION) * settings.transitions / (_ROUND_COUNT - 1)), act)
                trainer.train(max(settings.updates // 5, 1))
            states = torch.tensor(trainer.encode_sample().states, dtype=torch.float32)
            solver.set_start_states(states, trainer.sample_states, trainer.compute_disturbances())
            for _ in range(sweeps_per_round):
                solver.run_sweep(rng)
                advance()

    def sample_inputs(theta: Array | None, budget: float) -> Tensor:
        thetas = sample_theta(space, rng, int(budget * _LABELED_ROLLOUTS))
        return solver.sample_visited_inputs(thetas if theta is None else thetas.new_tensor(theta).expand_as(thetas))

    return SolvedPolicy(solver.value, solver.actor, sample_inputs)


def _distill_teachers(
    task: Task, trainer: DynamicsTrainer, teachers: Teachers, rng: np.random.Generator
) -> SolvedPolicy:
    """Run each teacher at its condition, check its objective, and clone all of them. ``trainer`` gets the data."""
    transitions_per_teacher = int((1 - _RANDOM_FRACTION) * task.fit.transitions / len(teachers.eta))
    rollouts = []
    for index, eta in enumerate(teachers.eta):
        rollouts.append(collect_transitions(trainer.pool, rng, transitions_per_teacher, teachers.act, eta))
        teachers.check_objective(index, rollouts[-1])
    data = concatenate_transitions(rollouts)
    trainer.add_transitions(data)
    inputs = concatenate_inputs(data.states, data.theta)

    def sample_inputs(theta: Array | None, budget: float) -> Tensor:
        if theta is None:
            return inputs
        distances = np.linalg.norm(data.theta - theta, axis=1)
        return inputs[distances == distances.min()]

    actor = clone_behavior(teachers.compute_actions, inputs, task.fit.updates)
    return SolvedPolicy(teachers.compute_returns, actor, sample_inputs)


def _select_actor_or_lookahead(critic: Critic, factory: EnvFactory, rng: np.random.Generator, progress: bool) -> Critic:
    candidates = {name: replace(critic, improve=name) for name in ("actor", "lookahead")}
    selected = select_operator(candidates, factory, critic.model.task.fit.validation_cases, rng, progress)
    returns = selected.report["tried"]
    actor_gain = returns["actor"] - returns["fixed"]
    if selected.adapts and returns["lookahead"] - returns["actor"] < _MIN_LOOKAHEAD_GAIN * actor_gain:
        return replace(selected, improve="actor", report=selected.report | {"chosen": "actor"})
    return selected


def fit_env(
    model: EnvModel, config: ObserverConfig | None, factory: EnvFactory, rng: np.random.Generator, progress: bool
) -> Critic:
    """Return a critic and an actor from value iteration, or from ``fit.teachers``.

    :param model: The result of ``probe_env``.
    :param config: The observer's configuration, if the env is partially observed.
    """
    task = model.task
    trainer = LatentDynamicsTrainer(factory, config) if config else MarkovDynamicsTrainer(factory)
    solution = None
    if task.fit.teachers:  # first, so that invalid teachers are refused before any training
        solution = _distill_teachers(task, trainer, Teachers(model, factory), rng)
    with show_progress("Learning the dynamics", 1, show=progress):
        trainer.collect(rng, int(_RANDOM_FRACTION * task.fit.transitions))
        trainer.train(task.fit.updates if solution else max(task.fit.updates // 2, 1))
    if model.is_simulator:  # a learned model can be tested only after its training
        confounded = find_confounded_conditions(model, trainer.encode_sample(), rng)
    compute_returns, actor, sample_inputs = solution or _run_value_iteration(task, trainer, rng, progress)
    trainer.pool.close()
    freeze_parameters(trainer.dynamics)
    freeze_parameters(actor)

    inputs = torch.cat([sample_inputs(None, 1.0), sample_inputs(model.space.nominal_theta, 0.1)])
    upper_bound = estimate_return_upper_bound(compute_returns, inputs)
    model = trainer.export_model(model).replace(ceiling=upper_bound)
    if not model.is_simulator:
        confounded = find_confounded_conditions(model, trainer.encode_sample(), rng)

    def label_inputs(theta: Array | None, budget: float) -> Labels:
        return make_labels(model, trainer.dynamics, compute_returns, actor, sample_inputs(theta, budget))

    critic = fit_structure(model, label_inputs, progress)
    critic.actor = export_onnx_model(actor, actor.n_inputs)
    critic.report = {"transitions": task.fit.transitions, "confounded": confounded}
    return _select_actor_or_lookahead(critic, factory, rng, progress)
