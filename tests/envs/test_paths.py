"""Plant envs that follow a reference path."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.spatial.transform import Rotation
from stable_baselines3.common.env_util import make_vec_env

from sb3_sca import PlantVecEnv
from sb3_sca.plants.quadrotor.symmetry import rotate_yaw
from sb3_sca.wrappers import CanonicalObservation, batched

HOVER_STATE = np.r_[np.zeros(6), np.eye(3).ravel(), np.zeros(3)]
HOVER_ACTION = np.full(4, 2 / 2.2 - 1)
LINE = np.outer(np.arange(300), [0.01, 0.0, 0.0, 0.0]) + np.array([5.0, 1.0, -2.0, 0.5])  # at 1 m/s


def make_path_env(path, state=HOVER_STATE, **settings):
    env = gymnasium.make("sca/Quadrotor-v0", path=path, sensor_noise=0, **settings).unwrapped
    return env, *env.reset(options={"state": state, "eta": {}})


def test_the_state_the_preview_and_the_cost_are_measured_from_the_path():
    env, _, info = make_path_env(LINE, preview=3)
    np.testing.assert_array_equal(info["path"], LINE)
    for _ in range(50):
        observation, reward, _, _, info = env.step(HOVER_ACTION)
    np.testing.assert_allclose(observation[:18], np.r_[-0.5, HOVER_STATE[1:]], atol=1e-6)
    expected_preview = [[0.1 * k, 0, 0, np.cos(0.5), np.sin(0.5), 0] for k in range(3)]
    np.testing.assert_allclose(observation[18:], np.ravel(expected_preview), atol=1e-6)
    np.testing.assert_allclose(info["goal_shift"], [0.01, 0, 0])
    assert info["cost"] == pytest.approx(0.49**2 + 0.05 * 1**2 + 0.1 * 2 * (1 - np.cos(0.5)))
    assert reward == pytest.approx(1 - info["cost"] / 17.5)


@pytest.mark.parametrize(("governor", "governed_distance"), [(True, 1.6), (False, 10.0)])
def test_the_governor_prevents_termination_at_a_distant_waypoint(governor, governed_distance):
    env, *_ = make_path_env([0, 0, 0], tracking={"governor": governor})
    env.set_path([0, 10, 0])
    np.testing.assert_array_equal(env.step(HOVER_ACTION)[4]["path"], [[0, 10, 0]])
    observation, _, crashed, _, _ = env.step(HOVER_ACTION)
    assert crashed != governor
    np.testing.assert_allclose(
        [observation[:3], observation[18:21]], [[0, -governed_distance, 0], [0, 10 - governed_distance, 0]], atol=1e-6
    )


@pytest.mark.parametrize("frame", ["canonical", "body"])
def test_the_reduced_observation_is_invariant_to_rotating_state_and_path(frame, reference, rng):
    state = np.array(reference["optima"][1]["state"])
    actions = rng.uniform(-0.3, 0.3, (5, 4))

    def run_rollout(angle, path_angle):
        path = np.column_stack([Rotation.from_euler("z", path_angle).apply(LINE[:, :3]), LINE[:, 3] + path_angle])
        env = CanonicalObservation(make_path_env(path, rotate_yaw(state, angle))[0], frame)
        return [np.append(*env.step(action)[:2]) for action in actions]

    np.testing.assert_allclose(run_rollout(2.0, 2.0), run_rollout(0.0, 0.0), atol=1e-5)
    assert np.abs(np.subtract(run_rollout(2.0, 0.0), run_rollout(0.0, 0.0))).max() > 0.5


@pytest.mark.parametrize(("name", "path"), [("Quadrotor", "random_with_heading"), ("PMSM", "random")])
def test_random_paths_are_smooth_resampled_per_episode_and_equal_in_a_batch(name, path):
    settings = {"path": path, "max_episode_steps": 7}
    single = gymnasium.make(f"sca/{name}-v0", **settings)
    check_env(single.unwrapped, skip_render_check=True)
    batch = batched(make_vec_env(f"sca/{name}-v0", 1, seed=4, env_kwargs=settings))
    observation, info = single.reset(seed=4)
    np.testing.assert_array_equal(batch.reset()[0], observation)
    action = np.zeros(single.action_space.shape)
    for _ in range(7):
        observations, rewards, _, _ = batch.step(action[None])
        assert rewards[0] == pytest.approx(single.step(action)[1])
    observation, next_info = single.reset()
    np.testing.assert_array_equal(observations[0], observation)
    np.testing.assert_array_equal(batch.unwrapped.reset_infos[0]["path"], next_info["path"])
    extent = np.ptp(info["path"], axis=0)
    assert (np.abs(info["path"] - next_info["path"]).max(axis=0) > 0.1 * extent).all()
    assert (np.abs(np.diff(info["path"], 2, axis=0)) < 3e-3 * extent).all()


def test_set_path_applies_only_to_the_given_indices():
    envs = PlantVecEnv("dc-motor", 2, path=[[0.1], [0.2]], preview=1)
    np.testing.assert_allclose(envs.reset()[:, 3:], 0.1)
    envs.env_method("set_path", [[0.3], [0.4]], indices=[1])
    references = [envs.step(np.zeros((2, 1)))[0][:, 3] for _ in range(3)]
    np.testing.assert_allclose(references, [[0.2, 0.3], [0.2, 0.4], [0.2, 0.4]])


def test_invalid_paths_are_rejected():
    for path, message in (
        ("randon", "Did you mean 'random'"),
        (np.zeros((5, 2)), r"\(steps, 3\) or \(steps, 4\), not \(5, 2\)"),
        (lambda rng: [[0, 0, 0], [0, np.nan, 0]], "row 1"),
    ):
        with pytest.raises(ValueError, match=message):
            make_path_env(path)
    with pytest.raises(ValueError, match=r"\(steps, 4\), not \(3,\)"):
        make_path_env(LINE)[0].reset(options={"path": [0, 0, 0]})
    with pytest.raises(ValueError, match="made without a path"):
        make_path_env(None)[0].set_path(LINE)
