"""The log filter and its smoother, against a textbook Kalman filter with the same Jacobians."""

import numpy as np
import pandas as pd
import pytest

from sb3_sca.config.tasks import load_task
from sb3_sca.logs.noise import NoiseLevels, _run_disturbance_smoother, compute_deviance
from sb3_sca.logs.prediction import Candidate, Predictor
from sb3_sca.logs.recordings import DraftModel, load_log

CANDIDATE = Candidate({}, delay=0)
NOISE = NoiseLevels(np.array([0.4, 0.8, 0.1]), np.array([0.3, 0.2, 0.1]), np.full(4, 1e-3))
THETA_STD = np.full(4, 0.01)


@pytest.fixture
def predictor(tmp_path, rng):
    """A PMSM that is near rest, with one missing sample."""
    table = pd.DataFrame(
        rng.normal(0, [0.4, 0.8, 0.1, 1e-3, 1e-3], (40, 5)), columns=["i_d", "i_q", "omega", "u_d", "u_q"]
    )
    table.loc[10, "i_q"] = np.nan
    table.to_csv(tmp_path / "log.csv", index=False)
    model = DraftModel(load_task("pmsm"))
    return Predictor(model, [load_log(model, tmp_path / "log.csv")])


def test_sequential_updates_match_the_matrix_form(predictor):
    record = predictor.run_filter(CANDIDATE, NOISE, THETA_STD)
    covariance = np.diag(np.append(30 * np.hypot(NOISE.sensor_std, NOISE.process_std), THETA_STD) ** 2)
    process_covariance = np.diag(np.append(NOISE.process_std, NOISE.random_walk_std) ** 2)
    for k, transition in enumerate(record.transition_jacobians):
        if k > 0:
            covariance = transition @ covariance @ transition.T + process_covariance
        is_measured = np.isfinite(predictor.samples[k, :3])
        output = np.eye(3, 7)[is_measured]
        innovation_covariance = output @ covariance @ output.T + np.diag(NOISE.sensor_std[is_measured] ** 2)
        covariance -= covariance @ output.T @ np.linalg.solve(innovation_covariance, output @ covariance)
        expected = np.linalg.cholesky(innovation_covariance).diagonal() ** 2
        np.testing.assert_allclose(record.innovation_variances[k, is_measured], expected, rtol=1e-8)


@pytest.mark.parametrize("channel", [0, 1])
def test_smoother_gives_the_gradient_of_the_deviance(predictor, channel):
    """∂(−2·log-likelihood)/∂σ² is the expected square minus the smoothed square."""

    def compute_total_deviance(variance_change):
        sensor_std = np.sqrt(NOISE.sensor_std**2 + variance_change * np.eye(3)[channel])
        return compute_deviance(predictor.run_filter(CANDIDATE, NOISE._replace(sensor_std=sensor_std), THETA_STD))[
            1:
        ].sum()

    squares, expected_squares = _run_disturbance_smoother(
        predictor.run_filter(CANDIDATE, NOISE, THETA_STD), np.ones(40)
    )
    gradient = (compute_total_deviance(1e-5) - compute_total_deviance(-1e-5)) / 2e-5
    assert expected_squares[channel] - squares[channel] == pytest.approx(gradient, rel=0.02)
