"""Multi-step prediction of logs by a plant's equations, for any values of its parameters and any action delay."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from sb3_sca.logs import observer
from sb3_sca.logs.channels import get_channel_std, predict_samples, subtract_samples, to_estimator_inputs, to_samples
from sb3_sca.logs.flights import UNLOGGED_ANGLE_STD
from sb3_sca.logs.noise import MAX_RANDOM_WALK_STD, NoiseLevels
from sb3_sca.logs.observer import FilterInputs, FilterRecord
from sb3_sca.logs.reading import Log
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.initial_state import estimate_initial_state
from sb3_sca.utils.arrays import Array

HORIZONS = (1, 2, 5, 10, 20, 30, 50)  # [steps]
_MAX_TOTAL_STEPS = 30_000
_MIN_SEGMENT_STEPS = 12
_MAX_SEGMENT_STEPS = 5000
_DIVERGED_ERROR = 1e30


class Candidate(NamedTuple):
    """A version of the plant."""

    parameters: Mapping[str, float]  # those that differ from the model's nominal values
    delay: int  # [steps] between sending an action and its effect


class StateEstimates(NamedTuple):
    states: Array  # (n_steps, n_state)
    theta_offsets: Array  # (n_steps, n_conditions): θ − θ₀


def find_usable_runs(log: Log) -> list[slice]:
    """Return the runs of consecutive usable steps."""
    return [run for (run,) in ndimage.find_objects(ndimage.label(log.usable)[0])]


def select_segments(logs: Sequence[Log]) -> list[tuple[Log, Array]]:
    """Return each segment's log and step indices. Of long logs, return an evenly spaced subset."""
    segments = [
        (log, range(start, min(start + _MAX_SEGMENT_STEPS, run.stop)))
        for log in logs
        for run in find_usable_runs(log)
        for start in range(run.start, run.stop - _MIN_SEGMENT_STEPS + 1, _MAX_SEGMENT_STEPS)
    ]
    total_steps = sum(len(steps) for _, steps in segments)
    count = len(segments) * _MAX_TOTAL_STEPS // max(total_steps, _MAX_TOTAL_STEPS)
    selected = [segments[index] for index in np.linspace(0, len(segments) - 1, count).round().astype(int)]
    return [(log, np.array(steps)) for log, steps in selected]


def get_segment_ids(segments: Sequence[tuple[Log, Array]]) -> Array:
    """Return the segment's index for each step of the concatenated ``segments``."""
    return np.repeat(np.arange(len(segments)), [len(steps) for _, steps in segments])


