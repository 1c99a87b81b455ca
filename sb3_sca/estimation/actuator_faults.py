"""A second EKF that also identifies a gain and an offset for each actuator, and their common lag."""

from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.actuator_model import ONE_STEP_LAG_THETA, ActuatorAugmentedDynamics
from sb3_sca.estimation.ekf.joint_ekf import JointEKF
from sb3_sca.models.delay import DelayLine
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class ActuatorFaultConfig(NamedTuple):
    gain_variance_scale: float = 0.05  # multiplies the default prior variance, as the next two do
    offset_variance_scale: float = 0.1
    lag_variance_scale: float = 0.2
    random_walk_std: float = 3e-4  # of θ, per step
    max_initial_theta: float = 0.5  # the primary filter's θ̂ is clipped to this, because the fault has biased it
    likelihood_decay: float = 0.98  # per step
    min_step_log_ratio: float = -2.0  # the wide prior lowers the first steps' likelihood, which is no evidence


CONFIG = ActuatorFaultConfig()


class ActuatorFaultEstimator:
    """Runs a ``JointEKF`` on ``ActuatorAugmentedDynamics``, and compares its predictions with the primary filter's."""

    def __init__(self, model: Model, n_envs: int) -> None:
        self._model = model
        variance_scales = np.repeat(
            [1.0, CONFIG.gain_variance_scale, CONFIG.offset_variance_scale, CONFIG.lag_variance_scale],
            [len(model.space), model.n_action, model.n_action, 1],
        )
        self.filter = JointEKF(ActuatorAugmentedDynamics(model), n_envs, CONFIG.random_walk_std, variance_scales)
        self._unmeasured_levels = np.full((n_envs, model.n_action), np.nan)
        self.log_likelihood_ratio = np.zeros(n_envs)
        """The exponentially weighted sum of this filter's log-likelihood minus the primary filter's."""

    def initialize_from(self, primary: JointEKF, env_indices: Array, applied: Array) -> None:
        """Start from the ``primary`` filter's estimates, with the actuators' levels at the ``applied`` actions."""
        model = self._model
        self.filter.start(env_indices, np.concatenate([applied[env_indices], primary.states[env_indices]], axis=1))
        theta = primary.theta[env_indices].clip(-CONFIG.max_initial_theta, CONFIG.max_initial_theta)
        self.filter.theta[env_indices, : len(model.space)] = theta
        state_block = np.s_[env_indices, : model.n_tangent, : model.n_tangent]
        self.filter.covariance[state_block] += primary.covariance[state_block]
        level_columns = [model.n_tangent] * model.n_action
        for field in ("variance", "sample_count", "has_sample"):
            values = primary.channels[field][env_indices]
            self.filter.channels[field][env_indices] = np.insert(values, level_columns, 0.0, axis=1)
        self.log_likelihood_ratio[env_indices] = 0.0

    def update(
        self, applied: Array, measured: Array, signals: Array | None, shift: Array | None, primary: JointEKF
    ) -> None:
        """Filter the step that ``primary`` has just filtered."""
        if shift is not None:
            self.filter.states[:, self.filter.model.goal_indices] -= shift
        self.filter.update(applied, np.concatenate([self._unmeasured_levels, measured], axis=1), signals)
        step_ratio = self.filter.statuses["log_likelihood"] - primary.statuses["log_likelihood"]
        step_ratio = np.fmax(step_ratio, CONFIG.min_step_log_ratio)
        self.log_likelihood_ratio = CONFIG.likelihood_decay * self.log_likelihood_ratio + step_ratio

    def is_lagging(self) -> Array:
        """Return, for each env, whether the lag exceeds one step by two standard deviations."""
        lag_std = np.sqrt(np.abs(self.filter.covariance[:, -1, -1]))
        return self.filter.theta[:, -1] - 2 * lag_std > ONE_STEP_LAG_THETA

    def get_plant_estimate(self) -> tuple[Array, Array, Array]:
        """Return the plant's states, θ and disturbance, without the actuators' entries."""
        model = self._model
        states = self.filter.states[:, model.n_action :]
        theta = self.filter.theta[:, : len(model.space)]
        return states, theta, self.filter.get_disturbance()[:, : model.n_tangent]

    def predict_through_delay(self, delay_line: DelayLine) -> Array:
        """Return the augmented states at the time when the next command takes effect."""
        dynamics = self.filter.model
        states = self.filter.states
        for commands, env_mask in delay_line.iter_pending_actions():
            next_states = dynamics.linearize(states, commands, self.filter.theta).state
            next_states = dynamics.retract(next_states, np.ascontiguousarray(self.filter.get_disturbance()))
            states = next_states if env_mask is None else np.where(env_mask, next_states, states)
        return states
