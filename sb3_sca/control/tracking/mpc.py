"""Tracking MPC with the critic as its terminal cost: argmin Σₖ αᵏ·g(xₖ, uₖ, rₖ; η̂) + αᴺ·β(x_N, η̂)·J₀(x_N).

A solve is a few iLQR iterations, warm-started from the previous plan. Between solves, the plan's feedback gains act.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from sb3_sca.config.plant import Plant
from sb3_sca.config.tracking import Guide
from sb3_sca.control.ilqr import TRACKING, ILQRConfig, Plan, TerminalCost, compute_terminal_errors, solve_ilqr
from sb3_sca.control.linearization import Problem, apply_reference_offset
from sb3_sca.control.riccati import Rollout, allocate_workspace, apply_feedback, copy_array, roll_out
from sb3_sca.control.tracking.terminal_cost import CriticTerminalCost
from sb3_sca.critic.critic import Critic
from sb3_sca.models.compiled.compiler import FEATURES, CompiledPlant, compile_plant
from sb3_sca.models.compiled.kernels import write_features
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import interruptible, kernel

_COLD_START_CONFIG = ILQRConfig(TRACKING, max_iterations=6, tolerance=0.01)
_WARM_START_CONFIG = _COLD_START_CONFIG._replace(max_iterations=3)
_REPLAN_THRESHOLD = 0.1  # an unconverged plan with this relative expected decrease is solved again at the next step


@interruptible
@kernel
def _shift_plan(
    handle: Array, problem: Problem, theta: Array, state: Array, plan: Plan, shift: int, padding_action: Array
) -> Array:
    """Drop ``shift`` steps from ``plan`` and simulate it from ``state``, in place. Return the critic's input at x_N."""
    plant = handle[0]
    horizon = len(plan.actions)
    policy = allocate_workspace(plant, horizon).solution
    for k in range(horizon):
        source = min(k + shift, horizon - 1)
        is_padding = k + shift >= horizon
        for j in range(len(state)):
            plan.states[k, j] = plan.states[source, j]
        for i in range(plant.n_action):
            plan.actions[k, i] = padding_action[i] if is_padding else plan.actions[source, i]
            for j in range(plant.n_tangent):
                policy.gains[k, i, j] = 0.0 if is_padding else plan.gains[source, i, j]
    states, actions, _ = roll_out(plant, problem, state, (plan.states, plan.actions), policy, 0.0)
    copy_array(states, plan.states)
    copy_array(actions, plan.actions)
    final_state = np.empty(len(state))
    scratch = np.empty(plant.n_features + plant.n_parameters)
    features = np.empty(plant.n_features + plant.n_conditions, dtype=np.float32)
    apply_reference_offset(states[horizon], problem.reference_offsets, horizon, final_state)
    write_features(plant, final_state, theta, problem.parameters, scratch, features)
    return features


@interruptible
@kernel
def _improve_plan(
    handle: Array, problem: Problem, plan: Plan, gradient: Array, hessian: Array, config: ILQRConfig
) -> tuple[bool, bool]:
    """Improve ``plan`` in place, given the critic's derivatives at x_N. Return (is finite, is nearly optimal)."""
    plant = handle[0]
    states, actions, gains = plan
    workspace = allocate_workspace(plant, len(actions))
    center = compute_terminal_errors(plant, problem, FEATURES, states[-1], states[-1])
    terminal = TerminalCost(FEATURES, center, gradient, hessian)
    values = roll_out(plant, problem, states[0], (states, actions), workspace.solution, 0.0).values
    result = solve_ilqr(plant, problem, terminal, Rollout(states, actions, values), workspace, config)
    copy_array(result.rollout.states, states)
    copy_array(result.rollout.actions, actions)
    copy_array(workspace.solution.gains, gains)
    return result.finite, result.converged or result.expected_decrease < _REPLAN_THRESHOLD * result.rollout.values[0]


@interruptible
@kernel
def _compute_action(handle: Array, p: Array, state: Array, nominal: Array, gain: Array, nominal_action: Array) -> Array:
    action = nominal_action.copy()
    apply_feedback(handle[0], p, state, nominal, gain, np.empty(gain.shape[1]), action)
    return action


def _resize_plan(plan: Plan, horizon: int, padding_action: Array) -> Plan:
    """Truncate ``plan`` to ``horizon`` steps, or extend it with ``padding_action`` and no feedback."""
    count = max(horizon - len(plan.actions), 0)
    states = np.concatenate([plan.states, np.tile(plan.states[-1], (count, 1))])
    actions = np.concatenate([plan.actions, np.tile(padding_action, (count, 1))])
    gains = np.concatenate([plan.gains, np.zeros((count, *plan.gains.shape[1:]))])
    return Plan(states[: horizon + 1], actions[:horizon], gains[:horizon])


