"""Local identifiability: which conditions affect the measurements, and which are confounded."""

import warnings

import numpy as np
from scipy.sparse.csgraph import connected_components

from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

_MIN_INFORMATION = 1e-4  # Fisher information about θ, per transition
_MIN_EIGENVALUE = 2e-3  # of the information's correlation matrix; large, since observations are float32
_MIN_COUPLING = 0.03  # an entry of the null-space projector, above which two conditions are confounded
_SOURCE_NAMES = {"transition": "the transitions", "cost": "the observed cost", "constraint": "constraint activity"}


def _compute_sensitivities(model: Model, states: Array, actions: Array, theta: Array) -> Array:
    """Return ∂(measurements)/∂θ in standard deviations, as (batch_size, rows, n_conditions) with the signals last."""
    n_x = model.n_tangent
    thetas = np.tile(theta, (len(states), 1))
    predicted = model.linearize(states, actions, thetas)
    theta_jacobian = predicted.jacobian[:, :, n_x:]
    std, output_std = np.split(model.measurement_std, [n_x + model.n_signals])
    one_step = theta_jacobian / np.hypot(std, predicted.error_std)[:, :, None]
    if not model.n_outputs:
        return one_step
    # Through a measurement map, a condition may need as many steps as there are states to affect the output.
    output_jacobian = model.predict_measurement(predicted.state, thetas)[1]
    state_sensitivity = np.zeros_like(theta_jacobian[:, :n_x])
    blocks = []
    for _ in range(max(n_x, model.identification_horizon)):
        state_sensitivity = predicted.jacobian[:, :n_x, :n_x] @ state_sensitivity + theta_jacobian[:, :n_x]
        output_sensitivity = output_jacobian[:, :, :n_x] @ state_sensitivity + output_jacobian[:, :, n_x:]
        blocks.append(output_sensitivity / output_std[:, None])
    return np.concatenate([*blocks, one_step[:, n_x:]], axis=1)


def _check_sources(model: Model, sensitivities: Array) -> None:
    """Raise ValueError if a condition's declared ``source`` carries no information about it."""
    cost_row = sensitivities.shape[1] - model.n_signals
    information = np.mean(sensitivities**2, axis=0)
    by_source = dict(zip(_SOURCE_NAMES, np.split(information, [cost_row, cost_row + 1]), strict=True))
    for index, condition in enumerate(model.space.conditions):
        sources = [source for source, block in by_source.items() if block[:, index].sum() > _MIN_INFORMATION]
        if condition.source not in sources:
            hint = f"Declare `source: {sources[0]}`." if sources else "Leave it out, or declare its real source."
            raise ValueError(
                f"{condition.name!r} is to be identified from {_SOURCE_NAMES[condition.source]}, which it doesn't "
                f"measurably change in {model.task.name}. {hint}"
            )


def _compute_null_projector(sensitivities: Array) -> Array:
    """Return the magnitudes of the projector onto the directions of θ that change no measurement."""
    jacobian = sensitivities.reshape(-1, sensitivities.shape[2])
    jacobian = jacobian / np.maximum(np.linalg.norm(jacobian, axis=0), 1e-30)
    eigenvalues, eigenvectors = np.linalg.eigh(jacobian.T @ jacobian)
    null_basis = eigenvectors[:, eigenvalues < _MIN_EIGENVALUE]
    return np.abs(null_basis @ null_basis.T)


def check_identifiability(model: Model, states: Array, actions: Array) -> list[list[str]]:
    """Refuse a condition that isn't identifiable from its source. Warn of, and return, groups of confounded ones.

    Such a group rarely harms control, since all values that explain the data also predict alike.
    """
    if not len(model.space):
        return []
    points = model.space.encode(model.space.sample(np.random.default_rng(0), 3))
    sensitivities = [_compute_sensitivities(model, states, actions, theta) for theta in points]
    if not np.isfinite(sensitivities).all():
        point, sample = np.argwhere(~np.isfinite(sensitivities))[0, :2]
        raise ValueError(
            f"{model.task.name} gives NaN or infinity in a step from the state {states[sample].tolist()} with the "
            f"action {actions[sample].tolist()}, at {model.space.named(model.space.decode(points[point]))}. "
            "Guard its roots, logarithms and divisions, or narrow the ranges."
        )
    _check_sources(model, np.concatenate(sensitivities))
    coupling = np.min([_compute_null_projector(block) for block in sensitivities], axis=0)
    _, labels = connected_components(coupling > _MIN_COUPLING)
    groups = [np.array(model.space.names)[labels == label].tolist() for label in np.unique(labels)]
    groups = [group for group in groups if len(group) > 1]
    for group in groups:
        warnings.warn(
            f"The data can't tell {', '.join(group)} apart in {model.task.name}: only combinations of them are "
            "identified. Fix one of them to estimate the others.",
            stacklevel=2,
        )
    return groups
