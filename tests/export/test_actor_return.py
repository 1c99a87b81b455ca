import re
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import PPO
from typer.testing import CliRunner

from sb3_sca import Controller, fit, load_critic, save_critic
from sb3_sca.cli.commands import app

EPISODE_STEPS = 1010


class Setpoint(gymnasium.Env):
    """Every episode is the same, and the reward is 1 − (position − 0.5)²."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    gain = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0.0
        return np.float32([self.position]), {}

    def step(self, action):
        self.position = 0.5 * self.position + self.gain * float(action[0])
        return np.float32([self.position]), 1 - (self.position - 0.5) ** 2, False, False, {}


gymnasium.register("Setpoint-v0", Setpoint, max_episode_steps=EPISODE_STEPS)


def export_returns(critic_path, output_directory):
    output = CliRunner().invoke(app, ["export", str(critic_path), "--out", str(output_directory)]).stdout
    return [float(number) for number in re.search(r"actor.onnx (\S+), the controller (\S+)\.\s", output).groups()]


def run_episode(critic):
    controller = Controller(critic)
    env = gymnasium.make("Setpoint-v0")
    observation, _ = env.reset()
    total = 0.0
    for _ in range(EPISODE_STEPS):
        observation, reward, *_ = env.step(controller.act(observation))
        total += reward
    return total


@pytest.mark.slow
def test_report_and_export_give_the_returns_of_whole_episodes(tmp_path):
    PPO("MlpPolicy", "Setpoint-v0", policy_kwargs={"net_arch": [8]}, gamma=0.5, seed=0).save(tmp_path / "agent.zip")
    settings = {"practice": 2000, "transitions": 2000, "updates": 10, "validation_cases": 4}
    settings["plan"] = {"horizon": 1, "candidates": 8, "spread": 0.5, "reconfigure": False}
    task = {"env": "Setpoint-v0", "conditions": {"gain": [0.99, 1.01]}, "fit": settings}
    critic = fit(task, agent=tmp_path / "agent.zip", progress=False)
    returns = critic.report["returns"]
    assert returns["nothing"] == pytest.approx(0.75 * EPISODE_STEPS)
    expected = [run_episode(replace(critic, improve="actor")), run_episode(critic)]
    assert expected[0] < 0.95 * expected[1]
    assert [returns["actor"], returns["estimated"]] == pytest.approx(expected, rel=0.005)
    save_critic(critic, tmp_path / "critic.sca")
    assert export_returns(tmp_path / "critic.sca", tmp_path / "onnx") == pytest.approx(expected, rel=0.005)


@pytest.mark.slow
def test_export_reevaluates_a_file_without_a_validated_actor_return(tmp_path):
    critic = load_critic(Path(__file__).parents[1] / "data/agent-0.3.0.sca")
    critic.plan |= {"horizon": 1, "candidates": 2, "every": 1, "spread": 1e-9}  # lookahead then equals the actor
    save_critic(critic, tmp_path / "critic.sca")
    actor_return, controller_return = export_returns(tmp_path / "critic.sca", tmp_path / "onnx")
    assert actor_return == pytest.approx(controller_return, rel=1e-3)
