"""A user's fallback policy, adapted to the batched loop."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.estimation.validity_monitor import REJECTED
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

Fallback = Callable[[Array, Array], ArrayLike]


def read_single_action(model: Model, action: ArrayLike, label: str) -> Array:
    """Return ``action``, in the env's units, as one scaled row."""
    actions = model.read_actions(action, label)
    if len(actions) != 1 or not np.isfinite(actions).all():
        raise ValueError(f"The {label} must be one finite action, not {action!r}.")
    return actions


def get_absolute_states(loop: AdaptiveLoop) -> Array:
    """Return the filtered states with absolute positions. The filter's are relative to the goal."""
    states = loop.estimator.filter.states.copy()
    states[:, list(loop.estimator.model.goal_indices)] += loop.references.goals
    return states


class UserFallback:
    """Calls ``policy(measurement, reference)`` for each env whose estimate is rejected."""

    def __init__(self, policy: Fallback, loop: AdaptiveLoop) -> None:
        self._policy = policy
        self._loop = loop

    def __call__(self, states: Array, theta: Array, previous_actions: Array | None) -> Array:
        loop = self._loop
        model = loop.estimator.model
        observations = model.observe(get_absolute_states(loop), theta)
        actions = np.zeros((len(states), model.n_action))
        for env_index in np.flatnonzero(loop.estimator.monitor.reasons & REJECTED).tolist():
            measurement, reference = np.split(observations[env_index], [model.n_observed - model.n_reference])
            if loop.references.trackers:
                reference = loop.references.trackers[env_index].reference.copy()
            elif model.goal_indices:
                reference = np.zeros(len(model.goal_indices))
            actions[env_index] = read_single_action(model, self._policy(measurement, reference), "fallback's action")
        return actions
