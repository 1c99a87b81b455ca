"""Calibration as nonlinear least squares: the unknowns z, the windows that are fitted, and the residuals."""

from typing import NamedTuple

import numpy as np

from sb3_sca.config.tasks import MAX_DELAY
from sb3_sca.logs.noise import NoiseLevels
from sb3_sca.logs.prediction import Candidate, Predictor, select_windows, subsample_indices
from sb3_sca.utils.arrays import Array


class LossConfig(NamedTuple):
    max_predicted_steps: int = 25_000  # in one evaluation of the loss
    error_scale_factor: float = 4.0  # times the median absolute error: where the robust loss stops being quadratic
    scaled_error_rms: float = 0.45  # the RMS of the errors after that scaling
    # The equations may clip a parameter, so a longer finite-difference step is tried if a short one has no effect.
    finite_difference_steps: tuple[float, ...] = (1e-5, 0.5, 1.5)


_CONFIG = LossConfig()


class CalibrationProblem:
    """The unknowns, and the split of the logs into training and held-out windows.

    A parameter is its initial value times exp(z) if it must be positive, and else that value plus ``scales``·z.
    """

    def __init__(self, predictor: Predictor, names: list[str]) -> None:
        model = predictor.model
        self.predictor = predictor
        self.names = names
        self._initial_values = np.array([model.nominal[name] for name in names])
        declared = [model.plant.parameters[name] for name in names]
        is_positive = [parameter.nominal > 0 and (parameter.range or (1,))[0] > 0 for parameter in declared]
        self._is_positive = np.array(is_positive, dtype=bool)
        self.is_logarithmic = self._is_positive & (self._initial_values > 0)
        self.scales = np.ones(len(names))

        self.delays = range(MAX_DELAY + 1)
        if any(log.is_undersampled for log, _ in predictor.segments):  # each delay would score different steps
            self.delays = range(model.task.action_delay, model.task.action_delay + 1)

        n_steps = len(predictor.segment_ids)
        self.horizons, starts = select_windows(predictor.segment_ids, max_horizon=n_steps // 15)
        max_horizon = self.horizons[-1]
        self.held_out_mask = np.arange(n_steps) // (4 * max_horizon) % 5 == 3  # every fifth block of steps
        held_out_counts = np.convolve(self.held_out_mask, np.ones(max_horizon + 1))[starts + max_horizon]
        self.training_starts = starts[held_out_counts == 0]
        self.held_out_starts = starts[held_out_counts > max_horizon]

    def decode_parameters(self, z: Array) -> Array:
        logarithmic_values = self._initial_values * np.exp(z * self.is_logarithmic)
        values = np.where(self.is_logarithmic, logarithmic_values, self._initial_values + self.scales * z)
        return np.where(self._is_positive, np.abs(values), values)

    def get_candidate(self, z: Array, delay: int) -> Candidate:
        return Candidate(dict(zip(self.names, self.decode_parameters(z).tolist(), strict=True)), delay)

    def fit_scales(self, loss: PredictionLoss) -> None:
        """Scale each linear parameter so that a unit change of its z changes the residuals by a norm of about 1."""
        n_unknowns = len(self.names)
        initial_residuals = loss.compute_residuals(np.zeros(n_unknowns), self.delays[0])
        for index in np.flatnonzero(~self.is_logarithmic):
            for step in np.logspace(-12, 0, 7):
                residuals = loss.compute_residuals(step * np.eye(n_unknowns)[index], self.delays[0])
                effect = np.linalg.norm((residuals - initial_residuals)[:-n_unknowns])  # without the prior's rows
                if effect > 1e-4:
                    self.scales[index] = step / effect
                    break


class PredictionLoss:
    """The multi-step prediction errors as a function of z and the delay, with the filter's gains fixed.

    The constructor runs the filter at its ``z``, ``delay`` and ``noise``.

    :param error_scales: (n_horizons, n_channels). By default, they follow from the median errors at that point.
    """

    def __init__(
        self,
        problem: CalibrationProblem,
        z: Array,
        delay: int,
        noise: NoiseLevels,
        horizons: Array,
        error_scales: Array | None = None,
    ) -> None:
        self._problem = problem
        self._horizons = horizons
        predictor = problem.predictor
        self.record = predictor.run_filter(problem.get_candidate(z, delay), noise)
        self.starts = subsample_indices(problem.training_starts, _CONFIG.max_predicted_steps // horizons[-1])
        # A prior of z ~ N(0, 1), weighted against the number of independent windows.
        window_overlap = np.where(problem.is_logarithmic, 2 * horizons[-1] - 1, 1)
        self.prior_weights = _CONFIG.scaled_error_rms * np.sqrt(window_overlap / len(problem.training_starts))
        if error_scales is None:
            errors = np.abs(self._compute_errors(z, delay)[0])
            errors[:, np.isnan(errors).all(axis=0)] = 0.0
            min_scales = predictor.initial_noise.sensor_std[predictor.channels] / 100
            error_scales = np.maximum(_CONFIG.error_scale_factor * np.nanmedian(errors, axis=0), min_scales)
        self.error_scales = error_scales

    def _compute_errors(self, z: Array, delay: int) -> tuple[Array, Array]:
        """Return each window's errors, with NaN past an action that wasn't logged, and θ − θ₀ at its start."""
        predictor = self._problem.predictor
        candidate = self._problem.get_candidate(z, delay)
        estimates = predictor.estimate_states(candidate, self.record)
        errors = predictor.compute_errors(candidate, estimates, self.starts, self._horizons)
        unlogged_counts = np.append(0, np.cumsum(~predictor.get_inputs(delay).action_logged))
        errors[unlogged_counts[self.starts[:, None] + self._horizons] > unlogged_counts[self.starts, None]] = np.nan
        return errors, np.nan_to_num(estimates.theta_offsets[self.starts], nan=1e3).clip(-1e3, 1e3)

    def compute_window_residuals(self, z: Array, delay: int) -> tuple[Array, Array]:
        """Return each window's scaled errors, and its term in the mean of θ − θ₀. arcsinh makes the loss robust."""
        errors, theta_offsets = self._compute_errors(z, delay)
        n_windows = len(errors)
        is_finite = np.isfinite(errors)
        counts = np.maximum(is_finite.sum(axis=0), n_windows / 20) * len(self._horizons)
        scaled_errors = np.arcsinh(np.where(is_finite, errors, 0.0) / self.error_scales) / np.sqrt(counts)
        return scaled_errors.reshape(n_windows, -1), theta_offsets / n_windows

    def compute_residuals(self, z: Array, delay: int) -> Array:
        """Return the scaled errors, the mean of θ − θ₀ (so that θ can't absorb a parameter's error), and the prior."""
        errors, theta_offsets = self.compute_window_residuals(z, delay)
        return np.concatenate([errors.ravel(), theta_offsets.sum(axis=0), self.prior_weights * z])

    def compute_jacobian(self, z: Array, delay: int, residuals: Array) -> Array:
        """Return the Jacobian of ``residuals``, which are those at ``z`` and ``delay``, by forward differences."""
        columns = np.zeros((len(z), len(residuals)))
        for column, direction in zip(columns, np.eye(len(z)), strict=True):
            for step in _CONFIG.finite_difference_steps:
                column[:] = (self.compute_residuals(z + step * direction, delay) - residuals) / step
                if column[: -len(z)].any():
                    break
        return columns.T
