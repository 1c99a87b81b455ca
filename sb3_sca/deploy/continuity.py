"""Infer what a caller of ``predict`` didn't pass: which envs an observation comes from, and which were reset."""

import statistics
from collections import deque

import numpy as np

from sb3_sca.deploy.state import ControllerState
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

MAX_INTERLEAVED_ENVS = 16
# Prediction errors are in units of the effect that another condition and another action have on one step.
_RESET_ERROR = 2.0
_TIE_ERROR = 0.3  # smaller errors may be noise, so they don't tell two envs apart
_NOISE_MARGIN = 5.0  # a reset must also exceed the median of the recent errors by this factor
_MIN_STD_FRACTION = 0.02  # of a channel's standard deviation, for channels that neither affects
_CHANGE_FRACTION = 0.25  # of the predicted change, for states far from the typical ones


def _compute_error_scale(model: Model) -> Array:
    """Return each channel's RMS difference between two steps from the same state, with random θ and actions."""
    rng = np.random.default_rng(0)
    states = model.typical_states()

    def sample_next_observations() -> Array:
        theta = model.space.encode(model.space.sample(rng, len(states)))
        actions = model.project_action(rng.uniform(-1, 1, (len(states), model.n_action)))
        return np.nan_to_num(model.observe(model.predict(states, actions, theta), theta))

    first = sample_next_observations()
    second = sample_next_observations()
    return np.sqrt(np.mean((first - second) ** 2, axis=0)) + _MIN_STD_FRACTION * first.std(axis=0) + 1e-9


class ContinuityMatcher:
    """Compares observations with the model's one-step prediction from a state. Every state must own its loop."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._error_scale: Array | None = None
        self._recent_errors = deque([0.0] * 2 * MAX_INTERLEAVED_ENVS, 2 * MAX_INTERLEAVED_ENVS)
        self._candidates = deque[ControllerState](maxlen=MAX_INTERLEAVED_ENVS)  # from the latest calls, oldest first
        self._is_alternating = False

    def _compute_errors(self, state: ControllerState, observations: Array) -> Array:
        """Return each env's median error over the channels. An outlier or a new goal moves only a few of them."""
        assert state.loop is not None
        model = self._model
        if self._error_scale is None:
            self._error_scale = _compute_error_scale(model)
        parameter_filter = state.loop.estimator.filter
        theta = parameter_filter.theta
        predicted = model.observe(model.predict(parameter_filter.states, state.actions, theta), theta)
        change = np.abs(predicted - model.observe(parameter_filter.states, theta))
        errors = np.abs(observations - predicted) / (self._error_scale + _CHANGE_FRACTION * change)
        errors = errors[:, : model.n_observed - model.n_reference]
        return np.median(np.where(np.isfinite(errors), errors, 0.0), axis=1)

    def _exceeds_threshold(self, errors: Array) -> Array:
        threshold = max(_RESET_ERROR, _NOISE_MARGIN * statistics.median(self._recent_errors))
        self._recent_errors.append(float(errors.mean()))
        return errors > threshold

    def detect_resets(self, state: ControllerState, observations: Array) -> Array:
        """Return, for each env, whether its observation can't follow from ``state``."""
        return self._exceeds_threshold(self._compute_errors(state, observations))

    def find_state(self, observations: Array) -> ControllerState | None:
        """Return the recent state that predicts ``observations`` best.

        A tie goes to the env whose turn it is if the calls have been alternating, and otherwise to the latest env.
        """
        states = [state for state in self._candidates if state.loop and len(state.actions) == len(observations)]
        if len(states) < 2:
            return next(iter(states), None)
        errors = {state: max(np.median(self._compute_errors(state, observations)), _TIE_ERROR) for state in states}
        best = min(states if self._is_alternating else reversed(states), key=errors.__getitem__)
        self._is_alternating = best is not states[-1]
        return best

    def add_state(self, state: ControllerState) -> None:
        self._candidates.append(state)
