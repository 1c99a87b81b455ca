import pandas as pd
import pytest
from joblib import parallel_config

from sb3_sca.evaluation.symmetry_study import TrainingConfig, run_symmetry_study, summarize_curves


@pytest.mark.slow
def test_study_writes_a_curve_for_each_algorithm_and_frame(tmp_path):
    with parallel_config(backend="sequential"):
        curves = run_symmetry_study("sca/QuadrotorPaper-v1", TrainingConfig(80, width=16, update_every=16), 1, tmp_path)
    assert curves.groupby(["algorithm", "frame"]).size().tolist() == [10] * 6
    assert (tmp_path / "curves.png").exists()
    assert not curves.survived.any()
    assert curves["return"].between(-1, 0.2 * 2000).all()


@pytest.mark.slow
def test_study_reports_the_cost_of_a_plant_env(tmp_path):
    with parallel_config(backend="sequential"):
        curves = run_symmetry_study("sca/Quadrotor-v0", TrainingConfig(80), 1, tmp_path, ["TD3"], ["raw", "body"])
    max_cost = 500 * 17.5
    assert curves.cost.between(0.5 * max_cost, max_cost).all()  # an untrained policy crashes within 250 of 500 steps


def test_summary_finds_when_each_frame_reaches_the_final_raw_return():
    slopes = {"raw": 1, "canonical": 2, "body": 5}
    rows = [("TD3", frame, 0, steps, slope * steps, 0.5) for frame, slope in slopes.items() for steps in range(1, 11)]
    curves = pd.DataFrame(rows, columns=["algorithm", "frame", "seed", "steps", "return", "survived"])
    assert summarize_curves(curves).to_numpy().tolist() == [[10, 1, 50], [20, 0.5, 50], [50, 0.2, 50]]
