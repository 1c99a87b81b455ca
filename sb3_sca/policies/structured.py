"""Policies for TD3 and SAC: an actor, and the frozen structured critic as its Q-function."""

from typing import Any

import torch
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor

from sb3_sca.models.correction import Correction
from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.policies.features import FeedbackFeatures, initialize_as_identity
from sb3_sca.policies.q_function import StructuredQ
from sb3_sca.policies.reader import to_array
from sb3_sca.utils.arrays import Array

_WEIGHT_DECAY = 0.05  # replay holds few states far from the goal, and the actor would overfit them


class StructuredQPolicy(StructuredPolicy):
    """An actor on the structured Q-function. ``net_arch`` adds hidden layers after the features extractor."""

    actor: Any
    critic: Any
    critic_target: Any
    net_args: dict[str, Any]
    critic_kwargs: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("share_features_extractor"):
            raise ValueError("The structured critic is frozen, so it has no features extractor to share.")
        defaults: dict[str, Any] = {"net_arch": [], "features_extractor_class": FeedbackFeatures}
        if not kwargs.keys() & {"optimizer_class", "optimizer_kwargs"}:
            settings = {"weight_decay": _WEIGHT_DECAY, "fused": True}
            defaults |= {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": settings}
        super().__init__(*args, **defaults | kwargs)

    def make_features_extractor(self) -> Any:
        if self.features_extractor_class is FeedbackFeatures:
            return FeedbackFeatures(self.observation_space, self.structured, self.reader)
        return super().make_features_extractor()

    def make_actor(self, features_extractor: Any = None) -> Any:
        actor = super().make_actor(features_extractor)  # type: ignore[misc]
        if self.features_extractor_class is FeedbackFeatures and not self.net_args["net_arch"]:
            initialize_as_identity(actor.mu)
        return actor

    def make_critic(self, features_extractor: Any = None) -> Any:
        return StructuredQ(self.corrected, self.reader, self.critic_kwargs["n_critics"]).to(self.device)

    def set_correction(self, correction: Correction) -> None:
        super().set_correction(correction)
        self.critic.source = self.critic_target.source = self.corrected

    def _scale_output(self, actions: Tensor) -> Tensor:
        extractor = self.actor.features_extractor
        return actions * extractor.action_gain if isinstance(extractor, FeedbackFeatures) else actions

    def compute_q_values(self, observations: Tensor, actor_output: Tensor) -> Tensor:
        """Return the structured Q-function, (batch_size,), which is differentiable in ``actor_output``."""
        return self.critic.compute_q_values(observations, self._scale_output(actor_output))

    def set_training_mode(self, mode: bool) -> None:
        """The default layers have no training mode, so skip SB3's walk over all modules, which it does twice a step."""
        if self.features_extractor_class is FeedbackFeatures and not self.net_args["net_arch"]:
            vars(self)["training"] = mode
        else:
            super().set_training_mode(mode)

    @torch.no_grad()
    def act(self, states: Array, theta: Array) -> Array:
        actor = self.actor
        extractor = actor.features_extractor
        if isinstance(extractor, FeedbackFeatures):
            features = extractor.compute_features(states, theta)
        else:
            observations = self.reader.encode(states, theta, self.observation_space.shape or ())
            features = extractor(torch.as_tensor(observations, device=self.device))
        actions = actor.mu(features) if isinstance(self, TD3Policy) else actor.mu(actor.latent_pi(features)).tanh()
        return self.structured.model.project_action(to_array(self._scale_output(actions)))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        if self.improve == "actor":
            actions = self._scale_output(self.actor._predict(observation, deterministic)).clamp(-1, 1)
        else:
            actions = self.run_lookahead(observation)
        return self.invert_action_wrappers(actions)


class StructuredTD3Policy(StructuredQPolicy, TD3Policy):
    """For ``TD3`` and ``DDPG``."""

    algorithm_names = ("TD3",)


class StructuredSACPolicy(StructuredQPolicy, SACPolicy):
    """For ``SAC``."""

    algorithm_names = ("SAC",)
