"""Diagnostics of the critic and of identification: the Bellman residual, and the delay after a jump in η."""

import numpy as np

from sb3_sca.critic.critic import Critic
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

_TOLERANCE = 0.1  # in θ, which is 5% of a range


def compute_bellman_residual(critic: Critic, states: Array, actions: Array, theta: Array) -> float:
    """Return the relative Bellman residual mean |g + α·Ĵ(x') − Ĵ(x)| / mean Ĵ(x), under the model at ``theta``."""
    values = critic.compute_value(states, theta)
    q_values = critic.compute_q_values(states, critic.model.project_action(actions)[:, None].copy(), theta)[:, 0]
    return float(np.abs(q_values - values).mean() / values.mean())


def compute_typical_change(model: Model) -> Array:
    """Return a scale for each tangent coordinate, in which a step under a random action has a mean length of 1."""
    states = model.typical_states()
    resolution = model.measurement_std[: model.n_tangent]
    actions = model.project_action(np.random.default_rng(0).uniform(-1, 1, (len(states), model.n_action)))
    next_states = model.predict(states, actions, np.tile(model.space.nominal_theta, (len(states), 1)))
    return resolution * np.linalg.norm(model.difference(next_states, states) / resolution, axis=1).mean()


class DelayTimer:
    """Counts the steps from a jump in a condition until its estimate is within 5% of the range."""

    def __init__(self) -> None:
        self._previous_theta: Array | float = np.inf
        self._elapsed_steps: Array | int = -1  # since the jump, or −1 where none is pending

    def measure(self, truth: Array, estimate: Array) -> list[int]:
        """Process θ and θ̂, both (steps, envs, conditions), and return the delays that ended within those steps.

        A delay that the next jump interrupts counts with its length so far.
        """
        delays = []
        for theta, theta_hat in zip(truth, estimate, strict=True):
            has_jumped = np.abs(theta - self._previous_theta) > _TOLERANCE
            is_pending = self._elapsed_steps > 0
            delays += np.broadcast_to(self._elapsed_steps, theta.shape)[has_jumped & is_pending].tolist()
            elapsed_steps = np.where(has_jumped, 1, self._elapsed_steps + is_pending)
            has_converged = (elapsed_steps > 0) & (np.abs(theta_hat - theta) <= _TOLERANCE)
            delays += elapsed_steps[has_converged].tolist()
            self._previous_theta = theta
            self._elapsed_steps = np.where(has_converged, -1, elapsed_steps)
        return delays
