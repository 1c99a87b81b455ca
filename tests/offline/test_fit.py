import numpy as np
import pytest
import torch
from scipy.linalg import expm, solve_discrete_are

from sb3_sca import Controller, FitFailed, Parameter, Plant, fit, register_plant
from sb3_sca.control.newton_lookahead import NewtonLookahead
from sb3_sca.critic.modules import build_value_module
from sb3_sca.critic.storage import to_bytes
from sb3_sca.offline.plants.validation import Cases, evaluate_cases, make_fixed_base

register_plant(
    Plant(
        name="spring",
        dt=0.05,
        parameters={"mass": Parameter(1.0, range=(0.5, 3.0)), "stiffness": Parameter(0.0, range=(-2.0, 2.0))},
        derivative=lambda x, u, p: (x[1], (20 * u[0] - p.stiffness * x[0]) / p.mass),
        cost=lambda x, u, r, p: x[0] ** 2 + 0.1 * x[1] ** 2 + 20 * u[0] ** 2,
        cost_bound=30.0,
        equilibrium=lambda x, r, p: ((0, 0), 0),
        start=lambda rng, p: rng.uniform(-1, 1, 2),
    )
)


def solve_riccati(mass, stiffness):
    transition = expm(0.05 * np.array([[0, 1, 0], [-stiffness / mass, 0, 20 / mass], [0, 0, 0]]))
    a = np.sqrt(0.99) * transition[:2, :2]
    b = np.sqrt(0.99) * transition[:2, 2:]
    p = solve_discrete_are(a, b, np.diag([1, 0.1]), [[20]])
    return p, -np.linalg.solve(20 + b.T @ p @ b, b.T @ p @ a)


@pytest.mark.slow
def test_linear_quadratic_family_matches_riccati(rng):
    critic = fit({"plant": "spring", "fit": {"trajectories": 600, "updates": 1600, "width": 32}}, progress=False)
    space = critic.model.space
    controller = Controller(critic)
    for eta in space.sample(rng, 20):
        p, gain = solve_riccati(*eta)
        x = rng.uniform(-1, 1, (20, 2))
        values = critic.compute_value(x, np.tile(space.encode(eta), (20, 1)))
        np.testing.assert_allclose(values, np.einsum("ni,ij,nj->n", x, p, x), rtol=0.02)
        actions = [controller.act(row, eta=space.named(eta)) for row in x]
        np.testing.assert_allclose(actions, x @ gain.T, atol=0.01 * np.abs(gain).sum())


@pytest.mark.slow
def test_the_loss_on_values_alone_passes_validation():
    task = {"plant": "spring", "fit": {"trajectories": 120, "updates": 400, "width": 16, "loss": "values"}}
    assert fit(task, seed=1, progress=False).report["failure"] is None


@pytest.mark.slow
def test_the_seed_determines_the_critic():
    def fit_to_bytes(seed):
        settings = {"trajectories": 60, "updates": 50, "width": 8, "validation_cases": 4}
        try:
            critic = fit("spring", fit=settings, seed=seed, progress=False)
        except FitFailed as failure:  # on this budget, validation may fail
            critic = failure.critic
        critic.report.clear()
        return to_bytes(critic)

    assert fit_to_bytes(1) == fit_to_bytes(1) != fit_to_bytes(2)


@pytest.mark.slow
def test_quadrotor_lookahead_is_near_the_reference_optima(critic, reference):
    space = critic.model.space
    optima = reference["optima"]
    theta = space.encode(np.array([space.vector(case["eta"]) for case in optima]))
    cases = Cases(np.array([c["state"] for c in optima]), theta, np.array([c["optimal_cost"] for c in optima]), 400)
    structured = evaluate_cases(critic.model, NewtonLookahead(critic), cases)
    assert not structured.crashed.any()
    assert 0 < structured.excess < 0.005
    assert evaluate_cases(critic.model, make_fixed_base(critic), cases).excess > 0.05


def test_beta_is_positive_and_one_at_the_reference_condition(critic, rng):
    model = critic.model
    eta = model.space.sample(rng, 200)
    states = model.sample_starts(rng, eta)
    states[:20] = model.equilibrium(states, model.space.encode(eta))[0][:20]
    assert (critic.base(states) > 0).all()
    beta = critic.beta(states, eta)
    assert 0 < beta.min() < 0.95 and beta.max() > 1.2
    features = model.features(states, np.tile(model.space.nominal_theta, (200, 1)))
    base = build_value_module(critic).compute_base_value(torch.from_numpy(features))
    np.testing.assert_allclose(critic.base(states), base, rtol=1e-4)
