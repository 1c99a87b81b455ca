"""The interface of the recursive estimators of the state and the condition."""

from abc import ABC, abstractmethod

import numpy as np

from sb3_sca.models.model import Dynamics
from sb3_sca.utils.arrays import Array


class ParameterFilter(ABC):
    """Estimates the state x and the normalized condition θ of a batch of envs, from measurements and actions.

    ``JointEKF`` serves a plant's equations, ``EnvFilter`` an env that observes its full state, and
    ``LatentStateEstimator`` an env whose state a network infers. In every measurement, NaN marks a missing entry.
    """

    model: Dynamics
    states: Array  # (n_envs, n_state)
    theta: Array  # (n_envs, n_theta)
    covariance: Array  # (n_envs, size, size); the last n_theta rows and columns are θ's
    events: Array  # (n_envs,): the bit flags of the latest update, such as MISSING and COVARIANCE_RESET

    @abstractmethod
    def start(self, env_indices: Array | slice, measured: Array) -> None:
        """Reset those envs to the prior, given their first measurements."""

    @abstractmethod
    def update(self, actions: Array, measured: Array, signals: Array | None = None) -> None:
        """Predict one step under the scaled ``actions``, and correct with the measurements that followed."""

    @abstractmethod
    def set_estimate(self, env_index: int, theta: Array, theta_std: Array) -> None:
        """Replace one env's θ̂ and its covariance."""

    @property
    def theta_std(self) -> Array:
        first_theta_index = self.covariance.shape[1] - self.theta.shape[1]
        return np.sqrt(np.abs(self.covariance.diagonal(axis1=1, axis2=2)[:, first_theta_index:]))

    def get_control_estimate(self) -> tuple[Array, Array]:
        """Return the states and θ to act on, which may anticipate a jump that the filter hasn't confirmed yet."""
        return self.states, self.theta

    def get_disturbance(self) -> Array:
        """Return the estimated additive model error per step, (n_envs, n_tangent)."""
        return np.zeros((len(self.states), self.model.n_tangent))

    def recompute_states(self) -> None:  # noqa: B027 (optional)
        """Update ``states`` after ``theta`` was overwritten, if they are a function of it."""
