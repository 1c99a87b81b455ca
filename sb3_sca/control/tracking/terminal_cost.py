"""The critic β·J₀ as the terminal cost of the tracking MPC: a local quadratic model in the critic's errors."""

import math

import numpy as np

from sb3_sca.control.newton_lookahead import make_stencil
from sb3_sca.critic.critic import Critic
from sb3_sca.utils.arrays import Array

_RELATIVE_SPACING = 0.03  # of the finite differences, relative to an error's typical size
_HESSIAN_POINTS_PER_CALL = 20  # on average; a stale Hessian changes the iterates, but not the optimum


class CriticTerminalCost:
    """Differentiates the critic by finite differences, and reuses the Hessian for several calls."""

    def __init__(self, critic: Critic) -> None:
        model = critic.model
        self._network = critic.network
        input_gain = critic.network.weights["gain"][: model.n_errors].astype(float)  # 1 / typical size
        self._spacing = _RELATIVE_SPACING / np.where(input_gain > 0, input_gain, 1.0)
        stencil = make_stencil(model.n_errors, self._spacing).astype(np.float32)
        self._stencil = np.pad(stencil, ((0, 0), (0, model.n_context + len(model.space))))
        self._pair_indices = np.triu_indices(model.n_errors, 1)
        self._hessian_interval = math.ceil(len(stencil) / _HESSIAN_POINTS_PER_CALL)
        self.reset()

    def reset(self) -> None:
        self._hessian = np.empty((0, 0))
        self._call_count = 0

    def __call__(self, features: Array) -> tuple[Array, Array]:
        """Return the gradient of β·J₀ with respect to the errors in ``features``, and a convexified Hessian."""
        n = len(self._spacing)
        update_hessian = self._call_count % self._hessian_interval == 0
        self._call_count += 1
        stencil = self._stencil if update_hessian else self._stencil[: 2 * n + 1]
        values = self._network(features + stencil).astype(float)
        forward = values[1 : n + 1]
        backward = values[n + 1 : 2 * n + 1]
        if update_hessian:
            i, j = self._pair_indices
            hessian = np.diag(forward - 2 * values[0] + backward)
            hessian[j, i] = values[2 * n + 1 :] - forward[i] - forward[j] + values[0]  # eigh reads the lower triangle
            eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(hessian))
            eigenvectors /= self._spacing[:, None]
            self._hessian = eigenvectors * np.abs(eigenvalues) @ eigenvectors.T
        return (forward - backward) / (2 * self._spacing), self._hessian
