"""The fit names the inputs that differ from those in an agent's training, and recognizes a frame stack."""

from functools import partial
from itertools import cycle

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation, TransformObservation, TransformReward
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.agents.input_shift import describe_input_shift
from sb3_sca.offline.agents.loading import load_agent
from sb3_sca.offline.agents.zoo_run import find_run


def test_only_the_shifted_inputs_are_named(rng):
    mean = np.array([1, 0, 0, 0, 5, 2, 0.0])
    std = np.array([2, 1e-4, 1e-4, 1e-4, 0.5, 1e-4, 1])
    inputs = rng.normal(mean, std, (1000, 7))
    assert describe_input_shift(inputs, mean, std) == ""
    inputs[::20, [1, 2, 3, 5]] += 1  # like contact forces, which are zero in most steps
    inputs[:, 4] += 10
    constant, shifted = describe_input_shift(inputs, mean, std).split(" The inputs")
    assert "[1-3, 5] were constant in training" in constant
    assert "[4] are more than 5 standard deviations" in shifted
    assert "input 4 was 5 ± 0.5, and is 15 ± " in shifted


@pytest.fixture
def load_trained_agent(make_model, pendulum, tmp_path):
    def load(rewards, speed_factor):
        """Load an agent that observed a multiple of the speed, and got ``rewards`` in episodes of one step."""
        env = gymnasium.make("Pendulum-v1", max_episode_steps=1)
        env = TransformObservation(env, lambda observation: observation * np.float32([1, 1, speed_factor]), None)
        reward_cycle = cycle(rewards)
        env = Monitor(TransformReward(env, lambda _: next(reward_cycle)))
        normalizer = VecNormalize(DummyVecEnv([lambda: env]))
        make_model(PPO, normalizer).learn(256).save(tmp_path / "agent")
        normalizer.save(tmp_path / "vecnormalize.pkl")
        return load_agent(find_run(tmp_path / "agent"), pendulum.model, partial(make_env, pendulum.model.task))

    return load


@pytest.mark.slow
def test_a_refusal_names_the_input_that_was_constant(load_trained_agent):
    with pytest.raises(ValueError, match=r"scored 0 in training.*indices \[2\] were constant in training"):
        load_trained_agent([0.0], speed_factor=0)


@pytest.mark.slow
def test_a_smaller_loss_gives_a_warning_only_if_an_input_differs(load_trained_agent, recwarn):
    rewards = [-5000.0, 5000.0]  # too variable for a refusal
    load_trained_agent(rewards, speed_factor=8)
    assert not [warning for warning in recwarn if "in training" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"indices \[2\] were constant in training"):
        load_trained_agent(rewards, speed_factor=0)


@pytest.mark.parametrize("is_vectorized", [False, True])
def test_frame_stacking_is_recognized_from_a_lone_archive(is_vectorized, make_model, open_agent, tmp_path):
    env = gymnasium.make("Pendulum-v1")
    stacked = VecFrameStack(DummyVecEnv([lambda: env]), 4) if is_vectorized else FrameStackObservation(env, 4)
    make_model(PPO, stacked).save(tmp_path / "agent")
    with pytest.raises(ValueError, match=r"frame stacking \(frame_stack=4\)"):
        open_agent(tmp_path / "agent.zip")
