"""Measure how an agent's training wrappers change observations and rewards, and refuse any other effect."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from sb3_sca.models.adapters.spaces import Actions, describe_space, flatten
from sb3_sca.offline.agents.unpickling import explain_errors
from sb3_sca.offline.agents.zoo_wrappers import WrapperEntry, apply_wrappers, list_wrapper_entries
from sb3_sca.utils.arrays import Array

_POLICY_STEPS = 1000
_MIN_RANDOM_STEPS = 200
_SYNTHETIC_EVENT_PROBABILITY = 0.02
_MAX_SYNTHETIC_REWARD = 100.0  # the terminal bonus or penalty of Gymnasium's envs


class AffineObservationMap(NamedTuple):
    """The agent got the flat observation `state @ matrix + offset`, and `reward_scale * reward + reward_offset`."""

    matrix: Array
    offset: Array
    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    reward_scale: float = 1.0
    reward_offset: float = 0.0


class _RecordingWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records the steps inside the wrappers.

    While `is_synthetic`, it also produces what a short rollout may never reach: observations from anywhere within the
    space's bounds, successes, and terminations with large rewards.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = deepcopy(env.observation_space)  # TimeFeatureWrapper edits it in place
        self.steps: list[tuple[Any, Array, float, bool]] = []
        self.is_synthetic = False
        self._rng = np.random.default_rng(0)
        self._layout = describe_space(env.observation_space, "The env")

    def _randomize(self, space: gymnasium.Space, observation: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._randomize(subspace, observation[key]) for key, subspace in space.items()}
        if not isinstance(space, spaces.Box):
            return observation
        is_bounded = (space.low > -1e6) & (space.high < 1e6)  # some envs use the largest float32 for infinity
        low, high = (np.where(is_bounded, bound, observation) for bound in (space.low, space.high))
        return self._rng.uniform(low, high).astype(space.dtype)

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        self.state = flatten(self._layout, observation)
        return observation, info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.is_synthetic:
            observation = self._randomize(self.env.observation_space, observation)
            if self._rng.random() < _SYNTHETIC_EVENT_PROBABILITY:
                info = info | {"is_success": True, "success": True}
            if self._rng.random() < _SYNTHETIC_EVENT_PROBABILITY:
                terminated = True
                reward = self._rng.uniform(-_MAX_SYNTHETIC_REWARD, _MAX_SYNTHETIC_REWARD)
        self.state = flatten(self._layout, observation)
        self.steps.append((action, self.state, float(reward), bool(terminated)))
        return observation, reward, terminated, truncated, info


def _fit_observation_map(states: Array, observations: Array) -> Array:
    """Return the affine map from `states` to `observations`, with the offset as its last row."""
    inputs = np.column_stack([states, np.ones(len(states))])
    prior = np.eye(inputs.shape[1], observations.shape[1])  # elements that never vary are passed through
    prior[-1] = 0
    solution = prior + np.linalg.lstsq(inputs, observations - inputs @ prior, rcond=1e-7)[0]
    if not np.allclose(inputs @ solution, observations, atol=1e-4 * (1 + np.abs(observations).max())):
        raise ValueError("It does more to the observation than rescale, select or append elements.")
    return solution


def _fit_reward_map(rewards: Array, wrapped_rewards: Array, terminated: Array, is_real: Array) -> tuple[float, float]:
    """Return the reward's scale and offset. `is_real` marks the steps that aren't synthetic."""
    if np.array_equal(rewards, wrapped_rewards):
        return 1.0, 0.0
    scale, offset = np.polyfit(rewards, wrapped_rewards, 1)
    tolerance = 1e-6 * np.abs(wrapped_rewards).max()
    errors = np.abs(scale * rewards + offset - wrapped_rewards)
    if not errors.max() <= tolerance:
        index = np.nan_to_num(errors, nan=np.inf).argmax()
        raise ValueError(
            f"It does more to the reward than scale and shift it: a reward of {rewards[index]:.4g} can become "
            f"{wrapped_rewards[index]:.4g}. The agent's critic can't be converted to the env's reward."
        )
    if abs(offset) <= tolerance:
        offset = 0.0
    elif terminated[is_real].any():  # the sum of the offsets then depends on the unknown time to termination
        if np.ptp(rewards[is_real]) > 0 or rewards[0] == 0:
            raise ValueError(
                f"It adds {offset:.4g} to each reward in an env that can terminate, which changes the objective."
            )
        scale += offset / rewards[0]  # on a constant reward, an offset is a scale
        offset = 0.0
    if scale * np.abs(rewards).max() <= tolerance:
        raise ValueError(f"It multiplies the reward by {scale:.4g}, which changes the objective.")
    return float(scale), float(offset)


def _probe_wrappers(
    env: gymnasium.Env, entries: list[WrapperEntry], policy: Callable[[Array], Array] | None
) -> AffineObservationMap:
    """Probe the wrappers in three phases: with `policy` if there is one, with random actions, and synthetically."""
    policy_steps = _POLICY_STEPS if policy else 0
    random_steps = max(policy_steps, _MIN_RANDOM_STEPS + 2 * spaces.flatdim(env.observation_space))
    is_real = np.arange(policy_steps + 2 * random_steps) < policy_steps + random_steps
    probe = _RecordingWrapper(env)
    wrapped = apply_wrappers(probe, entries)
    action_space = deepcopy(wrapped.action_space)
    if isinstance(action_space, spaces.Box) and not action_space.is_bounded():
        action_space = deepcopy(env.action_space)  # ClipAction kept the bounds in the old `gym`
    inner_actions = Actions.from_space(env.action_space, "The env")
    outer_actions = Actions.from_space(action_space, "It")
    layout = describe_space(wrapped.observation_space, "It")
    samples = []
    action_space.seed(0)
    wrapped.reset(seed=0)
    for index in range(len(is_real)):
        probe.is_synthetic = not is_real[index]
        if policy and index < policy_steps:
            action = outer_actions.unscale(policy(probe.state[None]))[0].astype(action_space.dtype)
        else:
            action = action_space.sample()
        expected_action = outer_actions.read(action, "action")
        probe.steps.clear()
        observation, reward, terminated, truncated, _ = wrapped.step(action)
        if len(probe.steps) != 1:
            raise ValueError(f"It repeats or skips actions: one agent step took {len(probe.steps)} env steps.")
        inner_action, state, inner_reward, inner_terminated = probe.steps[0]
        applied_action = inner_actions.read(inner_action, "action")
        if applied_action.shape != expected_action.shape or not np.allclose(applied_action, expected_action, atol=1e-5):
            raise ValueError(f"It does more to actions than rescale them: {action} became {inner_action}.")
        if terminated != inner_terminated:
            raise ValueError(f"It changes when episodes terminate: terminated={inner_terminated} became {terminated}.")
        samples.append((state, flatten(layout, observation), inner_reward, float(reward), inner_terminated))
        if terminated or truncated:  # SB3 bootstraps at a truncation, so a time limit leaves the critic unchanged
            wrapped.reset()
    states, observations, rewards, wrapped_rewards, terminations = map(np.array, zip(*samples, strict=True))
    solution = _fit_observation_map(states, observations)
    reward_map = _fit_reward_map(rewards, wrapped_rewards, terminations, is_real)
    return AffineObservationMap(solution[:-1], solution[-1], wrapped.observation_space, action_space, *reward_map)


def measure_wrapper_map(
    env: gymnasium.Env, config: dict[str, Any], env_name: str, policy: Callable[[Array], Array] | None = None
) -> AffineObservationMap:
    """Run the wrappers of the rl-zoo `config` around `env`, and return their affine map.

    :param policy: Maps a batch of the env's flat observations to scaled actions. By default, actions are random.
    """
    if config.get("frame_stack") not in (None, 0, 1):
        raise ValueError(
            f"The agent was trained with frame_stack={config['frame_stack']}, but J₀ must depend on the current state "
            "only."
        )
    describe_space(env.observation_space, env_name)  # refuses unsupported spaces
    entries = list_wrapper_entries(config)
    if not entries:
        size = spaces.flatdim(env.observation_space)
        return AffineObservationMap(np.eye(size), np.zeros(size), env.observation_space, env.action_space)
    try:
        return _probe_wrappers(env, entries, policy)
    except Exception:  # repeat with one more wrapper each time, to name the first that fails
        for count, entry in enumerate(entries, start=1):
            with explain_errors(
                f"The agent can't be run on {env_name} as it was trained, with the wrapper {entry.name}"
            ):
                wrapper_map = _probe_wrappers(env, entries[:count], policy)
        return wrapper_map
