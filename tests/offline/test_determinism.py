"""One seed gives one critic, independently of the clock and the core count."""

import itertools
import os
import random
import time
from contextlib import contextmanager

import gymnasium
import joblib
import numpy as np
import pytest
import torch
import yaml
from stable_baselines3 import PPO

from sb3_sca import fit
from sb3_sca.critic.storage import to_bytes
from sb3_sca.offline.summary import describe_fit
from sb3_sca.offline.validation import FitFailed

SMALL = {"trajectories": 60, "transitions": 2000, "sweeps": 6, "updates": 10, "width": 8, "validation_cases": 4}
SMALL |= {"base_steps": 0, "practice": 2000}


class Drift(gymnasium.Env):
    """It draws its starts from Python's global generator."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    gain = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = random.uniform(-1, 1)
        return np.float32([self.position]), {}

    def step(self, action):
        self.position = 0.9 * self.position + 0.1 * self.gain * float(action[0])
        return np.float32([self.position]), 1 - self.position**2, False, False, {}


gymnasium.register("Drift-v0", Drift, max_episode_steps=20)
gymnasium.register("ShortWalker2d-v0", gymnasium.spec("Walker2d-v5").entry_point, max_episode_steps=12)


@contextmanager
def simulate_machine(seconds_per_reading, core_count):
    readings = itertools.count()
    thread_count = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("perf_counter", "process_time", "thread_time"):
            patch.setattr(time, name, lambda: seconds_per_reading * next(readings))
        for module in (os, joblib, joblib._parallel_backends):
            patch.setattr(module, "cpu_count", lambda *_, **__: core_count)
        torch.set_num_threads(core_count)
        random.seed(core_count)
        yield
    torch.set_num_threads(thread_count)


def fit_small(task, **settings):
    """On this budget validation may fail, which is irrelevant here."""
    try:
        return fit(task, fit=SMALL | settings, seed=3, progress=False)
    except FitFailed as failure:
        return failure.critic


@pytest.fixture(autouse=True)
def reduce_label_count(monkeypatch):
    """No fit setting scales these rollouts, and 10 updates sample only a few of their labels."""
    monkeypatch.setattr("sb3_sca.offline.envs.env_fit._LABELED_ROLLOUTS", 2000)


def make_agent_task(directory, env_id, conditions):
    PPO("MlpPolicy", env_id, policy_kwargs={"net_arch": [8]}, seed=0).save(directory / "agent.zip")
    return {"env": env_id, "agent": directory / "agent.zip", "conditions": conditions}


@pytest.mark.parametrize("route", ["plant", "env", "mujoco_agent"])
@pytest.mark.slow
def test_the_critic_file_does_not_depend_on_the_machine(route, tmp_path):
    task = {"plant": "dc-motor"}
    if route == "env":
        task = {"env": "Drift-v0", "conditions": {"gain": [0.5, 2]}}
    if route == "mujoco_agent":
        task = make_agent_task(tmp_path, "ShortWalker2d-v0", {"mass_scale": [0.7, 1.4]})
    files = []
    for seconds_per_reading, core_count in [(1e-9, 4), (100.0, 1)]:
        with simulate_machine(seconds_per_reading, core_count):
            critic = fit_small(task)
        del critic.report["seconds"]
        files.append(to_bytes(critic))
    assert files[0] == files[1]
    if route == "mujoco_agent":
        assert any(name.startswith("lookahead") for name in critic.report["tried"])


@pytest.mark.slow
def test_the_printed_plan_repeats_a_timed_fit_without_the_clock(tmp_path):
    task = make_agent_task(tmp_path, "Drift-v0", {"gain": [0.5, 2]})
    with simulate_machine(1e-9, 1):
        timed = fit_small(task, step_time=0.01)
    [line] = [line for line in describe_fit(timed).splitlines() if line.strip().startswith("plan:")]
    with simulate_machine(100.0, 1):
        repeated = fit_small(task, **yaml.safe_load(line))
    assert timed.improve == "lookahead"
    assert repeated.fingerprint == timed.fingerprint
    assert repeated.report["returns"] == timed.report["returns"]  # so none come from the selection


@pytest.mark.slow
def test_step_time_rules_out_lookahead_on_a_slow_machine(tmp_path):
    task = make_agent_task(tmp_path, "Drift-v0", {"gain": [0.5, 2]})
    with simulate_machine(100.0, 1):
        timed = fit_small(task, step_time=0.01)
    assert set(timed.report["tried"]) == {"actor", "fixed"}
    assert fit_small(task, plan=timed.report["plan"]).fingerprint == timed.fingerprint


@pytest.mark.parametrize(
    ("plan", "message"),
    [("actr", "fit.plan has no value 'actr'"), ({"horizon": 0, "candidates": 8}, "horizon: .* got '0'")],
)
def test_an_invalid_plan_is_refused(plan, message):
    with pytest.raises(ValueError, match=message):
        fit("dc-motor", fit={"plan": plan})
