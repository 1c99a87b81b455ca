from typing import NamedTuple

import gymnasium
import numpy as np
import pytest

from sb3_sca import Controller
from sb3_sca.control.newton_lookahead import NewtonLookahead
from sb3_sca.wrappers import IdentifyCondition

HOVER = np.r_[np.zeros(6), np.eye(3).ravel(), np.zeros(3)]
OUTLIER_STEP = 50


class Flight(NamedTuple):
    positions: np.ndarray
    actions: np.ndarray
    reasons: list[str]  # empty where Controller.fallback is None


def make_env(**eta):
    return gymnasium.make("sca/Quadrotor-v0", schedule={"kind": "constant", "eta": eta})


def make_faulty_env(start_step=100, end_step=10**6):
    def get_condition(step, rng):
        return {"rotor3_gain": 0.65 if start_step <= step < end_step else 1.0}

    return gymnasium.make("sca/Quadrotor-v0", conditions={"rotor3_gain": [0.5, 1]}, schedule=get_condition)


def run_flight(controller, env, step_count, seed=0, corrupt_measurement=None, path=None, eta=None, **options):
    measurement, _ = env.reset(seed=seed, options=options)
    records = []
    for step in range(step_count):
        if corrupt_measurement:
            measurement = corrupt_measurement(step, measurement)
        action = controller.act(measurement, None if path is None else path[step], eta)
        assert np.abs(action).max() <= 1
        measurement, _, crashed, _, _ = env.step(action)
        assert not crashed
        records.append((env.unwrapped.simulator.states[0, :3].copy(), action, controller.fallback or ""))
    positions, actions, reasons = zip(*records, strict=True)
    return Flight(np.array(positions), np.array(actions), list(reasons))


def test_an_undeclared_fault_is_flagged_compensated_and_cleared(critic):
    positions, _, reasons = run_flight(Controller(critic), make_faulty_env(end_step=350), 700, state=HOVER)
    assert not any(reasons[:100])
    assert all("residuals" in reason for reason in reasons[150:350])
    assert not any(reasons[-50:])
    assert np.abs(positions).max() < 0.06  # includes the fault's start and end
    assert np.abs(positions[250:350]).max() < 0.015
    assert np.abs(positions[-50:]).max() < 0.01


def test_the_wrapper_compensates_a_fault_for_an_unmodified_policy(critic):
    env = IdentifyCondition(make_faulty_env(), critic=critic, allow_mismatch=True)
    select_actions = NewtonLookahead(critic)
    observation, _ = env.reset(seed=0, options={"state": HOVER})
    reasons = []
    for _ in range(350):
        states, theta = np.split(observation[None].astype(float), [18], axis=1)
        observation, _, _, _, info = env.step(select_actions(states, theta)[0])
        reasons.append(info["fallback"])
    assert reasons[99] is None
    assert all("residuals" in reason for reason in reasons[150:])
    assert np.abs(env.unwrapped.simulator.states[0, :3]).max() < 0.01


def test_a_user_fallback_acts_while_the_estimate_is_rejected(critic):
    nominal_controller = Controller(critic)
    fallback_actions = []

    def select_fallback_action(measurement, reference):
        fallback_actions.append(nominal_controller.act(measurement, reference, eta={}))
        return fallback_actions[-1]

    flight = run_flight(Controller(critic, select_fallback_action), make_faulty_env(start_step=20), 80, state=HOVER)
    is_rejected = [bool(reason) for reason in flight.reasons]
    assert sum(is_rejected) > 10
    np.testing.assert_array_equal(flight.actions[is_rejected], fallback_actions)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_unmodeled_rotor_lag_is_compensated(critic, seed):
    env = gymnasium.make(
        "sca/QuadrotorAirframe-v0",
        parameters={"rotor_lag": 0.06, "drag": 0},
        conditions={"mass": [1, 2.2], "inertia_scale": [0.5, 6]},
        schedule="per_episode",
    )
    assert np.abs(run_flight(Controller(critic), env, 450, seed).positions[-100:]).max() < 0.025


def test_an_estimate_outside_the_fitted_range_fails_the_coverage_test(critic):
    flight = run_flight(Controller(critic), make_env(mass=3.45), 300, state=HOVER)
    assert "coverage" in flight.reasons[-1]
    assert np.abs(flight.positions[-1]).max() < 0.02


@pytest.mark.parametrize(("mass", "is_infeasible"), [(2.2, True), (1.9, False)])
def test_an_infeasible_estimate_fails_the_coverage_test(critic, mass, is_infeasible):
    """Each condition is within its range, but at 2.2 kg the weak rotor needs 96% to hover, and the fit stops at 85%."""
    eta = {"mass": mass, "rotor1_gain": 0.6}
    controller = Controller(critic)
    assert ("coverage" in run_flight(controller, make_env(**eta), 100, state=HOVER).reasons[-1]) == is_infeasible
    controller.act(HOVER, eta=eta)
    assert ("coverage" in (controller.fallback or "")) == is_infeasible


