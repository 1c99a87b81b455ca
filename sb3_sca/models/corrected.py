"""A fitted model plus the residual dynamics and cost that training has learned from the real env."""

from functools import cached_property
from typing import Any

import numpy as np

from sb3_sca.models.correction import Residual
from sb3_sca.models.gym.dynamics import StepPrediction
from sb3_sca.models.model import Linearization, Model, Outcomes
from sb3_sca.utils.arrays import Array

_THETA_STEP = 0.05  # of forward differences; large, since the residual network runs in float32


class CorrectedModel:
    """A transparent proxy for ``fitted``, with x' = f(x, u; η) ⊕ dynamics(x, u, θ) and the cost of ``Correction``.

    Other attributes are forwarded. As with ``wrapt.ObjectProxy``, ``isinstance`` also accepts the class of ``fitted``,
    since callers distinguish ``PlantModel`` from ``EnvModel``. Forwarded methods use the uncorrected dynamics.
    """

    def __init__(self, fitted: Model, dynamics: Residual | None = None, cost: Residual | None = None) -> None:
        self.fitted = fitted
        self.added_dynamics = dynamics
        self.added_cost = cost

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fitted, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.fitted)

    def __reduce__(self) -> tuple[Any, ...]:
        return CorrectedModel, (self.fitted, self.added_dynamics, self.added_cost)

    @cached_property
    def batched(self) -> Any:
        batched = self.fitted.batched
        return self if batched is self.fitted else CorrectedModel(batched, self.added_dynamics, self.added_cost)

    @cached_property
    def _state_columns(self) -> slice | None:
        """The columns of the critic's features that equal the state, if any. They save predicting a step twice."""
        model = self.fitted
        states = model.typical_states()
        columns = slice(model.n_errors, model.n_errors + model.n_state)
        features = model.features(states, np.zeros((len(states), len(model.space))))
        return columns if np.array_equal(features[:, columns], states.astype(np.float32)) else None

    def _correct_states(self, next_states: Array, states: Array, actions: Array, theta: Array) -> Array:
        if self.added_dynamics is None:
            return next_states
        return self.fitted.retract(next_states, self.added_dynamics(states, actions, theta))

    def _correct_cost(self, cost: Array, states: Array, actions: Array, theta: Array) -> Array:
        if self.added_cost is None:
            return cost
        return self.added_cost.weights["kept"] * cost + self.added_cost(states, actions, theta).reshape(cost.shape)

    def predict(self, states: Array, actions: Array, theta: Array) -> Array:
        return self._correct_states(self.fitted.predict(states, actions, theta), states, actions, theta)

    def linearize(self, states: Array, actions: Array, theta: Array) -> Linearization:
        """The residual's derivative with respect to the state is omitted, since it is small relative to ∂f/∂x ≈ I."""
        step = self.fitted.linearize(states, actions, theta)
        if self.added_dynamics is None:
            return step
        n, n_conditions = theta.shape
        n_x = self.fitted.n_tangent
        point_count = n_conditions + 1  # θ itself, then one perturbation per condition
        perturbed_theta = theta[:, None] + _THETA_STEP * np.eye(point_count, n_conditions, k=-1)
        deltas = self.added_dynamics(
            states.repeat(point_count, axis=0),
            actions.repeat(point_count, axis=0),
            perturbed_theta.reshape(n * point_count, n_conditions),
        ).reshape(n, point_count, n_x)
        step.jacobian[:, :n_x, n_x:] += (deltas[:, 1:] - deltas[:, :1]).transpose(0, 2, 1) / _THETA_STEP
        error_std = step.error_std.copy()
        error_std[:, :n_x] = np.hypot(error_std[:, :n_x], self.added_dynamics.weights["error_std"])
        return step._replace(state=self.fitted.retract(step.state, deltas[:, 0].copy()), error_std=error_std)

    def rollout_source(self, states: Array, actions: Array, theta: Array) -> StepPrediction:
        """Correct the step of an ``EnvModel`` that multi-step lookahead uses."""
        step = self.fitted.rollout_source(states, actions, theta)  # type: ignore[attr-defined]
        objective = self.fitted.objective
        cost = self._correct_cost(objective.cost(step.rewards), states, actions, theta)
        next_states = self._correct_states(step.next_states, states, actions, theta)
        return step._replace(next_states=next_states, rewards=objective.reward(cost))

    def _add_input_disturbance(self, actions: Array) -> Array:
        """Return the effective actions, at which a plant's stage cost is evaluated.

        A plant's Ĵ is zero at the equilibrium, so it omits the effort that cancels a constant input disturbance.
        Penalizing that effort in g would cause a steady-state error.
        """
        if self.added_dynamics is None or self.added_cost or self._state_columns:
            return actions
        disturbance = self.added_dynamics.weights["load"]  # (n_action, 1 + n_action): an offset, then a gain matrix
        return actions + disturbance[:, 0] + actions @ disturbance[:, 1:].T

    def advance(self, states: Array, actions: Array, theta: Array) -> tuple[Array, Outcomes]:
        """Return the next states, (n·m, n_state), and the ``outcomes`` of ``actions`` (n, m, n_action)."""
        model = self.fitted
        n, m, _ = actions.shape
        outcomes = model.outcomes(states, self._add_input_disturbance(actions), theta)
        states = states.repeat(m, axis=0)
        actions = np.ascontiguousarray(actions).reshape(n * m, -1)
        theta = theta.repeat(m, axis=0)
        if self._state_columns is None:
            next_states = model.predict(states, actions, theta)
        else:
            next_states = outcomes.features.reshape(n * m, -1)[:, self._state_columns].astype(np.float64)
        if self.added_dynamics is not None:
            next_states = self._correct_states(next_states, states, actions, theta)
            outcomes = outcomes._replace(features=model.features(next_states, theta).reshape(n, m, -1))
        return next_states, outcomes._replace(cost=self._correct_cost(outcomes.cost, states, actions, theta))

    def outcomes(self, states: Array, actions: Array, theta: Array) -> Outcomes:
        return self.advance(states, actions, theta)[1]
