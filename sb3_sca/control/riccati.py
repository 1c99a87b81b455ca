"""The backward (Riccati) and forward passes of iLQR, with the action set as a hard constraint.

The linear algebra is written as loops, because Numba's ``np.dot`` would make every controller import SciPy.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_sca.control.linearization import Problem, apply_reference_offset
from sb3_sca.control.qp import solve_qp
from sb3_sca.models.compiled.compiler import COST, DIFFERENCE, LIMITS, RETRACT, STEP
from sb3_sca.models.compiled.kernels import project_action
from sb3_sca.models.compiled.native import call
from sb3_sca.models.model import LIMIT_MARGIN
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel


class RiccatiSolution(NamedTuple):
    """The policy uₖ = ūₖ + step_size·feedforward[k] + gains[k]·δₖ, and the derivatives of its cost-to-go."""

    feedforward: Array  # (horizon, n_action)
    gains: Array  # (horizon, n_action, n_tangent)
    costates: Array  # (horizon + 1, n_tangent); the last row is an input: the terminal cost's gradient
    action_hessians: Array  # (horizon, n_action, n_action): Q_uu
    terminal_hessian: Array  # (n_tangent, n_tangent); an input


class Workspace(NamedTuple):
    jacobians: Array  # see ``linearize_trajectory``
    cost_expansions: Array
    solution: RiccatiSolution


class Rollout(NamedTuple):
    states: Array  # (horizon + 1, n_state)
    actions: Array  # (horizon, n_action)
    values: Array  # (horizon + 1,): the cost-to-go, without the terminal cost


@kernel
def allocate_workspace(plant: Any, horizon: int) -> Workspace:
    """Return a workspace whose policy and terminal cost are zero."""
    n_x = plant.n_tangent
    n_u = plant.n_action
    solution = RiccatiSolution(
        np.zeros((horizon, n_u)),
        np.zeros((horizon, n_u, n_x)),
        np.zeros((horizon + 1, n_x)),
        np.empty((horizon, n_u, n_u)),
        np.zeros((n_x, n_x)),
    )
    return Workspace(np.empty((horizon, n_x + n_u, n_x)), np.empty((horizon, n_x + n_u + 1, n_x + n_u)), solution)


@kernel
def copy_array(source: Array, target: Array) -> None:
    """``target[...] = source`` for contiguous arrays, which Numba takes seconds to compile in that form."""
    flat_source = source.reshape(-1)
    flat_target = target.reshape(-1)
    for i in range(len(flat_target)):
        flat_target[i] = flat_source[i]


@kernel
def _multiply_matrices(left: Array, right: Array, out: Array) -> None:
    for i in range(len(left)):
        for j in range(out.shape[1]):
            out[i, j] = 0.0
        for k in range(len(right)):
            factor = left[i, k]
            if factor:  # Jacobians are sparse
                for j in range(out.shape[1]):
                    out[i, j] += factor * right[k, j]


@kernel
def apply_congruence_transform(outer: Array, inner: Array, scratch: Array, out: Array) -> None:
    """Write outer·inner·outerᵀ to ``out``. ``scratch`` is (2, *outerᵀ.shape)."""
    for i in range(len(outer)):
        for j in range(len(inner)):
            scratch[0, j, i] = outer[i, j]
    _multiply_matrices(inner, scratch[0], scratch[1])
    _multiply_matrices(outer, scratch[1], out)


@kernel
def run_backward_pass(
    plant: Any,
    discount: float,
    damping: float,
    actions: Array,
    jacobians: Array,
    cost_expansions: Array,
    solution: RiccatiSolution,
) -> float:
    """Fill ``solution`` by the Riccati recursion, and return the cost decrease that a full step is expected to give.

    :param damping: The regularization of Q_uu, relative to the stage cost's weight on the action.
    :param jacobians: One per step, or a single one for a time-invariant problem. The same for ``cost_expansions``.
    """
    feedforward, gains, costates, action_hessians, terminal_hessian = solution
    n_x = plant.n_tangent
    n_u = plant.n_action
    n_z = n_x + n_u
    v_xx = terminal_hessian.copy()
    q_z = np.empty(n_z)
    q_zz = np.empty((n_z, n_z))
    q_uu_inverse = np.empty((n_u, n_u))
    scratch = np.empty((2, n_x, n_z))
    expected_decrease = 0.0
    for k in range(len(actions) - 1, -1, -1):
        # With F = [A B]: Q_z = g_z + α·Fᵀ·V_x and Q_zz = g_zz + α·Fᵀ·V_xx·F.
        jacobian = jacobians[k % len(jacobians)]
        expansion = cost_expansions[k % len(cost_expansions)]
        apply_congruence_transform(jacobian, v_xx, scratch, q_zz)
        for i in range(n_z):
            q_z[i] = expansion[n_z, i]
            for j in range(n_x):
                q_z[i] += discount * jacobian[i, j] * costates[k + 1, j]
            for j in range(n_z):
                q_zz[i, j] = expansion[i, j] + discount * q_zz[i, j]

        # The step d minimizes Q within the action set.
        q_uu = action_hessians[k]
        step = feedforward[k]
        for i in range(n_u):
            for j in range(n_u):
                q_uu[i, j] = q_zz[n_x + i, n_x + j]
            q_uu[i, i] += damping * expansion[n_x + i, n_x + i] + 1e-3 * damping * q_uu[i, i]
        solve_qp(q_uu, q_z[n_x:], actions[k], plant.disc > 0, step, q_uu_inverse)

        # K = −Q_uu⁻¹·Q_ux on the free directions, V_x = Q_x + Q_xu·d and V_xx = Q_xx + Q_xu·K.
        expected_decrease *= discount
        for j in range(n_x):
            costates[k, j] = q_z[j]
        for i in range(n_u):
            expected_decrease -= step[i] * q_z[n_x + i]
            for j in range(n_x):
                gains[k, i, j] = 0.0
                costates[k, j] += q_zz[n_x + i, j] * step[i]
            for a in range(n_u):
                expected_decrease -= step[i] * q_uu[i, a] * step[a] / 2
                for j in range(n_x):
                    gains[k, i, j] -= q_uu_inverse[i, a] * q_zz[n_x + a, j]
        for i in range(n_x):
            for j in range(i + 1):
                total = q_zz[i, j]
                for a in range(n_u):
                    total += q_zz[n_x + a, i] * gains[k, a, j]
                v_xx[i, j] = v_xx[j, i] = total
    return expected_decrease


@kernel
def apply_feedback(plant: Any, p: Array, state: Array, nominal: Array, gain: Array, delta: Array, u: Array) -> None:
    """Add ``gain``·δ to ``u`` in place, with δ = ``state`` − ``nominal``, and project it onto the action set."""
    call(plant.entry, DIFFERENCE, state, nominal, p, delta)
    for i in range(len(u)):
        for j in range(len(delta)):
            u[i] += gain[i, j] * delta[j]
    project_action(plant, u)


@kernel
def roll_out(
    plant: Any, problem: Problem, start: Array, nominal: tuple[Array, Array], policy: RiccatiSolution, step_size: float
) -> Rollout:
    """The forward pass: simulate ``policy`` from ``start``, around the ``nominal`` (states, actions)."""
    nominal_states, nominal_actions = nominal
    p = problem.parameters
    states = np.empty_like(nominal_states)
    actions = np.empty_like(nominal_actions)
    values = np.zeros(len(states))
    delta = np.empty(plant.n_tangent)
    cost = np.empty(1)
    limits = np.empty(plant.n_limits)
    scratch = np.empty(len(start))
    for j in range(len(start)):
        states[0, j] = start[j]
    for k in range(len(actions)):
        state = states[k]
        u = actions[k]
        next_state = states[k + 1]
        for i in range(len(u)):
            u[i] = nominal_actions[k, i] + step_size * policy.feedforward[k, i]
        apply_feedback(plant, p, state, nominal_states[k], policy.gains[k], delta, u)
        if len(problem.drift):
            call(plant.entry, STEP, state, u, p, scratch)
            call(plant.entry, RETRACT, scratch, problem.drift, p, next_state)
        else:
            call(plant.entry, STEP, state, u, p, next_state)
        apply_reference_offset(state, problem.reference_offsets, k, scratch)
        call(plant.entry, COST, scratch, u, p, cost)
        call(plant.entry, LIMITS, next_state, u, p, limits)
        values[k] = cost[0]
        for limit in limits:
            values[k] += problem.limit_weight * max(limit + LIMIT_MARGIN, 0.0) ** 2
    for k in range(len(actions) - 1, -1, -1):
        values[k] += problem.discount * values[k + 1]
    return Rollout(states, actions, values)
