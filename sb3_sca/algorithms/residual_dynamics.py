"""Learn how the real dynamics differ from the model's, without knowing η.

Only errors that no θ explains count, and a correction is kept only if it predicts held-out segments. A network and the
unknown θs can compensate for each other, so the network is initialized from an input disturbance, with few parameters.
"""

import numpy as np
import torch
from torch import Tensor

from sb3_sca.algorithms.input_disturbance import (
    compute_action_jacobian,
    compute_disturbed_error,
    fit_input_disturbance,
    prepend_one,
    project_onto_inputs,
)
from sb3_sca.algorithms.prediction_error import PredictionError, make_accumulation_matrix
from sb3_sca.algorithms.residual_network import ResidualModule, is_significantly_positive, to_tensor
from sb3_sca.algorithms.transition_buffer import TransitionBuffer
from sb3_sca.models.corrected import CorrectedModel
from sb3_sca.models.correction import Residual
from sb3_sca.models.model import Model
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import compute_robust_loss, run_regression
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.steps import Steps

_SEGMENT_LENGTH = 50
_MIN_SEGMENTS = 16
_MAX_SEGMENTS = 160
_EXACTNESS_SEGMENTS = 32  # that test whether the model is already exact
_DISTURBANCE_SEGMENTS = 64  # that the input disturbance is fitted to
_ROUND_COUNT = 2  # of training the network, and then updating each segment's θ
_UPDATE_COUNT = 150  # in a round
_SEGMENTS_PER_BATCH = 10
_LEARNING_RATE = 1e-2
_SIGNIFICANCE = 3.0  # standard errors by which the held-out error must fall
_MIN_IMPROVEMENT = 0.2  # the fraction by which it must fall
_RELATIVE_ERROR = 0.05  # of a correction, as the filter assumes it


def _select(steps: Steps, index: Array | slice) -> Steps:
    return Steps(*(field[index] for field in steps))


def _is_model_exact(model: Model, steps: Steps, valid_mask: Array) -> bool:
    """Return whether three quarters of the steps are within the model's stated error."""
    error = PredictionError(model, steps, valid_mask, steps.theta[:, -1])
    normalized_errors = np.abs(error.errors) / (error.model_std + 1e-7)
    return bool(np.quantile(normalized_errors[valid_mask].max(axis=1), 0.75) < 1)


def _compute_linear_improvement(error: PredictionError, training: Array, held_out: Array) -> Array:
    """Return the log ratio by which a linear function of (x, u) lowers the error, (held-out segment, coordinate)."""
    segment_count, length, n_tangent = error.errors.shape
    inputs = np.hstack(error.inputs[:2])
    inputs = prepend_one((inputs - inputs.mean(axis=0)) / (inputs.std(axis=0) + 1e-9))
    inputs = inputs.reshape(segment_count, length, -1)
    remainders = error.project_out_theta(error.errors[..., None]).reshape(error.errors.shape)
    improvements = np.empty((len(held_out), n_tangent))
    for j in range(n_tangent):
        regressors = make_accumulation_matrix(length) @ (inputs * error.weights[:, :, j, None])
        std = remainders[:, :, j].std(axis=1)
        weights = 1 / (std + np.median(std) + 1e-12)[training, None]  # a segment with a jump of η gets little weight
        rows = (regressors[training] * weights[..., None]).reshape(-1, inputs.shape[2])
        normal = rows.T @ rows
        ridge = (0.01 * normal.diagonal().mean() + 1e-12) * np.eye(len(normal))
        coefficients = np.linalg.solve(normal + ridge, rows.T @ (remainders[training, :, j] * weights).ravel())
        new_std = (remainders[held_out, :, j] - regressors[held_out] @ coefficients).std(axis=1)
        improvements[:, j] = np.log((std[held_out] + 1e-12) / (new_std + 1e-12))
    return improvements


def _pretrain_network(
    model: Model, error: PredictionError, disturbance: Array, rng: np.random.Generator
) -> ResidualModule:
    """Return a network that reproduces the input disturbance's effect, under conditions from the whole family."""
    states = error.inputs[0][::2].copy()
    actions = error.inputs[1][::2]
    actions = model.project_action(actions + 0.1 * rng.standard_normal(actions.shape))
    theta = model.space.encode(model.space.sample(rng, len(states), 1.1))
    action_changes = prepend_one(actions) @ disturbance.T
    targets = (compute_action_jacobian(model, states, actions, theta) @ action_changes[:, :, None])[:, :, 0]
    inputs = np.hstack([states, actions, theta])
    module = ResidualModule(inputs, np.hypot(error.scale, np.abs(targets).mean(axis=0)))
    module.fit(inputs, targets, rng.integers(len(inputs), size=(2 * _UPDATE_COUNT, 128)), _LEARNING_RATE, 1e-4)
    return module


