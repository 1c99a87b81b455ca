"""``VaryCondition`` against closed forms and recompiled models, and its schedules and errors."""

from copy import deepcopy

import gymnasium
import mujoco
import numpy as np
import pytest
import yaml
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.utils.env_checker import check_env
from scipy.linalg import expm
from stable_baselines3.common import env_checker
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_sca import Task
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.wrappers import VaryCondition

CASES = {
    "Pendulum-v1": {"m": [0.4, 2.5], "l": [0.5, 2]},
    "CartPole-v1": {"masspole": [0.05, 1], "length": [0.2, 1]},
    "MountainCarContinuous-v0": {"power": [1e-3, 3e-3]},
    "Hopper-v5": {
        "mass_scale": [0.5, 2],
        "foot.inertia_scale": [0.5, 2],
        "damping": [0.5, 2],
        "friction_scale": [0.3, 2],
        "gravity": [5, 12],
        "gear_scale": [0.5, 2],
    },
    "Cont-SC-PermExDc-v0": {"r_a": [0.01, 0.03], "j_load": [1e-4, 0.1], "load_b": [0.0, 0.2]},
}


def make_varied_env(env_id, conditions=None, **options):
    return make_env(Task.parse({"env": env_id, "conditions": conditions or CASES[env_id]}), check=True, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("env_id", CASES)
def test_checkers_pass(env_id):
    check_env(make_varied_env(env_id), skip_render_check=True, skip_close_check=True)
    env_checker.check_env(make_varied_env(env_id))


@pytest.mark.slow
def test_set_condition_works_in_a_subprocess():
    for env_id in ("Hopper-v5", "Cont-SC-PermExDc-v0"):
        task = Task.parse({"env": env_id, "conditions": CASES[env_id]})
        envs = SubprocVecEnv([lambda task=task: make_env(task)])
        name = next(iter(CASES[env_id]))
        envs.reset()
        envs.env_method("set_condition", {name: 0.7})
        assert envs.step(np.zeros((1, *envs.action_space.shape)))[3][0]["eta"][name] == 0.7
        envs.close()


def test_cart_pole_matches_its_lagrangian():
    env = make_varied_env("CartPole-v1")
    mass = 0.6
    half_length = 0.9
    _, _, angle, rate = env.reset(seed=0, options={"eta": {"masspole": mass, "length": half_length}})[0]
    before = env.unwrapped.state.copy()
    coupling = mass * half_length * np.cos(angle)
    forces = [10 + mass * half_length * rate**2 * np.sin(angle), mass * 9.8 * half_length * np.sin(angle)]
    expected = np.linalg.solve([[1 + mass, coupling], [coupling, 4 / 3 * mass * half_length**2]], forces)
    env.step(1)
    np.testing.assert_allclose((env.unwrapped.state - before)[[1, 3]] / 0.02, expected, rtol=1e-5)


def test_mujoco_edits_match_a_model_compiled_with_them(tmp_path):
    eta = {"mass_scale": 1.7, "damping_scale": 0.4, "friction_scale": 0.5, "gravity": 6.0, "gear_scale": 1.3}
    env = make_varied_env("Hopper-v5", {name: [0.3, 12] for name in eta})
    spec = mujoco.MjSpec.from_file(env.unwrapped.fullpath)
    spec.option.gravity = [0, 0, -6]
    for geom in spec.geoms:
        geom.density *= 1.7
        geom.friction = 0.5 * geom.friction
    for joint in spec.joints:
        joint.damping = 0.4 * joint.damping
    for actuator in spec.actuators:
        actuator.gear = 1.3 * actuator.gear
    spec.compile()
    (tmp_path / "hopper.xml").write_text(spec.to_xml())
    rebuilt = gymnasium.make("Hopper-v5", xml_file=str(tmp_path / "hopper.xml"))
    env.reset(seed=0, options={"eta": eta})
    rebuilt.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-0.3, 0.3, (30, 3)):
        np.testing.assert_allclose(env.step(action)[0], rebuilt.step(action)[0], atol=1e-3)
    assert env.unwrapped.data.ncon > 0


def test_a_mujoco_change_preserves_qpos():
    env = make_varied_env("Hopper-v5", {"torso.mass": [2, 8], "inertia_scale": [0.5, 2]})
    env.reset(seed=0)
    before = env.unwrapped.data.qpos.copy()
    inertia = gymnasium.make("Hopper-v5").unwrapped.model.body("torso").inertia.copy()
    env.set_condition({"torso.mass": 2 * env.space.nominal[0], "inertia_scale": 1.5})
    np.testing.assert_array_equal(env.unwrapped.data.qpos, before)
    np.testing.assert_allclose(env.unwrapped.model.body("torso").inertia, 3 * inertia)


