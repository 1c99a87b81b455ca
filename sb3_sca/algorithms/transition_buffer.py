"""The latest real transitions of all envs, in order."""

from collections import deque
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.steps import STEP_KEY, Steps

_CAPACITY = 65_536  # transitions
_MIN_SEGMENT_LENGTH = 4


class TransitionBatch(NamedTuple):
    """Each field is (step, env, ...), or for one step (env, ...)."""

    packed_steps: Array  # rows that ``Steps.split`` unpacks
    policy_actions: Array  # scaled, before any action wrapper
    rewards: Array
    dones: Array
    terminated: Array


class TransitionBuffer:
    def __init__(self, model: Model, n_envs: int) -> None:
        self.model = model
        self.total_count = 0
        self._n_envs = n_envs
        self._batches = deque[TransitionBatch](maxlen=max(_CAPACITY // n_envs, 64))

    def add(self, infos: list[dict[str, Any]], policy_actions: Array, rewards: Array, dones: Array) -> None:
        terminated = dones & [not info.get("TimeLimit.truncated") for info in infos]
        steps = np.array([info[STEP_KEY] for info in infos])
        batch = TransitionBatch(steps, policy_actions.copy(), rewards.astype(float), dones.copy(), terminated)
        self._batches.append(batch)
        self.total_count += self._n_envs

    def end_episodes(self) -> None:
        """Record that the envs may have been reset since the last step."""
        if self._batches:
            self._batches[-1].dones[:] = True

    def get_all(self) -> TransitionBatch:
        return TransitionBatch(*map(np.array, zip(*self._batches, strict=True)))

    def sample_steps(self, rng: np.random.Generator, count: int) -> Steps:
        step_indices = rng.integers(len(self._batches), size=count)
        env_indices = rng.integers(self._n_envs, size=count)
        rows = [self._batches[step].packed_steps[env] for step, env in zip(step_indices, env_indices, strict=True)]
        return Steps.split(np.array(rows), self.model)

    def sample_segments(self, rng: np.random.Generator, length: int, max_count: int) -> tuple[Steps, Array]:
        """Return segments of episodes as (segment, step, ...), and a mask of the steps that aren't padding."""
        transitions = self.get_all()
        spans = []
        for env_index, dones in enumerate(transitions.dones.T):
            for first, end in pairwise(np.r_[0, np.flatnonzero(dones) + 1, len(dones)]):
                starts = range(first, end - _MIN_SEGMENT_LENGTH + 1, length)
                spans += [(env_index, start, min(start + length, end)) for start in starts]
        selected = np.array(spans, dtype=int).reshape(-1, 3)[rng.permutation(len(spans))[:max_count]]
        env_indices, firsts, ends = selected.T[:, :, None]
        step_indices = firsts + np.arange(length)
        rows = transitions.packed_steps[np.minimum(step_indices, ends - 1), env_indices]
        return Steps.split(rows, self.model), step_indices < ends

    def get_initial_states(self) -> Array:
        """Return the first state of each episode, and the oldest state of each env."""
        transitions = self.get_all()
        episode_start = np.vstack([np.ones_like(transitions.dones[:1]), transitions.dones[:-1]])
        return Steps.split(transitions.packed_steps[episode_start], self.model).states
