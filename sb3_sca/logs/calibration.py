"""Fit a plant's parameters, noise and latency to logs, by robust Gauss–Newton steps on prediction errors.

Each iteration runs the filter once, then steps the parameters and the delay with its gains fixed, and then the noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from sb3_sca.config.tasks import MAX_DELAY
from sb3_sca.estimation.least_squares import compute_gauss_newton_step
from sb3_sca.logs.intervals import Interval, compute_jackknife_covariance, find_connected_groups, sum_by_block
from sb3_sca.logs.loss import CalibrationProblem, PredictionLoss
from sb3_sca.logs.noise import NoiseLevels, NoiseSearch, compute_deviance, has_white_innovations
from sb3_sca.logs.prediction import HORIZONS, Predictor, find_usable_runs, subsample_indices
from sb3_sca.logs.prediction_metrics import PredictionMetrics, evaluate_plant_predictions
from sb3_sca.logs.reading import Log
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import match_name


class CalibrationConfig(NamedTuple):
    min_consecutive_steps: int = 100
    max_one_step_iterations: int = 30
    max_multi_step_iterations: int = 7
    max_logarithmic_step: float = 0.7
    step_sizes: tuple[float, ...] = (1.0, 0.3, 0.05)  # of the backtracking line search
    loss_tolerance: float = 2e-3  # the relative decrease below which the iteration stops
    final_loss_tolerance: float = 0.01  # the same, for counting as converged at the iteration limit
    deviance_tolerance: float = 2.0  # replaces `loss_tolerance` if the innovations are white
    max_held_out_windows: int = 3000
    uncertain_half_width: float = 0.4  # in z; parameters with wider intervals are reported as confounded
    confounded_correlation: float = 0.4


_CONFIG = CalibrationConfig()


@dataclass(frozen=True)
class Calibration:
    parameters: dict[str, Interval]  # with 95% intervals
    delay: Interval  # [steps] with the range of delays that fit as well
    noise: NoiseLevels
    logged_channel_mask: Array
    confounded: list[list[str]]  # groups of which only a combination is identified; a group of one isn't identified
    horizon: int  # how many steps ahead the fit predicted
    converged: bool
    held_out: PredictionMetrics


class _Iterate(NamedTuple):
    z: Array
    delay: int
    noise_search: NoiseSearch
    converged: bool = False

    def build_loss(self, problem: CalibrationProblem, horizons: Array, scales: Array | None = None) -> PredictionLoss:
        return PredictionLoss(problem, self.z, self.delay, self.noise_search.noise, horizons, scales)


def _step_parameters(
    problem: CalibrationProblem, loss: PredictionLoss, iterate: _Iterate, delay_radius: int
) -> tuple[_Iterate, float]:
    """Take a Gauss–Newton step, and move the delay by up to ``delay_radius``. Also return the relative loss decrease.

    Each delay gets its own step from the same Jacobian, since a lag parameter can compensate for part of a delay.
    """
    delays = [delay for delay in problem.delays if abs(delay - iterate.delay) <= delay_radius]
    current_index = delays.index(iterate.delay)
    residuals = np.array([loss.compute_residuals(iterate.z, delay) for delay in delays])
    jacobian = loss.compute_jacobian(iterate.z, iterate.delay, residuals[current_index])
    steps = -compute_gauss_newton_step(jacobian, residuals)[0]  # negated, since this is the residuals' Jacobian
    step_lengths = np.abs(steps[:, problem.is_logarithmic]).max(axis=1, initial=0, keepdims=True)
    steps /= np.maximum(step_lengths / _CONFIG.max_logarithmic_step, 1.0)
    predicted_losses = ((residuals + steps @ jacobian.T) ** 2).sum(axis=1)

    best_iterate = iterate
    best_loss = initial_loss = np.sum(residuals[current_index] ** 2)
    for index in sorted({current_index, *np.argsort(predicted_losses, kind="stable")[:2]}):
        for step_size in _CONFIG.step_sizes:
            z = iterate.z + step_size * steps[index]
            new_loss = np.sum(loss.compute_residuals(z, delays[index]) ** 2)
            if new_loss < best_loss:
                best_iterate = iterate._replace(z=z, delay=delays[index])
                best_loss = new_loss
            if new_loss < initial_loss:
                break
    return best_iterate, float(1 - best_loss / initial_loss) if initial_loss else 0.0


def _optimize_alternately(
    problem: CalibrationProblem, iterate: _Iterate, horizons: Array, delay_radii: Sequence[int] = ()
) -> _Iterate:
    """Step the parameters and the noise in turn. The first iterations search the delay within ``delay_radii``."""
    predictor = problem.predictor
    is_one_step = len(horizons) == 1
    for iteration in range(_CONFIG.max_one_step_iterations if is_one_step else _CONFIG.max_multi_step_iterations):
        loss = iterate.build_loss(problem, horizons)
        delay_radius = delay_radii[iteration] if iteration < len(delay_radii) else 0
        iterate, loss_decrease = _step_parameters(problem, loss, iterate, delay_radius)
        iterate = iterate._replace(noise_search=iterate.noise_search.advance(loss.record, 1.0 - problem.held_out_mask))
        if iteration + 1 < len(delay_radii):
            continue
        if is_one_step and has_white_innovations(loss.record, predictor.channels):
            record = predictor.run_filter(problem.get_candidate(iterate.z, iterate.delay), iterate.noise_search.noise)
            deviance_change = compute_deviance(record).sum() - compute_deviance(loss.record).sum()
            converged = abs(deviance_change) < _CONFIG.deviance_tolerance
        else:
            converged = loss_decrease < _CONFIG.loss_tolerance
        if converged:
            return iterate._replace(converged=True)
    return iterate._replace(converged=loss_decrease < _CONFIG.final_loss_tolerance)


def _fit_parameters(problem: CalibrationProblem, max_horizon: int) -> tuple[_Iterate, Array]:
    """Return the fit, and the horizons that it was fitted at.

    It starts one step ahead, where a poor model can't diverge. If that leaves white innovations, the model is right,
    and longer horizons would only add bias, since later commands depend on disturbances (feedback). Otherwise the logs
    are smoothed or the model is incomplete, and multi-step errors are more informative.
    """
    initial_noise = problem.predictor.initial_noise
    horizons = problem.horizons[:1]
    iterate = _Iterate(np.zeros(len(problem.names)), problem.delays[0], NoiseSearch(initial_noise, initial_noise))
    problem.fit_scales(iterate.build_loss(problem, horizons))
    iterate = _optimize_alternately(problem, iterate, horizons, delay_radii=[MAX_DELAY] * 2 + [2] * 5)
    if has_white_innovations(iterate.build_loss(problem, horizons).record, problem.predictor.channels):
        return iterate, horizons
    horizons = problem.horizons[problem.horizons <= max_horizon]
    for count in range(3, len(horizons), 2):  # lengthen the horizon gradually
        iterate, _ = _step_parameters(problem, iterate.build_loss(problem, horizons[:count]), iterate, delay_radius=1)
    return _optimize_alternately(problem, iterate, horizons, delay_radii=[2] * 3), horizons


def _select_delay(problem: CalibrationProblem, initial: _Iterate, horizons: Array) -> tuple[_Iterate, list[int]]:
    """Refit at neighboring delays until they are significantly worse. Return the best fit, and the plausible delays."""
    error_scales = initial.build_loss(problem, horizons).error_scales

    def compute_block_losses(iterate: _Iterate) -> Array:
        loss = iterate.build_loss(problem, horizons, error_scales)
        if len(horizons) == 1:
            window_losses = compute_deviance(loss.record)[loss.starts + 1]
        else:
            window_losses = (loss.compute_window_residuals(iterate.z, iterate.delay)[0] ** 2).sum(axis=1)
        return sum_by_block(window_losses, loss.starts, problem.horizons[-1])

    def is_significantly_worse(delay: int) -> bool:
        """A paired test against the best delay so far, at two standard errors."""
        excess = block_losses[delay] - min(block_losses.values(), key=np.sum)
        return bool(excess.sum() > 2 * np.sqrt(len(excess)) * excess.std(ddof=1))

    fits = {initial.delay: initial}
    block_losses = {initial.delay: compute_block_losses(initial)}
    for direction in (-1, 1):
        delay = initial.delay
        failure_count = 0
        while delay + direction in problem.delays and not is_significantly_worse(delay) and failure_count < 2:
            iterate = fits[delay]._replace(delay=delay + direction)
            delay += direction
            iterate, _ = _step_parameters(problem, iterate.build_loss(problem, horizons), iterate, delay_radius=0)
            fits[delay] = _optimize_alternately(problem, iterate, horizons)
            block_losses[delay] = compute_block_losses(fits[delay])
            failure_count += block_losses[delay].sum() >= block_losses[delay - direction].sum()
    best_delay = min(fits, key=lambda delay: block_losses[delay].sum())
    return fits[best_delay], [delay for delay in fits if not is_significantly_worse(delay)]


def _estimate_covariance(problem: CalibrationProblem, iterate: _Iterate, horizons: Array) -> tuple[Array, int]:
    """Return the block-jackknife covariance of z, and the number of blocks."""
    loss = iterate.build_loss(problem, horizons)
    jacobian = loss.compute_jacobian(iterate.z, iterate.delay, loss.compute_residuals(iterate.z, iterate.delay))
    errors, theta_offsets = loss.compute_window_residuals(iterate.z, iterate.delay)
    error_jacobians = jacobian[: errors.size].reshape(*errors.shape, len(iterate.z))
    offset_jacobian = jacobian[errors.size : errors.size + theta_offsets.shape[1]]
    gradients = np.einsum("we,wep->wp", errors, error_jacobians) + theta_offsets @ offset_jacobian
    block_gradients = sum_by_block(gradients, loss.starts, problem.horizons[-1])
    block_information = sum_by_block(error_jacobians.mT @ error_jacobians, loss.starts, problem.horizons[-1])
    information = jacobian.T @ jacobian
    covariance = compute_jackknife_covariance(information, block_information, block_gradients, loss.prior_weights)
    return covariance, len(block_gradients)


def _compute_intervals(
    problem: CalibrationProblem, iterate: _Iterate, horizons: Array
) -> tuple[dict[str, Interval], list[list[str]]]:
    """Return the parameters' 95% intervals, and the groups of uncertain parameters whose errors are correlated."""
    covariance, n_blocks = _estimate_covariance(problem, iterate, horizons)
    std = np.sqrt(covariance.diagonal())
    half_widths = stdtrit(n_blocks - 1, 0.975) * std
    values = problem.decode_parameters(iterate.z)
    factors = np.exp(np.minimum(half_widths, 20) * problem.is_logarithmic)
    margins = half_widths * problem.scales * ~problem.is_logarithmic
    rows = np.column_stack([values, values / factors - margins, values * factors + margins]).tolist()
    intervals = {name: Interval(*row) for name, row in zip(problem.names, rows, strict=True)}

    is_uncertain = half_widths > _CONFIG.uncertain_half_width
    is_correlated = np.abs(covariance) > _CONFIG.confounded_correlation * np.outer(std, std)
    return intervals, find_connected_groups(problem.names, is_correlated & np.outer(is_uncertain, is_uncertain))


