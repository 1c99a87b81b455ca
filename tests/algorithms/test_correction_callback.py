import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_sca import Controller, StructuredPPOPolicy, StructuredTD3Policy
from sb3_sca.algorithms.policy_rollback import PolicyRollback
from sb3_sca.wrappers import IdentifyCondition, VaryCondition

pytestmark = pytest.mark.slow
RANGES = {"m": [0.4, 2.5], "g": [5.6, 18.0]}


class SideLoad(gymnasium.Wrapper):
    """0.5 Nm beside the motor's torque."""

    def step(self, action):
        self.unwrapped.max_torque = np.inf
        result = self.env.step(np.clip(action, -2, 2) + 0.5)
        self.unwrapped.max_torque = 2.0
        return result


def make_envs(critic, n, inside=lambda env: env, outside=lambda env: env):
    def make():
        return outside(IdentifyCondition(inside(VaryCondition(gymnasium.make("Pendulum-v1"), RANGES)), critic=critic))

    return DummyVecEnv([make] * n)


def train_td3(critic, env, steps, **options):
    options = {"policy_kwargs": {"critic": critic}, "buffer_size": 4000, "policy_delay": 1, "seed": 0} | options
    return TD3(StructuredTD3Policy, env, **options).learn(steps)


def compute_mean_return(model, env):
    env.seed(1)
    return evaluate_policy(model, env, env.num_envs, warn=False)[0]


def test_an_undeclared_load_is_learned_and_reaches_other_envs_and_the_controller(pendulum, tmp_path):
    train_td3(pendulum, make_envs(pendulum, 16, SideLoad), 900, gradient_steps=0).save(tmp_path / "model")
    model = TD3.load(tmp_path / "model")
    eta = {"m": 1.5, "g": 8.0}
    dynamics = (resumed := TD3.load(tmp_path / "model", make_envs(pendulum, 1, SideLoad))).policy.correction.dynamics
    assert resumed.learn(210).policy.correction.dynamics is dynamics  # too few steps to evaluate it
    assert model.policy.structured.fingerprint == pendulum.fingerprint
    inputs = np.array([[0.8, 0.6, 1.0]]), np.zeros((1, 1)), pendulum.model.space.normalize_conditions(eta, 1)
    added = model.policy.corrected.model.predict(*inputs) - pendulum.model.predict(*inputs)
    assert added[0, 2] == pytest.approx(3 * 0.5 / 1.5 * 0.05, rel=0.15)

    (env,) = make_envs(pendulum, 1, SideLoad).envs
    controller = Controller.load(tmp_path / "model.zip")
    action = None
    observation = env.reset(seed=0, options={"eta": eta})[0]
    for _ in range(40):
        controller.act(observation[:3], applied=action)
        observation, *_, info = env.step(action := model.predict(observation)[0])
    assert info["eta_hat"] == pytest.approx(eta, rel=0.1)
    assert controller.estimate.eta == pytest.approx(eta, rel=0.1)


def test_a_negated_reward_is_followed(pendulum):
    def make_negated_envs(n):
        return make_envs(pendulum, n, outside=lambda env: wrappers.TransformReward(env, np.negative))

    before = compute_mean_return(train_td3(pendulum, make_negated_envs(1), 1), make_negated_envs(8))
    assert (
        compute_mean_return(train_td3(pendulum, make_negated_envs(8), 1500, learning_rate=3e-3), make_negated_envs(8))
        > before + 300
    )


def test_other_units_of_reward_and_action_are_undone_and_nothing_else_changes(pendulum):
    def outside(env):
        return wrappers.TransformAction(wrappers.TransformReward(env, lambda r: 0.1 * r + 1), np.negative, None)

    model = train_td3(pendulum, make_envs(pendulum, 4, outside=outside), 260, gradient_steps=0)
    assert set(model.policy.correction.to_arrays()) == {"reward_units", "actions"}
    expected = 0.1 * compute_mean_return(train_td3(pendulum, make_envs(pendulum, 1), 1), make_envs(pendulum, 2)) + 200
    assert compute_mean_return(model, make_envs(pendulum, 2, outside=outside)) == pytest.approx(expected, rel=1e-3)


def test_updates_that_harm_a_good_fit_are_undone(pendulum):
    before = compute_mean_return(train_td3(pendulum, make_envs(pendulum, 1), 1), make_envs(pendulum, 4))
    model = train_td3(pendulum, make_envs(pendulum, 16), 900, learning_rate=0.3)
    assert not model.policy.correction.to_arrays()
    assert compute_mean_return(model, make_envs(pendulum, 4)) == pytest.approx(before, rel=0.02)


def test_ppo_starts_from_the_fits_actions_and_values(critic):
    env = make_vec_env(
        "sca/Quadrotor-v0", 2, seed=0, env_kwargs={"schedule": "constant"}, wrapper_class=IdentifyCondition
    )
    model = PPO(StructuredPPOPolicy, env, policy_kwargs={"critic": critic})
    observations = env.reset()
    values = model.policy.predict_values(torch.tensor(observations))[:, 0].detach().numpy()
    returns = 0
    for k in range(300):
        observations, rewards, _, _ = env.step(model.predict(observations, deterministic=True)[0])
        returns += 0.99**k * rewards
    assert np.abs(observations[:, :3]).max() < 0.03
    np.testing.assert_allclose(100 - values, 100 - returns - 100 * 0.99**300, rtol=0.1)


def test_a_gain_is_kept_unless_only_the_batched_model_shows_it(pendulum, rng, monkeypatch):
    model = train_td3(pendulum, make_envs(pendulum, 4), 40, gradient_steps=0)
    weight = model.policy.actor.mu[0].weight.data
    buffer = model.correction_callback.buffer
    weight[0, 0] = -1  # the actor pushes the wrong way
    rollback = PolicyRollback(model.policy, 3200)
    weight[0, 0] = 1
    assert rollback.accept_or_revert(buffer, rng) and weight[0, 0] == 1

    batched_model = pendulum.model.batched
    weight[0, 0] = -1
    outcomes = batched_model.outcomes
    monkeypatch.setattr(batched_model, "outcomes", lambda states, actions, theta: outcomes(states, -actions, theta))
    assert not rollback.accept_or_revert(buffer, rng) and weight[0, 0] == 1
