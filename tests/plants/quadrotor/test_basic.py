import numpy as np
import pytest

from sb3_sca.offline.cache import build_model
from sb3_sca.offline.identifiability import check_identifiability
from sb3_sca.plants.quadrotor.symmetry import rotate_yaw


def test_transitions_match_the_independent_implementation(quadrotor, reference):
    for case in reference["transitions"]:
        theta = quadrotor.space.encode(quadrotor.space.vector(case["eta"]))
        arguments = np.array([case["state"]]), np.array([case["action"]]), theta[None]
        np.testing.assert_allclose(quadrotor.predict(*arguments)[0], case["next_state"], atol=1e-10)
        assert quadrotor.cost(*arguments)[0] == pytest.approx(case["cost"], abs=1e-9)


def test_dynamics_cost_and_termination_commute_with_yaw(quadrotor, rng):
    eta = quadrotor.space.sample(rng, 300)
    states = quadrotor.sample_starts(rng, eta)
    theta = quadrotor.space.encode(eta)
    actions = rng.uniform(-1, 1, (300, 4))
    states *= np.repeat([2.2, 9, 1, 16], [3, 3, 9, 3])
    angles = rng.uniform(-np.pi, np.pi, 300)

    def rotate_states(batch):
        return np.array([rotate_yaw(state, angle) for state, angle in zip(batch, angles, strict=True)])

    np.testing.assert_allclose(
        quadrotor.predict(rotate_states(states), actions, theta),
        rotate_states(quadrotor.predict(states, actions, theta)),
        atol=1e-12,
    )
    np.testing.assert_allclose(
        quadrotor.cost(rotate_states(states), actions, theta), quadrotor.cost(states, actions, theta)
    )
    crashed = quadrotor.crashed(states, theta)
    assert 50 < crashed.sum() < 250
    np.testing.assert_array_equal(quadrotor.crashed(rotate_states(states), theta), crashed)


def test_equilibrium_is_a_fixed_point_with_zero_cost(quadrotor, rng):
    eta = quadrotor.space.sample(rng, 50)
    theta = quadrotor.space.encode(eta)
    states, actions = quadrotor.equilibrium(quadrotor.sample_starts(rng, eta), theta)
    np.testing.assert_allclose(quadrotor.predict(states, actions, theta), states, atol=1e-12)
    np.testing.assert_allclose(quadrotor.cost(states, actions, theta), 0, atol=1e-20)
    assert (actions + 1).max() / 2 <= 0.85


def test_retraction_stays_on_the_manifold_and_inverts(quadrotor, rng):
    states = quadrotor.sample_starts(rng, quadrotor.space.sample(rng, 50))
    deltas = rng.normal(size=(50, 12))
    retracted = quadrotor.retract(states, deltas)
    attitude = retracted[:, 6:15].reshape(-1, 3, 3)
    np.testing.assert_allclose(attitude @ attitude.transpose(0, 2, 1) - np.eye(3), 0, atol=1e-12)
    np.testing.assert_allclose(quadrotor.difference(retracted, states), deltas, atol=1e-10)


def test_mass_inertia_and_all_gains_share_an_unobservable_scale(rng):
    names = ["mass", "inertia_scale", *(f"rotor{i}_gain" for i in range(1, 5))]
    model = build_model({"plant": "quadrotor", "conditions": {name: [0.8, 1.8] for name in names}})
    with pytest.warns(UserWarning, match="can't tell"):
        assert check_identifiability(model, model.typical_states(), rng.uniform(-1, 1, (64, 4))) == [names]
