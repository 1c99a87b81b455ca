"""Optimal trajectories and LQR gains of a compiled plant at a fixed condition."""

from typing import Any, NamedTuple

import numpy as np

from sb3_sca.control.ilqr import OFFLINE, ILQRConfig, compute_terminal_cost, make_riccati_cost, solve_ilqr
from sb3_sca.control.linearization import Problem, linearize_trajectory, make_problem
from sb3_sca.control.riccati import Rollout, Workspace, allocate_workspace, copy_array, roll_out, run_backward_pass
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import interruptible, kernel

_CONFIG = ILQRConfig(OFFLINE, max_iterations=80, tolerance=1e-6, absolute_tolerance=1e-14, damping_decay=0.1)
_INITIAL_REGULARIZATIONS = (0.0, 4.0, 40.0)  # of the LQRs that provide initial rollouts

_StatesAndActions = tuple[Array, Array]


class Trajectory(NamedTuple):
    states: Array  # (horizon + 1, n_state)
    actions: Array  # (horizon, n_action)
    values: Array  # (horizon + 1,): the cost-to-go, including the terminal cost
    costates: Array  # (horizon + 1, n_tangent): its gradient
    action_jacobians: Array  # (horizon, n_action, n_tangent): Bᵀ
    action_hessians: Array  # (horizon, n_action, n_action): Q_uu
    converged: bool


@kernel
def _solve_lqr(
    plant: Any, problem: Problem, equilibrium: _StatesAndActions, regularization: float, workspace: Workspace
) -> None:
    """Fill ``workspace`` with the finite-horizon LQR of the problem linearized at ``equilibrium``."""
    states, actions = equilibrium
    jacobians, expansions, solution = workspace
    linearize_trajectory(plant, problem, states[:2], actions[:1], jacobians, expansions)
    run_backward_pass(plant, problem.discount, regularization, actions, jacobians[:1], expansions[:1], solution)


@interruptible
@kernel
def _optimize_trajectory(
    handle: Array,
    theta: Array,
    discount: float,
    limit_weight: float,
    start: Array,
    equilibrium: _StatesAndActions,
    guess: _StatesAndActions,
    terminal_weights: Array,
    config: ILQRConfig,
) -> Trajectory:
    plant = handle[0]
    horizon = len(equilibrium[1])
    problem = make_problem(plant, theta, discount, limit_weight, np.empty((0, 0)))
    terminal = make_riccati_cost(terminal_weights)
    workspace = allocate_workspace(plant, horizon)
    solution = workspace.solution
    copy_array(terminal_weights, solution.terminal_hessian)

    # Start by tracking the guess with the equilibrium's LQR. High gains can diverge under saturation, so try several.
    initial = Rollout(equilibrium[0], equilibrium[1], np.full(horizon + 1, np.inf))
    min_cost = np.inf
    for regularization in _INITIAL_REGULARIZATIONS:
        _solve_lqr(plant, problem, equilibrium, regularization, workspace)
        trial = roll_out(plant, problem, start, guess, solution, 0.0)
        cost = (
            trial.values[0] + discount**horizon * compute_terminal_cost(plant, problem, terminal, trial.states[-1])[0]
        )
        if cost < min_cost:
            initial = trial
            min_cost = cost

    result = solve_ilqr(plant, problem, terminal, initial, workspace, config)
    states, actions, values = result.rollout
    terminal_value = compute_terminal_cost(plant, problem, terminal, states[-1])[0]
    for k in range(horizon, -1, -1):
        values[k] += terminal_value
        terminal_value *= discount
    b_transposed = workspace.jacobians[:, plant.n_tangent :]
    return Trajectory(
        states, actions, values, solution.costates, b_transposed, solution.action_hessians, result.converged
    )


@interruptible
@kernel
def _compute_lqr_gain(
    handle: Array, theta: Array, discount: float, equilibrium: _StatesAndActions, regularization: float
) -> Array:
    plant = handle[0]
    problem = make_problem(plant, theta, discount, 0.0, np.empty((0, 0)))
    workspace = allocate_workspace(plant, len(equilibrium[1]))
    _solve_lqr(plant, problem, equilibrium, regularization, workspace)
    return workspace.solution.gains[0]


def _make_equilibrium_trajectory(model: PlantModel, state: Array, theta: Array, horizon: int) -> _StatesAndActions:
    states, actions = model.equilibrium(state[None], theta[None])
    return states.repeat(horizon + 1, axis=0), model.project_action(actions).repeat(horizon, axis=0)


def compute_lqr_gain(model: PlantModel, state: Array, theta: Array, regularization: float) -> Array:
    """Return K in u = u* + K·δ at the equilibrium nearest ``state``, with u's weight times 1 + ``regularization``."""
    equilibrium = _make_equilibrium_trajectory(model, state, theta, model.plant.horizon)
    return _compute_lqr_gain(model.kernel_handle, theta, model.discount, equilibrium, regularization)


def optimize_trajectory(
    model: PlantModel,
    start: Array,
    theta: Array,
    horizon: int,
    tolerance: float = _CONFIG.tolerance,
    guess: _StatesAndActions | None = None,
    terminal: Array | None = None,
    max_tolerance_scale: float = 1.0,
) -> Trajectory:
    """Run iLQR from the state ``start``, until the expected decrease is below ``tolerance`` times the cost.

    :param guess: The initial (states, actions). The default is the equilibrium.
    :param terminal: P from ``compute_riccati_weights``. The default is no terminal cost.
    :param max_tolerance_scale: By how much the tolerance may grow while convergence is slow.
    """
    config = _CONFIG._replace(tolerance=tolerance, max_tolerance_scale=max_tolerance_scale)
    equilibrium = _make_equilibrium_trajectory(model, start, theta, horizon)
    weights = np.zeros((model.n_tangent, model.n_tangent)) if terminal is None else np.ascontiguousarray(terminal)
    limit_weight = model.discount * model.limit_weight
    return _optimize_trajectory(
        model.kernel_handle,
        theta,
        model.discount,
        limit_weight,
        start,
        equilibrium,
        guess or equilibrium,
        weights,
        config,
    )