@pytest.mark.slow
def test_unmodeled_wind_leaves_no_steady_state_error(critic):
    parameters = {"rotor_lag": 0.004, "drag": 0.2, "wind_x": 2.0}
    env = gymnasium.make("sca/QuadrotorAirframe-v0", parameters=parameters, conditions={"mass": [1.5, 2]})
    flight = run_flight(Controller(critic), env, 500, state=np.r_[HOVER, [0.45] * 4])
    assert np.abs(flight.positions[-100:].mean(axis=0)).max() < 0.003  # 5 cm without the steady-state offsets


def test_an_estimate_without_measurements_fails_the_uncertainty_test(critic):
    controller = Controller(critic)
    controller.act(HOVER)
    for _ in range(45):
        controller.act(None)
    assert "uncertainty" in controller.fallback


def test_a_state_outside_the_fitted_region_fails_the_bellman_test(critic):
    controller = Controller.load(critic, tracking={"governor": False})
    env = make_env()
    measurement, _ = env.reset(seed=0, options={"state": HOVER})
    reasons = []
    for _ in range(80):
        measurement, *_ = env.step(controller.act(measurement, [300.0, 0, 0]))
        reasons.append(controller.fallback or "")
    assert any("Bellman" in reason for reason in reasons)


@pytest.mark.parametrize("eta", [None, {"mass": 2.2}])
def test_missing_samples_are_predicted_and_reported(critic, eta):
    def drop_samples(step, measurement):
        if step == 0 or 150 <= step < 170:
            return None
        if step % 7 == 0:
            return np.where(np.arange(18) == step % 18, np.inf if step % 2 else np.nan, measurement)
        return measurement

    controller = Controller(critic)
    flight = run_flight(controller, make_env(mass=2.2), 400, corrupt_measurement=drop_samples, eta=eta)
    expected = [step % 7 == 0 or 150 <= step < 170 for step in range(400)]
    assert ["missing" in reason for reason in flight.reasons] == expected
    assert np.abs(flight.positions[-1]).max() < 0.02
    assert controller.estimate.eta["mass"] == pytest.approx(2.2, rel=0.01)


def run_flight_with_outlier(critic, magnitude, eta):
    """Hover, with ``magnitude`` added to every entry of one measurement."""

    def add_outlier(step, measurement):
        return measurement + np.float64(magnitude) if step == OUTLIER_STEP else measurement

    return run_flight(Controller(critic), make_env(), 300, corrupt_measurement=add_outlier, eta=eta, state=HOVER)


@pytest.mark.parametrize("magnitude", [1e3, 1e30, 1e300])
def test_the_filter_treats_an_extreme_outlier_like_a_missing_sample(critic, magnitude):
    flight = run_flight_with_outlier(critic, magnitude, eta=None)
    expected = run_flight_with_outlier(critic, np.nan, eta=None)
    np.testing.assert_allclose(flight.actions, expected.actions, atol=0.02)
    np.testing.assert_allclose(flight.positions, expected.positions, atol=1e-3)
    assert np.abs(flight.positions[OUTLIER_STEP:]).max() < 0.01
    assert not any(flight.reasons[OUTLIER_STEP + 1 :])


@pytest.mark.parametrize("magnitude", [1e3, 1e30, 1e300])
def test_with_a_known_condition_an_extreme_outlier_affects_one_action(critic, magnitude):
    """The measurement is used unfiltered. The next action must be that of a controller which never received it."""
    flight = run_flight_with_outlier(critic, magnitude, eta={})
    env = make_env()
    measurement, _ = env.reset(seed=0, options={"state": HOVER})
    for action in flight.actions[: OUTLIER_STEP + 1]:
        measurement, *_ = env.step(action)
    np.testing.assert_allclose(flight.actions[OUTLIER_STEP + 1], Controller(critic).act(measurement, eta={}), atol=0.02)
    assert np.abs(flight.positions).max() < 0.05
    assert np.abs(flight.positions[-1]).max() < 0.01


def test_a_moving_reference_is_followed_without_a_rejection(critic):
    path = np.arange(451)[:, None] * [0.004, -0.002, 0.001]
    env = gymnasium.make("sca/Quadrotor-v0", schedule="per_episode")
    flight = run_flight(Controller(critic), env, 450, path=path, state=HOVER)
    assert np.abs(flight.positions[-1] - path[-1]).max() < 0.02
    assert not any(flight.reasons[20:])
