"""A setter that a task names keeps the env's simulator, and a critic file can't use one to import code."""

import sys
from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from sb3_sca import Task, load_critic, save_critic
from sb3_sca.cli.options import import_modules
from sb3_sca.config.setters import SCRIPT_GLOBALS
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.gym.dynamics import SimulatorDynamics
from sb3_sca.models.gym.mujoco_batch import MujocoBatch
from sb3_sca.offline.cache import build_model, compute_task_identity
from sb3_sca.wrappers import IdentifyCondition, VaryCondition

MODULE = "user_physics"
SOURCE = """
def set_weight(env, eta):
    env.m = eta["weight"] / env.g

def set_slope(env, eta):
    env.model.opt.gravity[0] = 9.81 * eta["slope"]

def set_nothing(env):
    pass
"""
SETTINGS = {"setter": f"{MODULE}.set_weight", "conditions": {"weight": [5, 20]}, "parameters": {"weight": 10}}
TASK = {"env": "Pendulum-v1"} | SETTINGS


@pytest.fixture(autouse=True)
def module_path(tmp_path, monkeypatch):
    (tmp_path / f"{MODULE}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / f"{MODULE}.py"
    sys.modules.pop(MODULE, None)
    SCRIPT_GLOBALS.clear()


def test_a_wrapper_with_a_named_setter_is_identified_on_its_simulator():
    env = VaryCondition(gymnasium.make("Pendulum-v1"), {"weight": [5, 20]}, "constant", TASK["setter"], {"weight": 10})
    env = IdentifyCondition(env)
    env.reset(seed=0, options={"eta": {"weight": 17}})
    for _ in range(8):
        *_, info = env.step(np.float32([1]))
    assert env.unwrapped.m == 1.7
    assert info["eta_hat"]["weight"] == pytest.approx(17, rel=0.01)


def test_a_mujoco_env_keeps_its_batched_simulator():
    settings = {"setter": f"{MODULE}:set_slope", "conditions": {"slope": [-0.5, 0.5]}, "parameters": {"slope": 0}}
    task = Task.parse({"env": "InvertedPendulum-v5"} | settings)
    reference = gymnasium.make("InvertedPendulum-v5")
    reference.unwrapped.model.opt.gravity[0] = 9.81 * 0.5
    states = reference.reset(seed=0)[0][None]
    expected = reference.step([0.0])[0][None]
    simulator = SimulatorDynamics(make_env(task), np.ones(4))
    batch = MujocoBatch(simulator, 2, None)
    assert batch.covers_conditions
    for step in (simulator, batch):
        np.testing.assert_allclose(step(states, np.zeros((1, 1)), np.ones((1, 1))).next_states, expected, atol=1e-9)


def test_a_critic_file_needs_its_setter_to_be_imported(pendulum, module_path, tmp_path):
    model = build_model(TASK)
    assert model.metadata.source == "simulator"
    save_critic(replace(pendulum, model=model), tmp_path / "weight.sca")
    del sys.modules[MODULE]
    with pytest.raises(ValueError, match=f"--import {MODULE}"):
        load_critic(tmp_path / "weight.sca")
    assert MODULE not in sys.modules
    import_modules([str(module_path)])
    assert load_critic(tmp_path / "weight.sca").model.task.setter == TASK["setter"]
    module_path.write_text(SOURCE.replace("/ env.g", "/ 2"))
    import_modules([str(module_path)])
    with pytest.raises(ValueError, match="fitted for other equations"):
        load_critic(tmp_path / "weight.sca")


@pytest.mark.slow
def test_an_edit_of_the_setter_changes_the_cache_key(module_path):
    import_modules([str(module_path)])
    before = compute_task_identity(Task.parse(TASK))
    module_path.write_text(SOURCE.replace("/ env.g", "/ env.g / 1"))  # the transitions are the same
    import_modules([str(module_path)])
    assert compute_task_identity(Task.parse(TASK)) != before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"setter": "set_weight"}, "setter: String should match pattern"),
        ({"setter": "no_such_module.set_weight"}, "can't be imported.*--import"),
        ({"setter": f"{MODULE}.set_height"}, "defines no function 'set_height'"),
        ({"setter": f"{MODULE}.set_nothing"}, r"must take the arguments \(env, eta\), not \(env\)"),
        ({"setter": "builtins.exec"}, "defines no function 'exec'"),
        ({"setter": "shutil.copy"}, "defines no function 'copy' of yours"),
        ({"parameters": {}}, "no parameter 'weight'.*under `parameters`"),
        ({"env": None, "plant": "quadrotor"}, "`setter`.* are for envs"),
    ],
)
def test_an_invalid_setter_is_rejected(changes, message):
    with pytest.raises(ValueError, match=message):
        make_env(Task.parse(TASK | changes))
