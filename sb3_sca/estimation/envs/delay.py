"""Identify a wrapped env's undeclared action delay, from the residuals of one-step predictions under each delay."""

from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.ekf import kalman
from sb3_sca.estimation.envs.env_filter import EnvFilter
from sb3_sca.estimation.variable_delay import VariableDelayLine
from sb3_sca.models.gym.dynamics import MAX_ABS_VALUE
from sb3_sca.utils.arrays import Array


class EnvDelayConfig(NamedTuple):
    """A step's evidence for a delay is the logarithm of the factor by which it reduces the mean channel's residual."""

    max_delay: int = 3  # steps, in addition to the task's action_delay
    max_evidence: float = 1.0  # per step, in either direction
    min_evidence: float = 0.02  # subtracted in each step, so that a tie doesn't accumulate
    variance_penalty: float = 0.15  # times its square is subtracted too, so that erratic evidence doesn't either
    threshold: float = 2.0  # of the CUSUM statistic; it doubles with each change, since a wrong model fits no delay


CONFIG = EnvDelayConfig()


class EnvDelayEstimator(VariableDelayLine):
    def __init__(self, env_filter: EnvFilter) -> None:
        n_envs = len(env_filter.states)
        super().__init__(env_filter.model, n_envs, history_length=CONFIG.max_delay + 1)
        self._filter = env_filter
        self._evidence = np.zeros((n_envs, CONFIG.max_delay + 1))
        self._thresholds = np.full(n_envs, CONFIG.threshold)

    def clear(self, env_indices: Array | slice, states: Array) -> None:
        super().clear(env_indices, states)
        self._evidence[env_indices] = 0.0
        self._thresholds[env_indices] = CONFIG.threshold

    def update_filter(self, actions: Array, measured: Array) -> None:
        """Update the filter, and score its step under each delay. It restarts if the delay changes, as θ̂ is biased."""
        states = self._filter.states.copy()
        theta = self._filter.theta.copy()
        self._filter.update(actions, measured)
        rows = np.flatnonzero(self._filter.events & (kalman.EXACT_PREDICTION | kalman.MISSING) == 0)
        if not len(rows):
            return
        costs = self._compute_costs(rows, states[rows], theta[rows], measured[rows])
        current_costs = np.take_along_axis(costs, self.extra_delays[rows, None], axis=1)
        evidence = np.nan_to_num(current_costs - costs).clip(-CONFIG.max_evidence, CONFIG.max_evidence)
        evidence -= CONFIG.min_evidence + CONFIG.variance_penalty * evidence**2
        self._evidence[rows] = (self._evidence[rows] + evidence).clip(0.0)
        changed_indices = np.flatnonzero(self._evidence.max(axis=1) > self._thresholds)
        if not len(changed_indices):
            return
        self._thresholds[changed_indices] *= 2
        self.set_extra_delays(changed_indices, self._evidence[changed_indices].argmax(axis=1))
        self._evidence[changed_indices] = 0.0
        self._filter.start(changed_indices, measured[changed_indices])

    def _compute_costs(self, rows: Array, states: Array, theta: Array, measured: Array) -> Array:
        """Return the mean over channels of log |residual| under each delay, (len(rows), max_delay + 1)."""
        model = self._filter.model
        actions = np.stack(self._action_history, axis=1)[rows, ::-1]
        delay_count = actions.shape[1]
        predicted = model.predict(
            states.repeat(delay_count, axis=0), np.concatenate(actions), theta.repeat(delay_count, axis=0)
        ).reshape(len(rows), delay_count, -1)
        residuals = (measured[:, None] - predicted.clip(-model.limits, model.limits)).clip(
            -MAX_ABS_VALUE, MAX_ABS_VALUE
        )
        # A residual that an error in θ̂ would explain is no evidence for a delay.
        variance = self._filter.noise.sensor_variance + self._filter.error_variance + self._filter.prediction_variance
        return np.log(residuals**2 + variance[rows, None]).mean(axis=2) / 2
