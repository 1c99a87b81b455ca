import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_sca import StructuredTD3Policy
from sb3_sca.callbacks import AdaptationMetricsCallback, IdentificationCallback
from sb3_sca.critic.diagnostics import DelayTimer
from sb3_sca.wrappers import IdentifyCondition, VaryCondition


def train_and_read_curves(model, steps, *callbacks):
    model.learn(steps, [*callbacks, AdaptationMetricsCallback()])
    events = EventAccumulator(model.logger.dir).Reload()
    return {tag[4:]: events.Scalars(tag) for tag in events.Tags()["scalars"] if tag.startswith("sca/")}


@pytest.mark.slow
def test_structured_and_vanilla_runs_overlay(critic, tmp_path):
    env = IdentifyCondition(gymnasium.make("sca/Quadrotor-v0"))
    kwargs = {"critic": critic, "improve": "lookahead"}
    options = {"tensorboard_log": str(tmp_path), "seed": 0}
    structured = train_and_read_curves(
        TD3(StructuredTD3Policy, env, policy_kwargs=kwargs, train_freq=20, buffer_size=999, **options), 560
    )
    vanilla = train_and_read_curves(PPO("MlpPolicy", "sca/Quadrotor-v0", n_steps=64, n_epochs=1, **options), 64)
    assert {"cost", "violations", "eta/mass"} <= set(vanilla) < set(structured)
    assert {"eta_hat/mass", "eta_std/mass", "identification_delay", "beta_max", "update_latency_ms"} < set(structured)
    assert [point.step for point in structured["cost"]] == [250, 500, 560]
    assert structured["bellman_residual"][-1].value < 0.02
    assert structured["identification_error/mass"][-1].value < 0.05


@pytest.mark.slow
def test_a_wrapped_env_gets_every_documented_tag_and_true_references(pendulum, tmp_path):
    def make():
        varied = VaryCondition(gymnasium.make("Pendulum-v1"), {"m": [0.4, 2.5], "g": [5.6, 18.0]})
        return gymnasium.wrappers.TransformReward(IdentifyCondition(varied), lambda reward: reward + 3)

    env = VecNormalize(make_vec_env(make, 4, monitor_dir=tmp_path))
    options = {"gradient_steps": 0, "buffer_size": 99}
    model = TD3(StructuredTD3Policy, env, policy_kwargs={"critic": pendulum}, tensorboard_log=tmp_path, **options)
    last = {
        tag: points[-1].value for tag, points in train_and_read_curves(model, 520, IdentificationCallback()).items()
    }
    page = (Path(__file__).parents[2] / "docs/tensorboard.md").read_text()
    documented = re.findall(r"`(\S+)`", " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)))
    assert len(documented) > 25 and {tag.replace("NAME", "m") for tag in documented} <= set(last)
    assert last["model_error/reward"] == pytest.approx(3, rel=1e-3) and last["model_error/reward_corrected"] < 1e-3
    assert last["model_error/dynamics"] < 0.01 and last["window_misfit"] == 1
    assert last["return/policy"] == pytest.approx(last["return/untrained_fit"], rel=0.02)
    assert 0 < last["return/oracle"] < 600 and last["return/fixed_base"] != last["return/oracle"]
    fit_steps = pendulum.report["transitions"] + pendulum.report.get("simulated", 0)
    assert (
        EventAccumulator(model.logger.dir).Reload().Scalars("sca/return_counting_fit_steps")[-1].step == fit_steps + 520
    )
    assert Path(model.logger.dir).name == "StructuredTD3_1"
    assert env.env_method("get_episode_rewards") == [[]] * 4  # the references ran elsewhere


@pytest.mark.slow
def test_a_vanilla_return_does_not_depend_on_the_env_count_or_on_reward_scaling(tmp_path):
    def make_env():
        return VaryCondition(gymnasium.make("Pendulum-v1", max_episode_steps=20), {"m": [0.4, 2.5]})

    expected = 0.0
    for episode in range(3):
        env = make_env()
        env.reset(seed=0x5CA + episode)
        expected += sum(env.step(np.zeros(1, np.float32))[1] for _ in range(20)) / 3
    for env in (make_vec_env(make_env, 1), VecNormalize(make_vec_env(make_env, 2))):
        model = PPO("MlpPolicy", env, learning_rate=0.0, n_steps=8, batch_size=8, tensorboard_log=str(tmp_path))
        model.policy.action_net.weight.data.zero_()
        model.learn(16, AdaptationMetricsCallback(reference_episodes=3))
        events = EventAccumulator(model.logger.dir).Reload()
        for tag in ("sca/return/policy", "sca/return_counting_fit_steps"):
            assert [(point.step, point.value) for point in events.Scalars(tag)] == [(16, pytest.approx(expected))]


def test_delay_counts_steps_until_the_estimate_arrives():
    truth, estimate = np.array([[0, 0, 1, 1, 1, 1], [0, 0, 0, 0.5, 0.95, 1]])[:, :, None, None]
    timer = DelayTimer()
    assert timer.measure(truth[:3], estimate[:3]) + timer.measure(truth[3:], estimate[3:]) == [1, 3]


def test_a_second_training_end_writes_nothing_more(tmp_path):
    model = PPO("MlpPolicy", "sca/Quadrotor-v0", n_steps=64, n_epochs=1, tensorboard_log=str(tmp_path))
    model.learn(64, callback := AdaptationMetricsCallback("5e1"))
    callback.on_training_end()
    assert [point.step for point in EventAccumulator(model.logger.dir).Reload().Scalars("sca/cost")] == [50, 64]