def test_electric_motor_matches_the_closed_form():
    env = make_varied_env(
        "Cont-SC-PermExDc-v0", {"r_a": [0.01, 0.05], "j_load": [1e-4, 0.1], "load_b": [0, 5]}, nominal={"load_a": 0}
    )
    env.reset(seed=0, options={"eta": {"r_a": 0.03, "j_load": 0.05, "load_b": 4.0}})
    for _ in range(200):
        observation = env.step(np.array([0.05]))[0]
    system = np.array([[-4 / 0.075, 0.165 / 0.075, 0], [-0.165 / 19e-6, -0.03 / 19e-6, 3 / 19e-6], [0, 0, 0]])
    np.testing.assert_allclose((observation[:5] * env.unwrapped.limits)[[0, 2]], expm(0.02 * system)[:2, 2], rtol=0.02)


@pytest.mark.parametrize("masses", [np.float32([[1, 2]]), [[1, 2]], (1, 2)])
def test_an_array_element_changes_in_one_env_only(masses):
    env = gymnasium.make("Pendulum-v1")
    env.unwrapped.masses = masses
    name = "masses[0, 1]" if np.ndim(masses) == 2 else "masses[1]"
    env = VaryCondition(env, {name: [1, 3]}, check=False)
    env.reset(options={"eta": {name: 2.5}})
    assert type(env.unwrapped.masses) is type(masses)
    assert np.ravel(env.unwrapped.masses).tolist() == [1, 2.5]
    assert np.ravel(masses).tolist() == [1, 2]
    env.reset(options={"eta": {}})
    assert np.ravel(env.unwrapped.masses).tolist() == [1, 2]


def test_a_setter_and_a_function_schedule():
    def set_weight(env, eta):
        env.m = eta["weight"] / 10

    env = VaryCondition(
        gymnasium.make("Pendulum-v1"),
        {"weight": [5, 20]},
        lambda k, rng: {"weight": 10 + k},
        set_weight,
        {"weight": 10},
    )
    env.reset()
    assert [(env.step([0.0])[4]["eta"]["weight"], env.unwrapped.m) for _ in range(2)] == [(10, 1.0), (11, 1.1)]


@pytest.mark.parametrize(("survives", "expected"), [(True, 2.0), (False, 1.0)])
def test_survives_reset_continues_the_schedule(survives, expected):
    env = make_varied_env(
        "Pendulum-v1", schedule={"kind": "abrupt", "at": 2, "before": {}, "after": {"m": 2}, "survives_reset": survives}
    )
    env.reset(seed=0)
    env.step([0.0])
    env.step([0.0])
    assert deepcopy(env).reset()[1]["eta"]["m"] == expected
    assert env.reset(seed=0)[1]["eta"]["m"] == 1.0


@pytest.mark.parametrize(
    ("env_id", "name", "message"),
    [
        ("Pendulum-v1", "mass", "Pendulum-v1 has no parameter 'mass'.*It has:.* g, m, l"),
        ("Pendulum-v1", "screen_dim", "changes nothing"),
        ("CartPole-v1", "total_mass", "changes nothing"),
        pytest.param("Cont-CC-PermExDc-v0", "j_rotor", "changes nothing", marks=pytest.mark.slow),
        ("Nope-v0", "m", "can't be made"),
    ],
)
def test_invalid_parameters_are_rejected(env_id, name, message):
    with pytest.raises(ValueError, match=message):
        make_varied_env(env_id, {name: [0.5, 2]})


def test_the_condition_is_reapplied_after_reset_overwrites_it():
    class ResettingPendulum(PendulumEnv):
        def reset(self, **kwargs):
            self.m = 1.0
            return super().reset(**kwargs)

    env = VaryCondition(ResettingPendulum(), {"m": [0.5, 2]}, {"kind": "constant", "eta": {"m": 1.5}})
    env.reset()
    assert env.unwrapped.m == 1.5


def test_a_deep_copy_of_a_mujoco_env_keeps_its_condition():
    env = make_varied_env("Hopper-v5", schedule={"kind": "constant", "eta": {"mass_scale": 1.7}})
    env.reset(seed=0)
    copy = deepcopy(env)
    copy.reset(seed=0)
    default_masses = gymnasium.make("Hopper-v5").unwrapped.model.body_mass
    np.testing.assert_allclose(copy.unwrapped.model.body_mass, 1.7 * default_masses)


@pytest.mark.slow
def test_electric_motor_episodes_are_reproducible_and_time_limited():
    def run_second_episode():
        env = make_varied_env("Cont-SC-PermExDc-v0")
        env.reset(seed=3)
        env.reset()
        return [env.step(np.zeros(1)) for _ in range(1000)]

    episode = run_second_episode()
    expected = run_second_episode()
    np.testing.assert_array_equal([step[0] for step in episode], [step[0] for step in expected])
    assert [step[3] for step in episode[-2:]] == [False, True]


def test_yaml_strings_are_parsed_without_mutating_the_arguments():
    arguments = yaml.safe_load("{conditions: {power: [5e-4, 3e-3]}, schedule: {kind: jumps, every: 1e2}}")
    shared = deepcopy(arguments)
    for _ in range(2):
        env = VaryCondition(gymnasium.make("MountainCarContinuous-v0"), **shared)
    assert shared == arguments
    assert (env.space.conditions[0].low, env.space.conditions[0].high) == (0.0005, 0.003)
