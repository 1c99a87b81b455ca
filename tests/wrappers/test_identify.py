import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_sca.wrappers import (
    CanonicalObservation,
    IdentifyCondition,
    VaryCondition,
    VecCanonicalObservation,
    VecIdentifyCondition,
)


def wrap_env(env):
    return CanonicalObservation(IdentifyCondition(env))


class HideCondition(gymnasium.Wrapper):
    def step(self, action):
        *outputs, info = self.env.step(action)
        return *outputs, {key: value for key, value in info.items() if key != "eta"}


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_wrapped_env_passes_the_checker_and_is_rebuilt_from_its_spec():
    env = wrap_env(gymnasium.make("sca/Quadrotor-v0"))
    check_env(env, skip_render_check=True)
    np.testing.assert_array_equal(gymnasium.make(env.spec).reset(seed=0)[0], env.reset(seed=0)[0])
    assert env.observation_space.shape == (20,)


def test_the_estimate_needs_no_true_condition_and_is_unaffected_by_a_goal_change(rng):
    env = IdentifyCondition(HideCondition(gymnasium.make("sca/Quadrotor-v0")))
    env.reset(seed=0, options={"eta": {"mass": 2.2}})
    for step in range(40):
        if step == 30:
            env.unwrapped.set_goal([0.5, 0.5, 0])
        observation, _, _, _, info = env.step(rng.uniform(-0.1, 0.1, 4))
        if step >= 25:
            assert info["eta_hat"]["mass"] == pytest.approx(2.2, rel=0.02)
            assert info["eta_std"]["mass"] < 0.03
    assert observation[18] == pytest.approx((info["eta_hat"]["mass"] / 1.735 - 1.15) / 0.65, abs=1e-6)


def test_vector_wrappers_match_single_ones(rng):
    per_env = make_vec_env("sca/Quadrotor-v0", 3, seed=0, wrapper_class=wrap_env)
    batched = VecCanonicalObservation(VecIdentifyCondition(make_vec_env("sca/Quadrotor-v0", 3, seed=0)))
    np.testing.assert_array_equal(per_env.reset(), batched.reset())
    episode_count = 0
    for actions in rng.uniform(-1, 1, (200, 3, 4)):
        expected = per_env.step(actions)
        actual = batched.step(actions)
        np.testing.assert_array_equal(expected[0], actual[0])
        for index in np.flatnonzero(expected[2]):
            episode_count += 1
            np.testing.assert_array_equal(
                expected[3][index]["terminal_observation"], actual[3][index]["terminal_observation"]
            )
    assert episode_count >= 3


def test_the_vector_wrapper_sets_the_estimates_of_the_selected_envs():
    envs = VecIdentifyCondition(make_vec_env("sca/Quadrotor-v0", 3, seed=0), filter=False)
    initial_theta = envs.reset()[:, 18:]
    envs.env_method("set_estimate", np.full(3, 0.25), np.full(3, 0.01), indices=[1])
    observations, *_ = envs.step(np.zeros((3, 4)))
    np.testing.assert_array_equal(observations[:, 18:], [initial_theta[0], [0.25] * 3, initial_theta[2]])
    assert len(envs.env_method("identification_seconds", indices=[0, 2])) == 2


def test_the_model_of_a_wrapped_env_has_its_arguments_or_is_rejected():
    env = IdentifyCondition(VaryCondition(Monitor(gymnasium.make("Pendulum-v1", g=4.0)), {"m": [0.5, 2]}))
    env.reset(seed=0, options={"eta": {"m": 1.7}})
    for _ in range(8):
        *_, info = env.step(np.float32([1]))
    assert info["eta_hat"]["m"] == pytest.approx(1.7, rel=0.01)
    modified_env = gymnasium.make("Pendulum-v1")
    modified_env.unwrapped.l = 2.0
    with pytest.raises(ValueError, match="'l' differs"):
        IdentifyCondition(VaryCondition(modified_env, {"m": [0.5, 2]}))
    with pytest.raises(ValueError, match="built from its id"):
        IdentifyCondition(VaryCondition(gymnasium.make("Pendulum-v1"), {"m": [0.5, 2]}, setter=set_mass))


def set_mass(env, eta):
    env.m = eta["m"]


def test_wrong_observation_shapes_are_rejected():
    with pytest.raises(ValueError, match=r"18 numbers.*shape \(17,\)"):
        IdentifyCondition(CanonicalObservation(gymnasium.make("sca/Quadrotor-v0")))
    with pytest.raises(ValueError, match=r"18 numbers.*\(3,\)"):
        CanonicalObservation(gymnasium.make("Pendulum-v1"))
