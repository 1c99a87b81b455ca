"""The iLQR outer loop: linearize, run the backward pass, search along the step, and adapt the damping.

Offline trajectory optimization, the tracking MPC and the MPC baseline all call ``solve_ilqr``. They differ in their
initial guess, their ``TerminalCost`` and their ``ILQRConfig``.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_sca.control.linearization import Problem, apply_reference_offset, linearize_trajectory
from sb3_sca.control.riccati import (
    RiccatiSolution,
    Rollout,
    Workspace,
    apply_congruence_transform,
    copy_array,
    roll_out,
    run_backward_pass,
)
from sb3_sca.models.compiled.compiler import DIFFERENCE, EQUILIBRIUM, LIMITS, RETRACT
from sb3_sca.models.compiled.kernels import EPSILON
from sb3_sca.models.compiled.native import call
from sb3_sca.models.model import LIMIT_MARGIN
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel

# The stopping rules. Every rule stops once the expected decrease is below the tolerance.
OFFLINE = 0  # tests before the step, so that the costates belong to the returned trajectory
REAL_TIME = 1  # also stops after a full step whose decrease was as expected, unless a state limit is active
TRACKING = 2  # also stops after such a step, unless it removed most of the cost

_ARMIJO_FRACTION = 0.05  # of the expected decrease, which an accepted step must achieve
_MODEL_TOLERANCE = 0.3  # the relative error within which a decrease counts as expected
_TOLERANCE_GROWTH = 1.3  # per iteration


class ILQRConfig(NamedTuple):
    stopping_rule: int
    max_iterations: int
    tolerance: float  # on the expected decrease, relative to the cost
    absolute_tolerance: float = 0.0
    max_tolerance_scale: float = 1.0  # by how much the tolerance may grow while convergence is slow
    min_step_size: float = 0.01  # of the line search
    damping_threshold: float = 0.1  # a step size below this raises the damping
    damping_decay: float = 0.0  # the factor on the damping after any other step


class TerminalCost(NamedTuple):
    """gradientᵀ·d + ½·dᵀ·hessian·d, with d = e(x_N) − center."""

    equation: int  # defines e: FEATURES for the critic's errors, DIFFERENCE for δ from the nearest equilibrium
    center: Array
    gradient: Array
    hessian: Array


class ILQRResult(NamedTuple):
    rollout: Rollout
    expected_decrease: float  # of the last iteration
    converged: bool
    finite: bool


class Plan(NamedTuple):
    """What an MPC keeps between control steps, to warm-start the next solve."""

    states: Array  # (horizon + 1, n_state)
    actions: Array  # (horizon, n_action)
    gains: Array  # (horizon, n_action, n_tangent)


@kernel
def make_riccati_cost(weights: Array) -> TerminalCost:
    """Return ½·δᵀ·P·δ for P = ``weights``."""
    zeros = np.zeros(len(weights))
    return TerminalCost(DIFFERENCE, zeros, zeros, weights)


@kernel
def compute_terminal_errors(plant: Any, problem: Problem, equation: int, state: Array, nominal: Array) -> Array:
    """Return e(``state``) at the end of the horizon, for the equilibrium that is nearest to ``nominal``."""
    offsets = problem.reference_offsets
    offset_state = np.empty(plant.n_state)
    equilibrium = np.empty(plant.n_state + plant.n_action)
    errors = np.empty(plant.n_tangent if equation == DIFFERENCE else plant.n_features)
    if equation == DIFFERENCE:
        apply_reference_offset(nominal, offsets, len(offsets) - 1, offset_state)
        call(plant.entry, EQUILIBRIUM, offset_state, offset_state, problem.parameters, equilibrium)
    apply_reference_offset(state, offsets, len(offsets) - 1, offset_state)
    call(plant.entry, equation, offset_state, equilibrium, problem.parameters, errors)
    return errors


@kernel
def compute_terminal_cost(
    plant: Any, problem: Problem, terminal: TerminalCost, state: Array
) -> tuple[float, Array, Array]:
    """Return the terminal cost of ``state``, its gradient with respect to the errors e, and those errors."""
    equation, center, center_gradient, hessian = terminal
    errors = compute_terminal_errors(plant, problem, equation, state, state)
    gradient = center_gradient.copy()
    cost = 0.0
    for i in range(len(gradient)):
        for j in range(len(gradient)):
            gradient[i] += hessian[i, j] * (errors[j] - center[j])
        cost += (errors[i] - center[i]) * (center_gradient[i] + gradient[i]) / 2
    return cost, gradient, errors


@kernel
def _expand_terminal_cost(
    plant: Any, problem: Problem, terminal: TerminalCost, state: Array, solution: RiccatiSolution
) -> float:
    """Write the terminal cost's gradient and Hessian with respect to δ into ``solution``, and return its value."""
    cost, gradient, errors = compute_terminal_cost(plant, problem, terminal, state)
    costate = solution.costates[-1]
    jacobian = np.empty((plant.n_tangent, len(gradient)))  # (∂e/∂δ)ᵀ
    delta = np.zeros(plant.n_tangent)
    perturbed_state = np.empty(len(state))
    for i in range(len(delta)):
        delta[i] = EPSILON
        call(plant.entry, RETRACT, state, delta, problem.parameters, perturbed_state)
        delta[i] = costate[i] = 0.0
        perturbed_errors = compute_terminal_errors(plant, problem, terminal.equation, perturbed_state, state)
        for j in range(len(gradient)):
            jacobian[i, j] = (perturbed_errors[j] - errors[j]) * (1 / EPSILON)
            costate[i] += jacobian[i, j] * gradient[j]
    if terminal.equation == DIFFERENCE:  # the Jacobian is close to the identity
        copy_array(terminal.hessian, solution.terminal_hessian)
    else:
        scratch = np.empty((2, len(gradient), len(delta)))
        apply_congruence_transform(jacobian, terminal.hessian, scratch, solution.terminal_hessian)
    return cost


