"""The η that an env reports equals the one that governs its physics."""

import random

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.box2d import LunarLander
from gymnasium.envs.classic_control import PendulumEnv

from sb3_sca import Task
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.wrappers import VaryCondition


def make_reset_env(env_id, conditions, eta):
    env = make_env(Task.parse({"env": env_id, "conditions": conditions}), check=True)
    env.reset(seed=0, options={"eta": eta})
    return env


def measure_lander_acceleration(env, action):
    before = np.array(env.unwrapped.lander.linearVelocity)
    env.step(np.float32(action))
    return (np.array(env.unwrapped.lander.linearVelocity) - before) * 50


@pytest.mark.parametrize("sign", [-1, 1])
def test_lander_acceleration_matches_gravity_and_wind_after_a_jump(sign):
    conditions = {"gravity": sorted([2 * sign, 13 * sign]), "wind": [-8, 8]}
    env = make_reset_env("LunarLanderContinuous-v3", conditions, {"gravity": 11 * sign})
    for _ in range(15):  # the legs swing out
        env.step(np.zeros(2, np.float32))
    np.testing.assert_allclose(measure_lander_acceleration(env, [0, 0]), [0, -11], atol=0.02)
    env.set_condition({"gravity": 3 * sign, "wind": 5})
    mass = sum(body.mass for body in (env.unwrapped.lander, *env.unwrapped.legs))
    np.testing.assert_allclose(measure_lander_acceleration(env, [0, 0]), [5 / mass, -3], atol=0.02)


def test_motor_scale_does_not_leak_between_envs():
    envs = [make_reset_env("LunarLanderContinuous-v3", {"motor_scale": [0.4, 2]}, {"motor_scale": k}) for k in (0.5, 1)]
    thrusts = [measure_lander_acceleration(env, [1, 0])[1] + 10 for env in envs]
    assert thrusts[0] == pytest.approx(0.5 * thrusts[1], rel=0.02)


class ShapedLander(LunarLander):
    def __init__(self):
        super().__init__(continuous=True)

    def step(self, action):
        observation, reward, *flags = super().step(action)
        return observation, reward - 0.01, *flags


def test_motor_scale_applies_to_the_step_of_a_base_class():
    thrusts = []
    for env in (
        VaryCondition(ShapedLander(), {"motor_scale": [0.4, 2]}, {"kind": "constant", "eta": {"motor_scale": 0.5}}),
        ShapedLander(),
    ):
        env.reset(seed=0)
        thrusts.append(measure_lander_acceleration(env, [1, 0])[1] + 10)
    assert thrusts[0] == pytest.approx(0.5 * thrusts[1], rel=0.02)


def test_gravity_applies_to_the_first_lander_observation():
    env = VaryCondition(gymnasium.make("LunarLander-v3"), {"gravity": [2, 11]})
    expected = gymnasium.make("LunarLander-v3", gravity=-3.0).reset(seed=0)[0]
    np.testing.assert_array_equal(env.reset(seed=0, options={"eta": {"gravity": 3}})[0], expected)


class ReassigningPendulum(PendulumEnv):
    def reset(self, **kwargs):
        self.m = 1.25
        return super().reset(**kwargs)

    def _get_obs(self):
        return np.append(super()._get_obs(), self.m)


@pytest.mark.parametrize(("requested", "expected"), [(1.5, 1.5), (1.0, 1.25)])
def test_an_attribute_that_the_env_assigns_in_reset_is_observed_as_reported(requested, expected):
    env = VaryCondition(ReassigningPendulum(), {"m": [0.5, 2]})
    observation, info = env.reset(seed=0, options={"eta": {"m": requested}})
    assert observation[-1] == info["eta"]["m"] == env.step([0.0])[4]["eta"]["m"] == expected


def test_an_attribute_that_the_env_changes_in_step_warns():
    class DrainingPendulum(PendulumEnv):
        def step(self, action):
            result = super().step(action)
            self.m -= 0.01
            return result

    env = VaryCondition(DrainingPendulum(), {"m": [0.5, 2]}, check=False)
    env.reset(seed=0)
    with pytest.warns(UserWarning, match="changed 'm' during step"):
        env.step([0.0])


class GlobalRngPendulum(PendulumEnv):
    def step(self, u):
        return super().step(u + np.random.normal() + random.random())


@pytest.mark.parametrize(
    "make_base_env",
    [pytest.param(lambda: gymnasium.make("BipedalWalker-v3"), marks=pytest.mark.slow), GlobalRngPendulum],
)
def test_a_no_op_setter_is_rejected_in_a_stochastic_env(make_base_env):
    with pytest.raises(ValueError, match="changes nothing"):
        VaryCondition(make_base_env(), {"load": [5, 15]}, setter=lambda env, eta: None, nominal={"load": 10})


def test_a_parameter_that_is_read_at_reset_is_reported_from_the_next_one():
    class ResetOnlyPendulum(PendulumEnv):
        load = 1.0

        def reset(self, **options):
            self.m = self.load
            return super().reset(**options)

    schedule = {"kind": "abrupt", "at": 1, "before": {"load": 0.7}, "after": {"load": 1.9}, "survives_reset": True}
    env = VaryCondition(ResetOnlyPendulum(), {"load": [0.5, 2]}, schedule)
    for expected in (0.7, 1.9):
        env.reset()
        assert [env.step([0.0])[4]["eta"]["load"] for _ in range(3)] == [expected] * 3
        assert env.unwrapped.m == expected


@pytest.mark.parametrize("names", [("mass", "torso.mass"), ("torso.mass", "mass")])
def test_total_mass_and_body_mass_both_apply(names):
    eta = {"mass": 25, "torso.mass": 5}
    ranges = {"mass": [12, 30], "torso.mass": [2, 6]}
    model = make_reset_env("Hopper-v5", {name: ranges[name] for name in names}, eta).unwrapped.model
    assert (model.body_mass.sum(), model.body("torso").mass.item()) == pytest.approx((25, 5))


def test_mass_scale_excludes_a_body_with_an_absolute_mass():
    env = make_reset_env(
        "Hopper-v5", {"torso.mass": [2, 6], "mass_scale": [0.5, 2]}, {"torso.mass": 5, "mass_scale": 2}
    )
    default_masses = gymnasium.make("Hopper-v5").unwrapped.model.body_mass
    np.testing.assert_allclose(env.unwrapped.model.body_mass[1:], [5, *2 * default_masses[2:]])


def test_damping_from_zero_excludes_the_floating_root():
    damping = make_reset_env("Swimmer-v5", {"damping": [0, 3]}, {"damping": 2}).unwrapped.model.dof_damping
    assert damping.tolist() == [0, 0, 0, 2, 2]


def test_a_dotted_path_sets_a_nested_electric_motor_attribute():
    env = make_reset_env("Cont-SC-PermExDc-v0", {"physical_system._tau": [5e-5, 2e-4]}, {"physical_system._tau": 2e-4})
    assert env.unwrapped.physical_system.tau == 2e-4
