"""Offset-free tracking: find the equilibrium that the real plant has under a disturbance, and regulate to it.

With an additive disturbance d per step, the state x* + Δx is held by the action u* + Δu where (I − A)·Δx − B·Δu = d.
The target is the solution with the least cost. A policy gets the state x − Δx, and Δu is added to its action.
"""

from typing import NamedTuple

import numpy as np

from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class SteadyStateConfig(NamedTuple):
    """States are scaled by the standard deviation of the episodes' initial states."""

    relinearize_interval: int = 32  # steps
    finite_difference_step: float = 1e-2
    min_cost_weight: float = 1e-6  # relative to the largest eigenvalue of the cost's Hessian
    min_row_norm: float = 1e-7  # a smaller row of [I − A, −B] belongs to a constant state
    regularization: float = 1e-4
    max_offset: float = 0.5  # of an action or a scaled state


CONFIG = SteadyStateConfig()


def _compute_inverse_cost_hessian(model: Model, state_scale: Array) -> Array:
    """Return the inverse of the cost's Hessian at the equilibrium, in (δ / state_scale, action). Actions are free."""
    n_tangent = model.n_tangent
    steps = CONFIG.finite_difference_step * state_scale * np.eye(n_tangent + 1, n_tangent)  # the last row is zero
    deltas = (steps[:, None] + steps).reshape(-1, n_tangent)
    theta = np.tile(model.space.nominal_theta, (len(deltas), 1))
    states, actions = model.equilibrium(np.tile(model.equilibrium_state, (len(deltas), 1)), theta)
    cost = model.outcomes(model.retract(states, deltas), actions[:, None], theta).cost.reshape(len(steps), len(steps))
    hessian = np.pad(cost[:-1, :-1] - cost[:-1, -1:] - cost[-1:, :-1] + cost[-1, -1], (0, model.n_action))
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    weights = np.maximum(eigenvalues / max(eigenvalues.max(), 1e-300), CONFIG.min_cost_weight)
    return eigenvectors / weights @ eigenvectors.T


class SteadyStateTargetCalculator:
    """Caches each env's linear map from the disturbance d to the offsets (Δx, Δu)."""

    def __init__(self, model: Model, n_envs: int) -> None:
        self._model = model
        self._state_scale = np.sqrt(model.start_covariance.diagonal())
        self._scale = np.append(self._state_scale, np.ones(model.n_action))
        self._inverse_hessian = _compute_inverse_cost_hessian(model, self._state_scale)
        self._gains = np.zeros((n_envs, len(self._scale), model.n_tangent))
        self._gain_ages = np.full(n_envs, CONFIG.relinearize_interval)

    def reset(self, env_indices: Array | slice) -> None:
        self._gain_ages[env_indices] = CONFIG.relinearize_interval

    def compute_offsets(self, states: Array, theta: Array, disturbance: Array, env_mask: Array) -> tuple[Array, Array]:
        """Return Δx and Δu for this step. ``disturbance`` must be zero outside ``env_mask``."""
        self._gain_ages += 1
        stale_indices = np.flatnonzero(env_mask & (self._gain_ages > CONFIG.relinearize_interval))
        if len(stale_indices):
            self._gains[stale_indices] = self._compute_gains(states[stale_indices], theta[stale_indices])
            self._gain_ages[stale_indices] = 0
        offsets = (self._gains @ disturbance[:, :, None])[:, :, 0]
        largest = np.maximum(np.abs(offsets).max(axis=1, keepdims=True), CONFIG.max_offset)
        offsets *= self._scale * CONFIG.max_offset / largest
        return offsets[:, : self._model.n_tangent], offsets[:, self._model.n_tangent :]

    def _compute_gains(self, states: Array, theta: Array) -> Array:
        """Return the weighted pseudoinverse H⁻¹·Cᵀ·(C·H⁻¹·Cᵀ + εI)⁻¹ of C = [I − A, −B], with H the cost's Hessian."""
        model = self._model
        n_tangent = model.n_tangent
        states, actions = model.equilibrium(states, theta)
        state_jacobian = model.linearize(states, actions, theta).jacobian[:, :n_tangent, :n_tangent]
        action_jacobian = model.compute_action_jacobian(states, actions, theta)
        constraints = np.concatenate([np.eye(n_tangent) - state_jacobian, -action_jacobian], axis=2) * self._scale
        constraints = np.nan_to_num(constraints, posinf=0.0, neginf=0.0)

        # Normalize the rows, and drop the rows and columns of constant states.
        row_norms = np.linalg.norm(constraints, axis=2, keepdims=True)
        is_dynamic = row_norms > CONFIG.min_row_norm * self._state_scale[:, None]
        row_weights = is_dynamic / np.maximum(row_norms, 1e-300)
        is_variable = np.pad(is_dynamic, ((0, 0), (0, model.n_action), (0, 0)), constant_values=True)
        constraints = row_weights * constraints * is_variable.transpose(0, 2, 1)

        weighted_transpose = is_variable * (self._inverse_hessian @ constraints.transpose(0, 2, 1))
        gram = constraints @ weighted_transpose + CONFIG.regularization * np.eye(n_tangent)
        return weighted_transpose @ np.linalg.inv(gram) * row_weights.transpose(0, 2, 1)
