from functools import partial

import numpy as np
import pytest

from sb3_sca.config.schedules import Constant
from sb3_sca.evaluation.arms import NominalController, OptimalController
from sb3_sca.evaluation.baselines.peers import PEERS, train_peer
from sb3_sca.evaluation.baselines.vanilla_settings import load_vanilla_settings
from sb3_sca.evaluation.direct import DirectAdaptationController
from sb3_sca.evaluation.peer_arms import FrozenPolicyController
from sb3_sca.evaluation.scenarios import make_scenarios
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.models.simulation import Scenario
from sb3_sca.offline.cache import build_model

pytestmark = pytest.mark.slow


def test_direct_adaptation_equals_the_fixed_base_only_at_zero_learning_rate(critic):
    def compute_costs(*controller_and_arguments):
        scenario = Scenario(Constant(eta={"mass": 2.4}), 30)
        return run_trial(critic.model, partial(*controller_and_arguments), scenario, 2, 0).cost

    fixed_costs = compute_costs(NominalController, critic)
    np.testing.assert_allclose(compute_costs(DirectAdaptationController, critic, 0.0), fixed_costs, rtol=1e-2)
    assert not np.allclose(compute_costs(DirectAdaptationController, critic, 1e-2), fixed_costs, rtol=1e-2)


def test_peer_trains_and_acts_on_a_plant_with_hidden_states(tmp_path):
    model = build_model("quadrotor-airframe")
    settings = load_vanilla_settings(model.task, "sac", 64).hyperparameters
    algorithm = train_peer(model, PEERS["sac_randomised"], settings, 0, tmp_path)
    trial = run_trial(model, partial(FrozenPolicyController, algorithm, model), Scenario(Constant(), 5), 2, 0)
    assert (trial.cost > 0).all()
    assert np.isfinite(trial.states).all()


def test_optimal_controller_stabilizes_the_vehicle_at_low_friction():
    model = build_model("vehicle")  # in one of these runs, iLQR without a warm start converges to a spin
    trial = run_trial(model, partial(OptimalController, model), make_scenarios(model)["gradual"], 24, 1000)
    assert not trial.ended.any()
    assert not trial.violation.any()
