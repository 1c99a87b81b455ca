"""The switch scenario: the estimating controller against an oracle and the nominal controller."""

from functools import partial

import numpy as np
import pytest

from sb3_sca.evaluation.arms import NominalController, OracleController, StructuredCriticController
from sb3_sca.evaluation.scenarios import make_switch_scenario
from sb3_sca.evaluation.trial import run_trial

pytestmark = pytest.mark.slow
RUN_COUNT = 150


@pytest.fixture(scope="module")
def trials(critic):
    return {
        controller: run_trial(
            critic.model, partial(controller, critic), make_switch_scenario(critic.model), RUN_COUNT, 11
        )
        for controller in (StructuredCriticController, OracleController, NominalController)
    }


def test_switch_scenario(trials, quadrotor):
    estimated = trials[StructuredCriticController]
    assert not estimated.ended.any()
    assert (
        estimated.cost.sum() < 1.005 * trials[OracleController].cost.sum() < 0.9 * trials[NominalController].cost.sum()
    )
    # The initial transient and the goal's step cost 1000 times more than the jump, so check its cost separately.
    after_jump = {controller: trial.cost[300:400].sum() for controller, trial in trials.items()}
    assert after_jump[StructuredCriticController] <= 0.2 * RUN_COUNT
    assert after_jump[StructuredCriticController] <= 0.03 * after_jump[NominalController]
    assert np.median(estimated.error[300:600].max(axis=0)) <= 0.008
    estimate, truth = (quadrotor.space.decode(theta[310])[:, 0] for theta in (estimated.theta_hat, estimated.theta))
    assert np.median(np.abs(estimate / truth - 1)) <= 0.02


def test_controllers_get_identical_conditions_and_initial_states(trials):
    np.testing.assert_array_equal(trials[StructuredCriticController].theta, trials[NominalController].theta)
    np.testing.assert_array_equal(trials[StructuredCriticController].states[0], trials[NominalController].states[0])


def test_inertia_std_stays_large_until_a_maneuver(trials):
    std = np.median(trials[StructuredCriticController].theta_std[:, :, 1], axis=1)
    assert std[320] > 5 * std[700]


def test_intervals_are_calibrated_and_fallback_is_rare(trials):
    estimated = trials[StructuredCriticController]
    away_from_jumps = np.r_[50:300, 350:900]
    coverage = (np.abs(estimated.theta_hat - estimated.theta) <= 2 * estimated.theta_std)[away_from_jumps].mean(
        axis=(0, 1)
    )
    assert ((coverage >= 0.9) & (coverage <= 0.995)).all()
    assert estimated.fallback.mean() <= 0.02
