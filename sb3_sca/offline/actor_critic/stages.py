"""Run the trainer: first at η₀ from nothing, if there is no agent, and then around that base over all conditions."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sb3_sca.models.adapters.pool import Transitions
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.offline.actor_critic.checkpoint import Checkpoint
from sb3_sca.offline.actor_critic.config import TrainerConfig, adapt_to_step_size
from sb3_sca.offline.actor_critic.curriculum import Curriculum
from sb3_sca.offline.actor_critic.model_env import VectorEnv
from sb3_sca.offline.actor_critic.networks import ActorCritic
from sb3_sca.offline.actor_critic.trainer import ActorCriticTrainer
from sb3_sca.offline.agents.agent import Base, select_choices
from sb3_sca.offline.curves import record_scalars
from sb3_sca.offline.options import FitOptions
from sb3_sca.offline.returns import compute_lambda_returns
from sb3_sca.utils.networks import concatenate_inputs
from sb3_sca.utils.progress import show_progress
from sb3_sca.utils.workers import get_worker_count

_DISCRETE_ACTION_STD = 1.0  # of scores that differ by 1
_MIN_ACTION_STD = 0.05
_VALUE_ERROR_ROUNDS = 20


class _ConstantBase(Base):
    """Does nothing, and has the same value everywhere. A base is trained on top of it."""

    def __init__(self, n_action: int, constant_return: float) -> None:
        super().__init__()
        self._n_action = n_action
        self._constant_return = constant_return

    def forward(self, states: Tensor) -> Tensor:
        return states.new_zeros(states.shape[0], self._n_action)

    def value(self, states: Tensor) -> Tensor:
        return states.new_full((states.shape[0],), self._constant_return)


class _TrainedBase(Base):
    """``networks`` that were trained at η₀ on top of ``constant``, frozen."""

    def __init__(self, networks: ActorCritic, constant: _ConstantBase, model: EnvModel) -> None:
        super().__init__()
        self.networks = networks.requires_grad_(False)
        self.constant = constant
        self._n_conditions = len(model.space)
        self._choice_counts = model.actions.sizes

    def _normalize(self, states: Tensor) -> Tensor:
        """θ was constant in training, so the normalizer maps any θ to zero."""
        return self.networks.inputs(torch.nn.functional.pad(states, (0, self._n_conditions)))

    def forward(self, states: Tensor) -> Tensor:
        actions = self.networks.actor(self._normalize(states), self.constant(states))
        return select_choices(actions, self._choice_counts) if self._choice_counts else actions.clamp(-1, 1)

    def value(self, states: Tensor) -> Tensor:
        return self.networks.critic(self._normalize(states), self.constant.value(states))[:, 0]


@dataclass
class TrainingRun:
    """What the stages of one fit share. ``value_error`` is the RMS advantage at the end of the latest stage."""

    model: EnvModel
    checkpoint: Checkpoint
    options: FitOptions
    config: TrainerConfig = field(default_factory=TrainerConfig)
    value_error: float = 0.0

    def _estimate_returns(self, data: Transitions, env_count: int) -> Tensor:
        """Return the discounted sums of the rewards in ``data``, which ``env_count`` envs collected in step."""
        rewards, terminated = (
            torch.tensor(column, dtype=torch.float32).view(-1, env_count) for column in (data.rewards, data.terminal)
        )
        return compute_lambda_returns(rewards, 0 * rewards, terminated, self.model.discount, 1.0).flatten()

    def _make_networks(self, data: Transitions, returns: Tensor, action_std: float) -> ActorCritic:
        low, high = np.quantile(returns, [0.001, 0.999]).tolist()
        sample = concatenate_inputs(data.states, data.theta)
        return ActorCritic(sample, torch.tensor(self.model.limits), self.model.n_action, action_std, (low, high))

    def _train(
        self, stage: str, networks: ActorCritic, base: Base, envs: VectorEnv, step_count: int, config: TrainerConfig
    ) -> None:
        """Train ``networks`` from the checkpoint's state of ``stage``, if it has one."""
        options = self.options
        trainer = ActorCriticTrainer(networks, base, envs, self.model.discount, step_count, options.device, config)
        value_errors = deque[float](maxlen=_VALUE_ERROR_ROUNDS)
        if state := self.checkpoint.stages.get(stage):
            trainer.load_state_dict(state)
            self.value_error = state.get("value_error", 0.0)
        rng = np.random.default_rng([options.seed, trainer.completed_steps, *stage.encode()])
        torch.default_generator.manual_seed(int(rng.integers(2**31)))
        curriculum = Curriculum(envs, rng, is_nominal=stage == "base")
        envs.reset(int(rng.integers(2**31)), curriculum.eta)

        label = "Training a base at η₀" if stage == "base" else "Training the actor and β"
        with (
            ThreadPoolExecutor(get_worker_count()) as executor,
            show_progress(label, trainer.round_count, show=options.progress) as advance,
        ):
            advance(trainer.round_index)
            while trainer.round_index < trainer.round_count:
                statistics = trainer.run_round(curriculum, executor)
                record_scalars(stage, statistics, trainer.completed_steps)
                value_errors.append(statistics["value_error"])
                self.value_error = float(np.mean(value_errors))
                if self.checkpoint.is_due or trainer.round_index == trainer.round_count:
                    self.checkpoint.save_stage(stage, trainer.state_dict() | {"value_error": self.value_error})
                advance()

    def train_base(self, envs: VectorEnv, data: Transitions, step_count: int) -> Base:
        """Train a policy and its critic at η₀. ``data`` are transitions there, under random actions."""
        returns = self._estimate_returns(data, len(envs))
        constant = _ConstantBase(self.model.n_action, float(returns.mean()))
        networks = self._make_networks(data, returns, action_std=1.0)
        if "adaptation" in self.checkpoint.stages:  # J₀ is frozen once β depends on it
            networks.load_state_dict(self.checkpoint.stages["base"]["networks"])
        else:
            self._train("base", networks, constant, envs, step_count, self.config)
        return _TrainedBase(networks, constant, self.model)

    def adapt_base(
        self, base: Base, envs: VectorEnv, data: Transitions, env_count: int, step_count: int
    ) -> ActorCritic:
        """Train a residual actor and β over all conditions. ``data`` are transitions of ``base`` with noise."""
        with torch.no_grad():
            chunks = torch.tensor(data.states, dtype=torch.float32).split(4096)
            base_returns = torch.cat([base.value(chunk) for chunk in chunks])
            action_std = max(float(torch.cat([base(chunk) for chunk in chunks]).std(0).mean()), _MIN_ACTION_STD)
        returns = torch.cat([base_returns, self._estimate_returns(data, env_count)])
        networks = self._make_networks(data, returns, _DISCRETE_ACTION_STD if self.model.actions.sizes else action_std)
        self._train("adaptation", networks, base, envs, step_count, adapt_to_step_size(self.config, data))
        return networks
