"""An agent gets the VecNormalize statistics that it was trained with, and no others."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_sca import Controller, FitFailed, fit
from sb3_sca.config.tasks import load_task
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.envs.probe import probe_env, resolve_env_task
from sb3_sca.offline.envs.teachers import Teachers


@pytest.fixture
def train(make_model):
    def train(algorithm, env_id="Pendulum-v1", steps=64, seed=0, callback=None, **options):
        env = VecNormalize(DummyVecEnv([lambda: gymnasium.make(env_id)]), **options)
        return make_model(algorithm, env, seed).learn(steps, callback)

    return train


def save_with_statistics(model, model_path, statistics_path):
    model.save(model_path)
    statistics_path.parent.mkdir(exist_ok=True)
    model.get_vec_normalize_env().save(statistics_path)


@pytest.mark.slow
def test_controller_acts_as_the_normalized_agent_at_the_nominal_condition(train, tmp_path):
    save_with_statistics(model := train(PPO), tmp_path / "agent.zip", tmp_path / "vec_normalize.pkl")
    budget = {"practice": 2000, "transitions": 2000, "updates": 2, "validation_cases": 2, "step_time": 1e-9}
    task = {"env": "Pendulum-v1", "agent": tmp_path / "agent.zip", "conditions": {"m": [0.5, 2]}, "fit": budget}
    try:
        critic = fit(task, progress=False, keep=tmp_path / "failed.sca")
    except FitFailed as error:  # an untrained agent may fail validation
        critic = error.critic
    controller = Controller(replace(critic, improve="actor"))
    observation = np.array([0.6, 0.8, 0.5], np.float32)
    expected = model.predict(model.get_vec_normalize_env().normalize_obs(observation), deterministic=True)[0]
    np.testing.assert_allclose(controller.act(observation, eta={"m": 1.0}), expected, atol=1e-4)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize(
    ("name", "env_id", "options"),
    [
        ("run/vec_normalize.pkl", "Pendulum-v1", {"clip_obs": 1.0}),
        ("run/statistics", "Pendulum-v1", {"norm_obs": False}),
        ("run/stats/env.pkl", "Pendulum-v1", {"norm_reward": False}),
        ("vecnormalize.pkl", "DictPendulum-v0", {"norm_obs_keys": ["speed"]}),
    ],
)
def test_statistics_are_found_by_content(
    algorithm, name, env_id, options, train, open_agent, assert_matches_sb3, tmp_path
):
    (tmp_path / "run").mkdir()
    save_with_statistics(model := train(algorithm, env_id, **options), tmp_path / "run/agent.zip", tmp_path / name)
    train(algorithm, env_id, seed=1, **options).get_vec_normalize_env().save(tmp_path / "run/vecnormalize.pkl")
    assert_matches_sb3(open_agent(tmp_path / "run/agent.zip", env_id), model, env_id)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_checkpoint_gets_the_statistics_of_its_step(algorithm, train, open_agent, assert_matches_sb3, tmp_path):
    callback = CheckpointCallback(20, tmp_path, save_vecnormalize=True)
    train(algorithm, callback=callback)
    statistics_path = tmp_path / "rl_model_vecnormalize_40_steps.pkl"
    env = VecNormalize.load(statistics_path, DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")]))
    model_path = tmp_path / "rl_model_40_steps.zip"
    assert_matches_sb3(open_agent(model_path), algorithm.load(model_path, env))
    statistics_path.unlink()
    with pytest.raises(ValueError, match=r"vecnormalize\.pkl is missing"):
        open_agent(model_path)


@pytest.mark.parametrize(
    ("algorithm", "env_id", "steps"),
    [(PPO, "Pendulum-v1", 64), (SAC, "Pendulum-v1", 64), (SAC, "Pendulum-v1", 200), (DQN, "CartPole-v1", 64)],
)
def test_statistics_of_another_agent_are_never_applied(
    algorithm, env_id, steps, train, make_model, open_agent, assert_matches_sb3, tmp_path
):
    save_with_statistics(train(algorithm, env_id, steps), tmp_path / "other.zip", tmp_path / "vecnormalize.pkl")
    unnormalized = make_model(algorithm, env_id).learn(steps)
    unnormalized.save(tmp_path / "unnormalized.zip")
    assert_matches_sb3(open_agent(tmp_path / "unnormalized.zip", env_id), unnormalized, env_id)
    for options in ({}, {"norm_obs": False}):
        train(algorithm, env_id, steps, seed=1, **options).save(tmp_path / "agent.zip")
        with pytest.raises(ValueError, match=r"trained with VecNormalize.*belongs to other\.zip"):
            open_agent(tmp_path / "agent.zip", env_id)


def test_ambiguous_or_damaged_statistics_are_refused(train, open_agent, assert_matches_sb3, tmp_path):
    model = train(PPO)
    model.save(tmp_path / "agent.zip")
    env = model.get_vec_normalize_env()
    for name in ("a.pkl", "b.pkl"):
        env.reset()
        env.save(tmp_path / name)
    with pytest.raises(ValueError, match=r"ambiguous.*a\.pkl.*b\.pkl"):
        open_agent(tmp_path / "agent.zip")
    path = (tmp_path / "b.pkl").rename(tmp_path / "agent_vecnormalize.pkl")
    assert_matches_sb3(open_agent(tmp_path / "agent.zip"), model)
    (tmp_path / "a.pkl").unlink()
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"agent_vecnormalize\.pkl can't be used"):
        open_agent(tmp_path / "agent.zip")


@pytest.mark.parametrize("norm_reward", [True, False])
@pytest.mark.parametrize("has_config", [True, False])
def test_hub_download_recovers_norm_reward(norm_reward, has_config, train, open_agent, assert_matches_sb3, tmp_path):
    model = train(PPO, norm_reward=norm_reward)
    env = model.get_vec_normalize_env()
    with torch.no_grad():  # a critic that has learned the mean return
        model.policy.value_net.bias += float(env.normalize_reward(np.array(env.ret_rms.mean)))
    env.training = False
    env.norm_reward = False
    save_with_statistics(model, tmp_path / "ppo-Pendulum-v1.zip", tmp_path / "vec_normalize.pkl")
    if has_config:
        (tmp_path / "config.yml").write_text(f'normalize: "dict(norm_obs=True, norm_reward={norm_reward})"')
        (tmp_path / "args.yml").write_text("env: Pendulum-v1")
        (tmp_path / "train_eval_metrics.zip").touch()
    env.norm_reward = norm_reward
    assert_matches_sb3(open_agent(tmp_path), model)


def test_teachers_get_their_statistics(train, tmp_path):
    models = [train(SAC, seed=seed) for seed in range(2)]
    for index, model in enumerate(models):
        save_with_statistics(model, tmp_path / f"{index}.zip", tmp_path / f"vec_normalize{index}.pkl")
    entries = [{"model": str(tmp_path / "0.zip")}, {"model": str(tmp_path / "1.zip"), "eta": {"m": 2.0}}]
    task = {"env": "Pendulum-v1", "conditions": {"m": [0.5, 2]}, "discount": 0.99, "fit": {"teachers": entries}}
    env_model = probe_env(resolve_env_task(load_task(task)))
    teachers = Teachers(env_model, lambda: make_env(env_model.task))
    observation = np.array([0.6, 0.8, 0.5], np.float32)
    actions = teachers.act(np.tile(observation, (2, 1)), env_model.space.encode(teachers.eta))
    for model, action in zip(models, actions, strict=True):
        expected = model.predict(model.get_vec_normalize_env().normalize_obs(observation), deterministic=True)[0]
        np.testing.assert_allclose(2 * action, expected, atol=1e-4)
    (tmp_path / "vec_normalize1.pkl").unlink()
    with pytest.raises(ValueError, match=r"1\.zip was trained with VecNormalize"):
        fit(task, progress=False)
