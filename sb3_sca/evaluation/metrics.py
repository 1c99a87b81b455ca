"""The metrics of section 5 of the method, with one value per run."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import uniform_filter1d

from sb3_sca.critic.critic import Critic
from sb3_sca.critic.diagnostics import DelayTimer
from sb3_sca.evaluation.trial import Trial
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model
from sb3_sca.models.simulation import Scenario
from sb3_sca.offline.plants.ilqr import optimize_trajectory
from sb3_sca.offline.plants.terminal import compute_riccati_weights
from sb3_sca.utils.arrays import Array

_CRITIC_SAMPLES_PER_RUN = 4
_RECOVERY_TOLERANCE = 0.05  # as a fraction of the reference arm's mean cost per step


class CriticErrors(NamedTuple):
    """The terms of ‖Ĵ − J*‖ ≤ ‖Ĵ − β(·, η)·J₀‖ + ‖β(·, η)·J₀ − J*‖."""

    total: Array
    identification: Array
    structure: Array


def _compute_rms(values: Array) -> Array:
    return np.sqrt(np.mean(values**2, axis=0))


def decompose_critic_error(estimated: Array, oracle: Array, optimal: Array) -> CriticErrors:
    """Take Ĵ, β(·, η)·J₀ and J* as (states, runs). The norm is the RMS over states, relative to that of ``oracle``."""
    scale = _compute_rms(oracle)
    return CriticErrors(
        total=_compute_rms(estimated - optimal) / scale,
        identification=_compute_rms(estimated - oracle) / scale,
        structure=_compute_rms(oracle - optimal) / scale,
    )


def _compute_optimal_values(model: Model, states: Array, theta: Array) -> Array:
    """Return J* by iLQR, or NaN for an env."""
    if not isinstance(model, PlantModel):
        return np.full(len(states), np.nan)
    cases = zip(states, theta, compute_riccati_weights(model, states, theta), strict=True)
    plans = (
        optimize_trajectory(model, state, condition, model.plant.horizon, 1e-5, terminal=terminal)
        for state, condition, terminal in cases
    )
    return np.array([plan.values[0] for plan in plans])


def compute_critic_errors(critic: Critic, trial: Trial) -> CriticErrors:
    """Evaluate the critic at each run's highest-cost state in each of several equal time intervals."""
    runs = np.arange(trial.cost.shape[1])
    costs = np.where(trial.ended, -np.inf, trial.cost)
    intervals = np.array_split(np.arange(10, len(costs)), _CRITIC_SAMPLES_PER_RUN)
    steps = np.array([interval[costs[interval].argmax(axis=0)] for interval in intervals])  # (samples, runs)
    states = trial.states[steps, runs].reshape(steps.size, -1)
    theta = trial.theta[steps, runs].reshape(steps.size, -1)
    optimal = _compute_optimal_values(critic.model, states, theta).reshape(steps.shape)
    oracle = critic.compute_value(states, theta).reshape(steps.shape)
    return decompose_critic_error(trial.value[steps, runs], oracle, optimal)


def compute_bellman_error(model: Model, trial: Trial) -> Array:
    """Return the mean |g_k + α·Ĵ(x_{k+1}) − Ĵ(x_k)| relative to the mean |Ĵ|."""
    targets = model.objective.compute_bellman_target(model.objective.cost(trial.reward[:-1]), trial.value[1:])
    residuals = np.abs(targets - trial.value[:-1])
    # Clip the largest 2%: they come from changes of goal, reference or episode, which no critic can predict.
    residuals = np.minimum(residuals, np.quantile(residuals, 0.98, axis=0))
    return residuals.mean(axis=0) / np.abs(trial.value).mean(axis=0)


def _compute_identification_metrics(trial: Trial) -> dict[str, Array]:
    runs = range(trial.cost.shape[1])
    delays_by_run = [DelayTimer().measure(trial.theta[:, [run]], trial.theta_hat[:, [run]]) for run in runs]
    return {
        "identification_error": np.abs(trial.theta_hat - trial.theta).mean(axis=(0, 2)) / 2,
        "identification_delay": np.array([np.median(delays) if delays else np.nan for delays in delays_by_run]),
        "fallback_share": trial.fallback.mean(axis=0),
    }


def compute_cost_after_change(costs: Array, scenario: Scenario) -> Array:
    """Sum ``costs``, (steps, runs), over ``scenario.recovery``. Return NaN unless η jumps exactly once."""
    if scenario.change_at is None:
        return np.full(costs.shape[1], np.nan)
    return costs[scenario.recovery].sum(axis=0)


def count_recovery_steps(costs: Array, reference_costs: Array, scenario: Scenario) -> Array:
    """Count the steps from the jump of η until ``costs`` stay close to ``reference_costs``. Both are (steps, runs).

    A run that never recovers counts all of ``scenario.recovery``, so the result is a lower bound.
    """
    smoothed_excess = uniform_filter1d((costs - reference_costs)[scenario.recovery], 5, axis=0)
    exceeds = smoothed_excess > _RECOVERY_TOLERANCE * np.abs(reference_costs).mean(axis=0)
    steps_to_last_excess = len(exceeds) - exceeds[::-1].argmax(axis=0)
    return np.where(exceeds.any(axis=0), steps_to_last_excess, 1)


def compute_metrics(model: Model, critic: Critic | None, trial: Trial, scenario: Scenario) -> pd.DataFrame:
    """Return the columns of results.csv that don't depend on the reference arm, with one row per run."""
    columns = {
        "run": np.arange(trial.cost.shape[1]),
        "region": np.where((np.abs(trial.theta) > 1 + 1e-9).any(axis=(0, 2)), "outside", "inside"),
        "cost_after_change": compute_cost_after_change(trial.cost, scenario),
        "cost": trial.cost.sum(axis=0),
        "violations": trial.violation.sum(axis=0),
        model.termination_label: trial.ended.any(axis=0).astype(int),
    }
    if scenario.follows_path:
        columns["tracking_error"] = _compute_rms(trial.error[scenario.recovery])
    if scenario.period:
        dwell = scenario.period // 2
        columns["first_visit_cost"] = trial.cost[dwell : 2 * dwell].sum(axis=0)
        columns["return_cost"] = trial.cost[3 * dwell :].sum(axis=0)
    if np.isfinite(trial.theta_hat).any():
        columns |= _compute_identification_metrics(trial)
    if critic is not None and np.isfinite(trial.value).any() and not scenario.follows_path:
        for name, values in compute_critic_errors(critic, trial)._asdict().items():
            columns[f"critic_error_{name}"] = values
        columns["bellman_error"] = compute_bellman_error(critic.model, trial)
    return pd.DataFrame(columns)
