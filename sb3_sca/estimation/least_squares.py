"""The Gauss–Newton step that ``EnvFilter``, windowed identification and calibration share."""

import numpy as np

from sb3_sca.utils.arrays import Array


def compute_gauss_newton_step(
    jacobian: Array, residuals: Array, weights: Array | None = None, prior_information: Array | float = 0.0
) -> tuple[Array, Array]:
    """Return the step d that minimizes Σ w·(r − J·d)² + dᵀ·Λ·d, and its covariance (JᵀWJ + Λ)⁻¹.

    Leading batch dimensions broadcast, so one Jacobian can serve several residual vectors.

    :param jacobian: J, (..., n_residuals, n_unknowns): the derivatives of the predictions.
    :param residuals: r, (..., n_residuals): measured minus predicted.
    :param weights: w, (..., n_residuals). By default 1.
    :param prior_information: Λ, (..., n_unknowns, n_unknowns), of a prior that is centered on the current estimate.
    """
    weighted_transpose = jacobian.mT if weights is None else jacobian.mT * weights[..., None, :]
    covariance = np.linalg.inv(prior_information + weighted_transpose @ jacobian)
    return (covariance @ weighted_transpose @ residuals[..., None])[..., 0], covariance
