from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from joblib import parallel_config
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_sca import Controller, fit, load_critic, save_critic
from sb3_sca.control.sampling_planner import SamplingPlanner
from sb3_sca.evaluation.comparison import ComparisonConfig, choose_arms, compare
from sb3_sca.evaluation.demonstration import show_adaptation
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.adapters.pool import EnvPool
from sb3_sca.offline.agents.batched import make_batched_model
from sb3_sca.offline.cache import build_model
from sb3_sca.offline.envs.exploration import collect_transitions

pytestmark = pytest.mark.slow

SMALL = {"practice": 90_000, "transitions": 6000, "updates": 300, "validation_cases": 32}


class Shuttle(gymnasium.Env):
    """Push left or right to stay at a goal. A negative ``gain`` swaps the two."""

    observation_space = gymnasium.spaces.Dict({name: gymnasium.spaces.Box(-9, 9, (1,)) for name in ("at", "goal")})
    action_space = gymnasium.spaces.Discrete(2)
    gain = 1.0

    def _observe(self):
        return {"at": np.float32([self.at]), "goal": np.float32([self.goal])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-1, 1, 2)
        return self._observe(), {}

    def step(self, action):
        self.at += 0.15 * self.gain * (2 * action - 1)
        return self._observe(), -abs(self.at - self.goal), False, False, {}


gymnasium.register("Shuttle-v0", Shuttle, max_episode_steps=30)
TASK = {"env": "Shuttle-v0", "conditions": {"gain": [-1.2, 1.2]}}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Return the agent and its critic, which is loaded after the agent's file has been deleted."""
    output_directory = tmp_path_factory.mktemp("shuttle")
    envs = make_vec_env("Shuttle-v0", 16, seed=0)
    agent = PPO("MultiInputPolicy", envs, n_steps=30, batch_size=240, learning_rate=3e-3, gamma=0.9, seed=0).learn(8000)
    agent.save(output_directory / "agent")
    save_critic(
        fit(TASK, agent=output_directory / "agent.zip", fit=SMALL, progress=False), output_directory / "critic.sca"
    )
    (output_directory / "agent.zip").unlink()
    return agent, load_critic(output_directory / "critic.sca")


def make_shuttle_envs(gain, n):
    envs = make_vec_env("Shuttle-v0", n, seed=1)
    for env in envs.envs:
        env.unwrapped.gain = gain
    return envs


def test_the_agent_is_matched_at_the_nominal_condition_and_outperformed_at_others(fitted):
    agent, critic = fitted
    assert critic.model.discount == 0.9 and critic.report["gains"]["fixed"][1] > 0
    for n in (1, 4):
        controller_return, agent_return = (
            evaluate_policy(policy, make_shuttle_envs(-1, n), 8)[0] for policy in (Controller(critic), agent)
        )
        assert controller_return > -10 and agent_return < -50
    controller_return, agent_return = (
        evaluate_policy(policy, make_shuttle_envs(1, 4), 8)[0] for policy in (Controller(critic), agent)
    )
    assert controller_return >= agent_return - 0.1


def test_the_base_is_the_agents_critic_and_beta_predicts_the_return(fitted, rng):
    agent, critic = fitted
    states = rng.uniform(-1, 1, (50, 2))
    observations = {"at": torch.tensor(states[:, :1]).float(), "goal": torch.tensor(states[:, 1:]).float()}
    values = agent.policy.predict_values(observations).detach()[:, 0]
    np.testing.assert_allclose(critic.base(states), critic.model.metadata.ceiling - values.numpy(), rtol=1e-4)
    predicted_return = critic.model.metadata.ceiling - critic.value([[-0.5, 0.5]], {"gain": -0.5}).item()
    assert predicted_return == pytest.approx(-sum(0.9**k * (1 - 0.075 * (k + 1)) for k in range(13)), rel=0.4)


def test_lookahead_overrides_a_wrong_actor(fitted):
    critic = fitted[1]
    critic_with_wrong_actor = replace(
        critic, plan={"horizon": 2, "candidates": 8}, actor=lambda rows: np.tile([0.5, -0.5], (len(rows), 1))
    )
    states = np.array([[0.0, 0.9], [0.0, 0.9], [0.0, -0.9]])
    theta = critic.model.space.encode(np.array([[1.0], [-1], [-1]]))
    assert critic.model.unscale_action(SamplingPlanner(critic_with_wrong_actor)(states, theta)).tolist() == [1, 0, 1]


def test_compare_runs_the_agent_with_and_without_adaptation(fitted, tmp_path):
    with parallel_config(backend="sequential"):
        results = compare(
            [fitted[1]], ComparisonConfig(choose_arms(fitted[1].model.task, None, True, True), 1, 4, 0), tmp_path
        )
    costs = results.groupby("arm").cost.mean()
    assert set(costs.index) == {"fixed", "oracle", "estimated"} and costs["estimated"] < 0.5 * costs["fixed"]
    assert show_adaptation(fitted[1], None, 0, tmp_path / "switch.png").index[0] == "the agent"


def test_without_an_agent_a_base_is_trained_and_stays_frozen_when_the_fit_is_extended(tmp_path):
    settings = SMALL | {"base_steps": 20_000, "plan": "actor"}
    critic = fit(TASK, discount=0.9, fit=settings, progress=False)
    assert "trained at η₀" in critic.report["base"]
    assert evaluate_policy(Controller(critic), make_shuttle_envs(-1, 4), 8)[0] > -10
    save_critic(critic, tmp_path / "critic.sca")
    extended = fit(
        TASK, discount=0.9, fit=settings | {"practice": 6000}, resume=tmp_path / "critic.sca", progress=False
    )
    assert evaluate_policy(Controller(extended), make_shuttle_envs(-1, 4), 8)[0] > -10
    for name, weights in critic.actor.weights.items():
        if name.endswith("body.0.weight"):
            assert np.array_equal(weights, extended.actor.weights[name]) == name.startswith("base.")


def test_batched_rollouts_reproduce_the_real_hopper(rng):
    task = {
        "env": "Hopper-v5",
        "conditions": {"mass_scale": [0.6, 1.6], "gear_scale": [0.6, 1.6]},
        "fit": {"updates": 1200},
    }
    model = build_model(task)
    pool = EnvPool(lambda: make_env(model.task), 8)
    model = make_batched_model(model, collect_transitions(pool, rng, 12_000))
    real = collect_transitions(pool, rng, 1000)
    step = model.rollout_source(real.states, real.actions, real.theta)
    is_unclipped = np.abs(real.states).max(axis=1) < 10
    change = (real.next_states - real.states).std(axis=0)
    assert np.median((np.abs(step.next_states.clip(-10, 10) - real.next_states) / change)[is_unclipped]) < 1e-3
    assert np.abs(step.rewards - real.rewards).mean() < 0.1 * real.rewards.std()
    assert ((step.termination_probability > 0.5) == real.terminal).mean() > 0.98 > 1 - real.terminal.mean()
