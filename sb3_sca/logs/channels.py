"""A model's channels: the outputs of its measurement map if it has one, and else the measured coordinates of δ.

A sample is what channel residuals are computed from: the outputs, or else a state with NaN for its hidden part.
"""

import numpy as np

from sb3_sca.logs import flights
from sb3_sca.logs.reading import Log
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


def is_flight(model: Model) -> bool:
    n_measurements = model.n_observed - model.n_reference
    return bool(model.frames) and not model.n_outputs and n_measurements == flights.MEASUREMENT_SIZE


def count_channels(model: Model) -> int:
    return model.n_outputs or model.n_tangent - model.n_hidden


def get_channel_names(model: Model, log: Log) -> list[str]:
    n_channels = count_channels(model)
    for names in (flights.CHANNELS if is_flight(model) else (), model.measurement_names, log.measurement_columns):
        if len(names) == n_channels:
            return list(names)
    return [f"x{index}" for index in range(n_channels)]


def get_channel_std(model: Model) -> Array:
    """Return the sensor noise that identification assumes for each channel."""
    if model.n_outputs:
        return model.measurement_std[-model.n_outputs :]
    return model.measurement_std[: count_channels(model)]


def to_estimator_inputs(model: Model, measurements: Array) -> Array:
    """Return the rows that the estimator takes. A log has no reference, so that is zero."""
    return model.from_observations(np.pad(measurements, ((0, 0), (0, model.n_reference)))).copy()


def to_samples(model: Model, measurements: Array) -> Array:
    return measurements.copy() if model.n_outputs else to_estimator_inputs(model, measurements)


def predict_samples(model: Model, states: Array, theta: Array) -> Array:
    return model.predict_measurement(states, theta)[0] if model.n_outputs else states


def subtract_samples(model: Model, samples: Array, origins: Array) -> Array:
    """Return ``samples`` minus ``origins``, (n, n_channels)."""
    return samples - origins if model.n_outputs else model.difference(samples, origins)[:, : count_channels(model)]