def _train_network(module: ResidualModule, error: PredictionError, training: Array, rng: np.random.Generator) -> Array:
    """Train ``module``, which ``error``'s model includes, on what θ can't explain. Return the remaining errors."""
    inputs = to_tensor(np.hstack(error.inputs).reshape(*error.errors.shape[:2], -1))
    targets = to_tensor(error.errors) + module(inputs).detach()
    accumulation = to_tensor(make_accumulation_matrix(_SEGMENT_LENGTH))
    weights, jacobian, pseudoinverse = map(to_tensor, (error.weights, error.jacobian, error.pseudoinverse))

    def compute_loss(batch: Array) -> Tensor:
        rows = (accumulation @ ((targets[batch] - module(inputs[batch])) * weights[batch])).flatten(1)[:, :, None]
        remainder = rows - jacobian[batch] @ (pseudoinverse[batch] @ rows)
        return compute_robust_loss(remainder.view(-1, *targets.shape[1:]).square().mean(1), 1e-5)

    optimizer = Soap(module.parameters(), _LEARNING_RATE / 3, _UPDATE_COUNT)
    run_regression(optimizer, compute_loss, rng.choice(training, (_UPDATE_COUNT, _SEGMENTS_PER_BATCH)))
    with torch.no_grad():
        return (targets - module(inputs)).numpy().astype(float)


def _fit_network(
    model: Model, steps: Steps, valid_mask: Array, baseline: PredictionError, training: Array, rng: np.random.Generator
) -> tuple[ResidualModule, Array]:
    """Return a network that is fitted to the ``training`` segments, and every segment's unexplained RMS error."""
    scale = baseline.scale
    subset = training[:_DISTURBANCE_SEGMENTS]
    disturbance = fit_input_disturbance(model, _select(steps, subset), valid_mask[subset], scale)
    module = _pretrain_network(model, baseline, disturbance, rng)
    theta = steps.theta[:, -1].clip(-1, 1)
    for _ in range(2):
        error = compute_disturbed_error(model, steps, valid_mask, theta, scale, disturbance)
        theta = error.update_theta(error.errors).clip(-1, 1)
    for _ in range(_ROUND_COUNT):
        corrected_model = CorrectedModel(model, module.to_residual(error_std=np.zeros_like(scale)))
        error = PredictionError(corrected_model, steps, valid_mask, theta, scale)
        remaining_errors = _train_network(module, error, training, rng)
        theta = error.update_theta(remaining_errors)
    return module, error.compute_unexplained_rms(remaining_errors)


def _build_residual(model: Model, module: ResidualModule, steps: Steps, is_improved: Array) -> Residual:
    """Keep the coordinates in ``is_improved``, and add the correction's error and its input-disturbance part."""
    inputs = steps.states.copy(), steps.applied.copy(), steps.theta.clip(-1, 1)
    output_scale = module.unit.numpy() * is_improved
    state_changes = module.to_residual(unit=output_scale)(*inputs)
    error_std = _RELATIVE_ERROR * np.sqrt(np.square(state_changes).mean(axis=0))
    return module.to_residual(
        error_std=error_std, unit=output_scale, load=project_onto_inputs(model, inputs, state_changes)
    )


def fit_residual_dynamics(
    model: Model, buffer: TransitionBuffer, current: Residual | None, rng: np.random.Generator
) -> Residual | None:
    """Return a correction to ``model``, or ``None`` if the real transitions don't demonstrably need one.

    ``current`` may have been fitted to transitions that a loaded model no longer has, so it stays until it is beaten.
    """
    steps, valid_mask = buffer.sample_segments(rng, _SEGMENT_LENGTH, _MAX_SEGMENTS)
    segment_count = len(valid_mask)
    if segment_count < _MIN_SEGMENTS:
        return current
    if _is_model_exact(model, _select(steps, slice(_EXACTNESS_SEGMENTS)), valid_mask[:_EXACTNESS_SEGMENTS]):
        return None

    held_out, training = np.split(np.arange(segment_count), [max(segment_count // 4, 6)])
    baseline = PredictionError(model, steps, valid_mask, steps.theta[:, -1])
    baseline = PredictionError(model, steps, valid_mask, baseline.update_theta(baseline.errors), baseline.scale)
    # Noise always leaves errors. With few segments, train a network only if a linear fit finds structure in them.
    if segment_count < _MAX_SEGMENTS and not (current or model.state_is_exact):
        linear_improvement = _compute_linear_improvement(baseline, training, held_out).mean(axis=0).max()
        if linear_improvement < _MIN_IMPROVEMENT / 2:
            return None

    module, unexplained = _fit_network(model, steps, valid_mask, baseline, training, rng)
    before = baseline.compute_unexplained_rms(baseline.errors)[held_out]
    after = unexplained[held_out]
    floor = 0.1 * before.mean(axis=0) + 1e-12
    is_significant = is_significantly_positive(np.log((before + floor) / (after + floor)), _SIGNIFICANCE)
    is_needed = (is_significant & (after.sum(axis=0) < (1 - _MIN_IMPROVEMENT) * before.sum(axis=0))).any()
    if current:
        test_steps = _select(steps, held_out)
        error = PredictionError(
            CorrectedModel(model, current), test_steps, valid_mask[held_out], test_steps.theta[:, -1], baseline.scale
        )
        error_to_beat = after if is_needed else (1 - _MIN_IMPROVEMENT) * before
        if error.compute_unexplained_rms(error.errors).sum() < error_to_beat.sum():
            return current
    if not is_needed:
        return None
    visited = _select(_select(steps, valid_mask), slice(None, None, 4))
    return _build_residual(model, module, visited, after.sum(axis=0) < before.sum(axis=0))
