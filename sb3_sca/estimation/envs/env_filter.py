"""A robust extended Kalman filter for the state and θ of a wrapped env, which learns the env's noise.

Without noise, the estimated noise vanishes within a few steps. The filter then reduces to Gauss–Newton steps in θ,
and a step that the simulator reproduces costs one prediction.
"""

from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.ekf import kalman
from sb3_sca.estimation.envs.algebra import (
    compute_squared_norm,
    get_diagonal,
    invert_valid_block,
    limit_variances,
    make_diagonal,
)
from sb3_sca.estimation.envs.linearization import Linearizer, LocalModel
from sb3_sca.estimation.envs.noise import KalmanStep, NoiseEstimator
from sb3_sca.estimation.least_squares import compute_gauss_newton_step
from sb3_sca.estimation.parameter_filter import ParameterFilter
from sb3_sca.models.gym.dynamics import MAX_ABS_VALUE
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class EnvFilterConfig(NamedTuple):
    """NIS is the normalized innovation squared, νᵀ·S⁻¹·ν, per channel. Thresholds are in standard deviations."""

    initial_noise: float = 0.02  # relative to the state's standard deviation

    # Outliers
    nonlinearity: float = 0.004  # the fraction of a squared residual that no linearization explains
    max_nis: float = 1.5  # above it, S is scaled up to fit, as with a Student-t weight
    glitch_threshold: float = 6.0
    max_glitch_fraction: float = 0.25  # of the channels in one step
    max_remaining_nis: float = 2.0  # without the glitches, the other channels must fit this well,
    max_remaining_fraction: float = 0.03  # or hold at most this fraction of the squared residual
    clip_threshold: float = 3.0  # a sample this near the limit of its channel is taken as clipped
    max_model_error: float = 0.2  # √Q relative to a typical step; a larger one is reported

    # Changes of θ, without noise
    innovation_threshold: float = 3.0  # a larger residual inflates θ's covariance in every direction
    inflation: float = 0.5  # the added variance, as a fraction of the squared step that would explain the residual
    jump_threshold: float = 0.2  # in units of θ; a longer step is reported as a jump
    converged_std: float = 0.02  # above this, steps without a residual are linearized too, so that σ can decrease
    relinearize_interval: int = 4  # steps between those linearizations

    # Changes of θ, with noise
    drift_decay: float = 0.85  # per step, of the sum of θ̂'s corrections
    drift_gain: float = 0.05  # the fraction of that sum's outer product that is added to θ's covariance
    drift_threshold: float = 3.5  # a larger sum is a jump
    jump_variance: float = 0.1  # added to each condition's variance after it


CONFIG = EnvFilterConfig()
# A network's errors are heavy-tailed and persistent, and they would hide an overestimate of the noise.
LEARNED_CONFIG = EnvFilterConfig(initial_noise=0.002, nonlinearity=0.1, drift_threshold=5.0)
_TYPICAL_STEP = 1e3  # in units of the model's resolution
_SATURATED_SCALE = 1e6  # of S, in a step that ends at a bound of the state and so gives only an inequality in θ


