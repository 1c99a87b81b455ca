import copy
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_sca import Controller
from sb3_sca.plants.quadrotor.symmetry import rotate_yaw

HOVER = np.array([0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0.0])


def test_the_controller_follows_a_jump_and_a_new_goal(critic_file):
    after = {"mass": 1.1, "inertia_scale": 3.0, "rotor1_gain": 0.7}
    env = gymnasium.make("sca/Quadrotor-v0", schedule={"kind": "abrupt", "at": 100, "before": {}, "after": after})
    controller = Controller.load(critic_file)
    goal = np.array([0.5, -0.3, 0.2])
    measurement, _ = env.reset(seed=0, options={"state": HOVER})
    for step in range(500):
        measurement, *_ = env.step(controller.act(measurement, reference=goal if step >= 200 else None))
        if step == 120:
            assert controller.estimate.eta["mass"] == pytest.approx(1.1, rel=0.03)
        if 200 <= step < 205:  # the goal's change must not reset the covariance
            assert controller.estimate.std["mass"] < 0.02
    np.testing.assert_allclose(measurement[:3], goal, atol=0.02)
    assert controller.estimate.eta == pytest.approx(after, rel=0.03)
    assert controller.fallback is None


def test_a_known_condition_is_reported_and_gives_the_hover_thrust(critic):
    controller = Controller(critic)
    action = controller.act(HOVER, eta={"mass": 2.0, "rotor1_gain": 0.8})
    thrusts = np.array([0.8, 1, 1, 1]) * 2.2 * 1.735 * 9.81 / 4 * (action + 1) / 2
    np.testing.assert_allclose(thrusts, 2.0 * 9.81 / 4, rtol=2e-3)
    assert controller.estimate.eta == {"mass": 2.0, "inertia_scale": 1.0, "rotor1_gain": 0.8}


def run_hover(controller, env, step_count, measurement=None, **arguments):
    measurement = env.reset(seed=0, options={"state": HOVER})[0] if measurement is None else measurement
    for _ in range(step_count):
        measurement = env.step(controller.act(measurement, **arguments))[0]
    return measurement


def make_env(**eta):
    return gymnasium.make("sca/Quadrotor-v0", schedule={"kind": "constant", "eta": eta})


def test_a_known_condition_outside_the_range_is_flagged(critic):
    controller = Controller(critic)
    controller.act(HOVER, eta={"mass": 3.5})
    assert "coverage" in controller.fallback
    controller.act(HOVER, eta={"mass": 3.0})
    assert controller.fallback is None


@pytest.mark.parametrize("known_mass", [2.6, 2.0])
def test_identification_resumes_from_a_known_condition(critic, known_mass):
    controller = Controller(critic)
    env = make_env(mass=2.6, inertia_scale=3)
    measurement = run_hover(controller, env, 20, eta={"mass": known_mass, "inertia_scale": 3})
    measurement = run_hover(controller, env, 1, measurement)
    assert controller.estimate.eta == pytest.approx(
        {"mass": known_mass, "inertia_scale": 3, "rotor1_gain": 1}, rel=0.02
    )
    run_hover(controller, env, 30, measurement)
    assert controller.estimate.eta["mass"] == pytest.approx(2.6, rel=0.01)


def test_identification_uses_the_applied_action(critic, rng):
    env = make_env(mass=2.2)
    informed = Controller(critic)
    uninformed = Controller(critic)
    measurement = env.reset(seed=0, options={"state": HOVER})[0]
    action = None
    for _ in range(40):
        informed.act(measurement, applied=action)
        uninformed.act(measurement)
        action = 0.15 + rng.uniform(-0.05, 0.05, 4)
        measurement = env.step(action)[0]
    assert informed.estimate.eta["mass"] == pytest.approx(2.2, rel=0.005)
    assert informed.fallback is None
    assert uninformed.estimate.eta["mass"] != pytest.approx(2.2, rel=0.02)


def test_the_estimated_state_is_absolute_and_better_than_the_measurement(critic):
    controller = Controller(critic)
    env = make_env()
    measurement = env.reset(seed=0, options={"state": HOVER})[0]
    errors = []
    for _ in range(200):
        action = controller.act(measurement, reference=[0.3, 0, -0.2])
        errors.append([controller.estimate.state, measurement] - env.unwrapped.simulator.states)
        measurement = env.step(action)[0]
    filtered, measured = np.sqrt(np.mean(np.square(errors)[50:], axis=(0, 2)))
    assert filtered < 0.3 * measured


