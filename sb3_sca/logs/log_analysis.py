"""Analyze a whole log: which conditions have changed, which are confounded, and how well the model predicts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_sca.logs.channels import count_channels, get_channel_names, to_estimator_inputs
from sb3_sca.logs.intervals import find_connected_groups
from sb3_sca.logs.noise import MAX_RANDOM_WALK_STD, NoiseLevels, NoiseSearch
from sb3_sca.logs.prediction import (
    Candidate,
    Predictor,
    get_segment_ids,
    select_segments,
    select_windows,
    subsample_indices,
)
from sb3_sca.logs.prediction_metrics import (
    PredictionMetrics,
    compute_naive_errors,
    evaluate_plant_predictions,
    summarize_errors,
)
from sb3_sca.logs.reading import Log
from sb3_sca.logs.replay import Replay
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class AnalysisConfig(NamedTuple):
    change_threshold: float = 0.1  # a fraction of a condition's nominal value, or of its range if that includes zero
    initial_theta_std: float = 0.5
    noise_iterations: int = 8
    max_plant_windows: int = 4000
    max_env_windows: int = 100
    max_linearizations: int = 200
    null_space_eigenvalue: float = 3e-3  # of the sensitivities' Gram matrix, whose diagonal is 1
    null_space_coupling: float = 0.03  # the entry of the null space's projector above which conditions are grouped


_CONFIG = AnalysisConfig()


@dataclass(frozen=True)
class LogAnalysis:
    conditions: pd.DataFrame
    """By condition: ``nominal``, the ``median`` and ``spread`` over the log's second half, and ``changed``."""
    confounded: list[list[str]]
    metrics: PredictionMetrics


class _OperatingPoints(NamedTuple):
    """One row for each window's start."""

    states: Array
    actions: Array
    theta: Array


def _select_noise(predictor: Predictor, candidate: Candidate, theta_std: Array) -> NoiseLevels:
    """Use the task's noise if it has process noise on measured states. Otherwise estimate the noise from the log."""
    model = predictor.model
    initial_noise = predictor.initial_noise
    random_walk_std = np.full(len(model.space), MAX_RANDOM_WALK_STD)
    measured_process_std = model.process_std if model.n_outputs else model.process_std[: count_channels(model)]
    if measured_process_std.any():
        exogenous_indices = list(model.plant.exogenous)
        process_std = model.process_std.copy()
        process_std[exogenous_indices] = initial_noise.process_std[exogenous_indices]
        sensor_std = np.maximum(model.sensor_std[: count_channels(model)], 1e-3 * initial_noise.sensor_std)
        return NoiseLevels(sensor_std, process_std, random_walk_std)
    search = NoiseSearch(initial_noise, initial_noise)
    for _ in range(_CONFIG.noise_iterations):
        record = predictor.run_filter(candidate, search.noise, theta_std)
        search = search.advance(record, weights=np.ones(len(predictor.samples)))
    return search.noise._replace(random_walk_std=random_walk_std)


def _evaluate_plant(model: PlantModel, log: Log) -> tuple[PredictionMetrics, _OperatingPoints]:
    predictor = Predictor(model, [log])
    candidate = Candidate({}, model.task.action_delay)
    theta_std = np.full(len(model.space), _CONFIG.initial_theta_std)
    noise = _select_noise(predictor, candidate, theta_std)
    estimates = predictor.estimate_states(candidate, predictor.run_filter(candidate, noise, theta_std))
    horizons, starts = select_windows(predictor.segment_ids)
    starts = subsample_indices(starts, _CONFIG.max_plant_windows)
    metrics = evaluate_plant_predictions(predictor, candidate, noise, estimates, starts, horizons)
    actions = predictor.get_inputs(candidate.delay).actions[starts]
    theta = estimates.theta_offsets[starts] + model.space.nominal_theta
    return metrics, _OperatingPoints(estimates.states[starts], actions, theta)