@kernel
def _has_active_limit(plant: Any, p: Array, states: Array) -> bool:
    limits = np.empty(plant.n_limits)
    for k in range(1, len(states) if plant.n_limits else 0):
        call(plant.entry, LIMITS, states[k], states[k], p, limits)
        for limit in limits:
            if limit + LIMIT_MARGIN > 0:
                return True
    return False


@kernel
def solve_ilqr(
    plant: Any, problem: Problem, terminal: TerminalCost, rollout: Rollout, workspace: Workspace, config: ILQRConfig
) -> ILQRResult:
    """Improve the actions of ``rollout``. The last backward pass, with its feedback gains, stays in ``workspace``."""
    jacobians, cost_expansions, solution = workspace
    terminal_discount = problem.discount ** len(rollout.actions)
    damping = expected_decrease = 0.0
    converged = False
    for iteration in range(config.max_iterations):
        states, actions, values = rollout
        linearize_trajectory(plant, problem, states, actions, jacobians, cost_expansions)
        cost = values[0] + terminal_discount * _expand_terminal_cost(plant, problem, terminal, states[-1], solution)
        expected_decrease = run_backward_pass(
            plant, problem.discount, damping, actions, jacobians, cost_expansions, solution
        )
        if not np.isfinite(cost + expected_decrease):
            return ILQRResult(rollout, expected_decrease, False, False)
        tolerance = config.tolerance * min(_TOLERANCE_GROWTH**iteration, config.max_tolerance_scale)
        converged = damping == 0 and expected_decrease < tolerance * cost + config.absolute_tolerance
        if converged and config.stopping_rule == OFFLINE:
            break

        # Backtracking line search. If no step is accepted, the rollout stays as it is.
        step_size = 1.0
        actual_decrease = 0.0
        while step_size > config.min_step_size:
            trial = roll_out(plant, problem, states[0], (states, actions), solution, step_size)
            terminal_value = compute_terminal_cost(plant, problem, terminal, trial.states[-1])[0]
            actual_decrease = cost - trial.values[0] - terminal_discount * terminal_value
            if actual_decrease >= _ARMIJO_FRACTION * step_size * expected_decrease:
                rollout = trial
                break
            step_size /= 2

        as_expected = (
            step_size == 1 and abs(actual_decrease - expected_decrease) <= _MODEL_TOLERANCE * expected_decrease
        )
        if config.stopping_rule == REAL_TIME and as_expected and damping == 0:
            converged = converged or not _has_active_limit(plant, problem.parameters, states)
        elif config.stopping_rule == TRACKING:
            # The critic's quadratic has no constant term, so the stage costs set the scale. A step that removes most
            # of them has usually just left a limit's penalty, whose curvature shortened it.
            converged = expected_decrease < (1.0 if as_expected else tolerance) * rollout.values[0]
        if converged:
            break
        if step_size < config.damping_threshold:
            damping = max(1.0, 10 * damping)
        else:
            damping = config.damping_decay * damping if damping > 0.5 else 0.0
    return ILQRResult(rollout, expected_decrease, converged, True)
