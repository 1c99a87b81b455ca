"""A task's control period and action delay."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from sb3_sca import Controller
from sb3_sca.offline.cache import build_model

HOVER = np.r_[np.zeros(6), np.eye(3).ravel(), np.zeros(3)]


def make_delayed_controller(critic, delay):
    return Controller(replace(critic, model=build_model({"plant": "quadrotor", "action_delay": delay})))


def test_a_delayed_plant_stays_at_its_equilibrium_until_the_first_action_arrives():
    actions = np.random.default_rng(0).uniform(-1, 1, (12, 4))
    observations = {}
    for delay in (0, 5):
        env = gymnasium.make("sca/Quadrotor-v0", action_delay=delay, sensor_noise=0, schedule="constant")
        env.reset(seed=0, options={"state": HOVER})
        observations[delay] = [env.step(action)[0] for action in actions]
    np.testing.assert_allclose(observations[5][:5], [HOVER] * 5, atol=1e-7)
    np.testing.assert_allclose(observations[5][5:], observations[0][:7], atol=1e-6)


@pytest.mark.parametrize(("delay", "max_error"), [(4, 0.01), (32, 0.03)])
def test_a_declared_delay_is_compensated(critic, delay, max_error):
    env = gymnasium.make("sca/Quadrotor-v0", action_delay=delay, schedule={"kind": "constant", "eta": {"mass": 2.0}})
    controller = make_delayed_controller(critic, delay)
    measurement, _ = env.reset(seed=0, options={"state": HOVER})
    positions = []
    for _ in range(450):
        measurement, *_ = env.step(controller.act(measurement, [0.2, 0, 0]))
        positions.append(measurement[:3])
    assert np.abs(np.array(positions[-100:]) - [0.2, 0, 0]).max() < max_error
    assert controller.fallback is None
    assert controller.estimate.eta["mass"] == pytest.approx(2.0, rel=0.005)


def test_unknown_actions_pending_at_the_start_do_not_bias_the_estimate(critic):
    """The rotors idle until the first command arrives, which must not be attributed to a larger mass."""
    env = gymnasium.make("sca/Quadrotor-v0", schedule="constant")
    controller = make_delayed_controller(critic, 6)
    measurement, _ = env.reset(seed=0, options={"state": HOVER})
    pending_actions = [-np.ones(4)] * 6
    masses = []
    for _ in range(60):
        pending_actions.append(controller.act(measurement))
        masses.append(controller.estimate.eta["mass"])
        measurement, *_ = env.step(pending_actions.pop(0))
    assert masses[12:] == pytest.approx([1.735] * 48, rel=0.05)
    assert controller.fallback is None


@pytest.mark.slow
def test_another_period_keeps_the_problem_in_seconds(rng):
    default = build_model("dc-motor")
    slow = build_model({"plant": "dc-motor", "dt": 2e-3})
    states = default.typical_states()
    actions = rng.uniform(-1, 1, (64, 1))
    theta = rng.uniform(-1, 1, (64, 4))
    expected = default.predict(default.predict(states, actions, theta), actions, theta)
    np.testing.assert_allclose(slow.predict(states, actions, theta), expected, rtol=1e-9)
    assert (slow.episode_steps, slow.plant.reference_steps, slow.plant.horizon) == (250, 125, 150)
    assert slow.discount == pytest.approx(0.99**2) == build_model(slow.get_resolved_task()).discount
    assert build_model({"plant": "dc-motor", "dt": 2e-3, "discount": 0.99}).discount == 0.99


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"dt": 10}, "Give it in seconds"), ({"action_delay": 40}, "32"), ({"action_delay": 0.04}, "integer")],
)
def test_timing_in_the_wrong_unit_is_rejected(setting, message):
    with pytest.raises(ValueError, match=message):
        build_model({"plant": "quadrotor"} | setting)
