"""The method's windowed identification: η̂ = argmin L_id(η; S_t).

L_id sums the squared, noise-weighted residuals of multi-step predictions. The window is split into short segments
whose initial states are unknowns too (multiple shooting), because one-step residuals would let sensor noise into the
regressors and bias η̂.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.ekf.residuals import compute_output_residuals
from sb3_sca.estimation.least_squares import compute_gauss_newton_step
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.initial_state import estimate_initial_state
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class WindowConfig(NamedTuple):
    max_iterations: int = 8
    max_step: float = 0.5  # in each coordinate of θ
    step_tolerance: float = 0.02
    prior_information: float = 3.0  # of a weak prior at the initial guess, for the directions that aren't excited
    chi_squared_threshold: float = 4.5  # [standard deviations of χ²] above which the model doesn't fit
    cauchy_scale: float = 3.0  # [standard deviations] of the robust loss on a learned state's residuals
    min_split_length: int = 6  # a shorter window isn't halved again


_CONFIG = WindowConfig()


class Transition(NamedTuple):
    """Measured states before and after a scaled action, relative to the same goal."""

    state: Array
    action: Array
    next_state: Array
    signals: Array


class WindowEstimate(NamedTuple):
    theta: Array
    theta_std: Array
    misfit: float  # the reduced χ², which is about 1 if the model explains the data
    fits: bool  # whether the χ² test passes
    length: int  # how many of the newest transitions the estimate describes


def _stack_transitions(window: Sequence[Transition]) -> Transition:
    return Transition(*map(np.array, zip(*window, strict=True)))


def _split_into_segments(window: Sequence[Transition], max_length: int) -> tuple[Transition, Array]:
    """Return contiguous segments, stacked as (step, segment, ...), and the mask of entries that aren't padding."""
    stacked = _stack_transitions(window)
    is_discontinuous = (np.abs(stacked.state[1:] - stacked.next_state[:-1]) > 0).any(axis=1)
    pieces = np.split(np.arange(len(window)), np.flatnonzero(is_discontinuous) + 1)
    segments = [segment for piece in pieces for segment in np.array_split(piece, math.ceil(len(piece) / max_length))]
    first, last = np.array([(segment[0], segment[-1]) for segment in segments]).T
    indices = first + np.arange((last - first).max() + 1)[:, None]
    return Transition(*(column[np.minimum(indices, last)] for column in stacked)), indices <= last


def _get_chi_squared_limit(degrees_of_freedom: Array | int) -> Array:
    return degrees_of_freedom + _CONFIG.chi_squared_threshold * np.sqrt(2 * degrees_of_freedom)


class _MultipleShootingLoss:
    """L_id for a model with a physical state. The segments' initial states are eliminated by variable projection."""

    def __init__(self, model: Model, window: Sequence[Transition]) -> None:
        self._model = model
        self._segments, self._valid_mask = _split_into_segments(window, model.identification_horizon)
        self._initial_mean = self._segments.state[0]
        self._initial_std = model.measurement_std[: model.n_tangent]
        if not model.is_full_state(self._initial_mean):
            self._initial_mean, covariance, is_measured = estimate_initial_state(model, self._initial_mean)
            self._initial_std = np.sqrt(np.abs(covariance.diagonal(axis1=1, axis2=2)))
            self._valid_mask &= is_measured.any(axis=1)
        self._initial_states = self._initial_mean

    def _predict_segments(self, theta: Array) -> tuple[Array, Array]:
        """Return whitened residuals (segment, row), and the predictions' Jacobian with respect to (initial δ, θ)."""
        model = self._model
        segments = self._segments
        states = self._initial_states
        n_x = model.n_tangent
        thetas = np.tile(theta, (len(states), 1))
        sensitivity = np.tile(np.eye(n_x + len(theta)), (len(states), 1, 1))  # ∂(δ_k, θ) / ∂(δ_0, θ)
        residuals = [model.difference(self._initial_mean, states) / self._initial_std]
        jacobians = [sensitivity[:, :n_x] / self._initial_std[..., None]]
        for k, is_valid in enumerate(self._valid_mask):
            predicted = model.linearize(states, segments.action[k], thetas)
            residual, output_jacobian = compute_output_residuals(
                model, predicted, thetas, segments.next_state[k], segments.signals[k]
            )
            model_std = np.sqrt(k + 1) * np.pad(predicted.error_std, ((0, 0), (0, model.n_outputs)))
            weight = (np.isfinite(residual) & is_valid[:, None]) / np.hypot(model.measurement_std, model_std)
            jacobian = predicted.jacobian @ sensitivity
            sensitivity[:, :n_x] = jacobian[:, :n_x]
            states = predicted.state
            residuals.append(np.where(weight > 0, residual, 0.0) * weight)
            jacobians.append(np.concatenate([jacobian, output_jacobian @ sensitivity], axis=1) * weight[:, :, None])
        return np.hstack(residuals), np.concatenate(jacobians, axis=1)

    def linearize(self, theta: Array) -> tuple[Array, Array]:
        """Return θ's Jacobian and the residuals, without the part that a change of the initial states explains."""
        n_x = self._model.n_tangent
        residuals, jacobian = self._predict_segments(theta)
        state_jacobian = jacobian[:, :, :n_x]
        system = np.dstack([jacobian[:, :, n_x:], residuals])  # [J_θ, r]: (segment, row, n_theta + 1)
        self._state_solution = np.linalg.solve(state_jacobian.mT @ state_jacobian, state_jacobian.mT @ system)
        self._projected_system = system - state_jacobian @ self._state_solution
        self._degrees_of_freedom = np.maximum(np.count_nonzero(residuals, axis=1) - n_x, 1)
        rows = np.vstack(self._projected_system)
        return rows[:, :-1], rows[:, -1]

    def apply_step(self, theta_step: Array) -> None:
        coefficients = np.append(-theta_step, 1.0)  # [J_θ, r] @ coefficients = r − J_θ·step
        self._initial_states = self._model.retract(self._initial_states, self._state_solution @ coefficients)
        self._chi_squared = ((self._projected_system @ coefficients) ** 2).sum(axis=1)

    def evaluate_fit(self) -> tuple[float, bool]:
        """Return the reduced χ², and whether every segment passes the χ² test."""
        skew_allowance = _CONFIG.chi_squared_threshold**2 / 2  # a segment has few degrees of freedom
        fits = (self._chi_squared <= _get_chi_squared_limit(self._degrees_of_freedom) + skew_allowance).all()
        return float(self._chi_squared.sum() / self._degrees_of_freedom.sum()), bool(fits)


