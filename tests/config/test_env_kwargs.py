"""Files, modules and infinite bounds in env_kwargs, from the task file to the critic file."""

import json
import math
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import pytest
import safetensors.numpy
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv
from gymnasium.envs.registration import EnvSpec, load_env_creator

from sb3_sca import load_critic, save_critic
from sb3_sca.config.env_kwargs import resolve_paths
from sb3_sca.config.tasks import load_task
from sb3_sca.critic import storage
from sb3_sca.models.matching import require_same_problem
from sb3_sca.offline.cache import build_model, compute_task_identity
from sb3_sca.utils.onnx_model import OnnxModel
from sb3_sca.wrappers import IdentifyCondition, VaryCondition

MARKER = "env_marker_module"
ROBOT_XML = Path(gymnasium.__file__).parent / "envs/mujoco/assets/inverted_pendulum.xml"
ROBOT_TASK = "env: InvertedPendulum-v5\nconditions: {mass_scale: [0.5, 2]}\nenv_kwargs: {xml_file: %s}"


@pytest.fixture
def project(tmp_path):
    """A directory with a task file, whose model includes another XML file."""
    (tmp_path / "project/assets").mkdir(parents=True)
    (tmp_path / "project/assets/robot.xml").write_text('<mujoco><include file="body.xml"/></mujoco>')
    shutil.copy(ROBOT_XML, tmp_path / "project/assets/body.xml")
    (tmp_path / "project/task.yml").write_text(ROBOT_TASK % "./assets/robot.xml")
    return tmp_path / "project"


@pytest.mark.parametrize("spelling", ["./assets/robot.xml", "assets/robot.xml", "../project/assets/robot.xml"])
def test_a_path_resolves_against_the_task_file(project, spelling):
    (project / "task.yml").write_text(ROBOT_TASK % spelling)
    assert load_task(project / "task.yml").env_kwargs == {"xml_file": str(project / "assets/robot.xml")}


def test_the_name_of_a_gymnasium_asset_is_kept(project):
    (project / "task.yml").write_text(ROBOT_TASK % ROBOT_XML.name)
    assert load_task(project / "task.yml").env_kwargs == {"xml_file": ROBOT_XML.name}


@pytest.mark.slow
def test_an_edit_of_an_included_file_changes_the_cache_key(project):
    task = load_task(project / "task.yml")
    before = compute_task_identity(task)
    assert compute_task_identity(task) == before
    (project / "assets/body.xml").write_text(ROBOT_XML.read_text() + "<!-- edited -->")
    assert compute_task_identity(task) != before


