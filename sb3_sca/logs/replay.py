"""Run the controller's estimator and validity monitor over a log, in open loop."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import uniform_filter1d

from sb3_sca.estimation.estimator import ParameterEstimator
from sb3_sca.estimation.validity_monitor import REJECTED, RESIDUALS
from sb3_sca.logs.channels import (
    count_channels,
    get_channel_names,
    get_channel_std,
    predict_samples,
    subtract_samples,
    to_estimator_inputs,
    to_samples,
)
from sb3_sca.logs.flights import UNLOGGED_ANGLE_STD
from sb3_sca.logs.prediction import find_usable_runs
from sb3_sca.logs.reading import Log
from sb3_sca.logs.recordings import DraftModel
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

MAX_ROWS = 100_000  # of a longer log, every n-th step is kept
_CHUNK_STEPS = 4096
_SMOOTHING_ROWS = 25  # over which squared innovations are averaged to find the worst channel


@dataclass(frozen=True)
class Replay:
    """The estimate after each of ``steps``. It is held over the steps that aren't usable."""

    steps: Array
    theta: Array
    theta_std: Array
    reasons: list[str | None]
    rejected: Array
    n_rejected: int  # of all usable steps, like `n_missing`
    n_missing: int
    worst_channel_counts: dict[str, int]  # over the rows that were rejected for their residuals, most frequent first

    def to_table(self, model: Model, log: Log) -> pd.DataFrame:
        eta = model.space.decode(self.theta)
        eta_std = model.space.decode_std(self.theta, self.theta_std)
        columns = {"time": self.steps * log.dt}
        for index, name in enumerate(model.space.names):
            columns |= {name: eta[:, index], f"{name}_std": eta_std[:, index]}
        return pd.DataFrame(columns).assign(fallback=self.reasons, used=log.usable[self.steps])


def _adapt_model(model: Model, log: Log) -> Model:
    """Return a copy into which logged parameters can be written, with high sensor noise on unlogged angles."""
    if not (isinstance(model, PlantModel) and (log.parameters or log.unlogged_angles)):
        return model
    sensor_std = model.sensor_std[: count_channels(model)].copy()
    sensor_std[log.unlogged_angles] = UNLOGGED_ANGLE_STD
    return DraftModel(model.task.replace(sensor_noise=sensor_std.tolist()))


def _compute_normalized_innovations(model: Model, log: Log, step: int, estimator: ParameterEstimator) -> Array:
    """Return each channel's innovation at ``step`` in standard deviations, before the estimator's update."""
    n_x = model.n_tangent
    theta = estimator.filter.theta
    covariance = estimator.filter.covariance[0]  # of (δ, θ), or of θ alone
    action = log.actions[None, max(step - 1 - model.action_delay, 0)].copy()
    predicted = model.linearize(estimator.filter.states, action, theta)
    if model.n_outputs:
        measurement_jacobian = model.predict_measurement(predicted.state, theta)[1][0, :, :n_x]
    else:
        measurement_jacobian = np.eye(count_channels(model), n_x)
    jacobian = measurement_jacobian @ predicted.jacobian[0, :n_x, predicted.jacobian.shape[2] - len(covariance) :]
    variance = ((jacobian @ covariance) * jacobian).sum(axis=1)
    variance += measurement_jacobian**2 @ predicted.error_std[0, :n_x] ** 2
    sample = to_samples(model, log.measurements[None, step])
    innovations = subtract_samples(model, sample, predict_samples(model, predicted.state, theta))[0]
    return innovations / np.sqrt(np.abs(variance) + get_channel_std(model) ** 2)


def _iter_measurements(model: Model, log: Log, run: slice) -> Iterator[Array]:
    """Yield batches of one row. They are converted in chunks, for speed at bounded memory."""
    for start in range(run.start, run.stop, _CHUNK_STEPS):
        yield from to_estimator_inputs(model, log.measurements[start : min(start + _CHUNK_STEPS, run.stop)])[:, None]


def _iter_updates(model: Model, log: Log, estimator: ParameterEstimator) -> Iterator[tuple[int, Array | float]]:
    """Update ``estimator`` at each usable step. Yield the step, and its innovations while the residual check fails."""
    parameter_names = list(getattr(model, "nominal", ()))
    values_by_slot = {parameter_names.index(name): values for name, values in log.parameters.items()}
    for run in find_usable_runs(log):
        measurements = _iter_measurements(model, log, run)
        estimator.start(next(measurements))
        yield run.start, 0.0
        for step, measurement in enumerate(measurements, run.start + 1):
            for slot, values in values_by_slot.items():
                model.kernel_handle["nominal"][0, slot] = values[step - 1]  # type: ignore[index]
            is_rejected = estimator.monitor.combined_reasons & RESIDUALS
            innovations = _compute_normalized_innovations(model, log, step, estimator) if is_rejected else 0.0
            estimator.update(measurement, applied=log.actions[None, step - 1].copy())
            yield step, innovations


def _find_worst_channels(names: list[str], innovations: Array) -> pd.Series:
    """Return, for each row, the name of the channel with the largest innovations around it."""
    mean_squares = uniform_filter1d(np.nan_to_num(innovations).clip(-1e6, 1e6) ** 2, _SMOOTHING_ROWS, axis=0)
    return pd.Series(np.array(names)[mean_squares.argmax(axis=1)])


def replay_log(model: Model, log: Log) -> Replay:
    """Replay each run of usable steps as one episode."""
    model = _adapt_model(model, log)
    estimator = ParameterEstimator(model, 1, protect=False)
    monitor = estimator.monitor
    n_steps = len(log.actions)
    stride = math.ceil(n_steps / MAX_ROWS)
    steps = np.arange((n_steps - 1) % stride, n_steps, stride)  # including the last one
    is_missing = np.asarray(np.isnan(log.measurements).all(axis=1)) & log.usable
    theta = np.tile(estimator.filter.theta, (len(steps), 1))
    theta_std = np.tile(estimator.filter.theta_std, (len(steps), 1))
    flags = np.zeros(len(steps), dtype=np.int64)
    innovations = np.zeros((len(steps), count_channels(model)), np.float32)
    reasons: list[str | None] = [None] * len(steps)
    n_rejected = 0
    for step, step_innovations in _iter_updates(model, log, estimator):
        n_rejected += bool(monitor.combined_reasons & REJECTED)
        row, remainder = divmod(step - steps[0], stride)
        if remainder == 0:
            theta[row] = estimator.filter.theta[0]
            theta_std[row] = estimator.filter.theta_std[0]
            flags[row] = monitor.reasons[0]
            innovations[row] = step_innovations
            reasons[row] = monitor.get_reason(0) if is_missing[step] or flags[row] & REJECTED else None
    worst_channels = _find_worst_channels(get_channel_names(model, log), innovations)[flags & RESIDUALS > 0]
    for row, name in worst_channels.items():
        reasons[row] = f"{reasons[row]}; {name} fits worst"
    latest_usable_rows = np.maximum.accumulate(np.arange(len(steps)) * log.usable[steps])
    return Replay(
        steps=steps,
        theta=theta[latest_usable_rows],
        theta_std=theta_std[latest_usable_rows],
        reasons=reasons,
        rejected=flags & REJECTED > 0,
        n_rejected=n_rejected,
        n_missing=int(is_missing.sum()),
        worst_channel_counts=worst_channels.value_counts().to_dict(),
    )
