"""Policy iteration on the structured critic, over all conditions at once.

Each round collects a rollout, and computes its λ-returns from β·J₀. Then β is fitted to those returns, and the actor
takes PPO's clipped policy-gradient steps on their advantages over β·J₀. J₀ is frozen.

At the task's discount α, a fall costs only 1 / (1 − α) steps of reward, although it ends the episode. So the advantages
use a longer discount α′, at which the return is V + k·W (Romoff et al., arXiv 1902.01883):

    V(x) = C − β(x, η)·J₀(x)        W(x) = (1 − α′)·V(x′) + α′·W(x′)        k = (α′ − α) / (1 − α′)
"""

import copy
import math
from collections import deque
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from sb3_sca.models.adapters.pool import Transitions
from sb3_sca.offline.actor_critic.collector import ROLLOUT_STEPS, Rollout, collect_rollout
from sb3_sca.offline.actor_critic.config import TrainerConfig
from sb3_sca.offline.actor_critic.curriculum import Curriculum
from sb3_sca.offline.actor_critic.model_env import VectorEnv
from sb3_sca.offline.actor_critic.networks import ActorCritic
from sb3_sca.offline.agents.agent import Base
from sb3_sca.offline.returns import compute_lambda_returns
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import run_regression
from sb3_sca.utils.arrays import Array

_CHUNK_SIZE = 1024  # rows for each call of J₀; fixed, so that its rounding doesn't depend on the number of workers


class _CriticBatch(NamedTuple):
    inputs: Tensor
    base_returns: Tensor
    returns: Tensor  # the targets of V and W


def compute_clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """Return PPO's objective, mean(min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A)), where ρ = π(u | x) / π_old(u | x)."""
    ratio = log_ratio.clamp(max=3).exp()
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip_range, 1 + clip_range) * advantages).mean()


