"""Load a task's agent, and check that it runs as it did in training."""

import re
import warnings
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import parse_env_id

from sb3_sca.config.tasks import Task
from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.adapters.pool import EnvPool, Transitions
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.offline.agents.agent import Agent, Base, get_element_order
from sb3_sca.offline.agents.input_shift import count_stacked_frames, describe_input_shift
from sb3_sca.offline.agents.normalization import find_normalizer, get_observation_statistics, get_reward_std
from sb3_sca.offline.agents.raw_transitions import is_raw_transition
from sb3_sca.offline.agents.saved_policy import load_policy
from sb3_sca.offline.agents.unpickling import explain_errors
from sb3_sca.offline.agents.wrapper_map import AffineObservationMap, measure_wrapper_map
from sb3_sca.offline.agents.zoo_run import ZooRun, find_run
from sb3_sca.offline.envs.exploration import collect_transitions
from sb3_sca.offline.episodes import Evaluator
from sb3_sca.utils.arrays import Array

_MAX_LOST_FRACTION = 0.75  # of the agent's training return above a constant action's
_MIN_TRAINING_EPISODES = 5
_SAMPLE_ENVS = 8
_SAMPLE_STEPS = 4000
_SAMPLE_RESETS = 256


def compute_agent_actions(agent: Base, states: Array) -> Array:
    with torch.no_grad():
        return agent(torch.tensor(states, dtype=torch.float32)).double().numpy()


