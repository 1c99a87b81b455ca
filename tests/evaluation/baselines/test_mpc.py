from functools import partial

import numpy as np
import pytest

from sb3_sca.config.schedules import Constant
from sb3_sca.evaluation.arms import EstimatingController, MPCController
from sb3_sca.evaluation.baselines.mpc import RealTimeIteration
from sb3_sca.evaluation.scenarios import Scenario
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.offline.cache import build_model
from sb3_sca.offline.plants.validation import Cases, evaluate_cases, sample_cases


def test_short_horizon_is_close_to_the_independent_optimum(quadrotor, reference):
    cases = reference["optima"][:4]
    theta = quadrotor.space.encode(np.array([quadrotor.space.values(case["eta"]) for case in cases]))
    starts = np.array([case["state"] for case in cases])
    optima = np.array([case["optimal_cost"] for case in cases])
    score = evaluate_cases(quadrotor, RealTimeIteration(quadrotor, 32), Cases(starts, theta, optima, 400))
    assert 0 < score.excess < 0.005


def test_active_state_limit_is_not_violated(rng):
    model = build_model("dc-motor")
    score = evaluate_cases(model, RealTimeIteration(model, 16), sample_cases(model, rng, 4)._replace(steps=300))
    assert score.excess < 1e-3 and not score.violations.any()


def test_diverged_plan_gives_a_finite_action_and_is_replaced(quadrotor):
    states = quadrotor.typical_states()[:2]
    theta = np.zeros((2, 3))
    mpc = RealTimeIteration(quadrotor, 8)
    first_actions = mpc(states, theta, None)
    diverging_states = states.copy()
    diverging_states[0, 15:] = 1e200
    assert np.isfinite(mpc(diverging_states, theta, first_actions)).all()
    np.testing.assert_allclose(mpc(states, theta, first_actions)[0], first_actions[0], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["quadrotor", "dc-motor"])
def test_preview_reduces_the_tracking_error(name):
    model = build_model(name)
    scenario = Scenario(Constant(), 300, follows_path=True)

    class NoPreviewController(EstimatingController):
        def act(self, time_step):
            return super().act(time_step._replace(preview=None))

    factories = partial(MPCController, model, 16), partial(NoPreviewController, model, RealTimeIteration(model, 16))
    error, error_without_preview = (
        run_trial(model, factory, scenario, 2, 0).error[150:].mean() for factory in factories
    )
    assert error < 0.6 * error_without_preview
