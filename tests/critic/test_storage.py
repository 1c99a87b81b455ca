import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from stable_baselines3 import PPO, SAC, TD3

from sb3_sca import Controller, StructuredTD3Policy, load_critic, save_critic
from sb3_sca.control.action_selectors import make_action_selector
from sb3_sca.critic import storage
from sb3_sca.offline.plants.validation import evaluate_cases, sample_cases

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.slow
def test_a_plant_critic_in_format_1_loads():
    critic = Controller.load(DATA / "pmsm-v1.sca").critic
    cases = sample_cases(critic.model, np.random.default_rng(0), 8)
    assert evaluate_cases(critic.model, make_action_selector(critic), cases).excess < 0.02


@pytest.mark.slow
def test_an_env_critic_in_format_1_loads():
    critic = load_critic(DATA / "pendulum-v1.sca")
    states = np.array([[0.6, 0.8, 1.0]])
    theta = np.array([[0.5, -0.5]])
    assert critic.compute_value(states, theta).item() == pytest.approx(205.45, rel=1e-3)
    assert critic.get_initial_action(states, theta).item() == pytest.approx(-0.89191, rel=1e-3)
    assert critic.batched.compute_q_values(states, np.zeros((1, 1, 1)), theta).item() == pytest.approx(213.2, rel=1e-3)


@pytest.mark.slow
def test_a_version_1_bank_keeps_its_members():
    critic = load_critic(DATA / "pmsm-bank-v1.sca")
    anchor_value = critic.compute_value(
        np.array([[-20, 30, 100, -50, 80.0]]), critic.network.weights["anchors"][3:4].astype(float)
    )
    assert anchor_value.item() == pytest.approx(0.5178553, rel=1e-4)


@pytest.mark.slow
def test_files_of_0_2_0_give_the_recorded_actions():
    expected = json.loads((DATA / "expected-0.2.0.json").read_text())
    for name, algorithm in (("td3-0.2.0.zip", TD3), ("sac-0.2.0.zip", SAC)):
        actions = algorithm.load(DATA / name).predict(np.float32(expected[name]["inputs"]), deterministic=True)[0]
        np.testing.assert_allclose(actions, expected[name]["actions"], atol=1e-4)
    policy = StructuredTD3Policy.load(DATA / "td3-policy-0.2.0.pth")
    case = expected["td3-0.2.0.zip"]
    np.testing.assert_allclose(policy.predict(np.float32(case["inputs"]))[0], case["actions"], atol=1e-4)
    controller = Controller.load(DATA / "quadrotor-0.2.0.sca")
    case = expected["quadrotor-0.2.0.sca"]
    for measurement, action in zip(case["inputs"], case["actions"], strict=True):
        controller.reset()
        np.testing.assert_allclose(controller.act(measurement, eta=case["eta"]), action, atol=5e-3)


@pytest.mark.parametrize("name", ["td3-0.3.0.zip", "ppo-0.3.0.zip", "crazyflie-0.3.0.sca", "agent-0.3.0.sca"])
@pytest.mark.slow
def test_files_of_0_3_0_give_the_recorded_actions(name):
    case = json.loads((DATA / "expected-0.3.0.json").read_text())[name]
    if algorithm := {"td3": TD3, "ppo": PPO}.get(name[:3]):
        actions = algorithm.load(DATA / name).predict(np.float32(case["inputs"]), deterministic=True)[0]
    else:
        actions = [Controller.load(DATA / name).act(measurement, eta=case["eta"]) for measurement in case["inputs"]]
    np.testing.assert_allclose(actions, case["actions"], atol=1e-3)


@pytest.mark.slow
def test_a_controller_on_a_new_file_needs_no_torch_and_no_fitting_code(critic_file):
    code = (
        f"import sys, sb3_sca; sb3_sca.Controller.load({str(critic_file)!r}).act(None)\n"
        "sys.exit(', '.join({'torch', 'stable_baselines3', 'sb3_sca.offline', 'pandas'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def replace_with_valid_checksum(content, old, new):
    assert old in content and len(old) == len(new)
    return storage._add_checksum(content.replace(old, new))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[:-9], "truncated"),
        (lambda content: content[:50], "truncated"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "altered"),
        (lambda content: content.replace(b"0.99", b"0.98"), "altered"),
        (lambda content: pickle.dumps(print), "isn't an sb3-sca critic file"),
        (lambda content: safetensors.numpy.save({"a": np.ones(2)}), "isn't an sb3-sca critic file"),
        (lambda content: content.replace(b'version\\": 2', b'version\\": 9'), "version 9, newer"),
        (lambda content: replace_with_valid_checksum(content, b"Pendulum-v1", b"this:Env-v1"), "names a module"),
        (lambda content: replace_with_valid_checksum(content, b"Pendulum-v1", b"Unknowns-v1"), "can't be made"),
    ],
)
def test_bad_files_are_refused_by_name(corrupt, message, tmp_path):
    (tmp_path / "bad.sca").write_bytes(corrupt((DATA / "critics/pendulum.sca").read_bytes()))
    with pytest.raises(ValueError, match=f"bad.sca.*{message}"):
        load_critic(tmp_path / "bad.sca")
    assert "this" not in sys.modules


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(critic, tmp_path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    (tmp_path / "existing.sca").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        save_critic(critic, tmp_path / "existing.sca")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("existing.sca", b"old")]