class EnvFilter(ParameterFilter):
    """Every channel of the state is measured, with unknown noise, and may be missing, clipped or a glitch."""

    model: EnvModel

    def __init__(self, model: Model, n_envs: int) -> None:
        assert isinstance(model, EnvModel)
        n_theta = len(model.space)
        self.model = model
        self._config = CONFIG if model.is_simulator else LEARNED_CONFIG
        self.states = np.tile(model.equilibrium_state, (n_envs, 1))
        self.theta = model.tile_nominal_theta(n_envs)
        self.events = np.zeros(n_envs, dtype=np.int64)
        self._resolution = np.array(model.metadata.resolution)
        state_std = np.maximum(model.typical_states().std(axis=0), _TYPICAL_STEP * self._resolution)
        self.noise = NoiseEstimator(n_envs, n_theta, state_std, self._resolution, self._config.initial_noise)
        self.error_variance = np.tile(self._resolution**2, (n_envs, 1))  # that the model stated most recently
        self.prediction_variance = np.zeros((n_envs, model.n_state))  # of the latest step, due to θ's uncertainty
        self._linearizer = Linearizer(model)
        self._n_state = model.n_state
        theta_variances = [kalman.compute_prior_variance(theta) for theta in model.space.nominal_theta]
        self._prior_variances = np.concatenate([state_std**2, theta_variances])
        self.covariance = np.tile(np.diag(self._prior_variances), (n_envs, 1, 1))
        self._step_counts = np.zeros(n_envs, dtype=np.int64)
        self._was_outlier = np.zeros((n_envs, model.n_state), dtype=bool)
        self._drift = np.zeros((n_envs, n_theta))
        self._drift_variance = np.zeros((n_envs, n_theta))
        self._is_converged = False

    def start(self, env_indices: Array | slice, measured: Array) -> None:
        is_measured = np.abs(measured) < MAX_ABS_VALUE
        self.noise.reset(env_indices)
        self.states[env_indices] = np.where(is_measured, measured, self.model.equilibrium_state)
        self.theta[env_indices] = self.model.space.nominal_theta
        variances = np.tile(self._prior_variances, (len(measured), 1))
        np.copyto(variances[:, : self._n_state], self.noise.sensor_variance[env_indices], where=is_measured)
        self.covariance[env_indices] = make_diagonal(variances)
        self.events[env_indices] = ~is_measured.all(axis=1) * kalman.MISSING
        self._step_counts[env_indices] = 0
        self._was_outlier[env_indices] = False
        self._drift[env_indices] = 0.0
        self._drift_variance[env_indices] = 0.0
        self._is_converged = False

    def set_estimate(self, env_index: int, theta: Array, theta_std: Array) -> None:
        self.theta[env_index] = theta
        state_variances = self.covariance[env_index].diagonal()[: self._n_state]
        self.covariance[env_index] = np.diag(np.concatenate([state_variances, theta_std**2]))
        self._is_converged = False

    def update(self, actions: Array, measured: Array, signals: Array | None = None) -> None:
        model = self.model
        predicted = model.predict(self.states, actions, self.theta)
        self._step_counts += 1
        if self._is_converged and (np.abs(measured - predicted) <= self._resolution).all():
            self.states = measured.copy()
            return
        is_measured = np.abs(measured) < MAX_ABS_VALUE
        measured = np.where(is_measured, measured, np.nan)
        is_predicted = np.abs(predicted) < MAX_ABS_VALUE
        clip_margin = self._config.clip_threshold * np.sqrt(self.noise.sensor_variance)
        is_clipped = np.abs(np.abs(measured) - model.limits) <= clip_margin
        valid_mask = is_measured & is_predicted & ~is_clipped
        residual = np.where(valid_mask, measured - predicted, 0.0)

        is_usable = valid_mask.any(axis=1)
        is_noiseless = self.noise.is_negligible & model.is_simulator
        is_exact = is_usable & is_noiseless & (np.abs(residual) <= self._resolution).all(axis=1)
        is_uncertain = self.theta_std.max(axis=1, initial=0.0) > self._config.converged_std
        is_due = is_uncertain & (self._step_counts % self._config.relinearize_interval == 0)
        self.events[:] = ~is_measured.all(axis=1) * kalman.MISSING | is_exact * kalman.EXACT_PREDICTION
        self.noise.record_exact_step(is_exact)
        self._was_outlier[is_exact] = False

        states = np.where(is_predicted, predicted, model.equilibrium_state)
        states = np.where(is_measured & ~(is_clipped & is_predicted), measured, states)
        rows = np.flatnonzero(is_usable & (~is_exact | is_due))
        if len(rows):
            is_saturated = model.is_at_bound(measured[rows])
            correction = self._correct_estimates(rows, actions[rows], residual[rows], valid_mask[rows], is_saturated)
            is_filtered = is_predicted[rows] & ~is_exact[rows, None]
            states[rows] = np.where(is_filtered, predicted[rows] + correction, states[rows])
        if not is_usable.all():
            self._reset_state_covariance(~is_usable)
        # A clipped sample is a lower bound on the magnitude.
        self.states = np.where(is_clipped & (states * measured < measured**2), measured, states)
        self._is_converged = bool((self.events == kalman.EXACT_PREDICTION).all() and not is_uncertain.any())

    def _reset_state_covariance(self, env_mask: Array) -> None:
        n_state = self._n_state
        self.covariance[env_mask, :n_state] = np.diag(self._prior_variances)[:n_state]
        self.covariance[env_mask, n_state:, :n_state] = 0.0

    def _correct_estimates(
        self, rows: Array, actions: Array, residual: Array, valid_mask: Array, is_saturated: Array
    ) -> Array:
        """Update θ̂, the covariance and the noise of the envs in ``rows``. Return the predicted states' correction."""
        n_state = self._n_state
        is_noiseless = self.noise.is_negligible[rows] & self.model.is_simulator
        local_model = self._linearizer.linearize(
            self.states[rows], actions, self.theta[rows], self.covariance[rows], self._step_counts[rows]
        )
        jacobian = local_model.jacobian
        self.error_variance[rows] = local_model.error_variance
        theta_jacobian = jacobian[:, :, n_state:]
        theta_covariance = self.covariance[rows, n_state:, n_state:]
        self.prediction_variance[rows] = get_diagonal(theta_jacobian @ theta_covariance @ theta_jacobian.mT)
        noise_variance = self.noise.variances[rows].sum(axis=1) + local_model.error_variance
        linear_covariance = jacobian @ self.covariance[rows] @ jacobian.mT + make_diagonal(noise_variance)
        innovation_covariance = linear_covariance + local_model.nonlinearity
        z = np.abs(residual) / np.sqrt(get_diagonal(innovation_covariance))
        if self.model.is_simulator:  # a network's mispredicted contact would look like a glitch
            valid_mask = valid_mask & ~self._find_glitches(rows, residual, z, innovation_covariance, valid_mask)
            residual = residual * valid_mask
        self.noise.reduce_overestimates(rows, residual, invert_valid_block(linear_covariance, valid_mask))

        mean_square = np.mean(residual**2 / noise_variance, axis=1, keepdims=True)
        residual_variance = self._config.nonlinearity * (residual**2 + mean_square * noise_variance)
        has_changed = is_noiseless & ~is_saturated & (z * valid_mask > self._config.innovation_threshold).any(axis=1)
        if has_changed.any():
            weights = has_changed[:, None] * valid_mask / (noise_variance + residual_variance)
            self._inflate_to_explain(rows, theta_jacobian, residual, weights)

        prior = self._predict_covariance(rows, local_model, residual_variance)
        step, posterior = self._apply_measurements(rows, prior, jacobian, residual, valid_mask, is_saturated)
        self.noise.update(rows, step)
        model_error = np.mean(self.noise.process_variance[rows] / (_TYPICAL_STEP * self._resolution) ** 2, axis=1)
        self.events[rows] |= (model_error > self._config.max_model_error**2) * kalman.LARGE_MODEL_ERROR

        state_correction, theta_step = np.split(np.matvec(step.gain, residual), [n_state], axis=1)
        theta_variance = get_diagonal(posterior)[:, n_state:].copy()
        step_variance = (get_diagonal(prior)[:, n_state:] - theta_variance).clip(0.0)
        posterior[:, n_state:, n_state:] += self._compute_drift_covariance(
            rows, theta_step, step_variance, ~is_noiseless
        )
        # Without noise, the linearization limits the accuracy, and what was learned before a long step is less valid.
        stale_variance = is_noiseless * (theta_step**2).sum(axis=1) * theta_variance.max(axis=1, initial=0.0)
        posterior[:, n_state:, n_state:] += (stale_variance + 1e-10)[:, None, None] * np.eye(theta_step.shape[1])
        self.covariance[rows] = limit_variances(posterior, self._prior_variances)
        theta = self.theta[rows] + theta_step
        self.theta[rows] = theta.clip(*self.model.space.theta_bounds)
        self.events[rows] |= (self.theta[rows] != theta).any(axis=1) * kalman.PROJECTED
        return state_correction

    def _find_glitches(self, rows: Array, residual: Array, z: Array, covariance: Array, valid_mask: Array) -> Array:
        """Return a mask of the outliers that are isolated, in time and among the channels."""
        is_outlier = z > self._config.glitch_threshold
        is_glitch = is_outlier & ~self._was_outlier[rows]
        self._was_outlier[rows] = is_outlier
        if not is_glitch.any():
            return is_glitch
        remaining_mask = valid_mask & ~is_glitch
        remaining_norm = compute_squared_norm(residual, invert_valid_block(covariance, remaining_mask))
        max_norm = np.maximum(
            self._config.max_remaining_nis * remaining_mask.sum(axis=1),
            self._config.max_remaining_fraction * (z**2).sum(axis=1),
        )
        is_sparse = is_outlier.sum(axis=1) <= max(self._config.max_glitch_fraction * self._n_state, 1)
        return is_glitch & (is_sparse & (remaining_norm < max_norm))[:, None]

    def _inflate_to_explain(self, rows: Array, theta_jacobian: Array, residual: Array, weights: Array) -> None:
        """Inflate θ's covariance by the step that would explain ``residual``. Without noise, only θ can cause one."""
        n_state = self._n_state
        prior_information = np.diag(1 / self._prior_variances[n_state:])
        information = theta_jacobian.mT @ (weights[..., None] * theta_jacobian)
        prior_information = prior_information + 1e-12 * make_diagonal(get_diagonal(information))  # against rounding
        full_step, _ = compute_gauss_newton_step(theta_jacobian, residual, weights, prior_information)
        jump_size = np.abs(full_step).max(axis=1, initial=0.0).clip(max=1.0)
        added_variance = self._config.inflation * jump_size[:, None, None] ** 2
        self.covariance[rows, n_state:, n_state:] += added_variance * np.eye(full_step.shape[1])
        self.events[rows] |= (jump_size > self._config.jump_threshold) * kalman.COVARIANCE_RESET

    def _predict_covariance(self, rows: Array, local_model: LocalModel, added_variance: Array) -> Array:
        """Return F·P·Fᵀ + Q, where Q includes the errors of the model and of its linearization."""
        n_state = self._n_state
        transition = np.tile(np.eye(self.covariance.shape[1]), (len(rows), 1, 1))
        transition[:, :n_state] = local_model.jacobian
        prior = transition @ self.covariance[rows] @ transition.mT
        process_variance = self.noise.process_variance[rows] + local_model.error_variance + added_variance
        prior[:, :n_state, :n_state] += make_diagonal(process_variance) + local_model.nonlinearity
        return prior

    def _apply_measurements(
        self, rows: Array, prior: Array, jacobian: Array, residual: Array, valid_mask: Array, is_saturated: Array
    ) -> tuple[KalmanStep, Array]:
        """Return the update and the posterior covariance.

        An improbable residual is attributed to process noise, so x̂ follows the measurement while θ̂ changes little.
        """
        n_state = self._n_state
        sensor_variance = self.noise.sensor_variance[rows]
        innovation_covariance = prior[:, :n_state, :n_state] + make_diagonal(sensor_variance)
        information = invert_valid_block(innovation_covariance, valid_mask)
        nis = compute_squared_norm(residual, information) / valid_mask.sum(axis=1).clip(1)
        scale = np.maximum(nis / self._config.max_nis, 1.0)
        total_scale = np.where(is_saturated, _SATURATED_SCALE * scale, scale)[:, None, None]
        prior = prior.copy()
        prior[:, :n_state, :n_state] += (total_scale - 1) * innovation_covariance
        information = information / total_scale
        gain = prior[:, :, :n_state] @ information
        complement = np.eye(prior.shape[1]) - gain @ np.eye(n_state, prior.shape[1])
        posterior = complement @ prior @ complement.mT + gain * sensor_variance[:, None] @ gain.mT  # Joseph's form
        measured_information = information * ~is_saturated[:, None, None]
        return KalmanStep(jacobian, residual, measured_information, gain, scale), posterior

    def _compute_drift_covariance(self, rows: Array, theta_step: Array, step_variance: Array, is_noisy: Array) -> Array:
        """Return θ's process noise. Corrections of θ̂ are white while θ is constant, so their sum reveals a change."""
        drift = is_noisy[:, None] * (self._config.drift_decay * self._drift[rows] + theta_step)
        variance = is_noisy[:, None] * (self._config.drift_decay**2 * self._drift_variance[rows] + step_variance)
        has_jumped = (drift**2 > self._config.drift_threshold**2 * variance + 1e-12).any(axis=1)
        self._drift[rows] = drift * ~has_jumped[:, None]
        self._drift_variance[rows] = variance
        self.events[rows] |= has_jumped * kalman.COVARIANCE_RESET
        jump_covariance = self._config.jump_variance * has_jumped[:, None, None] * np.eye(drift.shape[1])
        return self._config.drift_gain * drift[:, :, None] * drift[:, None] + jump_covariance
