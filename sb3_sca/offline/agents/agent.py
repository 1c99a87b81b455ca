"""A trained SB3 policy and its critic, as functions of the unwrapped env's observation and reward."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from sb3_sca.models.adapters.spaces import Actions, describe_space
from sb3_sca.offline.agents.normalization import get_observation_statistics, get_reward_std
from sb3_sca.offline.agents.unpickling import explain_errors
from sb3_sca.offline.agents.wrapper_map import AffineObservationMap
from sb3_sca.utils.arrays import Array


def _unflatten(space: spaces.Space, batch: Tensor) -> Any:
    if isinstance(space, spaces.Dict):
        parts = batch.split([spaces.flatdim(subspace) for subspace in space.values()], dim=1)
        return {key: _unflatten(space[key], part) for key, part in zip(space.keys(), parts, strict=True)}
    return batch.argmax(dim=1) if isinstance(space, spaces.Discrete) else batch.reshape(-1, *space.shape or ())


def get_element_order(agent_space: spaces.Space, env_space: spaces.Space) -> Array:
    """Return the index in the env's flat observation of each element in the agent's. Dict keys may differ in order."""
    if not (isinstance(agent_space, spaces.Dict) and isinstance(env_space, spaces.Dict)):
        return np.arange(spaces.flatdim(env_space))
    keys = np.repeat(list(env_space.keys()), [spaces.flatdim(subspace) for subspace in env_space.values()])
    return np.concatenate([np.flatnonzero(keys == key) for key in agent_space.spaces])


def _check_spaces(policy: Any, wrapper_map: AffineObservationMap, name: str, env_name: str) -> None:
    agent_space = policy.observation_space
    env_space = wrapper_map.observation_space
    is_flat = isinstance(agent_space, spaces.Box) and len(agent_space.shape) == 1
    if spaces.flatdim(agent_space) != spaces.flatdim(env_space):
        raise ValueError(
            f"{name} observes {spaces.flatdim(agent_space)} numbers, but {env_name} gives {spaces.flatdim(env_space)}. "
            "It was trained on another env, with other env_kwargs, or with wrappers that only an rl-zoo config records."
        )
    if not is_flat and describe_space(agent_space, name) != describe_space(env_space, env_name):
        raise ValueError(f"{name} has the observation space {agent_space}, but {env_name} has {env_space}.")
    agent_actions = Actions.from_space(policy.action_space, name)
    env_actions = Actions.from_space(wrapper_map.action_space, env_name)
    if (
        agent_actions.sizes != env_actions.sizes
        or len(agent_actions.low) != len(env_actions.low)
        or not np.allclose([agent_actions.low, agent_actions.high], [env_actions.low, env_actions.high])
    ):
        raise ValueError(
            f"{name} has the actions {policy.action_space}, but {env_name} takes {wrapper_map.action_space}."
        )


def select_choices(scores: Tensor, choice_counts: list[int]) -> Tensor:
    """Return ½ for the choice with the highest score in each discrete component, and −½ for the others."""
    parts = scores.split(choice_counts, dim=1)
    return torch.cat([(part >= part.amax(dim=1, keepdim=True)).float() - 0.5 for part in parts], dim=1)


class Base(nn.Module, ABC):
    """A frozen policy π₀ and its critic. ``forward`` maps states to scaled actions, or to the scores of choices."""

    @abstractmethod
    def value(self, states: Tensor) -> Tensor:
        """Return the discounted return of π₀ at η₀, (batch_size,)."""


class Agent(Base):
    """`forward` returns actions scaled to [−1, 1], and `value` the critic's discounted return in the env's reward.

    :param normalizer: The attributes of its `VecNormalize`, or None.
    :param limits: The magnitude at which the env clips each element of its observation.
    :param gamma: Its discount, which is needed only if `wrapper_map` has a reward offset.
    """

    limits: Tensor
    matrix: Tensor
    offset: Tensor
    clip_limit: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self,
        policy: Any,
        wrapper_map: AffineObservationMap,
        normalizer: Any,
        limits: Array,
        name: str,
        env_name: str,
        gamma: float = 0.0,
    ) -> None:
        super().__init__()
        _check_spaces(policy, wrapper_map, name, env_name)
        actions = Actions.from_space(policy.action_space, name)
        self.policy = policy
        self.is_discrete = bool(actions.sizes)
        self._sizes = actions.sizes

        if wrapper_map.reward_offset and gamma >= 1:
            raise ValueError(
                f"{name} has gamma={gamma}, so its reward offset of {wrapper_map.reward_offset} has no sum."
            )
        reward_std = get_reward_std(normalizer) if normalizer is not None and normalizer.norm_reward else 1.0
        self._value_scale = reward_std / wrapper_map.reward_scale
        self._value_offset = wrapper_map.reward_offset and -wrapper_map.reward_offset / wrapper_map.reward_scale / (
            1 - gamma
        )

        mean, std, clip_limit = get_observation_statistics(policy.observation_space, normalizer)
        order = get_element_order(policy.observation_space, wrapper_map.observation_space)
        buffers = {
            "matrix": wrapper_map.matrix[:, order] / std,
            "offset": (wrapper_map.offset[order] - mean) / std,
            "clip_limit": clip_limit,
            "limits": limits,
            "low": actions.low,
            "high": actions.high,
        }
        for key, values in buffers.items():
            self.register_buffer(key, torch.tensor(np.clip(values, -1e30, 1e30), dtype=torch.float32))
        with explain_errors(f"{name} can't be used as an agent"):
            self._check_policy(actions)

    @torch.no_grad()
    def _check_policy(self, actions: Actions) -> None:
        """Refuse a custom policy class whose `predict` differs from the standard computation in `_compute_action`."""
        states = torch.rand((16, len(self.limits)), generator=torch.Generator().manual_seed(0)) - 0.5
        tensors = self._compute_observations(states)
        arrays = {key: part.numpy() for key, part in tensors.items()} if isinstance(tensors, dict) else tensors.numpy()
        predicted = self.policy.predict(arrays, deterministic=True)[0]
        expected = actions.read(predicted + (actions.starts or 0), "action")
        if not np.allclose(actions.project(self(states).numpy()), expected, atol=1e-4):
            raise ValueError(f"Its {type(self.policy).__name__} computes actions differently from SB3's own policies.")
        self.value(states)

    def clip_states(self, states: Tensor) -> Tensor:
        return states.clamp(-self.limits, self.limits)

    def _compute_observations(self, states: Tensor) -> Any:
        batch = (self.clip_states(states) @ self.matrix + self.offset).clamp(-self.clip_limit, self.clip_limit)
        return _unflatten(self.policy.observation_space, batch)

    def _compute_discrete_q_values(self, observations: Any) -> Tensor:
        if hasattr(self.policy, "q_net"):
            return self.policy.q_net(observations)
        return self.policy.quantile_net(observations).mean(dim=1)

    def _compute_critic_mean(self, observations: Any, actions: Tensor) -> Tensor:
        outputs = self.policy.critic(observations, actions)
        return (torch.cat(outputs, dim=1) if isinstance(outputs, tuple) else outputs.flatten(1)).mean(dim=1)

    def _compute_action(self, observations: Any) -> Tensor:
        """Return scaled continuous actions, or a score for each discrete choice."""
        policy = self.policy
        if isinstance(policy, ActorCriticPolicy):
            features: Any = policy.extract_features(observations)
            actor_features = features[0] if isinstance(features, tuple) else features
            outputs = policy.action_net(policy.mlp_extractor.forward_actor(actor_features))
            if self.is_discrete:
                return outputs
            if policy.squash_output:
                return outputs.tanh()
            return (2 * (outputs - self.low) / (self.high - self.low) - 1).clamp(-1, 1)
        if not hasattr(policy, "actor"):
            return self._compute_discrete_q_values(observations)
        if hasattr(policy.actor, "get_action_dist_params"):
            return policy.actor.get_action_dist_params(observations)[0].tanh()
        return policy.actor(observations)

    def forward(self, states: Tensor) -> Tensor:
        actions = self._compute_action(self._compute_observations(states))
        return select_choices(actions, self._sizes) if self.is_discrete else actions

    def value(self, states: Tensor) -> Tensor:
        observations = self._compute_observations(states)
        if isinstance(self.policy, ActorCriticPolicy):
            values = self.policy.predict_values(observations)[:, 0]
        elif hasattr(self.policy, "actor"):
            values = self._compute_critic_mean(observations, self._compute_action(observations))
        else:
            values = self._compute_discrete_q_values(observations).amax(dim=1)
        return self._value_scale * values + self._value_offset

    def compute_q_value(self, states: Tensor, actions: Tensor) -> Tensor:
        """Return Q for scaled `actions`, in the env's reward. The policy must have a continuous-action critic."""
        return (
            self._value_scale * self._compute_critic_mean(self._compute_observations(states), actions)
            + self._value_offset
        )
