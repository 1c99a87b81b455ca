"""Estimate θ and a learned state, for a wrapped env whose observation is noisy or isn't its full state.

θ̂ minimizes the errors of predictions from the history. The sensor noise is independent of that history, so it doesn't
bias θ̂ as it would in a prediction from the last observation alone.
"""

import numpy as np

from sb3_sca.estimation.ekf import kalman
from sb3_sca.estimation.parameter_filter import ParameterFilter
from sb3_sca.estimation.rls import DualForgettingRLS
from sb3_sca.models.gym.dynamics import MAX_ABS_VALUE
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

_MIN_THETA_STD = 0.01  # for the networks' systematic errors, which more steps don't average out


class LatentStateEstimator(ParameterFilter):
    """Computes the state from the recent observations and actions with the model's observer network."""

    model: EnvModel

    def __init__(self, model: Model, n_envs: int) -> None:
        assert isinstance(model, EnvModel)
        self.model = model
        self.states = np.tile(model.equilibrium_state, (n_envs, 1))
        self.theta = np.tile(model.space.nominal_theta, (n_envs, 1))
        self.events = np.zeros(n_envs, dtype=np.int64)
        self._prior_covariance = np.diag([kalman.compute_prior_variance(theta) for theta in model.space.nominal_theta])
        self.covariance = np.tile(self._prior_covariance, (n_envs, 1, 1))
        self._min_covariance = _MIN_THETA_STD**2 * np.eye(len(model.space))
        typical_error_std = np.array(model.observer.sensing.usual_std)
        self._rls = DualForgettingRLS(model, n_envs, np.linalg.inv(self._prior_covariance), typical_error_std)
        self._history = model.observer.make_history(n_envs)
        self._observer_inputs = self._history.rows()
        self._is_unmeasured = np.ones(n_envs, dtype=bool)  # whether the episode has had no measurement yet

    def start(self, env_indices: Array | slice, measured: Array) -> None:
        model = self.model
        observations = measured[:, : model.n_observed]
        is_measured = np.abs(observations) < MAX_ABS_VALUE
        self.theta[env_indices] = model.space.nominal_theta
        self.covariance[env_indices] = self._prior_covariance
        self.events[env_indices] = ~is_measured.all(axis=1) * kalman.MISSING
        self._rls.reset(env_indices)
        observations = np.where(is_measured, observations, model.equilibrium_state[: model.n_observed])
        self._history.start(env_indices, observations)
        self._observer_inputs = self._history.rows()
        self.states[env_indices] = model.observer.states(self._observer_inputs[env_indices], self.theta[env_indices])
        self._is_unmeasured[env_indices] = ~is_measured.any(axis=1)

    def update(self, actions: Array, measured: Array, signals: Array | None = None) -> None:
        """A missing entry enters the history with its predicted value."""
        forecast = self.model.observer.forecast(self._history.get_forecast_inputs(actions), self.theta)
        observations = measured[:, : self.model.n_observed]
        is_measured = np.abs(observations) < MAX_ABS_VALUE
        observations = np.where(is_measured, observations, forecast.observations)
        self.events[:] = ~is_measured.all(axis=1) * kalman.MISSING
        if self.theta.size:
            residual = observations - forecast.observations
            self.theta, covariance, has_jumped = self._rls.update(
                slice(None), self.theta, forecast.jacobian, forecast.error_std, residual, is_measured
            )
            self.covariance = covariance + self._min_covariance
            self.events |= has_jumped * kalman.COVARIANCE_RESET
        self._append_to_history(actions, observations)
        if self._is_unmeasured.any():
            env_indices = np.flatnonzero(self._is_unmeasured)
            self.start(env_indices, measured[env_indices])

    def update_states(self, actions: Array | None, measured: Array, episode_start: Array) -> None:
        """Update the states at the nominal θ, without identification. ``actions=None`` starts every env's episode."""
        if actions is not None:
            self._append_to_history(actions, measured[:, : self.model.n_observed])
        env_indices = np.flatnonzero(episode_start | (actions is None))
        if len(env_indices):
            self.start(env_indices, measured[env_indices])

    def recompute_states(self) -> None:
        self.states = self.model.observer.states(self._observer_inputs, self.theta)

    def set_estimate(self, env_index: int, theta: Array, theta_std: Array) -> None:
        self.theta[env_index] = theta
        self.covariance[env_index] = np.diag(theta_std**2)

    def _append_to_history(self, actions: Array, observations: Array) -> None:
        self._history.push(actions, observations)
        self._observer_inputs = self._history.rows()
        self.recompute_states()