class ActorCriticTrainer:
    """Trains ``networks`` for ``step_count`` steps of ``envs``, in ``round_count`` calls of ``run_round``.

    The envs are stepped with ``networks`` on the CPU. On another ``device``, a copy is updated.
    """

    def __init__(
        self,
        networks: ActorCritic,
        base: Base,
        envs: VectorEnv,
        discount: float,
        step_count: int,
        device: torch.device,
        config: TrainerConfig,
    ) -> None:
        self.networks = networks
        self.config = config
        self._base = base
        self._envs = envs
        self._discount = discount
        self._long_discount = max(discount, 1 - 1 / (config.horizon_fraction * envs.episode_steps))
        self._device = device
        self._learner = networks
        self._learner_base = base
        if device.type != "cpu":
            self._learner = copy.deepcopy(networks).to(device)
            self._learner_base = copy.deepcopy(base).to(device)
        self._round_size = ROLLOUT_STEPS * len(envs)
        self.round_count = math.ceil(step_count / self._round_size)
        self.round_index = 0
        self.completed_steps = 0  # including those of the fit that this one extends
        self._critic_buffer = deque[_CriticBatch](maxlen=config.critic_buffer_rounds)
        # The rates reach zero one round after the last.
        self._actor_optimizer = Soap(
            self._learner.actor.parameters(), config.actor_learning_rate, (self.round_count + 1) * config.actor_updates
        )
        self._critic_optimizer = Soap(
            self._learner.critic.parameters(),
            config.critic_learning_rate,
            (self.round_count + 1) * config.critic_updates,
        )

    def state_dict(self) -> dict[str, Any]:
        optimizers = {"actor": self._actor_optimizer.state_dict(), "critic": self._critic_optimizer.state_dict()}
        networks = self.networks.state_dict()
        return {"networks": networks, "steps": self.completed_steps, "round": self.round_index, **optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from ``state``. One without a ``round`` is of a finished fit, so the schedules start again."""
        for networks in (self.networks, self._learner):
            networks.load_state_dict(state["networks"])
        self.completed_steps = state["steps"]
        if "round" in state:
            self.round_index = state["round"]
            self._actor_optimizer.load_state_dict(state["actor"])
            self._critic_optimizer.load_state_dict(state["critic"])

    def _compute_base_returns(self, states: Array, executor: Executor) -> Tensor:
        chunks = torch.tensor(states, dtype=torch.float32, device=self._device).split(_CHUNK_SIZE)
        return torch.cat(list(executor.map(torch.no_grad()(self._learner_base.value), chunks)))

    @torch.no_grad()
    def _evaluate_policy(self, rollout: Rollout, data: Transitions, executor: Executor) -> tuple[_CriticBatch, Tensor]:
        """Return the λ-returns, which bootstrap from β·J₀, and their differences from V and W."""
        critic = self._learner.critic
        env_count = len(self._envs)
        next_base_returns = self._compute_base_returns(data.next_states, executor)
        # J₀ is the largest network, and most states are the next states of the step before.
        base_returns = next_base_returns.roll(env_count)
        is_new = (data.states != np.roll(data.next_states, env_count, axis=0)).any(axis=1)
        base_returns[torch.from_numpy(is_new)] = self._compute_base_returns(data.states[is_new], executor)
        next_values = critic(rollout.next_inputs, next_base_returns)
        later_rewards = (1 - self._long_discount) * next_values[:, 0] * (1 - rollout.terminated)
        returns = compute_lambda_returns(
            rewards=torch.stack([rollout.rewards, later_rewards], dim=1).view(-1, env_count, 2),
            next_values=next_values.view(-1, env_count, 2),
            terminated=rollout.terminated.view(-1, env_count, 1),
            discount=next_values.new_tensor([self._discount, self._long_discount]),
            trace_decay=self.config.trace_decay,
            truncated=rollout.truncated.view(-1, env_count, 1),
        ).flatten(0, 1)
        return _CriticBatch(rollout.inputs, base_returns, returns), returns - critic(rollout.inputs, base_returns)

    def _compute_advantages(self, value_errors: Tensor) -> Tensor:
        """Return the advantages over V + k·W, clipped and standardized."""
        later_weight = (self._long_discount - self._discount) / (1 - self._long_discount)
        advantages = value_errors[:, 0] + later_weight * value_errors[:, 1]
        advantages = advantages - advantages.median()
        limit = self.config.advantage_clip * advantages.abs().mean()
        advantages = advantages.clamp(-limit, limit)
        return (advantages - advantages.mean()) / (advantages.std() + 1e-12)

    def update_beta(self, batches: Tensor) -> None:
        """Minimize ‖J − β·J₀‖ over the last rounds, where J is the actor's λ-return as a cost-to-go."""
        critic = self._learner.critic
        inputs, base_returns, returns = map(torch.cat, zip(*self._critic_buffer, strict=True))

        def compute_loss(batch: Tensor) -> Tensor:
            errors = (critic(inputs[batch], base_returns[batch]) - returns[batch]) / critic.return_range
            # Quadratic over the whole range of returns, or rare falls would be ignored.
            return huber_loss(errors, torch.zeros_like(errors), delta=1.0)

        run_regression(self._critic_optimizer, compute_loss, batches)

    def update_actor(self, rollout: Rollout, advantages: Tensor, noise_std: float, batches: Tensor) -> None:
        """Maximize PPO's surrogate objective for a Gaussian policy with the standard deviation ``noise_std``."""
        config = self.config

        def compute_loss(batch: Tensor) -> Tensor:
            mean_actions = self._learner.actor(rollout.inputs[batch], rollout.base_actions[batch])
            shift = (mean_actions - rollout.mean_actions[batch]) / noise_std
            log_ratio = (shift * (rollout.noise[batch] - shift / 2)).sum(1)
            excess = (mean_actions.abs() - config.action_bound).clamp(min=0).square().sum(1).mean()
            surrogate = compute_clipped_surrogate(log_ratio, advantages[batch], config.clip_range)
            return config.bound_penalty * excess - surrogate

        run_regression(self._actor_optimizer, compute_loss, batches)

    def _sample_batches(self, row_count: int, update_count: int) -> Tensor:
        """Return (update_count, batch_size) row indices, in shuffled epochs."""
        index_count = update_count * (self._round_size // self.config.batches_per_epoch)
        epochs = [torch.randperm(row_count) for _ in range(math.ceil(index_count / row_count))]
        return torch.cat(epochs)[:index_count].view(update_count, -1).to(self._device)

    def run_round(self, curriculum: Curriculum, executor: Executor) -> dict[str, float]:
        """Collect one rollout and update both networks. Return statistics for the log."""
        config = self.config
        progress = self.round_index / self.round_count
        noise_scale = config.initial_noise + progress * (config.final_noise - config.initial_noise)
        noise_std = noise_scale * self.networks.actor.action_std
        rollout, data = collect_rollout(self._envs, curriculum, self.networks, self._base, noise_std)
        rollout = Rollout(*(tensor.to(self._device) for tensor in rollout))

        critic_batch, value_errors = self._evaluate_policy(rollout, data, executor)
        advantages = self._compute_advantages(value_errors)
        curriculum.truncate_uninformative(advantages.view(ROLLOUT_STEPS, -1).square().mean(0).cpu().numpy())
        self._learner.critic.extend_range(critic_batch.returns[:, 0])
        self._critic_buffer.append(critic_batch)

        # The two updates share no parameter and draw no random numbers, so they can run at the same time.
        critic_batches = self._sample_batches(len(self._critic_buffer) * self._round_size, config.critic_updates)
        actor_batches = self._sample_batches(self._round_size, config.actor_updates)
        updates = [executor.submit(self.update_beta, critic_batches)]
        if progress >= config.warm_up_fraction:
            updates.append(executor.submit(self.update_actor, rollout, advantages, noise_std, actor_batches))
        for update in updates:
            update.result()
        if self._learner is not self.networks:
            self.networks.load_state_dict(self._learner.state_dict())

        self.round_index += 1
        self.completed_steps += self._round_size
        return {
            "mean_reward": float(data.rewards.mean()),
            "termination_rate": float(data.terminal.mean()),
            "discounted_return": float(critic_batch.returns[:, 0].mean()),
            "value_error": float(value_errors[:, 0].square().mean().sqrt()),
            "noise_std": noise_std,
        }
