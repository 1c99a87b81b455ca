"""Real-time-iteration MPC for any plant: argmin Σₖ αᵏ·g(xₖ, uₖ; η̂) + αᴺ·½·δ_Nᵀ·P·δ_N, with no critic.

P solves the discounted Riccati equation at the equilibrium for η̂. Every step shifts the previous plan and improves it
by one iLQR iteration, with the action set as a hard constraint and the same state-limit penalty as the critic's. It
iterates further only where a QP solver would too: at a state limit, or when the decrease differs from the expected one.
"""

import numpy as np

from sb3_sca.config.tracking import Guide, Tracking
from sb3_sca.control.ilqr import REAL_TIME, ILQRConfig, Plan, make_riccati_cost, solve_ilqr
from sb3_sca.control.linearization import make_problem
from sb3_sca.control.riccati import allocate_workspace, copy_array, roll_out
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.offline.plants.ilqr import optimize_trajectory
from sb3_sca.offline.plants.terminal import compute_riccati_weights
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import interruptible, kernel

# The limits' penalty is stiff, so a step that ends at a limit can be very short.
_CONFIG = ILQRConfig(
    REAL_TIME, max_iterations=30, tolerance=1e-4, absolute_tolerance=1e-12, min_step_size=1e-3, damping_threshold=1e-3
)
_RICCATI_INTERVAL = 25  # steps after which P is recomputed
_RICCATI_THETA_THRESHOLD = 0.1  # the change of θ after which P is recomputed sooner
_NO_OFFSETS = np.empty((0, 0))


@kernel
def _shift_rows(source: Array, target: Array) -> None:
    """Copy ``source`` without its first row, and repeat its last row."""
    copy_array(source[1:], target[:-1])
    copy_array(source[-1], target[-1])


@interruptible
@kernel
def _run_iteration(
    handle: Array,
    discount: float,
    limit_weight: float,
    state: Array,
    theta: Array,
    reference_offsets: Array,
    plan: Plan,
    terminal_weights: Array,
    action: Array,
) -> bool:
    """Improve ``plan`` from ``state``, write its first action to ``action``, and shift it. Return if it is finite."""
    plant = handle[0]
    states, actions, gains = plan
    horizon = len(actions)
    problem = make_problem(plant, theta, discount, limit_weight, reference_offsets)
    workspace = allocate_workspace(plant, horizon)
    copy_array(gains, workspace.solution.gains)
    initial = roll_out(plant, problem, state, (states, actions), workspace.solution, 0.0)
    result = solve_ilqr(plant, problem, make_riccati_cost(terminal_weights), initial, workspace, _CONFIG)
    if result.finite:
        copy_array(result.rollout.actions[0], action)
        _shift_rows(result.rollout.states[:horizon], states[:horizon])
        _shift_rows(result.rollout.actions, actions)
        _shift_rows(workspace.solution.gains, gains)
    return result.finite


class RealTimeIteration:
    """An action selector that keeps one plan per env. A call without ``last_actions`` discards the plans."""

    def __init__(self, model: PlantModel, horizon: int) -> None:
        self.horizon = horizon
        self._model = model
        self._plans: list[Plan | None] = []
        self._guide = Guide(model.plant, model.nominal, Tracking(horizon=max(horizon, 2)), {})  # keeps the task's cost

    def _reset(self, theta: Array) -> None:
        self._plans = [None] * len(theta)
        self._terminal_weights = np.empty((len(theta), self._model.n_tangent, self._model.n_tangent))
        self._terminal_theta = theta.copy()  # the θ of the terminal weights
        self._step_count = 0

    def _make_initial_plan(self, state: Array, theta: Array, offset: Array) -> Plan:
        """Return a converged solution, which is the usual initialization of real-time iteration."""
        trajectory = optimize_trajectory(self._model, state + offset, theta, self.horizon, 1e-3)
        gains = np.zeros((self.horizon, self._model.n_action, self._model.n_tangent))
        return Plan(trajectory.states - offset, trajectory.actions, gains)

    def _update_terminal_weights(self, env_indices: Array, states: Array, theta: Array, offsets: Array | None) -> None:
        """Create any missing plans, and compute P at the equilibrium nearest to the end of every plan."""
        n_x = self._model.n_state - self._model.n_reference
        offsets = np.zeros_like(states)[:, None] if offsets is None else offsets
        final_states = states.copy()
        for i in env_indices:
            plan = self._plans[i] = self._plans[i] or self._make_initial_plan(states[i], theta[i], offsets[i, 0])
            final_states[i, :n_x] = plan.states[-2, :n_x]
        final_states = (final_states + offsets[:, -1])[env_indices]
        self._terminal_weights[env_indices] = compute_riccati_weights(self._model, final_states, theta[env_indices])
        self._terminal_theta[env_indices] = theta[env_indices]

    def follow(self, states: Array, theta: Array, preview: Array, delay: int = 0) -> Array:
        """Return the actions that track the reference paths ``preview``, (env_count, length, width).

        :param states: Predicted ``delay`` steps ahead, with positions relative to the paths' first points.
        """
        model = self._model
        states = states.copy()
        paths = preview[:, np.minimum(delay + np.arange(self.horizon + 2), preview.shape[1] - 1)]
        if model.goal_indices:  # plans are kept in a fixed frame
            states[:, list(model.goal_indices)] += preview[:, 0]
        else:
            states[:, -model.n_reference :] = 0.0
        offsets = [self._guide.views(path, state, {}, False) for path, state in zip(paths, states, strict=True)]
        return self(states, theta, None, np.array(offsets))

    def __call__(self, states: Array, theta: Array, last_actions: Array | None, offsets: Array | None = None) -> Array:
        """:param offsets: (env_count, horizon + 1, n_state): ``Problem.reference_offsets`` for every env."""
        model = self._model
        if not self._plans or (last_actions is None and offsets is None):
            self._reset(theta)
        if self._step_count % _RICCATI_INTERVAL == 0:
            self._update_terminal_weights(np.arange(len(states)), states, theta, offsets)
        elif (changed := np.abs(theta - self._terminal_theta) > _RICCATI_THETA_THRESHOLD).any():
            self._update_terminal_weights(np.flatnonzero(changed.any(axis=1)), states, theta, offsets)
        self._step_count += 1
        discount = model.discount
        limit_weight = discount * model.limit_weight
        actions = np.zeros((len(states), model.n_action))
        for i, plan in enumerate(self._plans):
            offset = _NO_OFFSETS if offsets is None else offsets[i]
            weights = self._terminal_weights[i]
            if not _run_iteration(
                model.kernel_handle, discount, limit_weight, states[i], theta[i], offset, plan, weights, actions[i]
            ):  # the prediction diverged: apply the equilibrium action, and create a new plan at the next step
                self._plans[i] = None
                self._step_count = 0
                state = states[[i]] + (0.0 if offsets is None else offset[0])
                actions[i] = model.project_action(model.get_equilibrium_action(state, theta[[i]]))[0]
        return actions
