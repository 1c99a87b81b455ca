"""Confidence intervals for a fit to overlapping windows, and groups of parameters that the data confound."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from sb3_sca.utils.arrays import Array


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def sum_by_block(values: Array, starts: Array, horizon: int) -> Array:
    """Sum the windows' ``values`` over 6 to 30 blocks of time, which are long enough to be nearly independent."""
    n_blocks = int(np.clip((starts[-1] - starts[0]) // (6 * horizon), 6, 30))
    return np.array([block.sum(axis=0) for block in np.array_split(values, n_blocks)])


def compute_jackknife_covariance(
    information: Array, block_information: Array, block_gradients: Array, prior_weights: Array
) -> Array:
    """Return a least-squares estimate's covariance, from how far it would move without each block of time.

    :param information: JᵀJ, (n, n).
    :param block_information: Each block's term in JᵀJ, (n_blocks, n, n).
    :param block_gradients: Each block's term in Jᵀr, (n_blocks, n).
    :param prior_weights: The prior's rows of J. In a direction that only the prior determines, the variance is 1.
    """
    centered_gradients = block_gradients - block_gradients.mean(axis=0)
    shifts = np.linalg.solve(information - block_information, centered_gradients[:, :, None])[:, :, 0]
    prior_sensitivity = np.linalg.inv(information) * prior_weights**2
    return shifts.T @ shifts + prior_sensitivity @ prior_sensitivity.T


def find_connected_groups(names: Sequence[str], adjacency: Array) -> list[list[str]]:
    """Return the connected components of the graph ``adjacency``, among the names that its diagonal marks."""
    if not adjacency.any():
        return []
    is_marked = adjacency.diagonal()
    labels = connected_components(adjacency & np.outer(is_marked, is_marked))[1]
    return [np.array(names)[labels == label].tolist() for label in np.unique(labels[is_marked])]