@lru_cache(16)
def _compile_tracking_plant(restate: Callable[[Plant], Plant], plant: Plant) -> CompiledPlant:
    return compile_plant(restate(plant))


def _make_handle(model: PlantModel, guide: Guide) -> Array:
    """Return a kernel handle to the equations of the guide's tracking problem."""
    handle = model.kernel_handle.copy()
    if guide.restate is not None:
        compiled = _compile_tracking_plant(guide.restate, model.plant)
        handle["entry"] = compiled.entry.address
        handle["n_parameters"] = len(guide.nominal)
        handle["n_state"] = compiled.sizes.x + compiled.sizes.r
        handle["n_limits"] = compiled.sizes.limits
    return handle


class TrackingMPC:
    """Receding-horizon iLQR for one plant. Without a ``critic``, the terminal cost is zero."""

    def __init__(self, model: PlantModel, guide: Guide, critic: Critic | None) -> None:
        self._model = model
        self._guide = guide
        self._terminal_cost = CriticTerminalCost(critic) if critic else None
        self._zero_derivatives = np.zeros(model.n_errors), np.zeros((model.n_errors, model.n_errors))
        self._handle = _make_handle(model, guide)
        self._n_x = model.n_state - model.n_reference
        self._state = np.zeros(self._handle[0]["n_state"])
        self.reset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._handle = _make_handle(self._model, self._guide)  # the pickled address may belong to another process

    def reset(self) -> None:
        self._plan: Plan | None = None
        self._step_index = 0  # within the plan
        self._replan_interval = 0
        if self._terminal_cost:
            self._terminal_cost.reset()

    @property
    def has_plan(self) -> bool:
        """Whether there is a plan."""
        return self._plan is not None

    @property
    def needs_plan(self) -> bool:
        """Whether the next action needs a new plan."""
        return self._plan is None or self._step_index >= self._replan_interval

    def to_tracking_state(self, state: Array) -> Array:
        """Convert a model state to the tracking problem's, whose reference is zero. The array is reused."""
        self._state[: self._n_x] = state[: self._n_x]
        return self._state

    def move_origin(self, shift: Array) -> None:
        if self._plan is not None:
            self._plan.states[:, self._model.goal_indices] -= shift

    def plan(self, states: Array, theta: Array, parameters: Array, reference_offsets: Array, drift: Array) -> bool:
        """Solve from ``states``, (1, n_state). Return ``False`` if the prediction diverges. See ``Problem``."""
        model = self._model
        guide = self._guide
        state = self.to_tracking_state(states[0])
        padding_action = model.project_action(guide.planned(model.get_equilibrium_action(states, theta)))[0]
        limit_weight = model.discount * model.limit_weight
        problem = Problem(parameters, model.discount, limit_weight, reference_offsets, drift, guide.curvature_every)
        plan = self._plan or Plan(
            state[None], np.empty((0, model.n_action)), np.empty((0, model.n_action, model.n_tangent))
        )
        if len(plan.actions) != guide.horizon:
            # A padded plan may end far outside the critic's training data, so solve without the critic first.
            plan = _resize_plan(plan, guide.horizon, padding_action)
            _shift_plan(self._handle, problem, theta[0], state, plan, self._step_index, padding_action)
            _improve_plan(self._handle, problem, plan, *self._zero_derivatives, _COLD_START_CONFIG)
            self._step_index = 0
        features = _shift_plan(self._handle, problem, theta[0], state, plan, self._step_index, padding_action)
        derivatives = self._terminal_cost(features) if self._terminal_cost else self._zero_derivatives
        is_finite, is_nearly_optimal = _improve_plan(self._handle, problem, plan, *derivatives, _WARM_START_CONFIG)
        self._plan = plan
        self._parameters = parameters
        self._step_index = 0
        # Further iterations are left to the next control step, which bounds the latency of this one.
        self._replan_interval = min(guide.plan_every, guide.horizon) if is_nearly_optimal else 1
        if not is_finite:
            self.reset()
        return is_finite

    def act(self, states: Array) -> Array:
        """Return the plan's next action, with feedback on ``states``, as (1, n_action)."""
        plan = self._plan
        assert plan is not None
        k = self._step_index
        self._step_index += 1
        state = self.to_tracking_state(states[0])
        action = _compute_action(self._handle, self._parameters, state, plan.states[k], plan.gains[k], plan.actions[k])
        return self._guide.action(action)[None]
