import numpy as np
import pytest
from scipy.linalg import expm, solve_discrete_are

from sb3_sca.offline.cache import build_model
from sb3_sca.offline.plants.ilqr import optimize_trajectory
from sb3_sca.offline.plants.terminal import compute_riccati_weights


def test_optimal_costs_match_the_independent_implementation(quadrotor, reference):
    for case in reference["optima"]:
        theta = quadrotor.space.encode(quadrotor.space.vector(case["eta"]))
        trajectory = optimize_trajectory(quadrotor, np.array(case["state"]), theta, 400)
        assert trajectory.converged
        assert trajectory.values[0] == pytest.approx(case["optimal_cost"], rel=1e-4)


def test_costate_is_the_gradient_of_the_optimal_cost(quadrotor, reference, rng):
    start = np.array([reference["optima"][0]["state"]])
    theta = np.zeros(3)
    delta = 1e-3 * rng.normal(size=(1, 12))
    forward, backward = (
        optimize_trajectory(quadrotor, quadrotor.retract(start, d)[0], theta, 300, 1e-9) for d in (delta, -delta)
    )
    costate = optimize_trajectory(quadrotor, start[0], theta, 300, 1e-9).costates[0]
    assert (forward.values[0] - backward.values[0]) / 2 == pytest.approx(costate @ delta[0], rel=5e-3)


def test_terminal_weights_solve_the_riccati_equation():
    """The DC motor is linear, so its matrices are known in closed form."""
    model = build_model("dc-motor")
    p = model.nominal
    continuous = np.zeros((4, 4))
    continuous[0, 1] = 1
    continuous[1, 1:3] = np.array([-p["friction"], p["flux"]]) / p["inertia"]
    continuous[2, 1:] = np.array([-p["flux"], -p["resistance"], p["voltage"]]) / p["inductance"]
    discrete = np.sqrt(0.99) * expm(1e-3 * continuous)[:3]
    costs = np.diag([p["position_weight"], p["speed_weight"], p["current_weight"]]), [[p["action_weight"]]]
    weights = compute_riccati_weights(model, model.equilibrium_state[None], model.space.nominal_theta[None])[0]
    np.testing.assert_allclose(weights / 2, solve_discrete_are(discrete[:, :3], discrete[:, 3:], *costs), rtol=1e-3)


def test_terminal_cost_accounts_for_a_mode_slower_than_the_horizon(quadrotor):
    start = quadrotor.equilibrium_state.copy()
    start[17] = 0.5  # the yaw rate
    theta = np.array([0.0, 1.0, 0.5])  # the largest inertia
    terminal = compute_riccati_weights(quadrotor, start[None], theta[None])[0]
    expected = optimize_trajectory(quadrotor, start, theta, 1200).values[0]
    assert optimize_trajectory(quadrotor, start, theta, 100).values[0] < 0.8 * expected
    trajectory = optimize_trajectory(quadrotor, start, theta, 100, terminal=terminal)
    assert trajectory.values[0] == pytest.approx(expected, rel=1e-3)


def test_diverging_rollouts_are_not_reported_as_converged(quadrotor):
    start = quadrotor.equilibrium_state.copy()
    start[15:] = 1e200
    assert not optimize_trajectory(quadrotor, start, np.zeros(3), 20).converged
