"""Check that a critic's model and an env describe the same problem."""

import numpy as np

from sb3_sca.config.env_kwargs import replace_paths_with_hashes
from sb3_sca.config.tasks import Task
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


def _list_ranges(task: Task) -> list[tuple]:
    return [(name, condition.range, condition.scale) for name, condition in (task.conditions or {}).items()]


def require_same_problem(fitted: Task, given: Task) -> None:
    """Compare two resolved tasks. Noise, delay, schedules and fit settings may differ."""
    if fitted.name != given.name:
        raise ValueError(f"The critic was fitted for the task {fitted.name!r}, but the env runs {given.name!r}.")
    fitted_ranges = _list_ranges(fitted)
    given_ranges = _list_ranges(given)
    if fitted_ranges != given_ranges:
        raise ValueError(
            f"The critic was fitted for the conditions {fitted_ranges}, but the env identifies {given_ranges}. "
            "Pass the critic to IdentifyCondition as critic=..., or fit a critic for the env's task."
        )
    if replace_paths_with_hashes(fitted.env_kwargs) != replace_paths_with_hashes(given.env_kwargs):
        raise ValueError(
            f"The critic was fitted with env_kwargs {fitted.env_kwargs}, but the env has {given.env_kwargs}."
        )
    expected = fitted.parameters | {"dt": fitted.dt}
    actual = given.parameters | {"dt": given.dt}
    for name in expected | actual:
        if expected.get(name) != actual.get(name):
            raise ValueError(
                f"The critic was fitted with {name} = {expected.get(name)}, but the env's task has {actual.get(name)}."
            )


def probe_model(model: Model, states: Array) -> Array:
    """Evaluate one step from ``states`` with fixed inputs. A critic file stores it, to detect a changed model."""
    inputs = np.cos(np.arange(len(states))[:, None] + np.arange(model.n_action + len(model.space))) / 2
    actions = inputs[:, None, : model.n_action].copy()
    theta = inputs[:, model.n_action :].copy()
    outcomes = model.outcomes(states, actions, theta)
    change = outcomes.features[:, 0] - model.features(states, theta)
    return np.hstack([outcomes.features[:, 0], change, outcomes.cost, outcomes.limits[:, 0]])
