"""Recursive least squares on θ for a learned model, whose errors are large in some states and correlated in time.

The estimate comes from a slowly forgetting sum. A quickly forgetting sum replaces it when the two clearly disagree. A
jump therefore needs several steps that one θ explains, which a single mispredicted contact doesn't supply.
"""

from typing import NamedTuple

import numpy as np

from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array


class RLSConfig(NamedTuple):
    forgetting_factors: tuple[float, float] = (0.994, 0.94)  # slow and fast, per step of full weight
    jump_threshold: float = 2.7  # in σ, which a learned model already overstates
    error_ratio_scale: float = 2.0  # a step's weight halves where the model's σ is this multiple of its typical one


CONFIG = RLSConfig()
_SLOW, _FAST = range(2)


class DualForgettingRLS:
    """Keeps the normal equations A·θ = b for both forgetting factors, as augmented matrices [A | b]."""

    def __init__(self, model: Model, n_envs: int, prior_information: Array, typical_error_std: Array) -> None:
        n_theta = len(model.space)
        self._model = model
        self._typical_error_std = typical_error_std
        self._forgetting_rates = 1 - np.array(CONFIG.forgetting_factors)[:, None, None]
        self._prior = np.column_stack([prior_information, prior_information @ model.space.nominal_theta])
        self._sums = np.zeros((n_envs, 2, n_theta, n_theta + 1))

    def reset(self, env_indices: Array | slice) -> None:
        self._sums[env_indices] = 0.0

    def _compute_weights(self, error_std: Array, jacobian: Array, residual: Array) -> Array:
        """Downweight a step where the model states a large error, or where no θ explains the whitened ``residual``."""
        transposed = jacobian.transpose(0, 2, 1)
        step = np.linalg.solve(transposed @ jacobian + self._prior[:, :-1], transposed @ residual[..., None])
        unexplained = np.mean((residual - (jacobian @ step)[..., 0]) ** 2, axis=1)
        error_ratio = np.median(error_std / self._typical_error_std, axis=1) / CONFIG.error_ratio_scale
        return 1 / ((1 + unexplained**2) * (1 + error_ratio**4))

    def update(
        self,
        env_indices: Array | slice,
        theta: Array,
        jacobian: Array,
        error_std: Array,
        residual: Array,
        valid_mask: Array,
    ) -> tuple[Array, Array, Array]:
        """Add one step, linearized at ``theta``. Return those envs' θ̂, its covariance, and whether it has jumped."""
        whitening = valid_mask / error_std
        jacobian = np.nan_to_num(jacobian) * whitening[..., None]
        residual = residual * whitening
        weights = self._compute_weights(error_std, jacobian, residual)[:, None, None]
        system = np.concatenate([jacobian, residual[..., None] + jacobian @ theta[..., None]], axis=2)  # [J | r + J·θ]
        decay = 1 - self._forgetting_rates * weights[:, None]
        sums = decay * self._sums[env_indices] + (weights * jacobian.transpose(0, 2, 1) @ system)[:, None]
        information, information_vector = np.split(sums + self._prior, [-1], axis=3)
        covariance = np.linalg.inv(information)
        estimates = covariance @ information_vector

        # Score test: the gradient of the fast sum's log-likelihood at the slow estimate.
        score = sums[:, _FAST, :, -1:] - sums[:, _FAST, :, :-1] @ estimates[:, _SLOW]
        has_jumped = (score * (covariance[:, _FAST] @ score)).sum(axis=(1, 2)) > CONFIG.jump_threshold**2
        sums[has_jumped, _SLOW] = sums[has_jumped, _FAST]
        self._sums[env_indices] = sums
        selected = np.arange(len(theta)), np.where(has_jumped, _FAST, _SLOW)
        theta = estimates[selected][..., 0].clip(*self._model.space.theta_bounds)
        return theta, covariance[selected], has_jumped
