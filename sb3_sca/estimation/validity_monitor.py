"""The validity monitor, or gate: when not to trust the reconfigured critic. Its tests are heuristics."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_sca.critic.critic import Critic
from sb3_sca.estimation.ekf import kalman
from sb3_sca.estimation.parameter_filter import ParameterFilter
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel

_RESIDUAL_TEST, _COVERAGE_TEST, _UNCERTAINTY_TEST, _BELLMAN_TEST = range(4)
RESIDUALS = 1 << _RESIDUAL_TEST
COVERAGE = 1 << _COVERAGE_TEST
UNCERTAINTY = 1 << _UNCERTAINTY_TEST
BELLMAN = 1 << _BELLMAN_TEST
MISSING = 1 << 4  # reported, but no reason to reject the estimate
REJECTED = RESIDUALS | COVERAGE | UNCERTAINTY | BELLMAN
_REASON_MESSAGES = {
    MISSING: "missing measurement: the model bridges it",
    RESIDUALS: "residuals: no condition explains the measurements",
    COVERAGE: "coverage: the estimate is outside the conditions that were fitted",
    UNCERTAINTY: "uncertainty: the estimate is too vague to fix the action",
    BELLMAN: "Bellman check: the critic isn't consistent in this state",
}


class ValidityConfig(NamedTuple):
    """Each test has a score that decays and adds 1 per failure. Its flag is set and cleared with hysteresis."""

    score_decays: tuple[float, ...] = (0.985, 0.9, 0.7, 0.7)  # per check, in the order of the test indices
    set_thresholds: tuple[float, ...] = (1.85, 6.0, 2.1, 2.1)
    clear_threshold: float = 0.5
    max_residual_score: float = 3.5
    alarm_holdoff_steps: int = 4  # after a jump alarm, further alarms count as the same jump
    model_error_weight: float = 0.2  # the score of a step with a large model error
    model_error_decay: float = 0.99  # an additional decay in the other steps; alarms are rarer, and don't get it
    exact_prediction_decay: float = 0.7  # an additional decay in a step that a simulator reproduces
    max_covered_theta: float = 1.1
    feasibility_margin: float = 0.05  # of θ
    feasibility_interval: int = 64  # steps; a plant's ``feasible`` runs in Python
    critic_check_interval: int = 16  # steps; the uncertainty and Bellman tests alternate within it
    min_uncertain_std: float = 0.1  # of θ; below it, the uncertainty test passes
    max_action_change: float = 0.3  # of a scaled action, when θ changes by one standard deviation
    max_bellman_residual: float = 0.3  # relative to the value
    value_offset: float = 0.1  # added to that value, as a fraction of the critic's scale


CONFIG = ValidityConfig()


@kernel
def _update_score(scores: Array, reasons: Array, env_index: int, test: int, failure: float) -> None:
    scores[env_index, test] = CONFIG.score_decays[test] * scores[env_index, test] + failure
    if scores[env_index, test] > CONFIG.set_thresholds[test]:
        reasons[env_index] |= 1 << test
    elif scores[env_index, test] < CONFIG.clear_threshold:
        reasons[env_index] &= ~(1 << test)


@kernel
def _run_filter_tests(
    scores: Array,
    reasons: Array,
    holdoff_steps: Array,
    events: Array,
    theta: Array,
    covariance: Array,
    covered_bounds: Array,
    is_infeasible: Array,
    counts_alarms: bool,
) -> int:
    """Update the residual, coverage and missing flags in place. Return the union of all envs' flags."""
    first_theta_index = covariance.shape[1] - theta.shape[1]
    combined_reasons = 0
    for i in range(len(events)):
        is_alarm = counts_alarms and events[i] & kalman.COVARIANCE_RESET > 0 and holdoff_steps[i] == 0
        holdoff_steps[i] = CONFIG.alarm_holdoff_steps if is_alarm else max(holdoff_steps[i] - 1, 0)
        has_model_error = events[i] & kalman.LARGE_MODEL_ERROR > 0
        if not counts_alarms and not has_model_error:
            scores[i, _RESIDUAL_TEST] *= CONFIG.model_error_decay
        if events[i] & kalman.EXACT_PREDICTION:
            scores[i, _RESIDUAL_TEST] *= CONFIG.exact_prediction_decay
        _update_score(scores, reasons, i, _RESIDUAL_TEST, is_alarm + CONFIG.model_error_weight * has_model_error)
        scores[i, _RESIDUAL_TEST] = min(scores[i, _RESIDUAL_TEST], CONFIG.max_residual_score)

        is_outside = is_infeasible[i]
        for j in range(theta.shape[1]):
            margin = 2 * np.sqrt(abs(covariance[i, first_theta_index + j, first_theta_index + j]))
            if events[i] & kalman.PROJECTED:  # the residual that is left inflates σ
                margin = 0.0
            is_outside |= not covered_bounds[0, j] - margin <= theta[i, j] <= covered_bounds[1, j] + margin
        _update_score(scores, reasons, i, _COVERAGE_TEST, 1.0 * is_outside)

        reasons[i] = reasons[i] & ~MISSING | (MISSING if events[i] & kalman.MISSING else 0)
        combined_reasons |= reasons[i]
    return combined_reasons


