"""At η₀, ``VaryCondition`` leaves an env bit-identical."""

from functools import partial

import gym_electric_motor  # noqa: F401
import gymnasium
import gymnasium_robotics  # noqa: F401
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.utils.env_checker import data_equivalence
from gymnasium_robotics.utils import mujoco_utils

from sb3_sca.models.adapters.electric_motor import wrap_electric_motor
from sb3_sca.wrappers import VaryCondition

SCALE = [0.5, 2]
MUJOCO_CONDITIONS = {"mass_scale": SCALE, "inertia_scale": SCALE, "damping_scale": SCALE, "gravity": [5, 12]}
HOPPER_CONDITIONS = MUJOCO_CONDITIONS | {"torso.mass": [2, 8], "friction": [0.5, 3], "gear": [100, 300]}


class CurriculumPendulum(PendulumEnv):
    """Its episodes depend on a counter, on an RNG that ``reset`` doesn't seed, and on a randomized mass."""

    def __init__(self):
        super().__init__()
        self.progress = {"episode_count": 0}
        self.mass_rng = np.random.default_rng(1)

    def reset(self, **kwargs):
        self.progress["episode_count"] += 1
        self.m = self.mass_rng.uniform(1, 1 + 0.1 * self.progress["episode_count"])
        return super().reset(**kwargs)


class LongCartPole(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.length = 0.8  # polemass_length keeps its old value


class WearingHopper(HopperEnv):
    def reset_model(self):
        self.model.body_mass[1] *= self.np_random.uniform(0.9, 1.1)
        return super().reset_model()

    def step(self, action):
        self.model.dof_damping[3:] *= 0.99
        return super().step(action)


def bind_env_id(env_id, **kwargs):
    return partial(gymnasium.make, env_id, disable_env_checker=True, **kwargs)


def make_motor():
    return wrap_electric_motor(bind_env_id("Cont-SC-PermExDc-v0", visualization=())())


CASES = {
    "pendulum": (bind_env_id("Pendulum-v1"), {"m": SCALE, "l": SCALE, "g": [5, 15], "max_torque": [0.1, 3]}),
    "curriculum": (CurriculumPendulum, {"m": SCALE, "l": SCALE}),
    "cart_pole": (LongCartPole, {"masspole": [0.05, 1], "length": [0.2, 1], "force_mag": [5, 20]}),
    "acrobot": (bind_env_id("Acrobot-v1"), {"LINK_MASS_1": SCALE, "LINK_MASS_2": SCALE, "LINK_MOI": SCALE}),
    "lander": (bind_env_id("LunarLander-v3"), {"gravity": [5, 12], "motor_scale": SCALE, "wind_power": [0, 20]}),
    "walker": (bind_env_id("BipedalWalker-v3"), {"gravity": [-12, -5], "motors_torque": [40, 120], "wind": [-5, 5]}),
    "hopper": (bind_env_id("Hopper-v5"), HOPPER_CONDITIONS),
    "wearing_hopper": (WearingHopper, {"mass_scale": SCALE, "damping_scale": SCALE}),
    "humanoid": (bind_env_id("Humanoid-v5"), {"mass": [30, 60], "torso.mass_scale": SCALE, "gear_scale": SCALE}),
    "maze": (bind_env_id("PointMaze_UMaze-v3"), {"mass_scale": SCALE, "gear_scale": SCALE}),
    "fetch": (bind_env_id("FetchReach-v4"), MUJOCO_CONDITIONS),
    "motor": (make_motor, {"r_a": [0.01, 0.03], "j_load": [1e-4, 0.1], "load_b": [0.0, 0.2]}),
}


@pytest.fixture(autouse=True)
def _patch_fetch(monkeypatch):
    """gymnasium-robotics 1.4.2 can't construct Fetch on MuJoCo 4.2, because assertions in these functions fail."""

    def set_joint_qpos(model, data, name, value):
        data.joint(name).qpos = value

    monkeypatch.setattr(mujoco_utils, "set_joint_qpos", set_joint_qpos)
    monkeypatch.setattr(mujoco_utils, "get_joint_qpos", lambda model, data, name: data.joint(name).qpos.copy())
    monkeypatch.setattr(mujoco_utils, "get_joint_qvel", lambda model, data, name: data.joint(name).qvel.copy())


def run_episodes(env, seeds, step_count=12):
    """Return the observations, rewards and flags of one episode for each seed."""
    env.action_space.seed(0)
    results = []
    for seed in seeds:
        results.append(env.reset(seed=seed)[0])
        for _ in range(step_count):
            results.append(env.step(env.action_space.sample())[:4])
            if results[-1][2]:
                break
    return results


@pytest.mark.parametrize("case", CASES)
def test_the_nominal_condition_leaves_an_env_bit_identical(case):
    make_env, candidates = CASES[case]
    rng = np.random.default_rng(list(CASES).index(case))
    names = rng.choice(list(candidates), rng.integers(2, len(candidates) + 1), replace=False).tolist()
    reference = make_env()
    env = VaryCondition(make_env(), {name: candidates[name] for name in names}, "constant", check=True)
    seeds = [3, None, None, 4]
    assert data_equivalence(run_episodes(env, seeds), run_episodes(reference, seeds), exact=True)

    env.set_schedule({"kind": "constant", "eta": {name: rng.uniform(*candidates[name]) for name in names}})
    step_count = 0 if case == "walker" else 3  # its solver remembers the contacts of earlier episodes
    varied = run_episodes(env, [5], step_count)
    assert not data_equivalence(varied, run_episodes(reference, [5], step_count), exact=True)

    env.set_schedule("constant")
    assert data_equivalence(run_episodes(env, seeds), run_episodes(reference, seeds), exact=True)
