"""Linear algebra on batches of covariance matrices, (..., size, size)."""

import numpy as np

from sb3_sca.utils.arrays import Array

_JITTER = 1e-9  # relative to the diagonal; it keeps a matrix of low rank invertible


def get_diagonal(matrices: Array) -> Array:
    return matrices.diagonal(axis1=-2, axis2=-1)


def make_diagonal(vectors: Array) -> Array:
    return vectors[..., None] * np.eye(vectors.shape[-1])


def invert_valid_block(covariance: Array, valid_mask: Array) -> Array:
    """Return the inverse of the rows and columns in ``valid_mask``, with zeros in the others."""
    block_mask = valid_mask[..., None] & valid_mask[..., None, :]
    identity = np.eye(valid_mask.shape[-1])
    return np.linalg.inv(np.where(block_mask, covariance * (1 + _JITTER * identity), identity)) * block_mask


def compute_squared_norm(vectors: Array, information: Array) -> Array:
    """Return vᵀ·Λ·v, the squared Mahalanobis norm."""
    return np.vecdot(vectors, np.matvec(information, vectors))


def compute_square_root(covariance: Array) -> Array:
    """Return L with L·Lᵀ = ``covariance``. Unlike Cholesky's method, this tolerates negative rounding errors."""
    std = np.sqrt(np.abs(get_diagonal(covariance)) + 1e-300)[..., None]
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / std / std.mT)
    return std * eigenvectors * np.sqrt(eigenvalues.clip(0.0))[..., None, :] @ eigenvectors.mT


def limit_variances(covariance: Array, max_variances: Array) -> Array:
    """Scale down the rows and columns whose variance exceeds ``max_variances``. Correlations are unchanged."""
    scales = np.sqrt(max_variances / np.maximum(get_diagonal(covariance), max_variances))[..., None]
    return covariance * scales * scales.mT
