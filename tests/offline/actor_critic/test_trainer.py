"""The trainer on a scalar linear-quadratic problem, whose optimum is known."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from scipy.linalg import solve_discrete_are

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.config.tasks import load_task
from sb3_sca.models.adapters.pool import Transitions
from sb3_sca.models.adapters.vary import make_condition_space
from sb3_sca.offline.actor_critic.checkpoint import open_checkpoint
from sb3_sca.offline.actor_critic.config import TrainerConfig
from sb3_sca.offline.actor_critic.curriculum import Curriculum
from sb3_sca.offline.actor_critic.networks import ActorCritic, DeployedActor, DeployedCritic
from sb3_sca.offline.actor_critic.trainer import ActorCriticTrainer, compute_clipped_surrogate
from sb3_sca.offline.agents.agent import Base
from sb3_sca.offline.envs.probe import resolve_env_task
from sb3_sca.offline.options import select_device
from sb3_sca.utils.determinism import run_deterministically

DISCOUNT = 0.8
ACTION_COST = 0.5


def solve_regulator(gain):
    """Return (P, K) for x' = x + gain·u and the reward −x² − ACTION_COST·u², with V = −P·x² and u = −K·x."""
    root = np.sqrt(DISCOUNT)
    cost = solve_discrete_are([[root]], [[root * gain]], [[1.0]], [[ACTION_COST]]).item()
    return cost, DISCOUNT * gain * cost / (ACTION_COST + DISCOUNT * gain**2 * cost)


class NominalRegulator(Base):
    """The optimum at gain = 1."""

    cost, feedback = solve_regulator(1.0)

    def forward(self, states):
        return -self.feedback * states

    def value(self, states):
        return -self.cost * states[:, 0] ** 2


class RegulatorEnvs:
    """32 regulators, whose gain is the condition."""

    episode_steps = 4

    def __init__(self):
        task = resolve_env_task(load_task({"env": "Pendulum-v1", "conditions": {"m": [0.5, 2.0]}}))
        self.space: ConditionSpace = make_condition_space(task)
        self.rng = np.random.default_rng(0)
        self.states = self.rng.uniform(-1, 1, (32, 1))
        self.elapsed_steps = np.arange(32)

    def __len__(self):
        return 32

    def step(self, actions, eta):
        states = self.states
        next_states = states + eta * actions
        rewards = -(states**2 + ACTION_COST * actions**2)[:, 0]
        self.elapsed_steps += 1
        self.episode_start = self.elapsed_steps % self.episode_steps == 0
        self.states = np.where(self.episode_start[:, None], self.rng.uniform(-1, 1, (32, 1)), next_states)
        return Transitions(states, actions, self.space.encode(eta), next_states, rewards, np.zeros(32, dtype=bool))

    def truncate_episodes(self, env_mask):
        pass


def make_trainer(round_count, device="cpu"):
    envs = RegulatorEnvs()
    networks = ActorCritic(2 * torch.rand(256, 2) - 1, torch.tensor([np.inf]), 1, 0.4, (-2.0, 0.0))
    arguments = NominalRegulator(), envs, DISCOUNT, 1024 * round_count, torch.device(device), TrainerConfig()
    return ActorCriticTrainer(networks, *arguments), Curriculum(envs, np.random.default_rng(0))


def train(round_count, worker_count=1, device="cpu"):
    with run_deterministically(0), ThreadPoolExecutor(worker_count) as executor:
        trainer, curriculum = make_trainer(round_count, device)
        for _ in range(round_count):
            trainer.run_round(curriculum, executor)
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize("device", sorted({"cpu", select_device("auto").type}))
def test_the_actor_and_beta_reach_the_riccati_solution(device):
    networks = train(50, device=device).networks
    actor = DeployedActor(networks, NominalRegulator(), torch.zeros(1))
    critic = DeployedCritic(networks, NominalRegulator(), torch.zeros(1))
    for gain, theta, tolerance in ((0.5, -1.0, 0.1), (1.0, 0.0, 1e-5), (2.0, 1.0, 0.1)):
        cost, feedback = solve_regulator(gain)
        features = torch.tensor([[1.0, 0.8, theta], [1.0, 0.0, theta]])
        assert actor(features[:1, 1:]).item() == pytest.approx(-0.8 * feedback, rel=tolerance)
        values = critic(features).tolist()  # the exploration noise adds the same cost to both
        assert values[0] - values[1] == pytest.approx(0.64 * cost, rel=tolerance)


@pytest.mark.slow
def test_the_result_does_not_depend_on_the_workers():
    torch.testing.assert_close(*(train(3, count).networks.state_dict() for count in (1, 3)), rtol=0, atol=0)


@pytest.mark.slow
def test_a_checkpoint_restores_the_networks_and_the_optimizers(tmp_path):
    trainer = train(3)
    open_checkpoint("digest", None, tmp_path / "critic.sca.checkpoint").save_stage("adaptation", trainer.state_dict())
    restored, _ = make_trainer(3)
    restored.load_state_dict(open_checkpoint("digest", tmp_path / "critic.sca", None).stages["adaptation"])
    assert (restored.round_index, restored.completed_steps) == (3, 3072)
    restored._critic_buffer = trainer._critic_buffer
    for copy in (trainer, restored):
        copy.update_beta(torch.arange(100)[None])
    torch.testing.assert_close(restored.networks.state_dict(), trainer.networks.state_dict(), rtol=0, atol=0)


def test_an_unusable_checkpoint_is_refused(tmp_path):
    resume = partial(open_checkpoint, "digest", tmp_path / "critic.sca", None)
    with pytest.raises(FileNotFoundError, match="neither a critic file nor an interrupted fit"):
        resume()
    path = tmp_path / "critic.sca.checkpoint"
    open_checkpoint("another digest", None, path).save()
    with pytest.raises(ValueError, match="another task, agent or seed"):
        resume()
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="is damaged"):
        resume()


def test_the_surrogate_is_clipped_only_where_that_lowers_it():
    ratios = torch.tensor([2.0, 2.0, 0.5, 0.5])
    advantages = torch.tensor([1.0, -1.0, 1.0, -1.0])
    assert compute_clipped_surrogate(ratios.log(), advantages, 0.2) == pytest.approx((1.2 - 2 + 0.5 - 0.8) / 4)
