"""Each MuJoCo name equals the same change compiled from XML, on a robot that is built like those of Menagerie."""

import re
from copy import deepcopy
from string import Template

import gymnasium
import mujoco
import numpy as np
import pytest

from sb3_sca import Task
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.adapters.mujoco_quantities import QUANTITIES
from sb3_sca.models.gym.dynamics import SimulatorDynamics
from sb3_sca.models.gym.mujoco_batch import MujocoBatch
from sb3_sca.wrappers import VaryCondition

SCENE = """
<mujoco>
  <include file="robot.xml"/>
  <option integrator="implicitfast" viscosity="$viscosity" density="$density" wind="$wind_x $wind_y $wind_z"/>
  <worldbody><geom name="floor" type="plane" size="5 5 1" friction="$floor_friction"/></worldbody>
  <keyframe><key name="home" qpos="0 0 0.3 1 0 0 0 0.1 0.1 0.1" ctrl="0.1 0.1 0"/></keyframe>
</mujoco>
"""
ROBOT = """
<mujoco>
  <compiler angle="radian" meshdir="assets"/>
  <default>
    <default class="robot">
      <geom friction="$friction"/>
      <joint axis="0 1 0" damping="0.1" armature="$armature" frictionloss="$frictionloss" stiffness="$stiffness"/>
      <position kp="$kp" kv="$kv" forcerange="-$limit $limit" ctrlrange="-1 1"/>
      <default class="leg"><geom type="capsule" size="0.02" fromto="0 0 0 0 0 -0.28" mass="0.3"/></default>
    </default>
  </default>
  <asset><mesh name="trunk" file="trunk.obj"/></asset>
  <worldbody>
    <body name="trunk" pos="0 0 0.29" childclass="robot">
      <freejoint/>
      <inertial pos="$com_x $com_y $com_z" mass="$trunk_mass" diaginertia="0.03 0.04 0.05"/>
      <geom type="mesh" mesh="trunk" fluidshape="ellipsoid"/>
      <geom name="belly" size="$belly_size" pos="0 0 -0.25"/>
      <body name="front" pos="0.2 0 0">
        <joint name="hip" armature="$hip_armature" frictionloss="$hip_frictionloss" stiffness="$hip_stiffness"/>
        <geom name="shin" class="leg" friction="$shin_friction"/>
      </body>
      <body name="left" pos="-0.2 0.1 0"><joint name="left" actuatorfrcrange="-$left $left"/><geom class="leg"/></body>
      <body name="right" pos="-0.2 -0.1 0"><joint name="right"/><geom class="leg"/></body>
    </body>
  </worldbody>
  <contact><pair name="skid" geom1="floor" geom2="belly" friction="$skid $skid"/></contact>
  <tendon>
    <fixed name="cable" stiffness="$cable_stiffness" frictionloss="$cable_frictionloss" armature="$cable_armature">
      <joint joint="right" coef="1"/>
    </fixed>
  </tendon>
  <actuator>
    <position name="hip" class="robot" joint="hip" kp="$hip_kp" kv="$hip_kv" forcerange="-$hip_limit $hip_limit"/>
    <position name="knee" class="robot" joint="right"/>
    <velocity name="wheel" joint="left" kv="$wheel_kv" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
"""
MESH = "v -.2 -.1 0\nv .2 -.1 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 2 3 4\nf 3 1 4\n"
GROUPS = {  # the XML values that each whole-model name scales
    "kp": {"kp": 10, "hip_kp": 20},
    "kv": {"kv": 0.5, "hip_kv": 0.8, "wheel_kv": 2},
    "force_limit": {"limit": 3, "hip_limit": 5, "left": 0.5},
    "armature": {"armature": 0.01, "hip_armature": 0.02, "cable_armature": 0.005},
    "frictionloss": {"frictionloss": 0.1, "hip_frictionloss": 0.2, "cable_frictionloss": 0.05},
    "stiffness": {"stiffness": 1, "hip_stiffness": 2, "cable_stiffness": 4},
    "friction": {"friction": 0.3, "floor_friction": 0.25, "shin_friction": 0.2, "skid": 0.5},
    "viscosity": {"viscosity": 0.01},
    "density": {"density": 10},
}
DEFAULTS = {name: value for group in GROUPS.values() for name, value in group.items()}
DEFAULTS |= {"wind_x": 0, "wind_y": 0, "wind_z": 1, "com_x": 0, "com_y": 0, "com_z": 0}
DEFAULTS |= {"trunk_mass": 3, "belly_size": 0.045}
SINGLE_VALUES = {  # the XML value that each name sets
    "hip.kp": "hip_kp",
    "hip.kv": "hip_kv",
    "wheel.kv": "wheel_kv",
    "hip.force_limit": "hip_limit",
    "wheel.force_limit": "left",
    "left.force_limit": "left",
    **{f"{part}.{name}": f"{part}_{name}" for part in ("hip", "cable") for name in ("armature", "frictionloss")},
    **{f"{part}.stiffness": f"{part}_stiffness" for part in ("hip", "cable")},
    "floor.friction": "floor_friction",
    "shin.friction": "shin_friction",
    "front.friction": "shin_friction",
    "skid.friction": "skid",
}


