import numpy as np
import pytest
from scipy.optimize import minimize

from sb3_sca.control.qp import solve_qp


def compute_solution(hessian, gradient, u, is_disc):
    step = np.empty(len(u))
    inverse = np.empty_like(hessian)
    solve_qp(hessian.copy(), gradient, u, is_disc, step, inverse)
    return step, inverse


@pytest.mark.parametrize("is_disc", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_solution_matches_slsqp_and_sensitivity_matches_finite_differences(is_disc, seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 6)
    factor = rng.normal(size=(size, size))
    gradient = 2 * rng.normal(size=size)
    hessian = factor @ factor.T + 0.1 * np.eye(size)
    u = np.clip(rng.normal(size=size), -1, 1) / (np.sqrt(size) if is_disc else 1)
    bounds = {"type": "ineq", "fun": lambda d: 1 - ((u + d) @ (u + d) if is_disc else (u + d) ** 2)}
    expected = minimize(lambda d: d @ hessian @ d / 2 + gradient @ d, -u, constraints=bounds, method="SLSQP", tol=1e-12)
    step, inverse = compute_solution(hessian, gradient, u, is_disc)
    np.testing.assert_allclose(step, expected.x, atol=1e-4)
    perturbation = 1e-5 * rng.normal(size=size)
    perturbed_step, _ = compute_solution(hessian, gradient + perturbation, u, is_disc)
    np.testing.assert_allclose(perturbed_step - step, -inverse @ perturbation, atol=1e-7)


def test_indefinite_hessian_gives_a_descent_direction():
    step, _ = compute_solution(np.diag([1.0, -2.0]), np.array([0.1, 0.1]), np.zeros(2), False)
    assert (step < 0).all()