def _sample_env(agent: Agent, factory: EnvFactory) -> tuple[Transitions, Array]:
    """Return transitions of the agent with action noise, and initial observations, over the task's conditions."""
    rng = np.random.default_rng(0)
    with closing(EnvPool(factory, _SAMPLE_ENVS)) as pool:
        transitions = collect_transitions(
            pool, rng, _SAMPLE_STEPS, lambda states, theta: compute_agent_actions(agent, states)
        )
        resets = [pool.reset(seed, pool.space.sample(rng, len(pool))) for seed in range(_SAMPLE_RESETS // len(pool))]
    return transitions, np.concatenate(resets)


def _infer_norm_reward(run: ZooRun, normalizer: Any, agent: Agent, factory: EnvFactory) -> bool:
    """Return `norm_reward` as it was in training. Evaluation scripts and hub uploads clear it along with `training`."""
    if setting := run.config.get("normalize"):
        return not re.search(r"norm_reward\W+False", str(setting))
    with torch.no_grad():
        values = agent.value(torch.tensor(_sample_env(agent, factory)[0].states, dtype=torch.float32))
    return_rms = np.sqrt(normalizer.ret_rms.mean**2 + normalizer.ret_rms.var)
    log_ratio = np.log(return_rms / float(values.square().mean().sqrt()))  # 0 if the critic is in the env's units
    return bool(abs(log_ratio - np.log(get_reward_std(normalizer))) < abs(log_ratio))


class _LoadedAgent(NamedTuple):
    agent: Agent
    wrapper_map: AffineObservationMap
    normalizer: Any

    def describe_input_shift(self, states: Array) -> str:
        """Compare the agent's inputs at ``states`` with its VecNormalize statistics, if it has any."""
        space = self.agent.policy.observation_space
        mean, std, clip_limit = get_observation_statistics(space, self.normalizer)
        order = get_element_order(space, self.wrapper_map.observation_space)
        inputs = (states @ self.wrapper_map.matrix + self.wrapper_map.offset)[:, order]
        return describe_input_shift(inputs, mean, np.where(np.isfinite(clip_limit), std, np.inf))


def _load_parts(run: ZooRun, model: EnvModel, factory: EnvFactory) -> _LoadedAgent:
    policy = load_policy(run)
    env_name = model.task.name
    with factory() as env:
        wrapper_map = measure_wrapper_map(env, run.config, env_name)
    if (frame_count := count_stacked_frames(policy.observation_space, wrapper_map.observation_space)) > 1:
        raise ValueError(
            f"{run.model} observes {frame_count} times as many numbers as {env_name} gives, so it was probably trained "
            f"with frame stacking (frame_stack={frame_count}). J₀ must depend on the current state only."
        )

    def make_agent(normalizer: Any) -> Agent:
        return Agent(policy, wrapper_map, normalizer, model.limits, str(run.model), env_name, get_gamma(run))

    def is_raw(before: Array, after: Array) -> bool:
        transitions, initial_states = _sample_env(unnormalized_agent, factory)
        order = get_element_order(policy.observation_space, wrapper_map.observation_space)
        samples = (transitions.states, transitions.next_states, initial_states)
        return is_raw_transition(before, after, *(sample[:, order] for sample in samples))

    unnormalized_agent = make_agent(None)
    normalizer = find_normalizer(run, is_raw)
    if normalizer is not None and not (normalizer.training or normalizer.norm_reward):
        normalizer.norm_reward = _infer_norm_reward(run, normalizer, make_agent(normalizer), factory)
    with factory() as env:  # a wrapper may act only in states that random actions don't reach
        wrapper_map = measure_wrapper_map(
            env, run.config, env_name, partial(compute_agent_actions, make_agent(normalizer))
        )
    return _LoadedAgent(make_agent(normalizer), wrapper_map, normalizer)


def build_agent(run: ZooRun, model: EnvModel, factory: EnvFactory) -> Agent:
    """Return the agent with the wrappers and normalization that it was trained with."""
    return _load_parts(run, model, factory).agent


def load_agent(run: ZooRun, model: EnvModel, factory: EnvFactory) -> Agent:
    """Return the agent, unless it scores far less at η₀ than it did in training. Name any inputs that differ."""
    loaded = _load_parts(run, model, factory)
    agent = loaded.agent
    with explain_errors(f"ep_info_buffer in {run.model} can't be read"):
        training_returns = [float(episode["r"]) for episode in run.read_attribute("ep_info_buffer") or ()]
    if len(training_returns) < _MIN_TRAINING_EPISODES:
        return agent
    evaluator = Evaluator.from_conditions(model, np.tile(model.space.nominal, (4, 1)), model.episode_steps, 0, factory)
    visited_states = []

    def act_and_record(time_step: Any, is_active: Array) -> Array:
        visited_states.append(time_step.measured[is_active])
        return compute_agent_actions(agent, time_step.measured)

    nominal_return = evaluator.run(act_and_record).returns.mean()
    idle_return = evaluator.run_constant_action(model.actions.get_idle_actions()).returns.mean()
    training_return = np.mean(training_returns)
    max_loss = _MAX_LOST_FRACTION * (training_return - idle_return)
    input_shift = loaded.describe_input_shift(np.concatenate(visited_states))
    message = (
        f"{run.model} scored {training_return:.4g} in training, but scores {nominal_return:.4g} on "
        f"{model.task.name} at η₀, where a constant action scores {idle_return:.4g}. It was trained on another "
        f"env, with other env_kwargs or parameters, or with wrappers that only an rl-zoo config records. {input_shift}"
    )
    if training_return - nominal_return > max_loss > np.std(training_returns):
        raise ValueError(message.strip())
    if input_shift and nominal_return < training_return:
        warnings.warn(message, stacklevel=2)
    return agent


def get_gamma(run: ZooRun) -> float:
    with explain_errors(f"{run.model} has no valid gamma, so it has no critic from which J₀ would come"):
        gamma = float(run.read_attribute("gamma"))
        if not 0 < gamma <= 1:
            raise ValueError(f"gamma={gamma} isn't in (0, 1].")
    return gamma


def apply_agent_settings(task: Task) -> Task:
    """Take the discount and the env's arguments from the task's agent, if it has one."""
    if task.agent is None:
        return task
    run = find_run(task.agent)
    trained_on = run.arguments.get("env")
    if isinstance(trained_on, str) and task.name in gymnasium.registry:
        with explain_errors(f"env={trained_on!r} in {run.config_directory} isn't an env id"):
            stems = [parse_env_id(env_id)[1] for env_id in (trained_on, task.name)]
        if stems[0] not in stems[1] and stems[1] not in stems[0]:
            raise ValueError(f"{run.model} was trained on {trained_on}, but the task's env is {task.name}.")
    discount = min(get_gamma(run), 0.9999)
    if "discount" in task.model_fields_set and abs(task.discount - discount) > 1e-9:
        raise ValueError(f"{run.model} was trained with gamma={discount}, but the task's discount is {task.discount}.")
    return task.replace(discount=discount, env_kwargs=run.env_kwargs | task.env_kwargs)
