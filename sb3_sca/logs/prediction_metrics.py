"""A model's multi-step prediction errors on a log, beside those of a naive predictor."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sb3_sca.logs import flights
from sb3_sca.logs.channels import get_channel_names, is_flight, predict_samples, subtract_samples
from sb3_sca.logs.noise import NoiseLevels
from sb3_sca.logs.prediction import Candidate, Predictor, StateEstimates
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

_COMPARISON_HORIZON = 10  # [steps] at which `over_naive` is computed
_MAX_OVER_NAIVE = 1.25


@dataclass(frozen=True)
class PredictionMetrics:
    prediction: pd.DataFrame
    """RMS errors by ``quantity`` and ``steps`` ahead: ``model`` (with η̂), ``nominal`` (at η₀) and ``naive``."""
    channels: pd.DataFrame
    """By channel: the ``bias`` and ``rms`` of the residual, the ``sensor_noise``, and the error ``over_naive``."""
    residuals: pd.DataFrame
    """One step ahead, by window and channel."""

    @property
    def poorly_predicted_channels(self) -> list[str]:
        """The channels that the model predicts clearly worse than the naive predictor does, the worst first."""
        ratios = self.channels.over_naive.sort_values(ascending=False)
        return list(ratios.index[ratios > _MAX_OVER_NAIVE])


def _compute_rms(errors: Array) -> Array:
    """Average over the finite entries of axis 0."""
    is_finite = np.isfinite(errors)
    with np.errstate(invalid="ignore"):
        return np.sqrt((np.where(is_finite, errors, 0.0) ** 2).sum(axis=0) / is_finite.sum(axis=0))


def compute_naive_errors(model: Model, samples: Array, estimates: Array, starts: Array, horizons: Array) -> Array:
    """Hold every measurement, but move a position at its velocity. ``estimates`` replace missing samples."""
    origins = np.where(np.isfinite(samples[starts]), samples[starts], estimates[starts])
    velocity_indices = list(model.plant.goal_rate_indices) if isinstance(model, PlantModel) else []
    errors = []
    for horizon in horizons:
        predictions = origins.copy()
        if velocity_indices and not model.n_outputs:
            predictions[:, model.goal_indices] += horizon * model.dt * origins[:, velocity_indices]
        errors.append(subtract_samples(model, samples[starts + horizon], predictions))
    return np.stack(errors, axis=1)


def summarize_errors(
    model: Model, names: list[str], sensor_std: Array, errors: Mapping[str, Array], horizons: Array, dt: float
) -> PredictionMetrics:
    """``errors`` has the keys ``model``, ``nominal`` and ``naive``, each (n_windows, n_horizons, len(names))."""
    rms = {key: _compute_rms(values) for key, values in errors.items()}
    quantities = flights.QUANTITIES if is_flight(model) else {name: (name,) for name in names}
    rows = []
    for quantity, members in quantities.items():
        if columns := [names.index(name) for name in members if name in names]:
            for index, horizon in enumerate(horizons):
                norms = {key: np.linalg.norm(values[index, columns]) for key, values in rms.items()}
                rows.append({"quantity": quantity, "steps": horizon, "time": horizon * dt} | norms)
    residuals = pd.DataFrame(errors["model"][:, 0], columns=names)
    comparison_index = np.flatnonzero(horizons <= _COMPARISON_HORIZON)[-1]
    naive_rms = np.maximum(rms["naive"][comparison_index], np.maximum(sensor_std, 1e-30))
    channels = {
        "bias": residuals.mean(),
        "rms": rms["model"][0],
        "sensor_noise": sensor_std,
        "over_naive": rms["model"][comparison_index] / naive_rms,
    }
    return PredictionMetrics(pd.DataFrame(rows), pd.DataFrame(channels, index=names), residuals)


def evaluate_plant_predictions(
    predictor: Predictor,
    candidate: Candidate,
    noise: NoiseLevels,
    estimates: StateEstimates,
    starts: Array,
    horizons: Array,
) -> PredictionMetrics:
    """Predict from ``estimates`` at each of ``starts``, and also from those of a filter that keeps θ at θ₀."""
    model = predictor.model
    channels = predictor.channels
    nominal_noise = noise._replace(random_walk_std=np.zeros_like(noise.random_walk_std))
    nominal_estimates = predictor.estimate_states(candidate, predictor.run_filter(candidate, nominal_noise))
    estimated_samples = predict_samples(model, estimates.states, estimates.theta_offsets + model.space.nominal_theta)
    errors = {
        "model": predictor.compute_errors(candidate, estimates, starts, horizons),
        "nominal": predictor.compute_errors(candidate, nominal_estimates, starts, horizons),
        "naive": compute_naive_errors(model, predictor.samples, estimated_samples, starts, horizons)[:, :, channels],
    }
    log = predictor.segments[0][0]
    names = [get_channel_names(model, log)[channel] for channel in channels]
    return summarize_errors(model, names, noise.sensor_std[channels], errors, horizons, log.dt)
