"""The filter's kernels against the matrix forms of their equations."""

import numpy as np
import pytest

from sb3_sca.estimation.ekf import algebra, records

N_X = 3
SIZE = 5


@pytest.fixture
def covariance(rng):
    factor = rng.normal(size=(SIZE, SIZE))
    return factor @ factor.T


def test_sequential_scalar_updates_equal_the_matrix_update(covariance, rng):
    channels = [0, 2]
    noise_variance = 0.3
    residual = rng.normal(size=SIZE)
    gain = covariance[:, channels] @ np.linalg.inv(covariance[np.ix_(channels, channels)] + noise_variance * np.eye(2))

    joint = covariance.copy()
    correction = np.zeros(SIZE)
    for index in channels:
        std = np.sqrt(joint[index, index] + noise_variance)
        z = (residual[index] - correction[index]) / std
        algebra.apply_scalar_measurement(joint, correction, index, z, std, np.empty(SIZE))

    np.testing.assert_allclose(correction, gain @ residual[channels])
    np.testing.assert_allclose(joint, covariance - gain @ covariance[channels])


def test_partial_update_equals_the_joseph_form_with_a_scaled_gain(covariance):
    noise_variance = 0.3
    weights = np.array([1.0, 1.0, 1.0, 0.0, 0.4])
    gain = covariance[0] / (covariance[0, 0] + noise_variance)
    conditions = np.zeros(SIZE - N_X, records.CONDITION)
    conditions["update_weight"] = weights[N_X:]

    joint = covariance - np.outer(gain, covariance[0])
    correction = gain.copy()
    algebra.apply_partial_update(joint, correction, covariance, conditions)

    scaled_gain = weights * gain
    transition = np.eye(SIZE) - np.outer(scaled_gain, np.eye(SIZE)[0])
    expected = transition @ covariance @ transition.T + noise_variance * np.outer(scaled_gain, scaled_gain)
    np.testing.assert_allclose(correction, scaled_gain)
    np.testing.assert_allclose(joint, expected)
