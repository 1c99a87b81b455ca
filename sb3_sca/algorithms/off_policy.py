"""TD3 and SAC on the structured critic. The critic is frozen, so an update is policy improvement alone."""

from typing import Any, ClassVar

import torch
from stable_baselines3 import SAC, TD3
from torch import Tensor

from sb3_sca.algorithms.base import StructuredAlgorithm
from sb3_sca.algorithms.replay import RelabelingSampler
from sb3_sca.policies.structured import StructuredSACPolicy, StructuredTD3Policy


def _minimize(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class StructuredOffPolicyAlgorithm(StructuredAlgorithm):
    """Its Q(x, u, η̂) = −(g + γ·β·J₀(f(x, u; η̂), η̂)) comes from the model, so updates need only replayed states."""

    replay_buffer: Any
    _sampler: RelabelingSampler | None = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_sampler"]

    def sample_observations(self, batch_size: int) -> Tensor:
        if self._sampler is None or self._sampler.buffer is not self.replay_buffer:
            self._sampler = RelabelingSampler(self.policy, self.replay_buffer, self.seed)
        return self._sampler.sample(batch_size)


class StructuredTD3(StructuredOffPolicyAlgorithm, TD3):
    """Deterministic policy gradient on the structured Q-function. It takes ``TD3``'s arguments."""

    policy: Any
    policy_aliases: ClassVar = {"MlpPolicy": StructuredTD3Policy}

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.actor.optimizer)
        for _ in range(gradient_steps):
            self._n_updates += 1
            if self._n_updates % self.policy_delay:
                continue
            observations = self.sample_observations(batch_size)
            actor_loss = -self.policy.compute_q_values(observations, self.actor(observations)).mean()
            _minimize(self.actor.optimizer, actor_loss)
            self.logger.record_mean("train/actor_loss", actor_loss.item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


class StructuredSoftAlgorithm(StructuredOffPolicyAlgorithm):
    """The maximum-entropy actor update that SAC and TQC share."""

    actor: Any
    ent_coef_optimizer: torch.optim.Adam | None
    ent_coef_tensor: Tensor
    log_ent_coef: Any
    target_entropy: Any

    def update_entropy_coefficient(self, log_probabilities: Tensor) -> Tensor:
        """Move a learned coefficient toward ``target_entropy``, and return its value before the step."""
        if self.ent_coef_optimizer is None:
            return self.ent_coef_tensor
        entropy_coefficient = self.log_ent_coef.detach().exp()
        loss = -self.log_ent_coef * (log_probabilities.detach().mean() + self.target_entropy)
        _minimize(self.ent_coef_optimizer, loss)
        self.logger.record_mean("train/ent_coef_loss", loss.item())
        return entropy_coefficient

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate([self.actor.optimizer, *filter(None, [self.ent_coef_optimizer])])
        for _ in range(gradient_steps):
            self._n_updates += 1
            if self.use_sde:
                self.actor.reset_noise()
            observations = self.sample_observations(batch_size)
            actions, log_probabilities = self.actor.action_log_prob(observations)
            entropy_coefficient = self.update_entropy_coefficient(log_probabilities)
            q_values = self.policy.compute_q_values(observations, actions)
            actor_loss = (entropy_coefficient * log_probabilities - q_values).mean()
            _minimize(self.actor.optimizer, actor_loss)
            self.logger.record_mean("train/actor_loss", actor_loss.item())
            self.logger.record_mean("train/ent_coef", entropy_coefficient.item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


class StructuredSAC(StructuredSoftAlgorithm, SAC):
    """Soft policy improvement on the structured Q-function. It takes ``SAC``'s arguments."""

    policy: Any
    policy_aliases: ClassVar = {"MlpPolicy": StructuredSACPolicy}
