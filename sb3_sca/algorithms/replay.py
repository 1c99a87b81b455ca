"""The observations on which an off-policy actor is trained."""

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from torch import Tensor

from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.policies.reader import to_array
from sb3_sca.utils.arrays import Array

_PREFETCHED_BATCHES = 16
_CONDITION_POOL_SIZE = 4096  # sampled once, because rejection sampling of feasible conditions is slow
_RELABELED_FRACTION = 0.6
_EQUILIBRIUM_WEIGHT = 0.1  # sampling weight of a state at the equilibrium, relative to a state with the mean error


class RelabelingSampler:
    """Samples observations from ``buffer`` in proportion to their tracking error, and relabels θ in most of them.

    Replay holds one or two conditions per episode, and a plant spends most of its time near the goal. The Q-function
    is a model, so it can be evaluated at states and conditions that never occurred together.
    """

    def __init__(self, policy: StructuredPolicy, buffer: ReplayBuffer, seed: int | None) -> None:
        self.buffer = buffer
        self._policy = policy
        self._rng = np.random.default_rng(seed)
        space = policy.structured.model.space
        self._theta_pool = space.encode(space.sample(self._rng, _CONDITION_POOL_SIZE))
        self._batches: list[Tensor] = []

    def _resample_by_error(self, observations: Array) -> Array:
        critic = self._policy.structured
        weights = critic.network.weights
        inputs = (critic.model.features(*self._policy.reader.decode(observations)) - weights["offset"]) * weights[
            "gain"
        ]
        errors = np.nan_to_num(np.linalg.norm(inputs[:, : critic.model.n_errors].astype(float), axis=1), posinf=0.0)
        priorities = errors + _EQUILIBRIUM_WEIGHT * errors.mean() + 1e-12
        return observations[self._rng.choice(len(errors), len(errors), p=priorities / priorities.sum())]

    def _relabel_conditions(self, observations: Array) -> None:
        indices = np.flatnonzero(self._rng.random(len(observations)) < _RELABELED_FRACTION)
        columns = self._policy.reader.view.get_theta_columns(self._policy.structured.model)
        theta = self._rng.choice(self._theta_pool, len(indices))
        observations.reshape(len(observations), -1)[indices[:, None], columns] = theta

    def sample(self, batch_size: int) -> Tensor:
        if not self._batches or len(self._batches[-1]) != batch_size:
            replayed = self.buffer.sample(_PREFETCHED_BATCHES * batch_size).observations
            observations = self._resample_by_error(to_array(replayed))
            self._relabel_conditions(observations)
            self._batches = list(torch.as_tensor(observations).to(replayed).split(batch_size))
        return self._batches.pop()
