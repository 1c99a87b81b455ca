import runpy
import signal
import subprocess
import sys
import time
from dataclasses import replace

import dask
import pandas as pd
import pytest
from distributed import LocalCluster
from joblib import parallel_config
from typer.testing import CliRunner

from sb3_sca import save_critic
from sb3_sca.cli.commands import app
from sb3_sca.config.tasks import Task
from sb3_sca.evaluation.comparison import choose_arms
from sb3_sca.offline.cache import build_model

TIMING_COLUMNS = ["update_latency_us", "offline_seconds"]
SHORT_PMSM_MODULE = """
from dataclasses import replace
from sb3_sca import register_plant
from sb3_sca.plants.pmsm import PLANT

register_plant(replace(PLANT, name="short-pmsm", reference_steps=30, episode_steps=60, horizon=40))
"""
SUBSET_ARGUMENTS = ["--arms", "fixed,estimated,classical,td3_online"]
SUBSET_ARGUMENTS += ["--scenarios", "abrupt,gradual,recurring,held_out"]


@pytest.fixture(scope="module")
def arguments(stored_critic, tmp_path_factory):
    """The command line of a small comparison on a PMSM with short episodes."""
    directory = tmp_path_factory.mktemp("inputs")
    module_path = directory / "short_pmsm.py"
    module_path.write_text(SHORT_PMSM_MODULE)
    runpy.run_path(str(module_path))
    critic_path = directory / "pmsm.sca"
    save_critic(replace(stored_critic("pmsm"), model=build_model("short-pmsm")), critic_path)
    budget = ["--runs", "2", "--seeds", "1", "--peer-steps", "200"]
    return ["compare", "short-pmsm", "--import", str(module_path), "--critic", str(critic_path), *budget]


def run_comparison(arguments, output_directory):
    with parallel_config(backend="sequential"):
        result = CliRunner().invoke(app, [*arguments, "--out", str(output_directory)], catch_exceptions=False)
    assert result.exit_code == 0
    assert result.stdout.startswith("After the change, estimated costs")
    return read_results(output_directory)


def read_results(output_directory):
    return pd.read_csv(output_directory / "results.csv").drop(columns=TIMING_COLUMNS)


@pytest.fixture(scope="module")
def sequential_directory(arguments, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("sequential")
    run_comparison([*arguments, "--arms", "fixed,estimated,mpc,classical,td3_online"], output_directory)
    return output_directory


@pytest.fixture
def expected_subset(sequential_directory):
    """The rows that ``SUBSET_ARGUMENTS`` must reproduce: a trial doesn't depend on which others are run."""
    results = read_results(sequential_directory)
    subset = results[(results.arm != "mpc") & (results.scenario != "tracking")]
    return subset.reset_index(drop=True).drop(columns=["horizon", "tracking_error"])


@pytest.mark.slow
def test_compare_writes_results_report_and_tensorboard_runs(sequential_directory):
    results = read_results(sequential_directory)
    assert set(results.scenario) == {"abrupt", "gradual", "recurring", "held_out", "tracking"}
    excess = (results.cost - results.reference_cost).groupby(results.arm).sum()
    assert excess["optimal"] == 0
    assert excess["estimated"] < excess["fixed"] < excess["td3_online"]
    with_jump = results.dropna(subset="cost_after_change")
    assert set(with_jump.scenario) == {"abrupt", "tracking"}
    assert with_jump.cost_after_change.between(0, with_jump.cost).all()
    assert set(results.dropna(subset="horizon").arm) == {"mpc"}
    assert len(list((sequential_directory / "tensorboard/abrupt").iterdir())) == 6
    assert "Cost after a change" in (sequential_directory / "report.html").read_text()


@pytest.mark.slow
def test_interrupted_comparison_resumes_with_identical_results(arguments, expected_subset, tmp_path):
    process = subprocess.Popen(
        [sys.executable, "-m", "sb3_sca", *arguments, *SUBSET_ARGUMENTS, "--out", tmp_path],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job ignores SIGINT
    )
    while len(list(tmp_path.glob("cache/*.npz"))) < 2 and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert not (tmp_path / "results.csv").exists()
    pd.testing.assert_frame_equal(run_comparison(arguments + SUBSET_ARGUMENTS, tmp_path), expected_subset)


@pytest.mark.slow
def test_dask_cluster_gives_identical_results(arguments, expected_subset, tmp_path):
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster,
    ):
        results = run_comparison([*arguments, *SUBSET_ARGUMENTS, "--cluster", cluster.scheduler_address], tmp_path)
        assert cluster.scheduler.n_tasks >= 20  # 5 arms in 4 scenarios
    pd.testing.assert_frame_equal(results, expected_subset)


def test_choose_arms_adds_the_reference_and_rejects_inapplicable_arms():
    env_task = Task(env="Pendulum-v1", conditions={"m": [0.5, 2.0]})
    assert choose_arms(Task(plant="pmsm"), ["mpc", "fixed"], False, False) == ["fixed", "optimal", "mpc"]
    assert choose_arms(env_task, ["sac"], False, False) == ["oracle", "sac"]
    assert choose_arms(env_task, None, False, True) == ["fixed", "oracle", "estimated", "identified_model"]
    for name in ("mpc", "direct"):
        with pytest.raises(ValueError, match=name):
            choose_arms(env_task, [name], False, True)
