"""A MuJoCo condition equals the same change compiled from XML, and composes with the env's edits of its model."""

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco import MujocoEnv
from gymnasium.utils import EzPickle

from sb3_sca.wrappers import VaryCondition

XML = """
<mujoco>
  <option gravity="0 0 -{gravity}" integrator="implicitfast"/>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 1" friction="{friction} {friction} {friction}"/>
    <body name="sled" pos="0 0 0.099">
      <joint name="x" type="slide" axis="1 0 0" damping="{damping} {damping} 0"/>
      <joint name="z" type="slide"/>
      <geom name="sled" size="0.1" mass="{mass}" friction="{friction} {friction} {friction}"/>
      <site name="imu"/>
      <body pos="0 0 0.5">
        <joint name="arm" axis="0 1 0"/>
        <geom size="0.1" pos="0.2 0 0" mass="{mass}" contype="0" conaffinity="0"/>
      </body>
    </body>
  </worldbody>
  <contact>
    <pair geom1="floor" geom2="sled" friction="{friction} {friction} {friction} {friction} {friction}"/>
  </contact>
  <tendon><fixed damping="{damping} {damping} 0"><joint joint="arm" coef="0.5"/></fixed></tendon>
  <actuator>
    <motor joint="x" gear="20" damping="{actuator_damping}" ctrlrange="-1 1"/>
    {actuator}
  </actuator>
  <sensor><accelerometer site="imu"/><force site="imu"/></sensor>
</mujoco>
"""
DEFAULTS = {"gravity": 9.81, "friction": 0.4, "damping": 0.6, "mass": 1.0, "actuator": ""}
SCALE = [0.25, 4]


class Sled(MujocoEnv, EzPickle):
    def __init__(self, xml_path):
        EzPickle.__init__(self, xml_path)
        super().__init__(xml_path, 5, None)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self._get_obs().shape, np.float64)

    def _get_obs(self):
        return np.concatenate([self.data.qpos, self.data.qvel, self.data.sensordata])

    def reset_model(self):
        self.set_state(self.init_qpos, self.init_qvel + 0.3)
        return self._get_obs()

    def step(self, action):
        self.do_simulation(action, self.frame_skip)
        return self._get_obs(), 0.0, False, False, {}


@pytest.fixture
def make_sled(tmp_path):
    def make(env_class=Sled, **changes):
        values = DEFAULTS | changes
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.xml"
        path.write_text(XML.format(**values, actuator_damping=values["damping"] / 400))
        return env_class(str(path))

    return make


def hold_condition(env, eta, check=True):
    return VaryCondition(env, dict.fromkeys(eta, SCALE), {"kind": "constant", "eta": eta}, check=check)


def run_episode(env, seed=0):
    actions = np.random.default_rng(0).uniform(0.2, 1, (20, *env.action_space.shape))
    return np.array([env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions)])


@pytest.mark.parametrize(
    ("eta", "changes"),
    [
        ({"friction_scale": 0.5}, {"friction": 0.2}),
        ({"friction": 0.9}, {"friction": 0.9}),
        ({"damping_scale": 3}, {"damping": 1.8}),
        ({"damping": 3.6}, {"damping": 1.8}),  # joint x has its own damping and as much from its motor
        ({"mass_scale": 2, "gravity": 3}, {"mass": 2, "gravity": 3}),
    ],
)
def test_a_condition_matches_the_compiled_change(make_sled, eta, changes):
    actual = run_episode(hold_condition(make_sled(), eta))
    np.testing.assert_allclose(actual, run_episode(make_sled(**changes)), atol=1e-8)


@pytest.mark.parametrize(
    "template",
    [
        '<position name="a" joint="arm" kp="{8}" kv="{1}" forcerange="-{4} {4}"/>',
        '<velocity name="a" joint="arm" kv="{2}"/>',
        '<intvelocity name="a" joint="arm" kp="{8}" actrange="-1 1"/>',
        '<damper name="a" joint="arm" kv="{2}" ctrlrange="0 1"/>',
        '<pid name="a" joint="arm" kp="{8}" kv="{1}" ki="{4}"/>',
        '<muscle name="a" joint="arm" force="{4}" lengthrange="-1 1"/>',
        '<adhesion name="a" body="sled" gain="{8}" ctrlrange="0 1"/>',
        '<motor name="a" joint="arm" gear="{2}" forcerange="-0.5 0.5"/>',
    ],
    ids=lambda template: template.split()[0][1:],
)
def test_gear_scale_multiplies_an_actuators_force(make_sled, template):
    env = hold_condition(make_sled(actuator=template.format(*range(9))), {"a.gear_scale": 0.5}, check=False)
    compiled = make_sled(actuator=template.format(*np.arange(9) / 2))
    np.testing.assert_allclose(run_episode(env), run_episode(compiled), atol=1e-8)


@pytest.mark.parametrize(
    ("actuator", "name", "message"),
    [
        ('<velocity joint="arm"/>', "kp_scale", "'kp_scale' changes nothing. It needs a position servo"),
        ('<pid name="a" joint="arm" input="pos ff"/>', "gear_scale", "can't scale the force of actuator 'a'"),
    ],
)
def test_an_actuator_parameter_without_a_model_field_is_rejected(make_sled, actuator, name, message):
    with pytest.raises(ValueError, match=message):
        hold_condition(make_sled(actuator=actuator), {name: 2})


