import numpy as np
import pandas as pd
import pytest

from sb3_sca.config.tasks import Task
from sb3_sca.evaluation.report import write_report
from sb3_sca.evaluation.summary import bootstrap_excess, format_headline
from sb3_sca.utils.tables import to_csv


def test_headline_names_the_best_unprivileged_baseline():
    costs = {"oracle": [1, 2], "estimated": [2.2, 4.4], "classical": [9, 9], "mpc": [2, 4]}
    rows = [(arm, run, cost) for arm, run_costs in costs.items() for run, cost in enumerate(run_costs)]
    results = pd.DataFrame(rows, columns=["arm", "run", "cost_after_change"])
    results = results.assign(scenario="abrupt", seed=0, violations=0)
    headline = format_headline(results)
    assert "3.3 and the best baseline, mpc, costs 3. That is a difference of 10%" in headline
    assert "10% to 10%" in headline  # runs are paired, so the variance between them cancels
    assert format_headline(results[results.arm.isin(["oracle", "estimated"])]) == ""
    assert format_headline(results.assign(scenario="gradual")) == ""


def test_bootstrap_accepts_different_seed_counts():
    interval = bootstrap_excess(np.array([[2.2, 4.4]]), np.array([[2.0, 4.0], [2.0, 4.0]]), paired_seeds=False)
    assert interval == pytest.approx((0.1, 0.1, 0.1))


def test_bootstrap_interval_matches_the_normal_approximation(rng):
    value, low, high = bootstrap_excess(rng.normal(2, 1, (1, 400)), np.ones((1, 400)), paired_seeds=True)
    assert low < value < high
    assert high - low == pytest.approx(2 * 1.96 / np.sqrt(400), rel=0.15)


@pytest.mark.slow
def test_task_name_is_escaped_in_html_and_csv(tmp_path):
    name = "=<script>x</script>"
    results = pd.DataFrame(
        {"task": name, "arm": "oracle", "scenario": "abrupt", "region": "inside", "seed": 0, "run": [0, 1]}
    )
    results = results.assign(cost=-1.0, reference_cost=-1.0, violations=0, cost_after_change=-1.0)
    step_costs = {("abrupt", "oracle", 0): np.ones((9, 2))}
    write_report(tmp_path / "report.html", Task(plant=name), results, step_costs, "oracle")
    assert "<script>" not in (tmp_path / "report.html").read_text()
    assert to_csv(results).decode().splitlines()[1] == f"'{name},oracle,abrupt,inside,0,0,-1,-1,0,-1"
