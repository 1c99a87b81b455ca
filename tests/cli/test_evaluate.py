import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from typer.testing import CliRunner

from sb3_sca.cli.commands import app
from sb3_sca.evaluation.grid import GridConfig, GridResult, make_axes
from sb3_sca.evaluation.grid_report import plot_grid, summarize_grid

PENDULUM_FILE = Path(__file__).parents[1] / "data/critics/pendulum.sca"


def run_evaluate(source, output_directory, *options):
    arguments = ["evaluate", source, "--out", output_directory, *options]
    with parallel_config(backend="sequential"):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def make_result(returns, baseline_returns, feasible=None, axes=None):
    feasible = np.ones(len(returns), dtype=bool) if feasible is None else feasible
    zeros = np.zeros_like(returns)
    return GridResult(axes or {}, feasible, returns, baseline_returns, *[zeros] * 4, beta=zeros + 1)


@pytest.mark.slow
def test_each_row_has_the_returns_of_its_own_conditions(pendulum, tmp_path, monkeypatch):
    """The env's reward is replaced by a known function of its physics."""
    env_class = type(gymnasium.make("Pendulum-v1").unwrapped)
    step = env_class.step

    def step_with_known_reward(env, action):
        observation, _, *rest = step(env, action)
        return observation, 100 * env.m + env.g, *rest

    monkeypatch.setattr(env_class, "step", step_with_known_reward)
    monkeypatch.setattr("sb3_sca.critic.storage._matches_probe", lambda *_: True)
    output = run_evaluate(PENDULUM_FILE, tmp_path, "--grid", "g,m", "--episodes", 2, "--steps", 3)
    table = pd.read_csv(tmp_path / "grid.csv")
    assert table.g.nunique() == table.m.nunique() == 5
    assert len(table) == 25
    for column in ("return", "baseline_return"):
        np.testing.assert_allclose(table[column], 3 * (100 * table.m + table.g), rtol=1e-6)
    assert table.beta_median.iloc[-1] > 1.2 * table.beta_median.iloc[0]  # heavy and strong gravity cost more
    assert "The worst cell is at g = 5.6, m = 0.4." in output
    assert (tmp_path / "grid.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_dask_cluster_gives_the_local_result(pendulum, tmp_path):
    from distributed import LocalCluster

    options = "--grid", "m", "--values", 3, "--episodes", 9, "--steps", 8  # two jobs
    run_evaluate(PENDULUM_FILE, tmp_path / "local", *options)
    with LocalCluster(
        n_workers=2, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        run_evaluate(PENDULUM_FILE, tmp_path / "dask", *options, "--cluster", cluster.scheduler_address)
    assert (tmp_path / "dask/grid.csv").read_bytes() == (tmp_path / "local/grid.csv").read_bytes()


@pytest.mark.parametrize(("grid", "expected"), [("m,mass", "no condition 'mass'"), ("m,M", "different conditions")])
def test_a_bad_grid_is_refused_before_anything_is_written(grid, expected, tmp_path):
    with pytest.raises(ValueError, match=expected):
        run_evaluate(PENDULUM_FILE, tmp_path / "out", "--grid", grid)
    assert not (tmp_path / "out").exists()


def test_a_task_is_not_fitted_and_an_input_is_not_replaced(tmp_path):
    with pytest.raises(ValueError, match="isn't a critic file"):
        run_evaluate(PENDULUM_FILE.with_suffix(".yml"), tmp_path, "--grid", "m")
    with pytest.raises(ValueError, match="would replace the input"):
        run_evaluate(shutil.copy(PENDULUM_FILE, tmp_path / "grid.csv"), tmp_path, "--grid", "m", "--overwrite")


def test_axes_follow_the_scale_unless_linear(pendulum):
    space = pendulum.model.space
    assert make_axes(space, GridConfig(["m"], 3))["m"] == pytest.approx([0.4, 1.0, 2.5])
    assert make_axes(space, GridConfig(["m"], 3, linear=True, endpoint=False))["m"] == pytest.approx([0.4, 1.1, 1.8])


def test_summary_matches_known_statistics(rng):
    cell_means = np.array([-50.0, 0, 10, 20, 30, 40, 50, 300, -1e6])
    noise = rng.standard_normal((9, 3))
    returns = cell_means[:, None] + noise - noise.mean(axis=1, keepdims=True)
    summary = summarize_grid(make_result(returns, returns - 7, feasible=cell_means > -1e6))
    assert [intervals[0].value for intervals in summary.values()] == pytest.approx([50, 25, -50])
    standard_error = np.sqrt(noise[:8].var(axis=1, ddof=1).sum() / 3) / 8
    assert summary["mean"][0].high - 50 == pytest.approx(1.96 * standard_error, rel=0.07)
    assert summary["mean"][2] == pytest.approx((7, 7, 7))  # the episodes are paired


def test_maps_of_three_conditions_average_over_the_third():
    axes = {"a": np.array([0.0, 1]), "b": np.array([0.0, 10, 20]), "c": np.array([0.0, 100])}
    returns = sum(np.meshgrid(*axes.values(), indexing="ij")).reshape(-1, 1)
    panel = plot_grid(make_result(returns, returns, axes=axes), "task").axes[0]
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("a", "b")
    np.testing.assert_allclose(panel.images[0].get_array(), [[50, 51], [60, 61], [70, 71]])
