"""Collect a wrapped env's transitions, and train a dynamics model on all of them so far."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.adapters.pool import EnvPool, Transitions, concatenate_transitions
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.gym.history import ObserverConfig
from sb3_sca.models.gym.history_pool import HistoryPool
from sb3_sca.models.gym.learned import LearnedDynamics
from sb3_sca.offline.envs.dynamics import convert_to_tensors, make_dynamics, train_dynamics
from sb3_sca.offline.envs.exploration import Policy, collect_transitions
from sb3_sca.offline.envs.observer_training import (
    compute_sampling_weights,
    export_observer_model,
    make_observer,
    train_observer,
)
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.onnx_export import export_onnx_model

_ENV_COUNT = 24
_MAX_SAMPLE_SIZE = 40_000
_DISTURBANCE_QUANTILE = 0.9
_OBSERVER_UPDATE_RATIO = 1.4  # relative to the updates of a Markov model
_INITIAL_LEARNING_RATE = 6e-3
_LATER_LEARNING_RATE = 1.5e-3  # low, since the value and the actor must follow the changes of the latent state


def _to_tensor(array: Array) -> Tensor:
    return torch.from_numpy(array.astype(np.float32, copy=False))


class DynamicsTrainer(ABC):
    """``dynamics`` exists after the first ``train``, since its normalization needs data."""

    dynamics: LearnedDynamics

    def __init__(self, pool: EnvPool) -> None:
        self.pool = pool

    @abstractmethod
    def train(self, update_count: int) -> None: ...

    @abstractmethod
    def export_model(self, probed_model: EnvModel) -> EnvModel:
        """Return ``probed_model`` with the trained networks."""

    def _encode(self, pool_states: Tensor, theta: Tensor) -> Tensor:
        """Return the model's states for the pool's, which are observations or histories."""
        return pool_states

    def _encode_array(self, pool_states: Array, theta: Array) -> Array:
        return self._encode(_to_tensor(pool_states), _to_tensor(theta)).double().numpy()

    def _select_sample(self) -> Transitions:
        """Return the transitions that standardize the networks, and from which value iteration starts."""
        return self._data

    def add_transitions(self, data: Transitions) -> None:
        self._data: Transitions = concatenate_transitions([self._data, data]) if hasattr(self, "_data") else data
        self._sample = self._select_sample()
        self._start_states = _to_tensor(self._sample.states)

    def collect(self, rng: np.random.Generator, transition_count: int, policy: Policy | None = None) -> None:
        """Add transitions under random actions, or under a noisy ``policy`` of the model's states."""
        pool_policy = policy and (lambda states, theta: policy(self._encode_array(states, theta), theta))
        self.add_transitions(collect_transitions(self.pool, rng, transition_count, pool_policy))

    def encode_sample(self) -> Transitions:
        """Return the sample of transitions, with the model's states."""
        states = self._encode_array(self._sample.states, self._sample.theta)
        next_states = self._encode_array(self._sample.next_states, self._sample.theta)
        return self._sample._replace(states=states, next_states=next_states)

    def sample_states(self, theta: Tensor) -> Tensor:
        """Return a visited state for each row of ``theta``, encoded as if η had just jumped to it."""
        return self._encode(self._start_states[torch.randint(len(self._start_states), (len(theta),))], theta)

    def compute_disturbances(self) -> Tensor | None:
        """Return a sample of one-step prediction errors to add to rollouts, or None for deterministic rollouts."""
        return None


class MarkovDynamicsTrainer(DynamicsTrainer):
    """For an env whose observation is its state."""

    def __init__(self, factory: EnvFactory) -> None:
        super().__init__(EnvPool(factory, _ENV_COUNT))

    def train(self, update_count: int) -> None:
        if not hasattr(self, "dynamics"):
            self.dynamics = make_dynamics(self._data)
        train_dynamics(self.dynamics, self._data, update_count)

    def export_model(self, probed_model: EnvModel) -> EnvModel:
        return probed_model.with_dynamics(export_onnx_model(self.dynamics, self.dynamics.n_inputs))


class LatentDynamicsTrainer(DynamicsTrainer):
    """For a partially observed env. It also trains an observer, which maps a history to the state."""

    def __init__(self, factory: EnvFactory, config: ObserverConfig) -> None:
        super().__init__(HistoryPool(factory, _ENV_COUNT, config.lags))
        self._config = config

    def _select_sample(self) -> Transitions:
        weights = _to_tensor(compute_sampling_weights(self._data, _ENV_COUNT))
        self._indices = torch.multinomial(weights, len(weights), replacement=True)
        return Transitions(*(column[self._indices[:_MAX_SAMPLE_SIZE]] for column in self._data))

    def train(self, update_count: int) -> None:
        rate = _LATER_LEARNING_RATE
        if not hasattr(self, "dynamics"):
            self._observer, self.dynamics = make_observer(self._config, self._sample)
            rate = _INITIAL_LEARNING_RATE
        update_count = round(_OBSERVER_UPDATE_RATIO * update_count)
        train_observer(self._observer, self.dynamics, self._data, _ENV_COUNT, self._indices, update_count, rate)

    @torch.no_grad()
    def _encode(self, pool_states: Tensor, theta: Tensor) -> Tensor:
        return self._observer.states(pool_states, theta)

    @torch.no_grad()
    def compute_disturbances(self) -> Tensor:
        """Exclude the largest errors, which come from the first steps of episodes and from jumps in η."""
        states, actions, theta, next_states, _, _ = convert_to_tensors(self.encode_sample())
        errors = next_states - self.dynamics.predict(states, actions, theta).next_states
        norms = (errors / errors.std(0).clamp(min=1e-12)).norm(dim=1)
        typical_errors = errors[norms <= norms.quantile(_DISTURBANCE_QUANTILE)]
        return typical_errors - typical_errors.mean(0)

    def export_model(self, probed_model: EnvModel) -> EnvModel:
        return export_observer_model(probed_model, self._config, self._observer, self.dynamics, self._sample)