def list_cases():
    """Yield (name, its default, its value, the changes to the XML)."""
    groups = GROUPS | {name: {key: DEFAULTS[key]} for name, key in SINGLE_VALUES.items()}
    for name, group in groups.items():
        changes = {key: 1.5 * value for key, value in group.items()}
        yield f"{name}_scale", 1, 1.5, changes
        yield name, max(group.values()), max(changes.values()), changes
    for axis in "xyz":
        yield f"wind_{axis}", DEFAULTS[f"wind_{axis}"], -2, {f"wind_{axis}": -2}
        yield f"trunk.com_{axis}", 0, -0.03, {f"com_{axis}": -0.03}
    yield "model.body_mass[1]", 3, 5, {"trunk_mass": 5}
    yield "model.body_ipos[1, 0]", 0, 0.05, {"com_x": 0.05}
    yield "model.geom_size[2][0]", 0.045, 0.06, {"belly_size": 0.06}
    yield "model.opt.wind[-1]", 1, 3, {"wind_z": 3}


CASES = list(list_cases())


@pytest.fixture
def write_robot(tmp_path):
    def write(**changes):
        """Write the robot's files, and return the arguments with which Ant-v5 runs it."""
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        (directory / "assets").mkdir(parents=True)
        (directory / "assets/trunk.obj").write_text(MESH)
        for name, text in (("scene.xml", SCENE), ("robot.xml", ROBOT)):
            (directory / name).write_text(Template(text).substitute(DEFAULTS | changes))
        options = {"include_cfrc_ext_in_observation": False, "terminate_when_unhealthy": False}
        return {"xml_file": str(directory / "scene.xml"), "main_body": "trunk", "reset_noise_scale": 0.02} | options

    return write


def hold_condition(env_kwargs, eta, check=False):
    conditions = {name: [value - 0.01, value] for name, value in eta.items()}
    env = gymnasium.make("Ant-v5", **env_kwargs)
    return VaryCondition(env, conditions, {"kind": "constant", "eta": eta}, check=check)


def run_episode(env, **options):
    actions = np.random.default_rng(0).uniform(-1, 1, (12, 3))
    return np.array([env.reset(seed=0, options=options)[0], *(env.step(action)[0] for action in actions)])


def test_every_quantity_has_a_case():
    tested_elsewhere = {"gravity", "mass", "inertia", "damping", "gear"}  # in test_mujoco.py and test_vary.py
    assert {name.rpartition(".")[2] for name, *_ in CASES} | tested_elsewhere >= set(QUANTITIES)


