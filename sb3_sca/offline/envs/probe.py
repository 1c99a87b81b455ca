"""Test whether a copy of an env can serve as its model, or whether the model must be learned."""

from functools import partial

import numpy as np

from sb3_sca.config.tasks import Task
from sb3_sca.models.adapters.factory import get_control_period, get_env_task, make_env
from sb3_sca.models.adapters.pool import EnvPool, Transitions
from sb3_sca.models.gym.dynamics import SimulatorDynamics
from sb3_sca.models.gym.env_model import EnvMetadata, EnvModel
from sb3_sca.offline.envs.exploration import collect_transitions
from sb3_sca.offline.identifiability import check_identifiability
from sb3_sca.utils.arrays import Array

_TRANSITION_COUNT = 1200
_MIN_UNCLIPPED_STEPS = 60  # under random actions, a walker's velocities are clipped in most steps
_RESOLUTION = 1e-3  # as a fraction of a typical step
_MIN_MATCHING_FRACTION = 0.9  # of the steps; in fast ones, a contact may differ or a joint angle may wrap
_MAX_REWARD_ERROR = 0.15  # in standard deviations; some rewards depend on the solver's internal state


def resolve_env_task(task: Task) -> Task:
    """Check the task's parameters on its env, and fill in their scales and nominal values."""
    with make_env(task, check=True) as env:
        env_task = get_env_task(env)
    return task.replace(conditions=env_task.conditions, parameters=env_task.parameters)


def _find_simulator_mismatch(task: Task, data: Transitions, resolution: Array) -> str | None:
    """Return why a copy of the env can't reproduce ``data``, or None if it can."""
    try:
        simulator = SimulatorDynamics(make_env(task), resolution)
        replay = simulator(data.states, data.actions, data.theta)
    except Exception:  # a state set from outside can break an env in any way
        return "the env's state can't be set from an observation"
    limits = simulator.state_map.limits
    is_unclipped = (np.abs(data.states) < limits).all(axis=1)
    is_matching = (np.abs(replay.next_states.clip(-limits, limits) - data.next_states) <= resolution).all(axis=1)
    is_matching &= replay.termination_probability == data.terminal
    reward_error = np.abs(replay.rewards - data.rewards)[is_unclipped]
    if is_unclipped.sum() < _MIN_UNCLIPPED_STEPS or not is_matching[is_unclipped].mean() >= _MIN_MATCHING_FRACTION:
        return "a copy that is set from an observation doesn't repeat the env's steps"
    if not reward_error.mean() <= _MAX_REWARD_ERROR * data.rewards.std() + 1e-9:
        return "a copy that is set from an observation doesn't repeat the env's rewards"
    return None


def find_confounded_conditions(model: EnvModel, data: Transitions, rng: np.random.Generator) -> list[list[str]]:
    """Run ``check_identifiability`` on a sample of ``data``."""
    indices = rng.choice(len(data.states), 200)
    return check_identifiability(model, data.states[indices], data.actions[indices])


def probe_env(task: Task, pool: EnvPool | None = None) -> EnvModel:
    """Return a model that is ready if its source is the simulator. Otherwise it still needs learned dynamics.

    :param task: A resolved task.
    :param pool: Envs that the task can't rebuild. No later program could either, so their model must be learned.
    """
    envs = pool or EnvPool(partial(make_env, task, check=True), 4)
    data = collect_transitions(envs, np.random.default_rng(0), _TRANSITION_COUNT)
    typical_step = (data.next_states - data.states).std(axis=0)
    resolution = _RESOLUTION * typical_step + 1e-6 * np.abs(data.states).max(axis=0) + 1e-9
    if task.fit.model == "learned":
        reason_to_learn: str | None = "the task asks for it"
    else:
        reason_to_learn = (
            "the env can't be rebuilt from an id" if pool else _find_simulator_mismatch(task, data, resolution)
        )
    if reason_to_learn and task.fit.model == "simulator":
        raise ValueError(f"{task.name} can't serve as its own simulator: {reason_to_learn}. Use `model: learned`.")
    metadata = EnvMetadata(
        source="learned" if reason_to_learn else "simulator",
        reason=reason_to_learn or "a copy that is set from an observation repeats the env's steps",
        action_low=envs.actions.low,
        action_high=envs.actions.high,
        actions=envs.actions,
        layout=envs.layout,
        period=get_control_period(envs.envs[0]),
        episode_steps=envs.episode_steps,
        typical_states=data.states[np.random.default_rng(0).choice(len(data.states), 64)].tolist(),
        resolution=resolution.tolist(),
    )
    return EnvModel(task, metadata)
