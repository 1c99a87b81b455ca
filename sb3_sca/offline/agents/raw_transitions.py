"""Test whether two saved observations can be consecutive raw observations of an env.

This is the only record of VecNormalize in an off-policy model. A raw pair is either a step or a reset, and obeys the
constraints of the env's own steps or resets, such as cos² + sin² = 1 or x' = x + dt·v. A normalized one doesn't.
"""

import numpy as np

from sb3_sca.utils.arrays import Array

_MAX_DISTANCE = 100.0  # Mahalanobis distance; far beyond any sampling error, since a false alarm refuses a valid agent
_VARIANCE_FLOOR = 1e-8  # of standardized features, for rounding errors
_MAX_ELEMENTS = 24  # of the observation, so that a few hundred samples determine the covariance


def _compute_distance(samples: Array, points: Array, scale: Array) -> Array:
    """Return the Mahalanobis distance of each of `points` from `samples`, over the elements and their squares."""
    sample_features, features = (np.hstack([batch / scale, (batch / scale) ** 2]) for batch in (samples, points))
    covariance = np.cov(sample_features, rowvar=False) + _VARIANCE_FLOOR * np.eye(features.shape[1])
    deviations = features - sample_features.mean(axis=0)
    return np.sqrt(np.sum(deviations * np.linalg.solve(covariance, deviations.T).T, axis=1))


def is_raw_transition(before: Array, after: Array, states: Array, next_states: Array, initial_states: Array) -> bool:
    """Compare `before` and `after` with samples of the env's steps and resets. All arrays are (batch_size, size)."""
    if np.array_equal(before, after):  # as when only rewards are normalized
        return bool((states == next_states).all(axis=1).any())
    indices = np.flatnonzero(np.ptp(next_states, axis=0) > 0)[:_MAX_ELEMENTS]
    scale = next_states[:, indices].std(axis=0)
    step_distance = _compute_distance(
        np.hstack([states[:, indices], next_states[:, indices]]),
        np.hstack([before[:, indices], after[:, indices]]),
        np.tile(scale, 2),
    )
    reset_distance = _compute_distance(initial_states[:, indices], after[:, indices], scale)
    return bool((np.minimum(step_distance, reset_distance) < _MAX_DISTANCE).any())
