"""One-step lookahead for a critic that isn't convex in the action: a grid search, then one Newton step."""

from functools import partial

import numpy as np

from sb3_sca.control.newton_lookahead import STENCIL_SPACING, make_stencil, take_newton_step
from sb3_sca.critic.critic import Critic
from sb3_sca.utils.arrays import Array


def _make_grid(n_action: int) -> Array:
    """Return actions that cover the unit box, including its bounds, where optimal actions often lie."""
    if n_action <= 2:
        axis = np.linspace(-1, 1, 5 if n_action == 1 else 3)
        return np.stack(np.meshgrid(*[axis] * n_action), axis=-1).reshape(-1, n_action)
    from scipy.stats import qmc  # slow to import

    return np.clip(3 * qmc.Halton(n_action, seed=0).random(8) - 1.5, -1, 1)


class GridNewtonSearch:
    """Refines the best of the stored actor's action and a grid. The result's Q is never above theirs."""

    def __init__(self, critic: Critic, *, reconfigure: bool = True) -> None:
        self._critic = critic
        self._compute_q = partial(critic.compute_q_values, reconfigure=reconfigure)
        self._grid = _make_grid(critic.model.n_action)
        self._stencil = make_stencil(critic.model.n_action)

    def __call__(self, states: Array, theta: Array, guess: Array | None = None) -> Array:
        actor_actions = self._critic.get_initial_action(states, theta)[:, None]
        grid = np.broadcast_to(self._grid, (len(states), *self._grid.shape))
        candidates = np.concatenate([actor_actions, grid], axis=1)
        candidate_q = self._compute_q(states, candidates, theta)
        best = candidates[np.arange(len(states)), candidate_q.argmin(axis=1)]

        center = best.clip(STENCIL_SPACING - 1, 1 - STENCIL_SPACING)  # envs would clip a stencil outside the box
        stencil_q = self._compute_q(states, center[:, None] + self._stencil, theta)
        no_values = np.zeros(stencil_q.size, np.float32)  # Q is passed as the stage cost
        no_limits = np.empty((*stencil_q.shape, 0))
        refined, _ = take_newton_step(center, stencil_q, no_values, no_limits, 0.0, 0.0, False)
        improved = self._compute_q(states, refined[:, None], theta) < candidate_q.min(axis=1, keepdims=True)
        return np.where(improved, refined, best)