def _evaluate_env(model: Model, log: Log, replay: Replay) -> tuple[PredictionMetrics, _OperatingPoints]:
    """An env's measurement is its state, so a prediction starts from that and from the online η̂."""
    segments = select_segments([log])
    steps = np.concatenate([segment_steps for _, segment_steps in segments])
    measured = to_estimator_inputs(model, log.measurements[steps])
    actions = log.actions[steps]
    horizons, starts = select_windows(get_segment_ids(segments))
    starts = subsample_indices(starts[np.isfinite(measured[starts]).all(axis=1)], _CONFIG.max_env_windows)
    theta = replay.theta[np.maximum(np.searchsorted(replay.steps, steps[starts], side="right") - 1, 0)]

    def compute_errors(theta: Array) -> Array:
        states = measured[starts]
        errors = []
        for horizon in range(1, horizons[-1] + 1):
            states = model.predict(states, actions[starts + horizon - 1], theta)
            if horizon in horizons:
                errors.append(model.difference(measured[starts + horizon], states))
        return np.stack(errors, axis=1)

    errors = {
        "naive": compute_naive_errors(model, measured, measured, starts, horizons),
        "model": compute_errors(theta),
        "nominal": compute_errors(np.tile(model.space.nominal_theta, (len(starts), 1))),
    }
    metrics = summarize_errors(model, get_channel_names(model, log), model.measurement_std, errors, horizons, log.dt)
    return metrics, _OperatingPoints(measured[starts], actions[starts], theta)


def _find_confounded_conditions(model: Model, points: _OperatingPoints) -> list[list[str]]:
    """Group the conditions that span the null space of the sensitivities ∂(next δ, y)/∂θ along the log.

    Every channel has the same weight, since a precise sensor doesn't make up for an inexact model.
    """
    n_x = model.n_tangent
    indices = subsample_indices(np.arange(len(points.states)), _CONFIG.max_linearizations)
    states, actions, theta = (values[indices] for values in points)
    transition_jacobian = model.linearize(states, actions, theta).jacobian[:, :n_x]
    measurement_jacobian = model.predict_measurement(states, theta)[1]
    sensitivities = np.nan_to_num(np.hstack([transition_jacobian, measurement_jacobian])[:, :, -len(model.space) :])
    channel_norms = np.linalg.norm(sensitivities, axis=(0, 2))
    rows = np.vstack(sensitivities / np.maximum(channel_norms, 1e-6 * channel_norms.max() + 1e-30)[:, None])
    rows /= np.maximum(np.linalg.norm(rows, axis=0), 1e-30)
    eigenvalues, eigenvectors = np.linalg.eigh(rows.T @ rows)
    null_space = eigenvectors[:, eigenvalues < _CONFIG.null_space_eigenvalue]
    return find_connected_groups(model.space.names, np.abs(null_space @ null_space.T) > _CONFIG.null_space_coupling)


def _summarize_conditions(model: Model, theta: Array) -> pd.DataFrame:
    space = model.space
    low, median, high = np.quantile(space.decode(theta[len(theta) // 2 :]), [0.16, 0.5, 0.84], axis=0)
    scales = [
        condition.nominal if condition.low > 0 else condition.high - condition.low for condition in space.conditions
    ]
    changed = np.abs(median - space.nominal) > np.maximum(_CONFIG.change_threshold * np.array(scales), high - low)
    columns = {"nominal": space.nominal, "median": median, "spread": (high - low) / 2, "changed": changed}
    return pd.DataFrame(columns, index=list(space.names))


def analyze_log(model: Model, log: Log, replay: Replay) -> LogAnalysis | None:
    """Return ``None`` if the log is too short to predict from, or an env's has too few complete measurements."""
    if not select_segments([log]):
        return None
    if isinstance(model, PlantModel):
        metrics, points = _evaluate_plant(model, log)
    elif np.isfinite(log.measurements[log.usable][:10_000]).all(axis=1).mean() > 0.5:
        metrics, points = _evaluate_env(model, log, replay)
    else:
        return None
    confounded = _find_confounded_conditions(model, points) if len(model.space) else []
    return LogAnalysis(_summarize_conditions(model, points.theta), confounded, metrics)
