"""The envs of Yu and Lee's task."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from sb3_sca import PlantVecEnv
from sb3_sca.config.schedules import Constant
from sb3_sca.models.simulation import Scenario, make_batch_simulator
from sb3_sca.offline.cache import build_model
from sb3_sca.plants.quadrotor.paper_v1 import UNITS
from sb3_sca.wrappers import check_yaw_symmetry

NOMINAL = {
    "mass": 1.85,
    "arm": 0.23,
    "inertia_xy": 0.022,
    "inertia_z": 0.035,
    "yaw_arm": 0.0135,
    "thrust_to_weight": 2.2,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_at_nominal_physics_v1_is_v0_divided_by_the_limits(rng):
    v0_env = gymnasium.make("sca/QuadrotorPaper-v0")
    v1_env = gymnasium.make("sca/QuadrotorPaper-v1", schedule="constant")
    for seed in range(5):
        v1_env.reset(options={"state": v0_env.reset(seed=seed)[0] / UNITS})
        terminated = False
        while not terminated:
            action = rng.uniform(-1, 1, 4)
            expected = v0_env.step(action)
            observation, reward, terminated, *_ = v1_env.step(action)
            np.testing.assert_allclose(observation * UNITS, expected[0], atol=1e-5)
            assert (reward, terminated) == (pytest.approx(expected[1], abs=1e-6), expected[2])
    check_yaw_symmetry(v1_env)


def test_training_randomizes_the_physics_and_starts_a_tenth_of_episodes_at_rest():
    env = PlantVecEnv("quadrotor-paper-v1", 1000)
    env.seed(0)
    starts = env.reset()
    ratios = np.array([[info["eta"][name] / value for name, value in NOMINAL.items()] for info in env.reset_infos])
    np.testing.assert_allclose([ratios.min(axis=0), ratios.max(axis=0)], [[0.9] * 6, [1.1] * 6], atol=0.003)
    is_at_rest = ~starts[:, np.r_[:6, 15:18]].any(axis=1)
    assert is_at_rest.mean() == pytest.approx(0.1, abs=0.03) and (starts[is_at_rest, 14] == 1).all()
    assert np.abs(starts[:, np.r_[:6, 15:18]]).max() == pytest.approx(0.5, abs=0.01)


def test_evaluation_starts_level_and_near_with_nominal_physics():
    env = gymnasium.make("sca/QuadrotorPaperEval-v1")
    starts, infos = zip(*(env.reset(seed=seed) for seed in range(50)), strict=True)
    starts = np.array(starts)
    assert env.spec.max_episode_steps == 2000 and all(info["eta"] == NOMINAL for info in infos)
    assert 0.18 < np.hypot(starts[:, 0], starts[:, 1]).max() <= 0.2 and 0.18 < np.abs(starts[:, 2]).max() <= 0.2
    assert not starts[:, np.r_[3:6, 15:18]].any() and (starts[:, 14] == 1).all() and np.ptp(starts[:, 6]) > 1.8


def test_only_validation_uses_the_evaluation_starts():
    model = build_model("quadrotor-paper-v1")
    scenario = Scenario(Constant(), 1)
    validation_starts, training_starts = (
        make_batch_simulator(model, replace(scenario, is_validation=flag), 50, 0).states for flag in (True, False)
    )
    assert np.abs(validation_starts[:, :3]).max() <= 0.2 and not validation_starts[:, 3:6].any()
    assert np.abs(training_starts[:, :3]).max() > 0.4 and training_starts[:, 3:6].any()