@pytest.mark.parametrize(
    "make_copy", [copy.copy, copy.deepcopy, lambda controller: pickle.loads(pickle.dumps(controller))]
)
def test_a_copy_continues_identically_and_independently(critic, make_copy):
    controller = Controller(critic)
    fault = {"kind": "constant", "eta": {"rotor3_gain": 0.65}}  # activates the actuator filter
    env = gymnasium.make("sca/Quadrotor-v0", conditions={"rotor3_gain": [0.5, 1]}, schedule=fault)
    measurement = run_hover(controller, env, 80)
    duplicate = make_copy(controller)
    steps = []
    for _ in range(40):
        steps.append((measurement, controller.act(measurement)))
        measurement = env.step(steps[-1][1])[0]
    for measurement, action in steps:
        np.testing.assert_array_equal(duplicate.act(measurement), action)
    assert duplicate.estimate == controller.estimate
    assert duplicate.fallback == controller.fallback is not None


@pytest.mark.slow
def test_controllers_load_in_several_threads_at_once(critic_file):
    files = [critic_file, Path(__file__).parents[1] / "data/quadrotor-0.2.0.sca"] * 2  # the older goes through torch
    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(lambda file: Controller.load(file).act(HOVER + 0.1 * np.eye(18)[0]), files))
    np.testing.assert_array_equal(actions[:2], actions[2:])
    np.testing.assert_array_equal(actions[0], Controller.load(critic_file).act(HOVER + 0.1 * np.eye(18)[0]))


@pytest.mark.parametrize("n_envs", [1, 3])
def test_evaluate_policy_matches_act(critic, n_envs):
    options = {"env_kwargs": {"schedule": "per_episode", "max_episode_steps": 60}, "seed": 5}
    envs = make_vec_env("sca/Quadrotor-v0", n_envs, **options)
    returns, _ = evaluate_policy(Controller(critic), envs, 2 * n_envs, return_episode_rewards=True)
    controller = Controller(critic)
    expected = np.zeros((2, n_envs))
    for env_index in range(n_envs):
        env = gymnasium.make("sca/Quadrotor-v0", schedule="per_episode")
        for episode in range(2):
            controller.reset()
            measurement = env.reset(seed=None if episode else 5 + env_index)[0]
            for _ in range(60):
                measurement, reward, *_ = env.step(controller.act(measurement))
                expected[episode, env_index] += reward
    np.testing.assert_allclose(60 - np.array(returns), 60 - expected.ravel(), rtol=1e-3)


def test_the_critics_value_takes_conditions_by_name_and_checks_shapes(critic, reference):
    cases = reference["optima"][:8]
    states = [case["state"] for case in cases]
    eta = {name: [case["eta"][name] for case in cases] for name in ("rotor1_gain", "mass", "inertia_scale")}
    values = critic.value(states, eta)
    np.testing.assert_allclose(values, [case["optimal_cost"] for case in cases], rtol=0.05)
    eta_vector = [cases[0]["eta"][name] for name in ("mass", "inertia_scale", "rotor1_gain")]
    np.testing.assert_allclose(critic.value(states[0], eta_vector), values[:1], rtol=1e-5)
    for arguments, message in [
        ((np.zeros((2, 17)), {}), r"states must have shape \(n, 18\)"),
        ((states, [1.7, 1.0]), r"conditions must have shape \(n, 3\)"),
        ((states, np.ones((3, 3))), "one for each, not 3"),
        ((states, [0.0, 0.0, 0.0]), "mass = 0 is far outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            critic.value(*arguments)


def test_action_is_yaw_invariant(critic, reference):
    controller = Controller(critic)
    state = np.array(reference["optima"][1]["state"])
    expected = controller.act(state)
    controller.reset()
    np.testing.assert_allclose(controller.act(rotate_yaw(state, 2.0)), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"measurement": np.zeros(17)}, r"measurement must have shape \(18,\), not \(17,\)"),
        ({"measurement": HOVER, "reference": [0, 0]}, r"reference must have shape \(3,\)"),
        ({"measurement": HOVER, "eta": {"weight": 1}}, "no condition 'weight'.*mass, inertia_scale"),
        ({"measurement": HOVER, "eta": {"mass": 1735}}, r"mass = 1735 is far outside.*kg.*Check its unit"),
        ({"measurement": HOVER, "applied": [0, 0, 0]}, r"applied action must have shape \(n, 4\)"),
        ({"measurement": HOVER, "applied": [0, 0, 0, np.nan]}, "applied action must be one finite action"),
    ],
)
def test_invalid_input_is_rejected(critic, arguments, message):
    with pytest.raises(ValueError, match=message):
        Controller(critic).act(**arguments)


def test_ctrl_c_inside_a_kernel_stays_a_keyboard_interrupt(critic, rng):
    controller = Controller(critic)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in rng.uniform(1e-3, 2e-3, 100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(100_000):
                    controller.act(critic.model.equilibrium_state)
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
