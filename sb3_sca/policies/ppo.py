"""The structured policy for PPO and A2C, whose value function is already a state critic."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_sca.control.action_selectors import make_lookahead
from sb3_sca.models.correction import Correction
from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.policies.reader import to_array
from sb3_sca.utils.arrays import Array

_INITIAL_LOG_STD = -2.5  # of a scaled action
_PRIOR_LOGIT = 4.0  # of the discrete action that the fit chooses; the others have zero
_INPUT_CLIP = 10.0  # of the standardized inputs


class _PassThroughExtractor(MlpExtractor):
    """Reads features (prior action, prior value, inputs). Each latent is its prior, followed by SB3's MLP's output."""

    def __init__(self, action_size: int, input_size: int, *args: Any) -> None:
        super().__init__(input_size, *args)
        self._action_size = action_size
        self.latent_dim_pi += action_size
        self.latent_dim_vf += 1

    def forward_actor(self, features: Tensor) -> Tensor:
        size = self._action_size
        return torch.cat([features[:, :size], self.policy_net(features[:, size + 1 :])], dim=1)

    def forward_critic(self, features: Tensor) -> Tensor:
        size = self._action_size
        return torch.cat([features[:, size, None], self.value_net(features[:, size + 1 :])], dim=1)


class _ResidualHead(nn.Module):
    """Returns the latent's prior, plus ``unit`` times a linear function of the rest. That function starts at zero."""

    unit: Tensor

    def __init__(self, latent_size: int, output_scale: Array) -> None:
        super().__init__()
        self.linear = nn.Linear(latent_size - len(output_scale), len(output_scale))
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.register_buffer("unit", torch.tensor(output_scale, dtype=torch.float32))

    def forward(self, latent: Tensor) -> Tensor:
        return latent[:, : len(self.unit)] + self.unit * self.linear(latent[:, len(self.unit) :])


class StructuredPPOPolicy(StructuredPolicy, ActorCriticPolicy):
    """For ``PPO`` and ``A2C``. The action starts as the fit's, and the value as the return that β·J₀ implies.

    The fit's action is the stored actor's, or for a plant lookahead's. The algorithm's own updates train a residual on
    both, and ``net_arch`` shapes those two networks.
    """

    algorithm_names = ("PPO", "A2C")
    _feature_cache: dict[bytes, Array] | None = None

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("squash_output"):
            raise ValueError("StructuredPPOPolicy starts from actions that may lie on the bounds, so it can't squash.")
        if isinstance(action_space, spaces.Box):
            self._action_center = (action_space.high + action_space.low) / 2
            self._action_half_width = (action_space.high - action_space.low) / 2
            log_std = _INITIAL_LOG_STD - 2 * kwargs.get("use_sde", False)  # gSDE sums noise over the latent
            kwargs.setdefault("log_std_init", log_std + float(np.log(self._action_half_width).mean()))
        super().__init__(observation_space, action_space, *args, **kwargs)

    @property
    def _choices(self) -> Array | None:
        """The scaled form of each ``Discrete`` action."""
        return getattr(self.structured.model, "choices", None)

    def _build_mlp_extractor(self) -> None:
        action_size = self.structured.model.n_action if self._choices is None else len(self._choices)
        input_size = len(self.structured.network.weights["offset"])
        self.mlp_extractor = _PassThroughExtractor(
            action_size, input_size, self.net_arch, self.activation_fn, self.device
        )

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        action_scale = self._action_half_width if self._choices is None else np.ones(len(self._choices))
        value_scale = np.array([self.structured.scale / self.structured.model.objective.scale])
        self.action_net = _ResidualHead(self.mlp_extractor.latent_dim_pi, action_scale)
        self.value_net = _ResidualHead(self.mlp_extractor.latent_dim_vf, value_scale)  # type: ignore[assignment]
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def set_correction(self, correction: Correction) -> None:
        super().set_correction(correction)
        self._prior_lookahead = make_lookahead(self.corrected) if self.structured.actor is None else None

    def _to_distribution_input(self, scaled_actions: Array) -> Array:
        """Return the mean action in the env's units, or the logits."""
        if self._choices is None:
            actions = self.invert_action_wrappers(torch.as_tensor(scaled_actions)).numpy()
            return self._action_center + self._action_half_width * actions
        return _PRIOR_LOGIT * np.eye(len(self._choices))[(scaled_actions @ self._choices.T).argmax(axis=1)]

    def _compute_features(self, states: Array, theta: Array) -> Array:
        """Return rows of (prior action, prior value, the critic's standardized inputs)."""
        critic = self.structured
        if self._prior_lookahead:
            actions = self._prior_lookahead(states, theta, None)
        else:
            actions = critic.get_initial_action(states, theta)
        critic_features = critic.model.features(states, theta)
        discount = critic.model.objective.discount
        mean_reward = critic.model.objective.reward((1 - discount) * critic.network(critic_features))
        values = self.correction.real_reward(mean_reward) / (1 - discount)
        weights = critic.network.weights
        inputs = ((critic_features - weights["offset"]) * weights["gain"]).clip(-_INPUT_CLIP, _INPUT_CLIP)
        return np.hstack([self._to_distribution_input(actions), values[:, None], inputs], dtype=np.float32)

    @contextmanager
    def cache_features(self) -> Iterator[None]:
        """Compute each observation's features once in all of an update's epochs, since they can need a lookahead."""
        try:
            self._feature_cache = {}
            yield
        finally:
            self._feature_cache = None

    def _get_features(self, observations: PyTorchObs) -> Tensor:
        assert isinstance(observations, Tensor)
        rows = to_array(observations)
        cache = self._feature_cache
        if cache is None:
            return torch.as_tensor(self._compute_features(*self.reader.decode(rows)), device=self.device)
        keys = [row.tobytes() for row in rows]
        if not all(key in cache for key in keys):
            cache.update(zip(keys, self._compute_features(*self.reader.decode(rows)), strict=True))
        return torch.as_tensor(np.array([cache[key] for key in keys]), device=self.device)

    def extract_features(self, obs: PyTorchObs, features_extractor: Any = None) -> Any:
        features = self._get_features(obs)
        return features if self.share_features_extractor else (features, features)

    def get_distribution(self, obs: PyTorchObs) -> Any:
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(self._get_features(obs)))

    def predict_values(self, obs: PyTorchObs) -> Tensor:
        return self.value_net(self.mlp_extractor.forward_critic(self._get_features(obs)))

    @torch.no_grad()
    def act(self, states: Array, theta: Array) -> Array:
        features = torch.as_tensor(self._compute_features(states, theta), device=self.device)
        output = to_array(self.action_net(self.mlp_extractor.forward_actor(features)))
        if self._choices is not None:
            return self._choices[output.argmax(axis=1)]
        actions = ((output - self._action_center) / self._action_half_width).clip(-1, 1)
        if self.correction.actions is not None:
            gain, offset = self.correction.actions
            actions = gain * actions + offset
        return self.structured.model.project_action(actions)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        if self.improve == "actor":
            return super()._predict(observation, deterministic)
        output = self._to_distribution_input(self.run_lookahead(observation).numpy())
        return torch.as_tensor(output if self._choices is None else output.argmax(axis=1))