@pytest.mark.parametrize(("name", "default", "value", "changes"), CASES, ids=[case[0] for case in CASES])
def test_a_name_matches_the_compiled_change(write_robot, name, default, value, changes):
    env_kwargs = write_robot()
    original = run_episode(gymnasium.make("Ant-v5", **env_kwargs))
    expected = run_episode(gymnasium.make("Ant-v5", **write_robot(**changes)))
    assert np.abs(expected - original).max() > 1e-4
    env = hold_condition(env_kwargs, {name: value})
    assert env.space.nominal == pytest.approx([default])
    np.testing.assert_allclose(run_episode(env), expected, atol=1e-7)
    np.testing.assert_array_equal(run_episode(env, eta={}), original)


@pytest.mark.parametrize(
    ("name", "zeroed", "changed"),
    [
        *((name, list(GROUPS[name]), [name, f"hip_{name}"]) for name in ("armature", "frictionloss", "stiffness")),
        ("cable.stiffness", ["cable_stiffness"], ["cable_stiffness"]),
        ("hip.kv", ["hip_kv"], ["hip_kv"]),
        ("viscosity", ["viscosity", "density"], ["viscosity"]),
    ],
)
def test_a_value_is_set_from_zero_except_on_the_floating_root(write_robot, name, zeroed, changed):
    zeros = dict.fromkeys(zeroed, 0)
    expected = run_episode(gymnasium.make("Ant-v5", **write_robot(**zeros | dict.fromkeys(changed, 0.3))))
    np.testing.assert_allclose(run_episode(hold_condition(write_robot(**zeros), {name: 0.3})), expected, atol=1e-7)


def test_parts_and_elements_keep_their_values_when_the_whole_model_changes(write_robot):
    eta = {"kp_scale": 2, "hip.kp": 5, "stiffness_scale": 3, "model.jnt_stiffness[1]": 7, "trunk.com_x": 0.02}
    changes = {"kp": 20, "hip_kp": 5, "stiffness": 3, "cable_stiffness": 12, "hip_stiffness": 7, "com_x": 0.02}
    env = hold_condition(write_robot(), eta, check=True)
    expected = run_episode(gymnasium.make("Ant-v5", **write_robot(**changes)))
    np.testing.assert_allclose(run_episode(env), expected, atol=1e-7)
    np.testing.assert_allclose(run_episode(deepcopy(env)), expected, atol=1e-7)


def test_the_batch_matches_the_env_for_every_name(write_robot):
    env_kwargs = write_robot()
    rng = np.random.default_rng(0)
    whole_model = [case for case in CASES if "." not in case[0] and not case[0].endswith("_scale")]
    for cases in (
        whole_model,
        [case for case in CASES if re.match(r"hip.*_scale|trunk|model\.(geom|body_m)", case[0])],
    ):
        conditions = {name: sorted([default, value]) for name, default, value, _ in cases}
        task = Task.parse({"env": "Ant-v5", "env_kwargs": env_kwargs, "conditions": conditions})
        env = make_env(task)
        states = run_episode(env)[1:]
        actions = np.float32(rng.uniform(-1, 1, (len(states), 3)))
        theta = rng.uniform(-1, 1, (len(states), len(cases)))
        batch = MujocoBatch(SimulatorDynamics(make_env(task), np.ones(states.shape[1])), 5, None)
        assert batch.covers_conditions
        for index, next_state in enumerate(batch(states, actions, theta).next_states):
            env.reset(options={"eta": env.space.named(env.space.decode(theta[index]))})
            env.unwrapped.set_state(np.append([0, 0], states[index, :8]), states[index, 8:])
            np.testing.assert_allclose(next_state, env.step(actions[index])[0], atol=1e-6)


