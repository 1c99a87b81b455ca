"""Tune the model-based baselines on the task's cost, with a seed that no comparison uses by default."""

from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import minimize

from sb3_sca.control.action_selectors import ActionSelector
from sb3_sca.critic.critic import Critic
from sb3_sca.evaluation.baselines.drives import CascadedServo, CurrentPI
from sb3_sca.evaluation.baselines.lqr import ScheduledLQR
from sb3_sca.evaluation.baselines.mpc import RealTimeIteration
from sb3_sca.evaluation.direct import DirectAdaptationController
from sb3_sca.evaluation.scenarios import make_switch_scenario
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.offline.plants.validation import Cases, evaluate_cases
from sb3_sca.utils.arrays import Array

_SEED = 20_000
_CASE_COUNT = 48
_EVALUATIONS_PER_GAIN = 16
_MPC_HORIZONS = (1, 2, 4, 8, 16, 32, 64)
_DIRECT_LEARNING_RATES = (1e-5, 1e-4, 1e-3, 1e-2)


def _get_classical_class(model: PlantModel) -> Any:
    return {"pmsm": CurrentPI, "dc-motor": CascadedServo}.get(model.plant.name, ScheduledLQR)


def make_classical_controller(model: PlantModel, gains: Array) -> ActionSelector:
    """Return the plant's classical controller: PI for the PMSM, a cascade for the DC motor, and otherwise LQR."""
    return _get_classical_class(model)(model, gains)


def _sample_tuning_cases(model: PlantModel) -> Cases:
    rng = np.random.default_rng(_SEED)
    eta = model.space.sample(rng, _CASE_COUNT)
    return Cases(model.sample_starts(rng, eta), model.space.encode(eta), np.ones(_CASE_COUNT), model.plant.horizon)


def tune_classical_gains(model: PlantModel) -> Array:
    """Return the classical gains with the lowest discounted cost, by Nelder–Mead on their logarithms."""
    cases = _sample_tuning_cases(model)
    initial = np.log(_get_classical_class(model).INITIAL_GAINS)
    options = {
        "maxfev": _EVALUATIONS_PER_GAIN * len(initial),
        "initial_simplex": initial + np.eye(len(initial) + 1, len(initial), k=-1) / 2,
    }

    def compute_cost(log_gains: Array) -> float:
        return evaluate_cases(model, make_classical_controller(model, np.exp(log_gains)), cases).costs.mean()

    return np.exp(minimize(compute_cost, initial, method="Nelder-Mead", options=options).x)


def tune_mpc_horizon(model: PlantModel) -> int:
    """Return the shortest horizon at which MPC's discounted cost is within 0.1% of the lowest."""
    cases = _sample_tuning_cases(model)
    controllers = (RealTimeIteration(model, horizon) for horizon in _MPC_HORIZONS)
    costs = np.array([evaluate_cases(model, controller, cases).costs.mean() for controller in controllers])
    return _MPC_HORIZONS[np.argmax(costs <= 1.001 * np.nanmin(costs))]


def tune_direct_learning_rate(critic: Critic) -> float:
    """Return the learning rate at which direct critic adaptation has the lowest cost on the switch scenario."""

    def compute_cost(learning_rate: float) -> float:
        factory = partial(DirectAdaptationController, critic, learning_rate)
        return run_trial(critic.model, factory, make_switch_scenario(critic.model), n=8, seed=_SEED).cost.sum()

    return min(_DIRECT_LEARNING_RATES, key=compute_cost)
