"""The stock rl-zoo commands, in subprocesses, since importing rl_zoo3 patches Gymnasium."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from sb3_sca import save_critic
from sb3_sca.cli.commands import app

pytestmark = pytest.mark.slow
CONFIGS = Path(__file__).parents[1] / "zoo_configs"


@pytest.fixture(scope="module")
def server():
    command = [sys.executable, Path(__file__).with_name("zoo_server.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture
def zoo(server, tmp_path):
    def run(script, algo, *arguments, env="sca/Quadrotor-v0"):
        common = ["--algo", algo, "--env", env, "--gym-packages", "sb3_sca", "-f", "logs"]
        command = [tmp_path, f"rl_zoo3.{script}", *common, *arguments]
        print(json.dumps(list(map(str, command))), file=server.stdin, flush=True)
        assert server.stdout.readline() == "0\n", (tmp_path / "stderr").read_text()[-3000:]
        return (tmp_path / "stdout").read_text()

    return run


@pytest.fixture
def train(zoo, critic):
    """`critic` puts the stored quadrotor critic in the cache, so that no config has to fit it."""

    def run(config, *arguments, **options):
        settings = ["--conf-file", CONFIGS / f"{config}.yml", "-n", 600, "--tensorboard-log", "tb"]
        return zoo("train", config[:3], *settings, "--eval-episodes", 1, *arguments, **options)

    return run


def read_sca_tags(output_directory):
    (events,) = output_directory.rglob("events.*")
    return [tag for tag in EventAccumulator(str(events)).Reload().Tags()["scalars"] if tag.startswith("sca/")]


@pytest.mark.parametrize("algo", ["td3", "sac"])
def test_train_and_enjoy(algo, train, zoo, tmp_path):
    train(algo, "--eval-freq", 400)
    assert len(read_sca_tags(tmp_path)) >= 8
    assert "Episode Reward" in zoo("enjoy", algo, "-n", 501, *["--no-render"] * (algo == "sac"))


@pytest.mark.parametrize(
    ("config", "env_id"),
    [("td3_vanilla", "sca/Quadrotor-v0"), ("sac_canonical", "sca/Quadrotor-v0"), ("sac_vanilla", "Pendulum-v1")],
)
def test_counterparts_log_the_task_curves(config, env_id, train, tmp_path):
    train(config, env=env_id)
    assert "sca/cost" in read_sca_tags(tmp_path)


@pytest.mark.parametrize("baseline", ["td3_vanilla", "td3_canonical", "sac_vanilla", "sac_canonical", "estimate"])
def test_baseline_configs_vary_the_same_physics_as_structured_ones(baseline):
    def get_physics(config, env_id):
        entry = config.get(env_id, config["default"])
        wrappers = [wrapper for wrapper in entry.get("env_wrapper", []) if "VaryCondition" in str(wrapper)]
        return wrappers, entry.get("env_kwargs")

    baseline_config = yaml.safe_load((CONFIGS / f"{baseline}.yml").read_text())
    for algorithm in ("td3", "sac", "tqc", "ppo"):
        structured_config = yaml.safe_load((CONFIGS / f"{algorithm}.yml").read_text())
        for env_id in structured_config | baseline_config:
            assert get_physics(baseline_config, env_id) == get_physics(structured_config, env_id), env_id


def test_the_printed_commands_run_in_another_directory(pendulum, zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "data/critics")
    arguments = ["zoo-configs", "pendulum.yml", "--algo", "sac", "--out", str(tmp_path / "my configs")]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    for config in tmp_path.glob("my configs/*.yml"):
        config.write_text(config.read_text().replace("reference_episodes: 8", "reference_episodes: 1"))
    for line in output.splitlines()[-3:-1]:
        zoo("train", "sac", *shlex.split(line)[3:], "-n", 8, "-params", "n_envs:1", env="Pendulum-v1")
    runs = tmp_path / "my configs/runs"
    for name in ("structured/Pendulum-v1/StructuredSAC_1", "vanilla/Pendulum-v1/SAC_1"):
        assert {"sca/return/policy", "sca/return_counting_fit_steps"} < set(read_sca_tags(runs / name))


def test_continuing_in_subprocesses_needs_no_critic_file(critic_file, train, tmp_path):
    train("tqc", "-params", f"policy_kwargs:dict(critic='{critic_file}')", "n_envs:2")
    critic_file.unlink()
    (model,) = tmp_path.rglob("*Quadrotor-v0.zip")
    assert "Saving" in train("tqc", "-i", model, "--vec-env", "subproc", "-params", "n_envs:2")


def test_ordinary_options_train_and_enjoy(train, zoo):
    wrappers = ["sb3_contrib.common.wrappers.TimeFeatureWrapper", "sb3_sca.wrappers.IdentifyCondition"]
    options = "normalize:True", "frame_stack:2", f"env_wrapper:{wrappers}", "n_envs:2", "n_steps:64", "n_epochs:1"
    train("ppo", "--eval-freq", 400, "-params", *options)
    output = zoo("enjoy", "ppo", "-n", 501, "--no-render")
    assert float(re.search(r"Episode Reward: (\S+)", output)[1]) > 490  # of at most 500


def test_the_search_keeps_the_critic_and_its_discount(train):
    output = train("td3", "-optimize", "--n-trials", 2, "--no-optim-plots", "-n", 200)
    assert "Number of finished trials:  2" in output and "learning_rate" in output.split("Best trial")[1]


def test_the_batched_env_trains_shows_and_records(train, zoo, tmp_path, monkeypatch):
    train("td3_batched", "--eval-freq", 512)
    assert "sca/identification_error" in read_sca_tags(tmp_path)
    zoo("enjoy", "td3", "-n", 12)
    monkeypatch.setenv("PYTHONPATH", str(CONFIGS), prepend=os.pathsep)
    command = ["-m", "rl_zoo3.record_video", "--algo", "td3", "--env", "sca/Quadrotor-v0", "-f", "logs", "-n", "3"]
    subprocess.run([sys.executable, *command], cwd=tmp_path, check=True)
    assert [video.stat().st_size > 1000 for video in tmp_path.rglob("*.mp4")] == [True]


def test_the_core_never_imports_the_zoo():
    code = (
        "import importlib, pkgutil, sys, sb3_sca\n"
        "for each in pkgutil.walk_packages(sb3_sca.__path__, 'sb3_sca.'):\n"
        "    each.name.endswith('__main__') or importlib.import_module(each.name)\n"
        "assert 'sb3_sca.evaluation.report' in sys.modules and 'rl_zoo3' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_wrapper_arguments_reach_the_evaluation_env(pendulum, train, tmp_path):
    save_critic(pendulum, tmp_path / "pendulum.sca")
    critic = "policy_kwargs:dict(critic='pendulum.sca')"
    train("td3", "--eval-freq", 400, "-params", critic, "n_envs:2", env="Pendulum-v1")
    (evaluations,) = tmp_path.rglob("evaluations.npz")
    assert np.load(evaluations)["ep_lengths"].tolist() == [[200]]  # it needs the estimate in its observation