class _ForecastLoss:
    """L_id for a learned state: the observer's one-step errors. The loss is robust, since the first lack a history."""

    def __init__(self, model: EnvModel, window: Sequence[Transition]) -> None:
        self._observer = model.observer
        self._transitions = _stack_transitions(window)

    def linearize(self, theta: Array) -> tuple[Array, Array]:
        """Return θ's Jacobian and the residuals, reweighted for the Cauchy loss (IRLS)."""
        inputs, _, targets, _ = self._transitions
        forecast = self._observer.forecast(inputs, np.tile(theta, (len(inputs), 1)))
        is_measured = np.isfinite(targets)
        self._residuals = ((targets - forecast.observations) / forecast.error_std)[is_measured]
        jacobian = (forecast.jacobian / forecast.error_std[..., None])[is_measured]
        root_weights = 1 / np.hypot(1, self._residuals / _CONFIG.cauchy_scale)
        return root_weights[:, None] * jacobian, root_weights * self._residuals

    def apply_step(self, theta_step: Array) -> None:
        """θ is the only unknown, so there is nothing else to update."""

    def evaluate_fit(self) -> tuple[float, bool]:
        """Return the reduced χ² of the clipped residuals, and whether it passes the χ² test."""
        chi_squared = np.minimum(self._residuals**2, _CONFIG.cauchy_scale**2).sum()
        degrees_of_freedom = max(len(self._residuals), 1)
        return float(chi_squared / degrees_of_freedom), bool(chi_squared <= _get_chi_squared_limit(degrees_of_freedom))


def _to_forecast_inputs(model: EnvModel, window: Sequence[Transition]) -> list[Transition]:
    """Replace each ``state`` by the observer's input: the history within the window. Missing values are held."""
    n_observed = model.n_observed
    initial_state = np.where(np.isfinite(window[0].state), window[0].state, model.equilibrium_state)
    history = model.observer.make_history(1)
    history.start(slice(None), initial_state[None, :n_observed])
    transitions = []
    for transition in window:
        inputs = history.get_forecast_inputs(transition.action[None])[0]
        observation = transition.next_state[:n_observed]
        transitions.append(transition._replace(state=inputs, next_state=observation))
        history.push(transition.action, np.where(np.isfinite(observation), observation, history.observations[:, 0]))
    return transitions


def _minimize_identification_loss(model: Model, window: Sequence[Transition], guess: Array) -> WindowEstimate:
    """Minimize L_id and a weak prior at ``guess``, by Gauss–Newton steps within θ's bounds."""
    loss: _ForecastLoss | _MultipleShootingLoss
    if isinstance(model, EnvModel) and model.state_is_learned:
        loss = _ForecastLoss(model, window)
    else:
        loss = _MultipleShootingLoss(model, window)
    prior_jacobian = np.sqrt(_CONFIG.prior_information) * np.eye(len(guess))
    theta = guess
    for _ in range(_CONFIG.max_iterations):
        jacobian, residuals = loss.linearize(theta)
        step, covariance = compute_gauss_newton_step(
            np.vstack([jacobian, prior_jacobian]), np.append(residuals, prior_jacobian @ (guess - theta))
        )
        step = np.clip(theta + step.clip(-_CONFIG.max_step, _CONFIG.max_step), *model.space.theta_bounds) - theta
        theta = theta + step
        loss.apply_step(step)
        if np.abs(step).max(initial=0.0) < _CONFIG.step_tolerance:
            break
    return WindowEstimate(theta, np.sqrt(np.abs(covariance.diagonal())), *loss.evaluate_fit(), len(window))


def identify_window(model: Model, window: Sequence[Transition], guess: Array) -> WindowEstimate:
    """Estimate θ from transitions in time order. If θ jumped among them, use only the newest."""
    if isinstance(model, EnvModel) and model.state_is_learned:
        window = _to_forecast_inputs(model, window)
    estimate = full_estimate = _minimize_identification_loss(model, window, guess)
    while not estimate.fits and estimate.length >= _CONFIG.min_split_length:
        estimate = _minimize_identification_loss(model, window[-(estimate.length // 2) :], guess)
    if estimate.fits or estimate is full_estimate:
        return estimate
    # If the older half doesn't fit either, the model is wrong throughout, and the full window averages best.
    older_estimate = _minimize_identification_loss(model, window[: len(window) // 2], guess)
    return estimate if older_estimate.fits else full_estimate
