"""A vector env on a model's batched rollouts, which replaces an ``EnvPool`` in training."""

import math

import numpy as np

from sb3_sca.models.adapters.pool import EnvPool, Transitions
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.utils.arrays import Array

_INITIAL_STATE_COUNT = 512


class ModelVectorEnv:
    """``n_envs`` envs that ``model`` simulates. Their initial states are sampled from resets of the real ``pool``."""

    def __init__(self, model: EnvModel, pool: EnvPool, n_envs: int) -> None:
        self._model = model
        self._n_envs = n_envs
        self.space = model.space
        self.episode_steps = model.episode_steps
        nominal_eta = np.tile(model.space.nominal, (len(pool), 1))
        seeds = range(math.ceil(_INITIAL_STATE_COUNT / len(pool)))
        self._initial_states = np.vstack([pool.reset(seed, nominal_eta) for seed in seeds])

    def __len__(self) -> int:
        return self._n_envs

    def reset(self, seed: int, eta: Array) -> Array:
        self._rng = np.random.default_rng(seed)
        self.episode_start = np.ones(self._n_envs, dtype=bool)
        self._elapsed_steps = self._rng.integers(self.episode_steps // 2, size=self._n_envs)  # staggers the resets
        self.states = self._rng.choice(self._initial_states, self._n_envs)
        return self.states

    def step(self, actions: Array, eta: Array) -> Transitions:
        states = self.states
        actions = self._model.project_action(actions)
        theta = self.space.encode(eta)
        next_states, _, rewards, termination_probability = self._model.rollout_source(states, actions, theta)
        terminal = ~(termination_probability < 0.5)  # NaN terminates
        self._elapsed_steps += 1
        self.episode_start = terminal | (self._elapsed_steps >= self.episode_steps)
        self._elapsed_steps[self.episode_start] = 0
        self.states = next_states.copy()
        self.states[self.episode_start] = self._rng.choice(self._initial_states, self.episode_start.sum())
        return Transitions(states, actions, theta, np.nan_to_num(next_states), np.nan_to_num(rewards), terminal)

    def truncate_episodes(self, env_mask: Array) -> None:
        self._elapsed_steps[env_mask] = self.episode_steps


VectorEnv = EnvPool | ModelVectorEnv