def _resolve_names(model: PlantModel, logs: Sequence[Log], names: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(match_name(model.task.name, "parameter", name, model.nominal) for name in names))
    for name in names:
        if name in logs[0].parameters:
            raise ValueError(f"{name!r} is read from the logs, so it can't be fitted too.")
        if model.plant.parameters[name].source != "transition":
            raise ValueError(f"{name!r} doesn't affect the dynamics of {model.task.name}, so a log can't calibrate it.")
    return names


def calibrate(model: PlantModel, logs: Sequence[Log], names: Sequence[str], horizon: int = HORIZONS[-1]) -> Calibration:
    """Fit the parameters ``names``, the noise and the delay. Every fifth block of steps is held out for evaluation.

    :param horizon: The maximum number of steps that the fit predicts ahead.
    """
    names = _resolve_names(model, logs, names)
    longest_run = max(run.stop - run.start for log in logs for run in find_usable_runs(log))
    if longest_run < _CONFIG.min_consecutive_steps:
        raise ValueError(
            f"Calibration needs {_CONFIG.min_consecutive_steps} usable steps in a row, "
            f"but the logs have only {longest_run}."
        )
    predictor = Predictor(model, logs)
    problem = CalibrationProblem(predictor, names)
    iterate, horizons = _fit_parameters(problem, horizon)
    iterate, plausible_delays = _select_delay(problem, iterate, horizons)
    intervals, confounded = _compute_intervals(problem, iterate, horizons)

    candidate = problem.get_candidate(iterate.z, iterate.delay)
    noise = iterate.noise_search.noise
    estimates = predictor.estimate_states(candidate, predictor.run_filter(candidate, noise))
    starts = subsample_indices(problem.held_out_starts, _CONFIG.max_held_out_windows)
    return Calibration(
        parameters=intervals,
        delay=Interval(iterate.delay, min(plausible_delays), max(plausible_delays)),
        noise=noise,
        logged_channel_mask=predictor.logged_channel_mask,
        confounded=confounded,
        horizon=int(horizons[-1]),
        converged=iterate.converged,
        held_out=evaluate_plant_predictions(predictor, candidate, noise, estimates, starts, problem.horizons),
    )
