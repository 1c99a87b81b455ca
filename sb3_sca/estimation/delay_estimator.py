"""Identify an action delay that the task doesn't declare, by filtering the recent steps again with each candidate."""

from collections import deque
from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.actuator_faults import ActuatorFaultEstimator
from sb3_sca.estimation.ekf import kalman
from sb3_sca.estimation.ekf.joint_ekf import JointEKF
from sb3_sca.estimation.variable_delay import VariableDelayLine
from sb3_sca.models.initial_state import estimate_initial_state
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class DelaySearchConfig(NamedTuple):
    """Durations are in steps."""

    max_delay: int = 8  # in addition to the task's action_delay
    min_window: int = 8
    max_window: int = 24
    min_interval: int = 2  # between searches
    max_interval: int = 128
    backoff_factor: int = 3  # multiplies the interval after each search that is conclusive and changes nothing
    min_log_ratio: float = 12.0  # by which a delay's log-likelihood must exceed another's


CONFIG = DelaySearchConfig()
_ALARM_EVENTS = kalman.COVARIANCE_RESET | kalman.OUTLIER | kalman.DIVERGED
_SEGMENT_COUNT = 3  # a window's log-likelihood is summed over this many parts


class _Sample(NamedTuple):
    measured: Array
    signals: Array | None
    shift: Array | None  # of the goal, since the previous sample


class DelayEstimator(VariableDelayLine):
    """Identifies each env's ``extra_delays`` with a plant's equations."""

    def __init__(self, model: Model, n_envs: int) -> None:
        super().__init__(model, n_envs, history_length=CONFIG.max_window + CONFIG.max_delay + 1)
        # Each row of these two filters tests one candidate delay.
        self._candidate_filter = JointEKF(model, CONFIG.max_delay + 1)
        self._candidate_actuators = ActuatorFaultEstimator(model, CONFIG.max_delay + 1)
        self._samples: deque[_Sample] = deque(maxlen=CONFIG.max_window + 1)
        self._step = 0
        self._first_valid_step = np.zeros(n_envs, dtype=np.int64)
        self._last_request_step = np.zeros(n_envs, dtype=np.int64)
        self._last_search_step = np.zeros(n_envs, dtype=np.int64)
        self._search_interval = np.zeros(n_envs, dtype=np.int64)

    def clear(self, env_indices: Array | slice, states: Array) -> None:
        super().clear(env_indices, states)
        self.discard_samples(env_indices)

    def discard_samples(self, env_indices: Array | slice) -> None:
        """Exclude the samples so far from later searches."""
        self._first_valid_step[env_indices] = self._step + 1
        self._last_search_step[env_indices] = self._step
        self._search_interval[env_indices] = CONFIG.min_interval

    def record_sample(self, measured: Array, signals: Array | None, shift: Array | None) -> None:
        """Store the measurements that followed the latest ``push``."""
        self._samples.append(_Sample(measured, signals, shift))
        self._step += 1

    def search_delays(self, env_mask: Array, primary: JointEKF) -> list[int]:
        """Search the envs in ``env_mask`` that are due, and return the indices of those whose delay has changed.

        In those envs, ``primary`` restarts from the estimate under the new delay.
        """
        sample_counts = self._step - self._first_valid_step
        is_new_request = env_mask & (self._step - self._last_request_step > CONFIG.max_window)
        self._search_interval[is_new_request] = CONFIG.min_interval
        self._last_request_step[env_mask] = self._step
        is_due = (self._step - self._last_search_step >= self._search_interval) & (sample_counts >= CONFIG.min_window)
        changed_indices = []
        for env_index in np.flatnonzero(env_mask & is_due).tolist():
            window = min(sample_counts[env_index], CONFIG.max_window)
            log_likelihoods, is_reliable = self._evaluate_candidates(env_index, window)
            best, second_best = np.argsort(-log_likelihoods)[:2]
            thresholds = log_likelihoods + CONFIG.min_log_ratio
            interval = min(CONFIG.backoff_factor * self._search_interval[env_index], CONFIG.max_interval)
            if is_reliable[best] and log_likelihoods[best] > thresholds[self.extra_delays[env_index]]:
                self.set_extra_delays(env_index, best)
                primary.start(np.array([env_index]), self._candidate_filter.states[[best]])
                primary.set_estimate(
                    env_index, self._candidate_filter.theta[best], self._candidate_filter.theta_std[best]
                )
                changed_indices.append(env_index)
                interval = CONFIG.min_interval
            elif window < CONFIG.max_window and log_likelihoods[best] < thresholds[second_best]:
                interval = CONFIG.min_interval  # inconclusive, and a longer window may decide
            self._search_interval[env_index] = interval
            self._last_search_step[env_index] = self._step
        return changed_indices

    def _evaluate_candidates(self, env_index: int, window: int) -> tuple[Array, Array]:
        """Return each candidate delay's log-likelihood over the last ``window`` steps, and whether it is reliable."""
        current_delay = self.extra_delays[env_index]
        segments, has_no_alarm = self._replay_window(self._candidate_filter, env_index, window)
        totals = segments.sum(axis=1)
        is_lag = np.zeros_like(has_no_alarm)
        # A first-order lag resembles a delay, so also test with one. That is slow, so only where a delay may win.
        if current_delay or totals.max() > totals[0] + CONFIG.min_log_ratio:
            lag_segments, lag_has_no_alarm = self._replay_window(self._candidate_actuators.filter, env_index, window)
            is_better = lag_segments.sum(axis=1) > totals
            segments[is_better] = lag_segments[is_better]
            has_no_alarm[is_better] = lag_has_no_alarm[is_better]
            is_lag[1:] = (is_better & self._candidate_actuators.is_lagging())[1:]  # the actuator filter handles these
        # Across a jump of η, any delay can lead briefly. After an alarm, it must therefore lead in most segments.
        leading_counts = (segments > segments[current_delay] + CONFIG.min_log_ratio).sum(axis=1)
        return segments.sum(axis=1), (has_no_alarm | (leading_counts > _SEGMENT_COUNT / 2)) & ~is_lag

    def _replay_window(self, candidates: JointEKF, env_index: int, window: int) -> tuple[Array, Array]:
        """Return the log-likelihoods, (n_delays, n_segments), and which delays raised no alarm in the filter."""
        first_sample, *samples = list(self._samples)[-window - 1 :]
        delays = np.arange(CONFIG.max_delay + 1)
        repeated_index = np.full(len(delays), env_index)
        actions = np.array(self._action_history)[:, env_index]
        n_levels = candidates.model.n_tangent - self._model.n_tangent  # 0 without the actuator model
        levels = actions[-window - 1 - delays, :n_levels]
        initial_states = first_sample.measured[repeated_index]
        if n_levels:  # the actuator model must start from a full state
            initial_states = np.hstack([levels, estimate_initial_state(self._model, initial_states)[0]])
        candidates.start(slice(None), initial_states)

        log_likelihoods = np.zeros((len(delays), _SEGMENT_COUNT))
        events = np.zeros_like(delays)
        for step, sample in enumerate(samples):
            if sample.shift is not None:
                candidates.states[:, candidates.model.goal_indices] -= sample.shift[env_index]
            measured = np.hstack([np.nan * levels, sample.measured[repeated_index]])
            signals = None if sample.signals is None else sample.signals[repeated_index]
            candidates.update(actions[step - window - delays], measured, signals)
            log_likelihoods[:, _SEGMENT_COUNT * step // window] += candidates.statuses["log_likelihood"]
            events |= candidates.events
        return np.nan_to_num(log_likelihoods, nan=-1e9, neginf=-1e9), events & _ALARM_EVENTS == 0
