"""Policy improvement by one-step lookahead: argminᵤ Q(x, u), with Q = g(x, u; η̂) + α·Ĵ(f(x, u; η̂), η̂)."""

from itertools import combinations
from typing import cast

import numpy as np

from sb3_sca.control.qp import solve_qp
from sb3_sca.critic.critic import Critic
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import LIMIT_MARGIN
from sb3_sca.models.objective import bellman_backup
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import interruptible, kernel

STENCIL_SPACING = 0.125  # in scaled actions; large enough that float32 rounding doesn't affect the Hessian
_TRUST_RADIUS = 0.5  # after a longer step, the quadratic model is fitted again
_MAX_ITERATIONS = 3


def make_stencil(size: int, spacing: float | Array = STENCIL_SPACING) -> Array:
    """Return the offsets that determine a quadratic: 0, then every +eᵢ, every −eᵢ, and eᵢ + eⱼ for i < j."""
    axes = np.eye(size)
    pairs = [axes[i] + axes[j] for i, j in combinations(range(size), 2)]
    return spacing * np.array([np.zeros(size), *axes, *-axes, *pairs])


@kernel
def _fit_quadratic(q: Array, gradient: Array, hessian: Array) -> None:
    """Write the finite-difference derivatives of the values ``q`` at the stencil's points."""
    n = len(gradient)
    pair_index = 1 + 2 * n
    for i in range(n):
        gradient[i] = (q[1 + i] - q[1 + n + i]) / (2 * STENCIL_SPACING)
        hessian[i, i] = (q[1 + i] - 2 * q[0] + q[1 + n + i]) / STENCIL_SPACING**2
        for j in range(i + 1, n):
            hessian[i, j] = hessian[j, i] = (q[pair_index] - q[1 + i] - q[1 + j] + q[0]) / STENCIL_SPACING**2
            pair_index += 1


@interruptible
@kernel
def take_newton_step(
    actions: Array, costs: Array, next_values: Array, limits: Array, discount: float, weight: float, is_disc: bool
) -> tuple[Array, float]:
    """Minimize a quadratic model of Q plus the penalty on the linearized limits. Return (actions, largest change).

    :param actions: (batch_size, n_action): the centers of the stencils.
    :param costs: (batch_size, point_count). ``next_values`` has the same entries, flattened.
    :param limits: (batch_size, point_count, n_limits), at the next states. ``weight`` is that of their penalty.
    """
    batch_size, point_count, n_limits = limits.shape
    n_u = actions.shape[1]
    new_actions = actions.copy()
    max_change = 0.0
    q = np.empty(point_count)
    gradient = np.empty(n_u)
    hessian = np.empty((n_u, n_u))
    inverse = np.empty((n_u, n_u))
    step = np.empty(n_u)
    jacobian = np.empty((n_limits, n_u))  # of the limits
    for b in range(batch_size):
        for k in range(point_count):  # without termination, whose discontinuous cost has no useful derivative
            q[k] = bellman_backup(costs[b, k], next_values[b * point_count + k], 0.0, discount, 0.0)
        for c in range(n_limits):
            for i in range(n_u):
                jacobian[c, i] = (limits[b, 1 + i, c] - limits[b, 1 + n_u + i, c]) / (2 * STENCIL_SPACING)
        active = np.zeros(n_limits, dtype=np.bool_)
        for _ in range(n_limits + 1):  # penalize the limits that the step violates, until it violates no further one
            _fit_quadratic(q, gradient, hessian)
            for c in range(n_limits):
                if active[c]:
                    for i in range(n_u):
                        gradient[i] += 2 * discount * weight * (limits[b, 0, c] + LIMIT_MARGIN) * jacobian[c, i]
                        for j in range(n_u):
                            hessian[i, j] += 2 * discount * weight * jacobian[c, i] * jacobian[c, j]
            solve_qp(hessian, gradient, actions[b], is_disc, step, inverse)
            converged = True
            for c in range(n_limits):
                violation = limits[b, 0, c] + LIMIT_MARGIN
                for i in range(n_u):
                    violation += jacobian[c, i] * step[i]
                if violation > 0 and not active[c]:
                    active[c] = True
                    converged = False
            if converged:
                break
        for i in range(n_u):
            if np.isfinite(step[i]):
                new_actions[b, i] = min(max(actions[b, i] + step[i], -1.0), 1.0)
                max_change = max(max_change, abs(step[i]))
    return new_actions, max_change


class NewtonLookahead:
    """Minimizes Q by projected Newton steps. Over one time step, Q is nearly quadratic in u.

    :param reconfigure: With ``False``, β = 1: the model follows η̂, but the critic stays J₀.
    """

    def __init__(self, critic: Critic, *, reconfigure: bool = True) -> None:
        self._model = critic.model
        self._network = critic.network
        self._reconfigure = reconfigure
        self._stencil = make_stencil(critic.model.n_action)
        self.constraint_tightening = 0.0
        """Constraint tightening against model error: the fraction of a limit's slack that one step may not use."""

    def __call__(self, states: Array, theta: Array, guess: Array | None = None) -> Array:
        """Return the scaled actions, (batch_size, n_action). ``guess`` is usually the previous action."""
        model = self._model
        actions = model.project_action(model.get_equilibrium_action(states, theta)) if guess is None else guess
        is_disc = model.action_set == "disc"
        tightening = None
        if self.constraint_tightening and model.n_limits:
            slack = -LIMIT_MARGIN - cast(PlantModel, model).limits(states, theta)  # only plants have limits
            tightening = self.constraint_tightening * np.maximum(slack, 0.0)[:, None]
        for _ in range(_MAX_ITERATIONS):
            features, costs, limits, _ = model.outcomes(states, actions[:, None] + self._stencil, theta)
            if tightening is not None:
                limits += tightening
            if not self._reconfigure:
                model.set_nominal_parameters(features)
            next_values = self._network(features.reshape(costs.size, -1))
            actions, max_change = take_newton_step(
                actions, costs, next_values, limits, model.discount, model.limit_weight, is_disc
            )
            if max_change < _TRUST_RADIUS:
                break
        return actions
