"""Fit an input disturbance W: the plant receives u + W·(1, u) for the action u, as under a load or an imbalance."""

import numpy as np

from sb3_sca.algorithms.prediction_error import PredictionError
from sb3_sca.models.corrected import CorrectedModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.steps import Steps

_ITERATION_COUNT = 6
_DIFFERENCE_STEP = 0.05  # of a scaled action


def prepend_one(values: Array) -> Array:
    return np.concatenate([np.ones((*values.shape[:-1], 1)), values], axis=-1)


def compute_action_jacobian(model: Model, states: Array, actions: Array, theta: Array) -> Array:
    """Return ∂f/∂u, (n, n_tangent, n_action), just inside the bounds at which an env clips the action."""
    offsets = _DIFFERENCE_STEP * np.eye(model.n_action + 1, model.n_action, k=-1)
    candidates = actions.clip(_DIFFERENCE_STEP - 1, 1 - _DIFFERENCE_STEP)[:, None] + offsets
    next_states = CorrectedModel(model.batched).advance(states, candidates, theta)[0]
    next_states = next_states.reshape(*candidates.shape[:2], -1)
    changes = [model.difference(next_states[:, 1 + j].copy(), next_states[:, 0].copy()) for j in range(model.n_action)]
    return np.nan_to_num(np.stack(changes, axis=2)) / _DIFFERENCE_STEP


def compute_disturbed_error(
    model: Model, steps: Steps, valid_mask: Array, theta: Array, scale: Array, disturbance: Array
) -> PredictionError:
    effective_actions = steps.applied + prepend_one(steps.applied) @ disturbance.T
    is_unclipped = (np.abs(effective_actions) <= 1).all(axis=2)
    steps = steps._replace(applied=effective_actions)
    return PredictionError(model.batched, steps, valid_mask & is_unclipped, theta, scale)


def fit_input_disturbance(model: Model, steps: Steps, valid_mask: Array, scale: Array) -> Array:
    """Return W, (n_action, 1 + n_action), by variable projection: each segment's θ is eliminated in every step."""
    disturbance = np.zeros((model.n_action, model.n_action + 1))
    theta = steps.theta[:, -1].clip(-1, 1)
    regressors = prepend_one(steps.applied).reshape(valid_mask.size, 1, 1, -1)
    # A condition can mimic some disturbances, such as a common gain. The ridge picks the smallest W among equal fits.
    ridge = np.tile([0.3] + [1.0] * model.n_action, model.n_action) * valid_mask.size * model.n_tangent
    for _ in range(_ITERATION_COUNT):
        error = compute_disturbed_error(model, steps, valid_mask, theta, scale, disturbance)
        jacobian = compute_action_jacobian(model, *error.inputs)[..., None] * regressors
        jacobian = jacobian.reshape(*error.errors.shape, disturbance.size)
        rows = error.project_out_theta(np.concatenate([jacobian, error.errors[..., None]], axis=3))
        variances = np.square(rows[:, :, -1]).mean(axis=1)  # a segment with a jump of η gets little weight
        rows = rows / np.sqrt(variances + np.median(variances) + 1e-12)[:, None, None]
        rows = rows.reshape(-1, disturbance.size + 1)
        normal = rows.T @ rows
        step = np.linalg.solve(normal[:-1, :-1] + np.diag(ridge), normal[:-1, -1] - ridge * disturbance.ravel())
        disturbance = disturbance + step.reshape(disturbance.shape)
        theta = error.update_theta(error.errors - jacobian @ step).clip(-1, 1)
    return disturbance


def project_onto_inputs(model: Model, inputs: tuple[Array, Array, Array], state_changes: Array) -> Array:
    """Return the W whose effect on the next states is closest to ``state_changes``, for ``inputs`` (x, u, θ)."""
    jacobian = compute_action_jacobian(model, *inputs)
    authority = np.abs(jacobian).mean(axis=(0, 2))
    scale = np.hypot(authority, np.abs(state_changes).mean(axis=0))
    weights = np.divide(1, scale, out=np.zeros_like(scale), where=authority > 0)
    action_changes = np.linalg.pinv(jacobian * weights[:, None]) @ (state_changes * weights)[:, :, None]
    regressors = prepend_one(inputs[1])
    ridge = np.diag([0.0] + [0.03] * model.n_action) * len(regressors)  # most combinations of actions are unexcited
    return np.linalg.solve(regressors.T @ regressors + ridge, regressors.T @ action_changes[:, :, 0]).T
