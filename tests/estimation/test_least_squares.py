import numpy as np

from sb3_sca.estimation.least_squares import compute_gauss_newton_step


def test_step_solves_the_weighted_regularized_problem(rng):
    jacobian = rng.normal(size=(20, 3))
    residuals = rng.normal(size=(4, 20))
    weights = rng.uniform(0.1, 2, 20)
    steps, covariance = compute_gauss_newton_step(jacobian, residuals, weights, prior_information=4 * np.eye(3))
    matrix = np.vstack([np.sqrt(weights)[:, None] * jacobian, 2 * np.eye(3)])
    targets = np.pad(np.sqrt(weights) * residuals, ((0, 0), (0, 3)))
    np.testing.assert_allclose(steps, np.linalg.lstsq(matrix, targets.T)[0].T)
    np.testing.assert_allclose(covariance, np.linalg.pinv(matrix) @ np.linalg.pinv(matrix).T)
