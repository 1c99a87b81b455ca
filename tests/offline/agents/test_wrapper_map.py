"""The wrappers of an rl-zoo run are applied to its agent exactly, or refused by name."""

import sys
import types

import gymnasium
import pytest
from gymnasium.wrappers import RescaleAction
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

TIME_FEATURE = "sb3_contrib.common.wrappers.TimeFeatureWrapper"


class AffineReward(gymnasium.RewardWrapper):
    def __init__(self, env, scale=1.0, offset=0.0):
        super().__init__(env)
        self.scale = scale
        self.offset = offset

    def reward(self, reward):
        return self.scale * reward + self.offset


class VecHalfReward(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards / 2, dones, infos


class HilltopBonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + (observation[0] > 0.4), *rest


class TerminateAtHilltop(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, *rest = self.env.step(action)
        return observation, reward, terminated or observation[0] > 0.4, *rest


@pytest.fixture(autouse=True)
def install_wrapper_module(monkeypatch):
    """The package's name ends in `gym`, as `panda_gym` does."""
    monkeypatch.setitem(sys.modules, "robot_gym.wrappers", types.SimpleNamespace(**globals()))


def test_zoo_run_brings_its_normalization_and_wrappers(make_model, save_zoo_run, open_agent, assert_matches_sb3):
    def wrap(env):
        return TimeFeatureWrapper(RescaleAction(env, -1.0, 1.0))

    env = VecNormalize(DummyVecEnv([lambda: wrap(gymnasium.make("Pendulum-v1"))]), clip_obs=1.5)
    model = make_model(PPO, env).learn(64)
    wrappers = [{"gym.wrappers.RescaleAction": {"min_action": -1.0, "max_action": 1.0}}, TIME_FEATURE]
    run = save_zoo_run(model, normalize=True, env_wrapper=wrappers)
    for path in (run, run / "best_model.zip"):
        assert_matches_sb3(open_agent(path), model, wrap=wrap)


def test_time_feature_extends_a_dict_observation(make_model, save_zoo_run, open_agent, assert_matches_sb3):
    model = make_model(PPO, TimeFeatureWrapper(gymnasium.make("DictPendulum-v0")))
    agent = open_agent(save_zoo_run(model, "DictPendulum-v0", env_wrapper=TIME_FEATURE), "DictPendulum-v0")
    assert_matches_sb3(agent, model, "DictPendulum-v0", TimeFeatureWrapper)


@pytest.mark.parametrize(
    ("env_id", "config", "scale", "offset"),
    [
        ("Pendulum-v1", {"env_wrapper": {"robot_gym.wrappers.AffineReward": {"scale": 0.1, "offset": 2}}}, 0.1, 2),
        ("Pendulum-v1", {"env_wrapper": [{"rl_zoo3.wrappers.TruncatedOnSuccessWrapper": {"reward_offset": 1}}]}, 1, 1),
        ("Pendulum-v1", {"vec_env_wrapper": "robot_gym.wrappers.VecHalfReward", "frame_stack": 1}, 0.5, 0),
        ("Pendulum-v1", {"env_wrapper": {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 50}}}, 1, 0),
        ("Pendulum-v1", {"env_wrapper": {"sb3_sca.wrappers.VaryCondition": {"conditions": {"m": [0.5, 2]}}}}, 1, 0),
        ("CartPole-v1", {"env_wrapper": {"robot_gym.wrappers.AffineReward": {"offset": 2}}}, 3, 0),
        ("CartPole-v1", {"vec_env_wrapper": "stable_baselines3.common.vec_env.VecMonitor"}, 1, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_critic_is_converted_to_the_env_reward(
    env_id, config, scale, offset, make_model, save_zoo_run, open_agent, assert_matches_sb3
):
    model = make_model(PPO, env_id, gamma=0.9)
    agent = open_agent(save_zoo_run(model, env_id, **config), env_id)
    assert_matches_sb3(agent, model, env_id, convert_value=lambda value: (value - 10 * offset) / scale)
    assert "rl_zoo3" not in sys.modules


@pytest.mark.parametrize(
    ("env_id", "name", "kwargs", "effect"),
    [
        ("Pendulum-v1", "rl_zoo3.wrappers.FrameSkip", {"skip": 4}, "took 4 env steps"),
        ("Pendulum-v1", "rl_zoo3.wrappers.DelayedRewardWrapper", {}, "more to the reward"),
        ("Pendulum-v1", "rl_zoo3.wrappers.HistoryWrapper", {}, "more to the observation"),
        ("Pendulum-v1", "gymnasium.wrappers.NormalizeReward", {}, "more to the reward"),
        ("Pendulum-v1", "gymnasium.wrappers.StickyAction", {"repeat_action_probability": 0.01}, "more to actions"),
        ("Pendulum-v1", "robot_gym.wrappers.AffineReward", {"scale": -1}, "multiplies the reward by -1"),
        ("Pendulum-v1", "robot_gym.wrappers.AffineReward", {"typo": 1}, "typo"),
        ("Pendulum-v1", "no_such_package.Wrapper", {}, "No module named"),
        ("CartPole-v1", "robot_gym.wrappers.AffineReward", {"offset": -2}, "changes the objective"),
        # Random actions never reach the hilltop, or the reward of 100 there.
        ("MountainCarContinuous-v0", "robot_gym.wrappers.HilltopBonus", {}, "more to the reward"),
        ("MountainCarContinuous-v0", "robot_gym.wrappers.TerminateAtHilltop", {}, "when episodes terminate"),
        ("MountainCarContinuous-v0", "gymnasium.wrappers.ClipReward", {"max_reward": 1}, "more to the reward"),
    ],
)
def test_wrapper_with_any_other_effect_is_refused(env_id, name, kwargs, effect, make_model, save_zoo_run, open_agent):
    wrappers = [{name: kwargs}, "gymnasium.wrappers.OrderEnforcing"]
    run = save_zoo_run(make_model(PPO, env_id), env_id, env_wrapper=wrappers)
    with pytest.raises(ValueError, match=f"{name}.*{effect}"):
        open_agent(run, env_id)
