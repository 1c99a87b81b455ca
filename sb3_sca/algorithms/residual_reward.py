"""Learn how the real rewards, and the actions that reach the plant, differ from the model's."""

from dataclasses import replace

import numpy as np

from sb3_sca.algorithms.residual_network import ResidualModule
from sb3_sca.algorithms.transition_buffer import TransitionBatch
from sb3_sca.models.correction import Correction, Residual
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.steps import Steps

_MAX_TRANSITIONS = 12_000
_UPDATE_COUNT = 500
_BATCH_SIZE = 256
_LEARNING_RATE = 1e-2
_TOLERANCE = 0.02  # the mean error, as a fraction of the rewards' standard deviation, up to which the model is right
_MAX_REMAINING_ERROR = 0.7  # the fraction of the held-out error that a correction may leave


def fit_action_map(model: Model, transitions: TransitionBatch) -> Array | None:
    """Return the gain and offset, (2, n_action), if wrappers apply exactly such an affine map to the scaled action."""
    if transitions.policy_actions.shape[2:] != (model.n_action,) or model.action_set != "box":
        return None
    action_map = np.array([np.ones(model.n_action), np.zeros(model.n_action)])
    requested_actions = Steps.split(transitions.packed_steps, model).requested
    for j in range(model.n_action):
        is_unclipped = np.abs(requested_actions[..., j]) < 0.999
        inputs = transitions.policy_actions[..., j][is_unclipped]
        outputs = requested_actions[..., j][is_unclipped]
        if len(inputs) > 16 and inputs.std() > 1e-3:
            gain, offset = np.polyfit(inputs, outputs, 1)
            if abs(gain) > 1e-3 and np.abs(gain * inputs + offset - outputs).max() < 1e-4:
                action_map[:, j] = gain, offset
    return None if np.allclose(action_map.T, [1, 0], atol=1e-3) else action_map


def _compute_scale(values: Array) -> float:
    return max(values.std(), 1e-4 * np.abs(values).mean(), 1e-12)


def _fit_reward_units(actual: Array, expected: Array, allows_shift: bool) -> Array | None:
    """Return the simplest scale and shift that map the ``expected`` rewards onto the ``actual`` ones, if any do."""
    candidates = [(1.0, 0.0), (actual @ expected / (expected @ expected + 1e-30), 0.0)]
    if allows_shift:
        scale = np.cov(actual, expected, bias=True)[0, 1] / _compute_scale(expected) ** 2 if expected.std() else 1.0
        candidates.append((scale, actual.mean() - scale * expected.mean()))
    for scale, shift in candidates:
        if scale > 0 and np.abs((actual - shift) / scale - expected).mean() <= _TOLERANCE * _compute_scale(expected):
            return np.array([scale, shift])
    return None


def _fit_residual_cost(
    inputs: Array, actual: Array, expected: Array, current: Residual | None, rng: np.random.Generator
) -> Residual | None:
    """Fit ``actual`` costs as kept·``expected`` + a network. Return ``None`` if that doesn't predict held-out ones."""
    if current:
        base_weight = float(current.weights["kept"])
    else:
        base_weight = min((1, 0, -1), key=lambda weight: np.std(actual - weight * expected))
    targets = actual - base_weight * expected
    if current and np.abs(targets - current(inputs)[:, 0]).mean() <= _TOLERANCE * _compute_scale(actual):
        return current

    module = ResidualModule(inputs, np.array([_compute_scale(targets)]))
    module.body[-1].get_parameter("bias").data += targets.mean() / module.unit
    module.load_residual(current)
    held_out_count = len(inputs) // 5
    batches = rng.integers(held_out_count, len(inputs), (_UPDATE_COUNT, _BATCH_SIZE))
    module.fit(inputs, targets[:, None], batches, _LEARNING_RATE, 1e-2)
    residual = module.to_residual(kept=base_weight)
    remaining_error = np.abs(targets - residual(inputs)[:, 0])[:held_out_count].mean()
    original_error = np.abs(actual - expected)[:held_out_count].mean()
    return residual if remaining_error <= _MAX_REMAINING_ERROR * original_error else None


def fit_reward_correction(
    model: Model, transitions: TransitionBatch, current: Correction, rng: np.random.Generator
) -> Correction:
    """Return ``current`` with new ``reward_units`` and ``cost``.

    A positive scale of the reward changes no decision. Nor does a shift, if no episode terminates.
    """
    indices = rng.permutation(transitions.rewards.size)[:_MAX_TRANSITIONS]
    steps = Steps.split(transitions.packed_steps.reshape(transitions.rewards.size, -1)[indices], model)
    actual = transitions.rewards.ravel()[indices]
    expected = steps.rewards(model)
    allows_shift = not transitions.terminated.any()
    if not np.isfinite(actual + expected).all():
        raise ValueError("The env gave a NaN or infinite reward, which training can't learn from.")
    if (units := _fit_reward_units(actual, expected, allows_shift)) is not None:
        return replace(current, cost=None, reward_units=None if units.tolist() == [1, 0] else units)

    if current.cost is None:  # rescale to the fitted rewards' size, for which the algorithm's settings are tuned
        scale = actual.std() / expected.std() if actual.std() and expected.std() else 1.0
        scale = 1.0 if 0.5 < scale < 2 else scale
        shift = allows_shift * (actual.mean() - scale * expected.mean())
        current = replace(current, reward_units=np.array([scale, shift]))
    inputs = np.hstack([steps.states, steps.applied, steps.theta])
    actual_costs = model.objective.cost(current.model_reward(actual))
    cost = _fit_residual_cost(inputs, actual_costs, model.objective.cost(expected), current.cost, rng)
    return replace(current, cost=cost, reward_units=current.reward_units if cost else None)