@pytest.mark.parametrize(
    ("eta", "message"),
    [
        ({"hop.kp": 1}, r"Did you mean 'hip.kp'\? It has: kp, hip.kp, knee.kp, wheel.kp\.$"),
        ({"wheel.kp": 1}, "'wheel.kp' changes nothing. It needs a position servo"),
        ({"model.body_mass[9]": 1}, r"isn't a single element of 'body_mass', which has the shape \(5,\)"),
        ({"model.body_ipos[1]": 1}, r"shape \(5, 3\)"),
        ({"model.body_parentid[1]": 1}, "'body_parentid' isn't an array of floats"),
        ({"model.body_weight[1]": 1}, "'body_weight' isn't an array of floats"),
        ({"trunk.mass": 2, "model.body_mass[1]": 1}, r"Keep either 'model.body_mass\[1\]' or 'trunk.mass'"),
        ({"hip.kp": 2, "hip.kp_scale": 1}, "Keep either 'hip.kp' or 'hip.kp_scale'"),
        ({"model.geom_rgba[0, 0]": 1}, "changes nothing in Ant-v5"),
    ],
)
def test_an_invalid_name_is_rejected(write_robot, monkeypatch, eta, message):
    monkeypatch.setattr("sb3_sca.models.adapters.effect._TRIAL_STEP_COUNTS", (3,))
    with pytest.raises(ValueError, match=message):
        hold_condition(write_robot(), eta, check=True)


def test_a_force_limit_needs_a_limited_actuator():
    with pytest.raises(ValueError, match="It needs an actuator with a forcerange"):
        VaryCondition(gymnasium.make("Hopper-v5"), {"force_limit": [1, 2]})


def test_the_center_of_mass_of_a_simple_body_is_rejected_with_the_remedy(tmp_path):
    (tmp_path / "ball.xml").write_text(
        '<mujoco><worldbody><body name="ball"><freejoint name="root"/><geom size="0.1"/></body></worldbody>'
        '<actuator><motor joint="root" ctrlrange="-1 1"/></actuator></mujoco>'
    )
    with pytest.raises(ValueError, match=r"ball\.com_x.*simple"):
        hold_condition({"xml_file": str(tmp_path / "ball.xml")}, {"ball.com_x": 0.05}, check=True)


def test_an_attribute_of_the_env_has_precedence_over_a_gain_of_the_model(write_robot):
    env = gymnasium.make("Ant-v5", **write_robot())
    env.unwrapped.kp = 3.0
    VaryCondition(env, {"kp": [1, 5]}, check=False).reset(options={"eta": {"kp": 4}})
    assert (env.unwrapped.kp, env.unwrapped.model.actuator("hip").gainprm[0]) == (4, 20)


@pytest.mark.filterwarnings("ignore:.*action space")
@pytest.mark.parametrize(
    ("template", "names"),
    [
        ('<pid joint="hinge" kp="{kp}" kv="{kv}" ki="3"/>', ("kp", "kv")),
        ('<intvelocity joint="hinge" kp="{kp}" kv="{kv}" actrange="-1 1"/>', ("kp", "kv")),
        ('<orientation joint="ball" kp="{kp}" kv="{kv}"/>', ("kp", "kv")),
        ('<general joint="hinge" biastype="affine" gainprm="{kp}" biasprm="0 -{kp} -{kv}"/>', ("kp", "kv")),
        ('<damper joint="hinge" kv="{kv}" ctrlrange="0 1"/>', ("kv",)),
    ],
)
def test_gains_match_the_compiled_actuator_of_each_type(tmp_path, template, names):
    xml = (
        '<mujoco><worldbody><body><joint name="hinge"/><geom size="1"/></body>'
        '<body><joint name="ball" type="ball"/><geom size="1"/></body></worldbody>'
        f'<actuator>{template}<cylinder joint="hinge" area="2" bias="0 -9 -9"/></actuator></mujoco>'
    )
    gains = {"kp": 4, "kv": 2}
    (tmp_path / "servo.xml").write_text(xml.format(**gains))
    for name in names:
        env = hold_condition({"xml_file": str(tmp_path / "servo.xml")}, {name: 7})
        env.reset()
        expected = mujoco.MjModel.from_xml_string(xml.format(**gains | {name: 7}))
        for field in ("actuator_gainprm", "actuator_biasprm"):
            np.testing.assert_allclose(getattr(env.unwrapped.model, field), getattr(expected, field))
