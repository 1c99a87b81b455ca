"""``PlantEnv`` and ``PlantVecEnv``."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common import env_checker
from stable_baselines3.common.env_util import make_vec_env

from sb3_sca import PlantVecEnv
from sb3_sca.config.registry import get_plant
from sb3_sca.envs.registration import BUILT_IN
from sb3_sca.wrappers import batched


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_checkers_rendering_and_registration(name):
    env = gymnasium.make(BUILT_IN[name].env_id, render_mode="rgb_array")
    check_env(env.unwrapped, skip_render_check=True)
    env_checker.check_env(env)
    assert env.spec.max_episode_steps == get_plant(name).episode_steps
    images = []
    for seed in (0, 1):
        env.reset(seed=seed)
        images.append(env.render())
    assert images[0].shape == (320, 640, 3)
    assert (images[0] != images[1]).any()


def test_env_reproduces_the_reference(reference):
    env = gymnasium.make("sca/Quadrotor-v0", sensor_noise=0)
    for case in reference["transitions"]:
        env.reset(options={"state": case["state"], "eta": case["eta"]})
        observation, reward, _, _, info = env.step(np.array(case["action"]))
        np.testing.assert_allclose(observation, case["next_state"], atol=1e-6)
        assert info["cost"] == pytest.approx(case["cost"])
        assert reward == pytest.approx(1 - case["cost"] / 17.5)


def test_sensor_noise_has_the_declared_std(quadrotor):
    env = PlantVecEnv("quadrotor", 4000)
    env.seed(0)
    env.reset()
    noise = quadrotor.difference(env.step(np.zeros((4000, 4)))[0].astype(float), env.simulator.states)
    np.testing.assert_allclose(noise.std(axis=0), np.repeat([0.002, 0.01, 0.003, 0.02], 3), rtol=0.05)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if "paper" not in name])
def test_vec_env_matches_the_single_env_across_episodes(name, rng):
    single = gymnasium.make(BUILT_IN[name].env_id)
    batch = PlantVecEnv(name, 1)
    batch.seed(3)
    np.testing.assert_array_equal(single.reset(seed=3)[0], batch.reset()[0])
    episode_count = 0
    for action in rng.uniform(-0.3, 0.3, (1300, *single.action_space.shape)):
        observation, reward, terminated, truncated, _ = single.step(action)
        observations, rewards, dones, (info,) = batch.step(action[None])
        assert dones[0] == (terminated or truncated)
        assert rewards[0] == pytest.approx(reward)
        assert reward > 0 or get_plant(name).crashed is None  # so that terminating is never optimal
        if dones[0]:
            episode_count += 1
            np.testing.assert_array_equal(info["terminal_observation"], observation)
            assert info["TimeLimit.truncated"] == (not terminated)
            observation, _ = single.reset()
        np.testing.assert_array_equal(observations[0], observation)
    assert episode_count >= 2


def test_invalid_input_is_rejected():
    with pytest.raises(ValueError, match=r"no parameter 'mas'\. Did you mean 'mass'"):
        gymnasium.make("sca/Quadrotor-v0", parameters={"mas": 2})
    env = gymnasium.make("sca/Quadrotor-v0").unwrapped
    env.reset()
    with pytest.raises(ValueError, match="finite"):
        env.step(np.full(4, np.nan))
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        env.step(np.zeros(3))


@pytest.mark.parametrize(
    "make_envs", [lambda: make_vec_env("sca/Quadrotor-v0", 2), lambda: PlantVecEnv("quadrotor", 2)]
)
def test_set_condition_changes_the_dynamics(make_envs):
    envs = make_envs()
    envs.reset()
    envs.env_method("set_condition", {"mass": 1.0})
    envs.env_method("set_condition", {"mass": 2.0}, indices=[1])
    before = envs.step(np.zeros((2, 4)))[0]
    for _ in range(20):
        after, _, _, infos = envs.step(np.zeros((2, 4)))
    assert [info["eta"]["mass"] for info in infos] == [1.0, 2.0]
    thrust = np.linalg.norm((after - before)[:, 3:6] / 0.2 - [0, 0, 9.81], axis=1)
    np.testing.assert_allclose(1.1 * 1.735 * 9.81 / thrust, [1.0, 2.0], rtol=0.03)


def test_the_paper_env_and_its_model_have_the_minimum_thrust():
    env = gymnasium.make("sca/QuadrotorPaper-v0").unwrapped
    model = env.sca_model
    hover_state = np.r_[np.zeros(6), np.eye(3).ravel(), np.zeros(3)]
    env.reset(options={"state": hover_state})
    for after in (env.step(-np.ones(4))[0], model.predict(hover_state[None], -np.ones((1, 4)), np.empty((1, 0)))[0]):
        assert after[5] == pytest.approx(0.005 * (9.81 - 4 * 0.5 / 1.85))
    env.reset(options={"state": hover_state})
    assert abs(env.step(model.get_equilibrium_action(hover_state[None], np.empty((1, 0)))[0])[0][5]) < 1e-9


def test_batching_keeps_the_reward_the_time_limit_and_the_seed(rng):
    single = gymnasium.make("sca/QuadrotorPaper-v0", max_episode_steps=7)
    batch = batched(make_vec_env("sca/QuadrotorPaper-v0", 1, seed=4, env_kwargs={"max_episode_steps": 7}))
    np.testing.assert_array_equal(single.reset(seed=4)[0], batch.reset()[0])
    for step_count, action in enumerate(rng.uniform(-0.2, 0.2, (20, 4)), 1):
        _, (reward,), (done,), _ = batch.step(action[None])
        assert reward == pytest.approx(single.step(action)[1]) and 0 < reward < 0.2
        assert done == (step_count % 7 == 0)
        if done:
            single.reset()


def test_batching_rejects_a_wrapper_that_changes_rewards():
    envs = make_vec_env(
        "sca/PMSM-v0", 2, wrapper_class=lambda env: gymnasium.wrappers.TransformReward(env, np.negative)
    )
    with pytest.raises(ValueError, match="change this env's rewards"):
        batched(envs)
