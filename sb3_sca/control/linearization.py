"""The optimal control problem that iLQR solves, and its linear-quadratic approximation along a trajectory.

The objective is Σₖ αᵏ·(g(xₖ, uₖ) + limit_weight·‖max(limits(xₖ₊₁) + LIMIT_MARGIN, 0)‖²). Derivatives are finite
differences with respect to z = (δ, u), where δ are the plant's tangent coordinates, so n_z = n_tangent + n_action.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_sca.models.compiled.compiler import COST, DIFFERENCE, LIMITS, RETRACT, STEP
from sb3_sca.models.compiled.kernels import EPSILON, copy_nominal_parameters, set_conditions
from sb3_sca.models.compiled.native import call
from sb3_sca.models.model import LIMIT_MARGIN
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel

_HESSIAN_STEP = 1e-3  # of second differences
_HESSIAN_INTERVAL = 32


class Problem(NamedTuple):
    parameters: Array  # (n_parameters,): the plant's p
    discount: float
    limit_weight: float  # includes one discount factor, because limits apply to the next state
    reference_offsets: Array  # (horizon + 1 or 0, n_state): added to xₖ in the cost, to follow a moving reference
    drift: Array  # (n_tangent or 0,): a disturbance δ that is added at every step
    hessian_interval: int  # steps between cost Hessians; a stale Hessian changes the iterates, but not the optimum


@kernel
def make_problem(plant: Any, theta: Array, discount: float, limit_weight: float, reference_offsets: Array) -> Problem:
    """Return the problem at the normalized condition ``theta``, without drift."""
    parameters = copy_nominal_parameters(plant)
    set_conditions(plant, theta, parameters)
    return Problem(parameters, discount, limit_weight, reference_offsets, np.empty(0), _HESSIAN_INTERVAL)


@kernel
def apply_reference_offset(state: Array, reference_offsets: Array, k: int, out: Array) -> None:
    """Write the state at which the cost of step ``k`` is evaluated."""
    for j in range(len(state)):
        out[j] = state[j] + reference_offsets[k, j] if len(reference_offsets) else state[j]


@kernel
def _perturb_point(plant: Any, state: Array, u: Array, z: Array, p: Array, state_out: Array, u_out: Array) -> None:
    call(plant.entry, RETRACT, state, z, p, state_out)
    for j in range(len(u)):
        u_out[j] = u[j] + z[plant.n_tangent + j]


@kernel
def _compute_cost_hessian(plant: Any, state: Array, u: Array, p: Array, hessian: Array) -> None:
    """Write ∂²g/∂z² to ``hessian``, (n_z, n_z)."""
    n = len(hessian)
    z = np.zeros(n + 1)
    perturbed_state = np.empty(len(state))
    perturbed_u = np.empty(len(u))
    cost = np.empty(1)
    costs = np.empty((n + 1, n + 1))  # after one step along i and one along j; index n means no step
    for i in range(n + 1):
        for j in range(i + 1):
            z[i] += _HESSIAN_STEP
            z[j] += _HESSIAN_STEP
            _perturb_point(plant, state, u, z, p, perturbed_state, perturbed_u)
            z[i] = z[j] = 0.0
            call(plant.entry, COST, perturbed_state, perturbed_u, p, cost)
            costs[i, j] = cost[0]
    for i in range(n):
        for j in range(i + 1):
            hessian[i, j] = hessian[j, i] = (costs[i, j] - costs[n, i] - costs[n, j] + costs[n, n]) / _HESSIAN_STEP**2


@kernel
def _add_limit_penalty(limits: Array, perturbed_limits: Array, weight: float, expansion: Array) -> None:
    """Add the penalty's gradient and Gauss-Newton Hessian to ``expansion``. ``perturbed_limits`` is (n_z, n_limits)."""
    n_z = len(perturbed_limits)
    for c in range(len(limits)):
        if limits[c] + LIMIT_MARGIN > 0:
            for i in range(n_z):
                weighted_derivative = 2 * weight * (perturbed_limits[i, c] - limits[c]) / EPSILON
                expansion[n_z, i] += weighted_derivative * (limits[c] + LIMIT_MARGIN)
                for j in range(n_z):
                    expansion[i, j] += weighted_derivative * (perturbed_limits[j, c] - limits[c]) / EPSILON


@kernel
def linearize_trajectory(
    plant: Any, problem: Problem, states: Array, actions: Array, jacobians: Array, cost_expansions: Array
) -> None:
    """Linearize the dynamics, and expand the stage cost to second order, at every step.

    :param jacobians: Output, (horizon, n_z, n_tangent): (∂x'/∂z)ᵀ = [A B]ᵀ.
    :param cost_expansions: Output, (horizon, n_z + 1, n_z): the Hessian, with the gradient as the last row.
    """
    n_z = jacobians.shape[1]
    p = problem.parameters
    z = np.zeros(n_z)
    offset_state = np.empty(plant.n_state)
    next_state = np.empty(plant.n_state)
    cost = np.empty(1)
    limits = np.empty(plant.n_limits)
    hessian = np.empty((n_z, n_z))
    perturbed_state = np.empty(plant.n_state)
    perturbed_u = np.empty(plant.n_action)
    perturbed_next_state = np.empty(plant.n_state)
    perturbed_cost = np.empty(1)
    perturbed_limits = np.empty((n_z, plant.n_limits))
    delta = np.empty(plant.n_tangent)
    for k in range(len(actions)):
        state = states[k]
        u = actions[k]
        apply_reference_offset(state, problem.reference_offsets, k, offset_state)
        if k % problem.hessian_interval == 0:
            _compute_cost_hessian(plant, offset_state, u, p, hessian)
        call(plant.entry, COST, offset_state, u, p, cost)
        call(plant.entry, STEP, state, u, p, next_state)
        call(plant.entry, LIMITS, next_state, u, p, limits)
        has_active_limit = False
        for limit in limits:
            has_active_limit |= limit + LIMIT_MARGIN > 0
        for i in range(n_z):
            z[i] = EPSILON
            _perturb_point(plant, state, u, z, p, perturbed_state, perturbed_u)
            z[i] = 0.0
            call(plant.entry, STEP, perturbed_state, perturbed_u, p, perturbed_next_state)
            call(plant.entry, DIFFERENCE, perturbed_next_state, next_state, p, delta)
            apply_reference_offset(perturbed_state, problem.reference_offsets, k, offset_state)
            call(plant.entry, COST, offset_state, perturbed_u, p, perturbed_cost)
            if has_active_limit:
                call(plant.entry, LIMITS, perturbed_next_state, u, p, perturbed_limits[i])
            for j in range(len(delta)):
                jacobians[k, i, j] = delta[j] * (1 / EPSILON)
            for j in range(n_z):
                cost_expansions[k, i, j] = hessian[i, j]
            # The second term cancels the first-order error of the forward difference.
            cost_expansions[k, n_z, i] = (perturbed_cost[0] - cost[0]) * (1 / EPSILON) - hessian[i, i] * EPSILON / 2
        if has_active_limit:
            _add_limit_penalty(limits, perturbed_limits, problem.limit_weight, cost_expansions[k])
