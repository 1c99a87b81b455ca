import math
import shlex
import sys
from pathlib import Path
from types import ModuleType

import gymnasium
import pytest
import yaml
from stable_baselines3 import SAC
from typer.testing import CliRunner

from sb3_sca import Task
from sb3_sca.cli.commands import app
from sb3_sca.evaluation.baselines.peers import PEERS, train_peer
from sb3_sca.evaluation.baselines.vanilla_settings import load_vanilla_settings
from sb3_sca.evaluation.peer_arms import OnlineRLController
from sb3_sca.evaluation.zoo_pair import ZooPair
from sb3_sca.wrappers import VaryCondition

PENDULUM = {"env": "Pendulum-v1", "conditions": {"m": [0.4, 2.5]}}


def write_configs(task, directory, algo, *options):
    """Return the structured and the vanilla entry, and the printed commands."""
    (directory / "task.yml").write_text(yaml.safe_dump(task))
    arguments = ["zoo-configs", directory / "task.yml", "--algo", algo, "--out", directory, *options]
    output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    configs = [yaml.safe_load((directory / f"{name}.yml").read_text()) for name in (algo, f"{algo}_vanilla")]
    commands = [shlex.split(line) for line in output.splitlines() if "rl_zoo3.train" in line]
    return *(next(iter(config.values())) for config in configs), commands


@pytest.fixture
def write_agent(tmp_path):
    def write(**config):
        SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": []}).save(tmp_path / "agent/model")
        (tmp_path / "agent/config.yml").write_text(yaml.safe_dump({"n_timesteps": 777.0} | config))
        (tmp_path / "agent/args.yml").write_text("algo: sac")
        return PENDULUM | {"agent": str(tmp_path / "agent")}

    (tmp_path / "agent").mkdir()
    return write


def test_an_env_gets_the_tuned_settings_and_the_same_physics_in_both_configs(tmp_path):
    task = PENDULUM | {"schedule": {"kind": "jumps", "every": 50}, "env_kwargs": {"g": 9.0}, "discount": 0.9}
    structured, vanilla, _ = write_configs(task, tmp_path, "td3")
    assert (vanilla["gamma"], vanilla["learning_starts"], vanilla["n_timesteps"]) == (0.98, 10_000, 20_000)
    assert structured["gamma"] == 0.9
    assert structured["env_kwargs"] == vanilla["env_kwargs"] == {"g": 9.0}
    assert vanilla["env_wrapper"] == structured["env_wrapper"][:1]
    assert vanilla["env_wrapper"][0]["sb3_sca.wrappers.VaryCondition"]["schedule"] == task["schedule"]
    (metrics,) = vanilla["callback"]
    assert metrics in structured["callback"]
    assert metrics["sb3_sca.callbacks.AdaptationMetricsCallback"]["reference_episodes"] > 0  # whatever the budget


def test_the_setter_of_a_task_reaches_the_configs(tmp_path, monkeypatch):
    module = ModuleType("payload_setter")
    module.set_payload = lambda env, eta: setattr(env, "m", 1 + eta["payload"])
    monkeypatch.setitem(sys.modules, module.__name__, module)
    task = {"conditions": {"payload": [0, 1]}, "parameters": {"payload": 0}, "setter": "payload_setter.set_payload"}
    _, vanilla, _ = write_configs(PENDULUM | task, tmp_path, "sac")
    env = VaryCondition(gymnasium.make("Pendulum-v1"), **vanilla["env_wrapper"][0]["sb3_sca.wrappers.VaryCondition"])
    env.reset(options={"eta": {"payload": 0.5}})
    assert env.unwrapped.m == 1.5


def test_another_version_of_an_env_gets_its_tuned_settings():
    settings, source = load_vanilla_settings(Task(env="Hopper-v5", conditions={}), "ppo")
    assert settings["gamma"] == 0.999
    assert "Hopper-v4" in source


@pytest.mark.slow
def test_compare_trains_with_the_agent_config_that_zoo_configs_writes(write_agent, pendulum, tmp_path):
    policy_kwargs = "dict(net_arch=[5], activation_fn=nn.ELU)"
    task = write_agent(tau=0.123, n_episodes_rollout=1, train_freq=-1, use_sde=True, policy_kwargs=policy_kwargs)
    _, vanilla, _ = write_configs(task, tmp_path, "sac")
    assert (vanilla["tau"], vanilla["train_freq"], vanilla["n_timesteps"]) == (0.123, [1, "episode"], 777)
    settings = load_vanilla_settings(Task.parse(task), "sac", 64).hyperparameters
    train_peer(pendulum.model, PEERS["sac"], settings, 0, tmp_path).save(tmp_path / "peer")
    peer = SAC.load(tmp_path / "peer")
    assert (peer.tau, peer.policy.net_arch, peer.policy.activation_fn.__name__) == (0.123, [5], "ELU")
    OnlineRLController(peer, pendulum.model, 2)  # it copies a policy that has gSDE's noise
    assert "tau" not in load_vanilla_settings(Task.parse(task), "td3").hyperparameters


def test_code_in_an_agent_config_is_refused(write_agent, tmp_path):
    with pytest.raises(ValueError, match="may hold only literals"):
        write_configs(write_agent(policy_kwargs="dict(net_arch=print(1))"), tmp_path, "sac")


def test_text_stays_text_in_the_yaml_and_the_commands(tmp_path):
    directory = tmp_path / "it's $HOME; a: #b"
    directory.mkdir()
    structured, vanilla, commands = write_configs({"plant": "pmsm"}, directory, "ppo")
    assert structured["env_kwargs"] == vanilla["env_kwargs"] == {"task": str(directory / "task.yml")}
    assert all(Path(command[command.index("--conf-file") + 1]).is_file() for command in commands)

    env_kwargs = {"label": "a'b\"\n: inf", "bounds": {"x": [-math.inf, 1e-7, None, "1e-3"]}}
    pair = ZooPair("Pendulum-v1", {}, {"env_kwargs": env_kwargs}, "")
    assert yaml.safe_load(pair.to_yaml(pair.vanilla)) == {"Pendulum-v1": pair.vanilla}
    pairs = [argument.split(":", 1) for argument in pair.list_env_arguments([])[-2:]]
    assert {name: eval(text) for name, text in pairs} == env_kwargs  # as rl-zoo parses them


def test_bad_requests_are_refused(critic_file, tmp_path):
    with pytest.raises(ValueError, match="no --algo 'dqn'"):
        write_configs(PENDULUM, tmp_path, "dqn")
    with pytest.raises(ValueError, match="needs Box actions"):
        write_configs({"env": "CartPole-v1", "conditions": {"length": [0.3, 1]}}, tmp_path, "sac")
    with pytest.raises(ValueError, match="fitted for the task 'quadrotor'"):
        write_configs(PENDULUM, tmp_path, "sac", "--critic", critic_file)
    (tmp_path / "sac.yml").write_text("existing")
    with pytest.raises(ValueError, match="--overwrite"):
        write_configs(PENDULUM, tmp_path, "sac")
    assert (tmp_path / "sac.yml").read_text() == "existing"