def test_friction_and_damping_apply_to_a_flex(make_sled):
    class FlexSled(Sled):
        def _initialize_simulation(self):
            model = mujoco.MjModel.from_xml_string(
                '<mujoco><worldbody><flexcomp name="rope" type="grid" count="3 1 1" dim="1">'
                '<edge damping="3"/><contact friction="0.5"/></flexcomp></worldbody></mujoco>'
            )
            return model, mujoco.MjData(model)

    env = hold_condition(make_sled(FlexSled), {"friction_scale": 2, "damping_scale": 2}, check=False)
    env.reset()
    assert env.unwrapped.model.flex_friction[0, 0] == 1
    assert env.unwrapped.model.flex_edgedamping[0] == 6


def assign_mass(env):
    env.model.body_mass[1] = env.np_random.uniform(1, 3)


def multiply_mass(env):
    env.model.body_mass[1] *= env.np_random.uniform(0.95, 1.05)


def resample_mass(env):
    env.model.body_mass[1] = env.np_random.uniform(3.9, 4.1)  # close to the scaled value


def rescale_mass(env):
    env.model.body_mass[1] *= env.np_random.choice([0.8, 1.25])


def add_editing(env, edit, phase, is_wrapper):
    """Return ``env`` with an ``edit`` before each call of the method ``phase``, made by a wrapper or by the env."""
    target = gymnasium.Wrapper(env) if is_wrapper else env
    name = "reset_model" if phase == "reset" and not is_wrapper else phase
    method = getattr(target, name)

    def edit_and_call(*args, **kwargs):
        edit(env)
        return method(*args, **kwargs)

    setattr(target, name, edit_and_call)
    env.np_random = np.random.default_rng(0)
    return target


@pytest.mark.filterwarnings("error:.*VaryCondition")
@pytest.mark.parametrize("is_wrapper", [False, True])
@pytest.mark.parametrize("phase", ["reset", "step"])
@pytest.mark.parametrize("edit", [assign_mass, multiply_mass, resample_mass, rescale_mass])
def test_a_scale_multiplies_the_envs_own_edit_exactly_once(make_sled, edit, phase, is_wrapper):
    reference = add_editing(make_sled(), edit, phase, is_wrapper)
    env = hold_condition(add_editing(make_sled(), edit, phase, is_wrapper), {"mass_scale": 4}, check=not is_wrapper)
    for _ in range(4):
        run_episode(reference, seed=None)
        run_episode(env, seed=None)
        np.testing.assert_allclose(env.unwrapped.model.body_mass, 4 * reference.unwrapped.model.body_mass)


@pytest.mark.parametrize("phase", ["reset", "step"])
def test_the_scaled_edit_governs_the_first_observation_and_every_step(make_sled, phase):
    def assign_friction_and_gravity(env):
        env.model.pair_friction[:] = 0.4
        env.model.opt.gravity[2] = -7

    env = add_editing(make_sled(), assign_friction_and_gravity, phase, is_wrapper=False)
    env = hold_condition(env, {"friction_scale": 2, "gravity": 3})
    expected = run_episode(make_sled(friction=0.8, gravity=3))
    for _ in range(2):
        np.testing.assert_allclose(run_episode(env), expected, atol=1e-8)


def test_a_late_first_edit_of_a_scaled_field_warns(make_sled):
    env = hold_condition(make_sled(), {"mass_scale": 4})
    run_episode(env)
    add_editing(env.unwrapped, rescale_mass, "step", is_wrapper=False)
    with pytest.warns(UserWarning, match="body_mass was edited while VaryCondition had scaled it") as caught:
        run_episode(env)
    assert len(caught) == 1  # later edits read the unscaled model


def test_an_edit_from_outside_the_wrapper_warns(make_sled):
    env = hold_condition(make_sled(), {"mass_scale": 4})
    run_episode(env)
    multiply_mass(env.unwrapped)
    with pytest.warns(UserWarning, match="body_mass was edited"):
        run_episode(env)


def test_a_negative_gravity_range_is_rejected(make_sled):
    with pytest.raises(ValueError, match=r"magnitude in MuJoCo. Give \[5, 12\]"):
        VaryCondition(make_sled(), {"gravity": [-12, -5]})


def test_an_edit_of_another_quantity_is_kept(make_sled):
    reference = add_editing(make_sled(gravity=3), assign_mass, "reset", is_wrapper=True)
    env = hold_condition(add_editing(make_sled(), assign_mass, "reset", is_wrapper=True), {"gravity": 3})
    np.testing.assert_allclose(run_episode(env), run_episode(reference), atol=1e-8)


def test_an_absolute_condition_at_its_default_reports_the_envs_edit(make_sled):
    env = hold_condition(add_editing(make_sled(), assign_mass, "reset", is_wrapper=False), {"sled.mass": 1.0})
    assert env.reset(seed=0)[1]["eta"]["sled.mass"] == env.unwrapped.model.body_mass[1] != 1


def test_a_mass_change_keeps_a_weld_pose_that_the_env_has_set():
    class WeldedSled(Sled):
        def _initialize_simulation(self):
            model = mujoco.MjModel.from_xml_string(
                '<mujoco><worldbody><body name="a" pos="0 0 1"><freejoint/><geom size="0.1"/></body></worldbody>'
                '<equality><weld body1="a"/></equality></mujoco>'
            )
            model.eq_data[0, 3:6] = 0, 0, -2
            return model, mujoco.MjData(model)

    env = hold_condition(WeldedSled(__file__), {"mass_scale": 2}, check=False)
    for _ in range(3):
        height = run_episode(env)[-1, 2]
    assert height == pytest.approx(2, abs=0.05)