def compute_relative_bellman_errors(critic: Critic, states: Array, actions: Array, theta: Array) -> Array:
    """Return the relative Bellman residual |Q(x, u; θ) − J(x; θ)| / (J(x; θ) + offset), (n_envs,)."""
    values = critic.compute_value(states, theta)
    q_values = critic.batched.compute_q_values(states, actions[:, None], theta)[:, 0]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.abs(q_values - values) / np.maximum(values + CONFIG.value_offset * critic.scale, 0.0)


class ValidityMonitor:
    """``reasons`` holds each env's bit flags, and ``combined_reasons`` their union."""

    def __init__(self, parameter_filter: ParameterFilter) -> None:
        n_envs = len(parameter_filter.theta)
        nominal = parameter_filter.model.space.nominal_theta
        self.reasons = np.zeros(n_envs, dtype=np.int64)
        self.combined_reasons = 0
        self._filter = parameter_filter
        self._scores = np.zeros((n_envs, len(CONFIG.score_decays)))
        self._holdoff_steps = np.zeros(n_envs, dtype=np.int64)
        self._covered_bounds = np.array(
            [np.minimum(nominal - 0.1, -CONFIG.max_covered_theta), np.maximum(nominal + 0.1, CONFIG.max_covered_theta)]
        )
        self._is_infeasible = np.zeros(n_envs, dtype=bool)
        self._feasibility_theta = parameter_filter.theta.copy()  # at the latest feasibility check
        # With equations, the filter measures the model error, which is more informative than the number of alarms.
        self._counts_alarms = parameter_filter.model.kernel_handle is None
        self._update_count = 0
        self._action_count = 0

    def reset(self, env_indices: Array | slice) -> None:
        self.reasons[env_indices] = 0
        self._scores[env_indices] = 0.0
        self._holdoff_steps[env_indices] = 0
        self._is_infeasible[env_indices] = False
        self._feasibility_theta[env_indices] = np.inf
        if not self._scores.any():
            self._update_count = 0
            self._action_count = 0

    def get_reason(self, env_index: int) -> str | None:
        flags = self.reasons[env_index]
        return "; ".join(message for flag, message in _REASON_MESSAGES.items() if flags & flag) or None

    def reject_estimates(self, env_mask: Array) -> None:
        """Set the residual flag in those envs of ``env_mask`` that aren't rejected already."""
        env_mask = env_mask & (self.reasons & REJECTED == 0)
        self.reasons |= env_mask * RESIDUALS
        self.combined_reasons |= RESIDUALS * bool(env_mask.any())

    def check_residuals(self) -> None:
        """Run the residual and coverage tests on the filter's latest update."""
        self._update_count += 1
        if self._update_count % CONFIG.feasibility_interval == CONFIG.feasibility_interval // 2:
            self._check_feasibility(self._filter.theta, self._filter.theta_std)
        self.combined_reasons = _run_filter_tests(
            self._scores,
            self.reasons,
            self._holdoff_steps,
            self._filter.events,
            self._filter.theta,
            self._filter.covariance,
            self._covered_bounds,
            self._is_infeasible,
            self._counts_alarms,
        )

    def check_known_parameters(self, theta: Array) -> None:
        """Run the coverage test on a θ that the user gave, without hysteresis. The other tests pass."""
        self._check_feasibility(theta, np.zeros_like(theta))
        low, high = self._covered_bounds
        is_outside = ((theta < low) | (theta > high)).any(axis=1) | self._is_infeasible
        self._scores[:] = 0.0
        self._holdoff_steps[:] = 0
        self.reasons = is_outside * COVERAGE + (self._filter.events & kalman.MISSING > 0) * MISSING
        self.combined_reasons = int(np.bitwise_or.reduce(self.reasons))

    def check_critic(
        self,
        critic: Critic,
        select_actions: Callable[[Array, Array, Array], Array],
        states: Array,
        theta: Array,
        actions: Array,
    ) -> None:
        """Run the uncertainty or the Bellman test, if one is due, on the ``actions`` selected at ``states``."""
        self._action_count += 1
        phase = self._action_count % CONFIG.critic_check_interval
        if phase % (CONFIG.critic_check_interval // 2):
            return
        test = _UNCERTAINTY_TEST if phase else _BELLMAN_TEST
        is_odd_interval = (self._action_count - 1) // CONFIG.critic_check_interval % 2
        if is_odd_interval and self._scores[:, test].max() <= CONFIG.clear_threshold:
            return  # a test that passes runs at half the rate
        if test == _BELLMAN_TEST:
            residual = compute_relative_bellman_errors(critic, states, actions, theta)
            self._record_failures(test, ~(residual <= CONFIG.max_bellman_residual))  # NaN fails
        elif theta.size:
            action_change = self._compute_action_sensitivity(select_actions, states, theta, actions)
            self._record_failures(test, action_change > CONFIG.max_action_change)

    def skip_critic_check(self) -> None:
        """Count the uncertainty and Bellman tests as passed, in a step whose action doesn't come from the critic."""
        self._action_count += 1
        if self._action_count % CONFIG.critic_check_interval == 0:
            for test in (_UNCERTAINTY_TEST, _BELLMAN_TEST):
                self._record_failures(test, np.zeros(len(self.reasons), dtype=bool))

    def _compute_action_sensitivity(
        self, select_actions: Callable[[Array, Array, Array], Array], states: Array, theta: Array, actions: Array
    ) -> Array:
        """Return the largest change of the action when the most uncertain entry of θ moves toward 0 by its σ."""
        std = self._filter.theta_std
        if not std.max() > CONFIG.min_uncertain_std:
            return np.zeros(len(theta))
        env_indices = np.arange(len(theta))
        entry = std.argmax(axis=1)
        covariance = self._filter.covariance[:, -theta.shape[1] :, -theta.shape[1] :]
        step = covariance[env_indices, entry] / std[env_indices, entry, None]  # correlated entries move with it
        perturbed_theta = theta - np.copysign(1, theta[env_indices, entry, None]) * step
        perturbed_theta = perturbed_theta.clip(*self._filter.model.space.theta_bounds)
        return np.abs(select_actions(states, perturbed_theta, actions) - actions).max(axis=1)

    def _check_feasibility(self, theta: Array, theta_std: Array) -> None:
        """The fit excludes infeasible conditions. θ counts as one if all its neighbors at 2σ plus a margin are."""
        if not theta.size or np.abs(theta - self._feasibility_theta).max() < CONFIG.feasibility_margin / 2:
            return
        self._feasibility_theta = theta.copy()
        space = self._filter.model.space
        n_envs, n_theta = theta.shape
        directions = np.vstack([np.eye(n_theta), -np.eye(n_theta)])
        neighbors = theta[:, None] + directions * (2 * theta_std[:, None] + CONFIG.feasibility_margin)
        eta = space.decode(neighbors.clip(*space.theta_bounds).reshape(-1, n_theta))
        self._is_infeasible[:] = ~space.is_feasible(eta).reshape(n_envs, -1).any(axis=1)

    def _record_failures(self, test: int, has_failed: Array) -> None:
        for env_index, failure in enumerate(has_failed.tolist()):
            _update_score(self._scores, self.reasons, env_index, test, float(failure))