@pytest.mark.slow
def test_a_critic_loads_after_it_moves_with_its_files(project, pendulum, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    task = load_task("task.yml").replace(env_kwargs={"xml_file": "./assets/robot.xml"})
    save_critic(replace(pendulum, model=build_model(task)), "runs/robot.sca")
    monkeypatch.chdir(tmp_path)
    assert load_critic("project/runs/robot.sca").model.task.env_kwargs["xml_file"] == str(project / "assets/robot.xml")
    moved = project.rename(tmp_path / "moved")
    shutil.copy(ROBOT_XML.with_name("hopper.xml"), moved / "runs/robot.xml")  # same name, other content
    fitted = load_critic("moved/runs/robot.sca").model.task
    assert fitted.env_kwargs["xml_file"] == str(moved / "assets/robot.xml")
    shutil.copytree(moved, tmp_path / "copy")
    require_same_problem(fitted, build_model("copy/task.yml").task)
    shutil.rmtree(moved / "assets")
    (moved / "runs/robot.xml").unlink()
    with pytest.raises(ValueError, match=r"robot\.sca can't be loaded.*robot\.xml does not exist"):
        load_critic("moved/runs/robot.sca")


class PathPendulum(InvertedPendulumEnv):
    """Opens its model relative to the working directory, as custom envs do. Gymnasium's own envs need ``./``."""

    def __init__(self, model_path):
        super().__init__(str(Path(model_path).absolute()))


@pytest.mark.slow
def test_a_critic_of_a_robot_with_a_mesh_loads_from_another_directory(project, pendulum, tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Path-v0", EnvSpec("Path-v0", PathPendulum, max_episode_steps=200))
    (project / "assets/meshes").mkdir()
    (project / "assets/meshes/rock.obj").write_text(
        "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 2 3 4\nf 3 1 4"
    )
    assets = '<compiler meshdir="meshes"/><asset><mesh file="rock.obj"/></asset>'
    (project / "assets/robot.xml").write_text(f'<mujoco>{assets}<include file="body.xml"/></mujoco>')
    monkeypatch.chdir(project)
    task = {"env": "Path-v0", "env_kwargs": {"model_path": "assets/robot.xml"}, "conditions": {"mass_scale": [0.5, 2]}}
    save_critic(replace(pendulum, model=build_model(task)), tmp_path / "robot.sca")
    monkeypatch.chdir(tmp_path)
    assert load_critic("robot.sca").model.source.env.unwrapped.model.nmesh == 1


def test_the_working_directory_does_not_shadow_a_gymnasium_asset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hopper.xml").touch()
    assert resolve_paths({"xml_file": "hopper.xml"}) == {"xml_file": "hopper.xml"}


@pytest.mark.slow
def test_an_env_matches_its_critic_under_any_path_to_the_same_file(project, monkeypatch):
    model = build_model(project / "task.yml")
    monkeypatch.chdir(project)

    def wrap_env(xml_file):
        env = VaryCondition(gymnasium.make("InvertedPendulum-v5", xml_file=xml_file), {"mass_scale": [0.5, 2]})
        return IdentifyCondition(env, task=model)

    wrap_env("./assets/robot.xml")
    Path("heavy.xml").write_text(ROBOT_XML.read_text().replace('gear="100"', 'gear="50"'))
    with pytest.raises(ValueError, match="xml_file"):
        wrap_env("./heavy.xml")


class PluginPendulum(PendulumEnv):
    """Resolves entry points from its arguments, and holds a module, as third-party envs do."""

    def __init__(self, plugins=(), **kwargs):
        super().__init__()
        self.library = np
        for entry_point in plugins:
            load_env_creator(entry_point if ":" in entry_point else ":".join(entry_point.rsplit(".", 1)))


@pytest.fixture
def write_critic(pendulum, tmp_path, monkeypatch):
    """Return a function that writes the pendulum's critic with other task settings and a valid checksum."""
    monkeypatch.setitem(gymnasium.registry, "Plugin-v0", EnvSpec("Plugin-v0", PluginPendulum, max_episode_steps=200))
    (tmp_path / MARKER).mkdir()
    (tmp_path / MARKER / "__init__.py").write_text("value = 0")
    monkeypatch.syspath_prepend(tmp_path)

    def write_file(**settings):
        content = storage.to_bytes(pendulum)
        description = storage._read_description(content, "critic")
        description["task"] |= {"env": "Plugin-v0"} | settings
        edited = safetensors.numpy.save(safetensors.numpy.load(content), {"sb3-sca": json.dumps(description)})
        (tmp_path / "received.sca").write_bytes(storage._add_checksum(edited))
        return tmp_path / "received.sca"

    yield write_file
    sys.modules.pop(MARKER, None)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": f"{MARKER}:Pendulum-v1"},
        {"env": "GymV26Environment-v0", "env_kwargs": {"env_id": f"{MARKER}:Pendulum-v1"}},
        {"env_kwargs": {"plugins": [f"{MARKER}:value"]}},
        {"env_kwargs": {"plugins": [f"{MARKER}.value"]}},
        {"env_kwargs": {"plugins": [f"{MARKER}.child:0"]}},
        {"env_kwargs": {"plugins": {f"{MARKER}:value": 1}}},
    ],
)
def test_a_critic_file_imports_no_module(write_critic, settings):
    with pytest.raises(ValueError, match=f"{MARKER}.*names a module"):
        load_critic(write_critic(**settings))
    assert MARKER not in sys.modules


def test_a_plant_name_is_not_used_as_an_env_id(write_critic):
    with pytest.raises(ValueError, match="can't be loaded"):
        load_critic(write_critic(env=None, plant=f"{MARKER}:Pendulum-v1"))
    assert MARKER not in sys.modules


def test_other_strings_and_imported_modules_are_allowed(write_critic):
    env_kwargs = {"plugins": ["math:pi"], "device": "cuda:0", "time": "12:30", "path": r"C:\a.xml", "name": "a.b"}
    assert load_critic(write_critic(env_kwargs=env_kwargs)).model.task.env_kwargs == env_kwargs


def test_a_parameter_may_not_belong_to_a_module(write_critic, pendulum):
    with pytest.raises(ValueError, match="belongs to the module numpy"):
        load_critic(write_critic(parameters=pendulum.model.task.parameters | {"library.euler_gamma": 1.0}))
    assert np.euler_gamma == pytest.approx(0.5772, abs=1e-4)


def test_a_graph_may_not_read_another_file(pendulum, tmp_path):
    graph = onnx.load_model_from_string(pendulum.network.graph)
    graph.doc_string = "location"
    save_critic(replace(pendulum, network=OnnxModel(graph.SerializeToString())), tmp_path / "internal.sca")
    load_critic(tmp_path / "internal.sca")
    graph.graph.initializer[0].external_data.add(key="location", value="weights.bin")
    save_critic(replace(pendulum, network=OnnxModel(graph.SerializeToString())), tmp_path / "external.sca")
    with pytest.raises(ValueError, match="external data"):
        load_critic(tmp_path / "external.sca")


def test_an_infinite_bound_survives_a_critic_file(write_critic, tmp_path):
    critic = load_critic(write_critic())
    critic.model.task = critic.model.task.replace(env_kwargs={"bounds": (np.float32(0.5), math.inf, -math.inf)})
    save_critic(critic, tmp_path / "bounded.sca")
    assert load_critic(tmp_path / "bounded.sca").model.task.env_kwargs == {"bounds": [0.5, math.inf, -math.inf]}
