"""A batch of private envs that are stepped under known conditions."""

from typing import NamedTuple

import numpy as np

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.models.adapters.factory import EnvFactory, get_episode_steps
from sb3_sca.models.adapters.mujoco_log import suppress_mujoco_log
from sb3_sca.models.adapters.spaces import Actions, cast_actions, describe_space, flatten
from sb3_sca.utils.arrays import Array


class Transitions(NamedTuple):
    """One transition per row."""

    states: Array
    actions: Array  # scaled to [−1, 1]
    theta: Array  # the condition that the env reported for the step
    next_states: Array  # before any automatic reset
    rewards: Array
    terminal: Array


def concatenate_transitions(parts: list[Transitions]) -> Transitions:
    return Transitions(*map(np.concatenate, zip(*parts, strict=True)))


class EnvPool:
    """Steps ``env_count`` envs that are wrapped in ``VaryCondition``, and resets each when its episode ends.

    After ``reset`` or ``step``, ``observations`` holds the flattened observations, and ``episode_start`` marks the envs
    that have just been reset. ``states`` equals ``observations``, except in ``HistoryPool``.
    """

    def __init__(self, make_env: EnvFactory, env_count: int) -> None:
        with suppress_mujoco_log():
            self.envs = [make_env() for _ in range(env_count)]
        env = self.envs[0]
        self.space: ConditionSpace = env.get_wrapper_attr("space")
        self.layout = describe_space(env.observation_space, self.space.owner)
        self.actions = Actions.from_space(env.action_space, self.space.owner)
        self.episode_steps = get_episode_steps(env)

    def __len__(self) -> int:
        return len(self.envs)

    def _reset_env(self, index: int, seed: int | None) -> Array:
        self._elapsed_steps[index] = 0
        observation, _ = self.envs[index].reset(seed=seed, options={"eta": self.space.named(self._eta[index])})
        return flatten(self.layout, observation)

    def reset(self, seed: int, eta: Array) -> Array:
        self._eta = eta.copy()
        self._elapsed_steps = np.zeros(len(self), dtype=int)
        self.episode_start = np.ones(len(self), dtype=bool)
        seeds = np.random.SeedSequence(seed).generate_state(len(self)).tolist()
        self.observations = np.array([self._reset_env(index, env_seed) for index, env_seed in enumerate(seeds)])
        self.states = self.observations
        return self.states

    def step(self, actions: Array, eta: Array, active_mask: Array | None = None) -> Transitions:
        """Apply the scaled ``actions`` under ``eta``. Envs outside ``active_mask`` are neither stepped nor reset."""
        if active_mask is None:
            active_mask = np.ones(len(self), dtype=bool)
        for index in np.flatnonzero((eta != self._eta).any(axis=1)).tolist():
            self.envs[index].get_wrapper_attr("set_condition")(self.space.named(eta[index]))
        self._eta = eta.copy()
        self._elapsed_steps += 1

        actions = self.actions.project(actions)
        env_actions = cast_actions(self.envs[0].action_space, self.actions.unscale(actions))
        observations = self.observations
        next_observations = observations.copy()
        reported_eta = eta.copy()
        rewards = np.zeros(len(self))
        terminated = np.zeros(len(self), dtype=bool)
        truncated = np.zeros(len(self), dtype=bool)
        for i in np.flatnonzero(active_mask).tolist():
            observation, rewards[i], terminated[i], truncated[i], info = self.envs[i].step(env_actions[i])
            next_observations[i] = flatten(self.layout, observation)
            reported_eta[i] = list(info["eta"].values())
        if not (np.isfinite(next_observations).all() and np.isfinite(rewards).all()):
            raise ValueError(f"{self.space.owner} gave a NaN or infinite observation or reward. Narrow the ranges.")

        self.episode_start = active_mask & (terminated | truncated | (self._elapsed_steps >= self.episode_steps))
        self.observations = next_observations.copy()
        for index in np.flatnonzero(self.episode_start).tolist():
            self.observations[index] = self._reset_env(index, None)
        self.states = self.observations
        theta = self.space.encode(reported_eta)
        return Transitions(observations, actions, theta, next_observations, rewards, terminated)

    def truncate_episodes(self, env_indices: Array) -> None:
        """End the episodes of ``env_indices`` after their next step, as a time limit would."""
        self._elapsed_steps[env_indices] = self.episode_steps

    def close(self) -> None:
        for env in self.envs:
            env.close()