def select_windows(segment_ids: Array, max_horizon: int = HORIZONS[-1]) -> tuple[Array, Array]:
    """Return the horizons that fit in the segments, and the steps to predict from, after the filter's warm-up."""
    lengths = np.bincount(segment_ids)
    max_horizon = max(min(int(lengths.max()) // 4, max_horizon), 1)
    horizons = np.array([horizon for horizon in HORIZONS if horizon <= max_horizon])
    offsets = np.arange(len(segment_ids)) - (np.cumsum(lengths) - lengths)[segment_ids]
    starts = np.flatnonzero((offsets >= horizons[-1]) & (offsets + horizons[-1] < lengths[segment_ids]))
    return horizons, starts


def subsample_indices(indices: Array, max_count: int) -> Array:
    """Sample at random, since a regular stride could always miss the samples of a slow sensor."""
    if len(indices) <= max_count:
        return indices
    return np.sort(np.random.default_rng(0).choice(indices, max_count, replace=False))


class Predictor:
    """Filters and predicts the concatenated segments of ``logs``."""

    def __init__(self, model: PlantModel, logs: Sequence[Log]) -> None:
        self.model = model
        self.segments = select_segments(logs)
        self.segment_ids = get_segment_ids(self.segments)
        segment_samples = [to_samples(model, log.measurements[steps]) for log, steps in self.segments]
        self.samples = np.vstack(segment_samples)
        self._initial_states = self._estimate_initial_states(segment_samples)
        self._parameter_slots = {name: slot for slot, name in enumerate(model.nominal)}
        self._logged_parameters = list(logs[0].parameters)
        self._unlogged_angles = logs[0].unlogged_angles
        self._inputs_by_delay: dict[int, FilterInputs] = {}

        origin = predict_samples(model, model.equilibrium_state[None], model.space.nominal_theta[None])
        self._is_measured = np.isfinite(subtract_samples(model, self.samples, origin.repeat(len(self.samples), axis=0)))
        self.logged_channel_mask = np.asarray(self._is_measured.any(axis=0))
        self.logged_channel_mask[self._unlogged_angles] = False
        exogenous_channels = () if model.n_outputs else model.plant.exogenous
        self.channels = np.setdiff1d(np.flatnonzero(self.logged_channel_mask), exogenous_channels)
        """The indices of the channels that are both logged and predicted."""
        self.initial_noise = self._estimate_initial_noise()

    def _estimate_initial_states(self, segment_samples: list[Array]) -> Array:
        """Use the first finite value of each column in each segment."""
        model = self.model
        columns = np.arange(self.samples.shape[1])
        first_samples = np.array([samples[np.isfinite(samples).argmax(axis=0), columns] for samples in segment_samples])
        if model.n_outputs:
            return estimate_initial_state(model, to_estimator_inputs(model, first_samples))[0]
        return model.estimate_hidden_states(
            np.where(np.isfinite(first_samples), first_samples, model.equilibrium_state)
        )

    def _estimate_initial_noise(self) -> NoiseLevels:
        """Estimate the process noise from the samples' first differences, and the sensor noise from their second."""
        model = self.model
        sensor_std = get_channel_std(model).copy()
        if model.n_outputs:
            process_std = 0.01 * np.sqrt(model.start_covariance.diagonal())
        else:
            process_std = 0.1 * model.measurement_std[: model.n_tangent]
            process_std[len(sensor_std) :] /= 1000  # or hidden states would absorb the error of a wrong parameter
        for channel in np.flatnonzero(self.logged_channel_mask):
            samples = self.samples[self._is_measured[:, channel]]
            changes = subtract_samples(model, samples[1:], samples[:-1])[:, channel]
            if len(changes) > 2 and changes.any():
                typical_change = np.quantile(np.abs(changes), 0.9) or np.abs(changes).mean()
                sensor_std[channel] = max(np.quantile(np.abs(np.diff(changes)), 0.9) / 4, typical_change / 100)
                if not model.n_outputs:
                    process_std[channel] = typical_change / 3
        return NoiseLevels(sensor_std, process_std, np.full(len(model.space), MAX_RANDOM_WALK_STD / 100))

    def get_inputs(self, delay: int) -> FilterInputs:
        """Return the kernels' inputs, with each action taking effect ``delay`` steps after it was sent."""
        if delay not in self._inputs_by_delay:
            sent_steps = [(log, np.maximum(steps - delay, 0)) for log, steps in self.segments]
            is_in_log = np.concatenate([steps >= delay for _, steps in self.segments])
            parameter_values = np.empty((len(self.samples), len(self._logged_parameters)))
            for index, name in enumerate(self._logged_parameters):
                parameter_values[:, index] = np.concatenate(
                    [log.parameters[name][steps] for log, steps in self.segments]
                )
            self._inputs_by_delay[delay] = FilterInputs(
                samples=self.samples,
                has_outputs=bool(self.model.n_outputs),
                actions=np.ascontiguousarray(np.vstack([log.actions[steps] for log, steps in sent_steps])),
                action_logged=is_in_log & np.concatenate([log.action_logged[steps] for log, steps in sent_steps]),
                action_recent=is_in_log & np.concatenate([log.action_recent[steps] for log, steps in sent_steps]),
                segment_ids=self.segment_ids,
                initial_states=self._initial_states,
                parameter_values=parameter_values,
                parameter_slots=np.array([self._parameter_slots[name] for name in self._logged_parameters], np.int64),
                exogenous_indices=np.array(self.model.plant.exogenous, np.int64),
            )
        return self._inputs_by_delay[delay]

    def _get_kernel_arguments(self, candidate: Candidate) -> tuple[Array, FilterInputs, Array]:
        """Return the plant's handle, the inputs and θ₀."""
        handle = self.model.kernel_handle.copy()
        for name, value in candidate.parameters.items():
            handle["nominal"][0, self._parameter_slots[name]] = value
        space = self.model.space
        eta = np.array([candidate.parameters.get(condition.name, condition.nominal) for condition in space.conditions])
        return handle, self.get_inputs(candidate.delay), space.encode(eta)

    def run_filter(self, candidate: Candidate, noise: NoiseLevels, theta_std: Array | None = None) -> FilterRecord:
        """Run the EKF. ``theta_std`` applies at the start of each segment, and defaults to θ's stationary one."""
        model = self.model
        n_steps = len(self.samples)
        n_y = len(noise.sensor_std)
        n_z = model.n_tangent + len(model.space)
        if model.n_outputs:
            state_std = np.sqrt(model.start_covariance.diagonal())
        else:
            state_std = model.measurement_std[: model.n_tangent].copy()
            state_std[:n_y] = 30 * np.hypot(noise.sensor_std, noise.process_std[:n_y])
        if theta_std is None:
            theta_std = noise.random_walk_std / np.sqrt(1 - observer.CONFIG.theta_decay**2)
        initial_std = np.append(state_std, theta_std)
        process_std = np.append(noise.process_std, noise.random_walk_std)
        sensor_std = noise.sensor_std.copy()
        sensor_std[self._unlogged_angles] = UNLOGGED_ANGLE_STD
        record = FilterRecord(
            gains=np.zeros((n_steps, n_y, n_z)),
            innovations=np.full((n_steps, n_y), np.nan),
            innovation_variances=np.ones((n_steps, n_y)),
            transition_jacobians=np.zeros((n_steps, n_z, n_z)),
            measurement_jacobians=np.zeros((n_steps, n_y, n_z)) if model.n_outputs else np.eye(n_y, n_z)[None],
        )
        observer.run_filter(*self._get_kernel_arguments(candidate), initial_std, process_std, sensor_std, record)
        return record

    def estimate_states(self, candidate: Candidate, record: FilterRecord) -> StateEstimates:
        """Filter with the fixed gains of ``record``."""
        handle, inputs, nominal_theta = self._get_kernel_arguments(candidate)
        states, thetas = observer.apply_gains(handle, inputs, nominal_theta, record)
        return StateEstimates(states, thetas - nominal_theta)

    def compute_errors(self, candidate: Candidate, estimates: StateEstimates, starts: Array, horizons: Array) -> Array:
        """Return measured minus predicted, (n_starts, n_horizons, len(channels)), with NaN for missing samples."""
        handle, inputs, nominal_theta = self._get_kernel_arguments(candidate)
        thetas = estimates.theta_offsets + nominal_theta
        errors = observer.compute_prediction_errors(handle, inputs, estimates.states, thetas, starts, horizons)
        errors = np.nan_to_num(errors[:, :, self.channels], nan=_DIVERGED_ERROR).clip(-_DIVERGED_ERROR, _DIVERGED_ERROR)
        return np.where(self._is_measured[:, self.channels][starts[:, None] + horizons], errors, np.nan)
