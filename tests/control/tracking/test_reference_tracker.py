import copy
import pickle

import gymnasium
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sb3_sca import Controller
from sb3_sca.control.newton_lookahead import NewtonLookahead
from sb3_sca.offline.cache import build_model
from sb3_sca.plants.quadrotor.symmetry import rotate_yaw

HOVER = np.array([0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0.0])
HEAVY = {"mass": 2.1, "inertia_scale": 1.5, "rotor1_gain": 0.9}
PHASE = 2 * np.pi / 500 * np.arange(800)
EIGHT = np.column_stack([np.sin(PHASE), np.sin(2 * PHASE) / 2, 0 * PHASE, 0.8 + 0.3 * np.sin(PHASE)])


def run_flight(controller, get_reference, step_count, initial_state=HOVER, eta=HEAVY):
    """Return the true states and the actions. Termination is ignored, since the env terminates at 3 m."""
    env = gymnasium.make("sca/Quadrotor-v0").unwrapped
    measurement, _ = env.reset(seed=0, options={"state": initial_state, "eta": eta})
    states = []
    actions = []
    for step in range(step_count):
        states.append(env.simulator.states[0].copy())
        actions.append(controller.act(measurement, reference=get_reference(step)))
        measurement = env.step(actions[-1])[0]
    return np.array(states), np.array(actions)


def compute_tilts(states):
    return np.degrees(np.arccos(states[:, 14].clip(-1, 1)))


@pytest.mark.parametrize(
    ("get_reference", "max_error"),
    [
        (lambda step: EIGHT[step : step + 60], 0.004),
        (lambda step: None if step else EIGHT, 0.004),
        (lambda step: EIGHT[step // 2 * 2], 0.01),
    ],
    ids=["preview", "given once", "one row at half rate"],
)
def test_a_figure_eight_is_tracked_with_its_heading(critic, get_reference, max_error):
    states = run_flight(Controller(critic), get_reference, 700)[0][400:]
    assert np.sqrt(np.mean(np.sum((states[:, :3] - EIGHT[400:700, :3]) ** 2, axis=1))) < max_error
    heading = Rotation.from_matrix(states[:, 6:15].reshape(-1, 3, 3)).as_euler("ZYX")[:, 0]
    assert np.abs(np.angle(np.exp(1j * (heading - EIGHT[400:700, 3])))).max() < np.radians(5)


def test_a_vehicle_with_high_inertia_converges_to_its_path(critic):
    high_inertia = {"mass": 2.2, "inertia_scale": 5.5, "rotor1_gain": 0.87}
    states, _ = run_flight(Controller(critic), lambda step: None if step else 0.7 * EIGHT[:, :3], 450, eta=high_inertia)
    assert np.abs(states[350:, :3] - 0.7 * EIGHT[350:450, :3]).max() < 0.01


@pytest.mark.parametrize("goal", [(60, -80, 0), (0, 0, 30), (-3, 0, -1)])
@pytest.mark.slow
def test_a_far_goal_is_reached_with_a_bounded_tilt(critic, goal):
    states, _ = run_flight(Controller(critic), lambda step: goal, 500 + 21 * round(np.linalg.norm(goal)))
    assert compute_tilts(states).max() < 45
    np.testing.assert_allclose(states[-1, :3], goal, atol=0.02)


def test_declared_limits_hold_on_a_path_that_violates_them(critic):
    limits = {"tilt": 15, "speed": 1, "body_rate": 1, "min_thrust": 3.5}
    states, actions = run_flight(
        Controller.load(critic, limits=limits), lambda step: EIGHT[step : step + 60] + (step > 200), 500
    )
    assert 8 < compute_tilts(states).max() <= 15
    assert 0.5 < np.linalg.norm(states[:, 3:6], axis=1).max() <= 1
    assert 0.5 < np.linalg.norm(states[:, 15:], axis=1).max() <= 1
    assert 2.2 * 1.735 * 9.81 / 4 * (actions.min() + 1) / 2 >= 3.5 - 1e-9


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"plant": "quadrotor", "limits": {"tilts": 30}}, "no limit 'tilts'. Did you mean 'tilt'"),
        ({"plant": "quadrotor", "limits": {"min_thrust": 5}}, "'min_thrust' must be above 0 and at most 3.83"),
        ({"plant": "pmsm", "limits": {"speed": 3}}, "pmsm has no limit 'speed'"),
    ],
)
def test_invalid_limits_are_rejected_before_any_fit(task, message):
    with pytest.raises(ValueError, match=message):
        build_model(task)


def test_the_action_is_invariant_to_a_yaw_of_state_and_reference(critic, reference):
    state = np.array(reference["optima"][1]["state"])
    angle = 2.0
    path = EIGHT[:60]
    rotated_path = np.column_stack([Rotation.from_euler("z", angle).apply(path[:, :3]), path[:, 3] + angle])
    expected = Controller(critic).act(state, reference=path)
    np.testing.assert_allclose(
        Controller(critic).act(rotate_yaw(state, angle), reference=rotated_path), expected, atol=5e-3
    )


def test_a_constant_goal_nearby_uses_lookahead_without_mpc(critic):
    goal = np.array([0.5, -0.8, 0.3])
    theta = critic.model.space.normalize_conditions(HEAVY, 1)
    expected = NewtonLookahead(critic)(np.r_[-goal, HOVER[3:]][None], theta)[0]
    for reference in (goal, np.tile(goal, (50, 1))):
        np.testing.assert_allclose(Controller(critic).act(HOVER, reference, HEAVY), expected, atol=1e-6)


def test_copies_continue_the_plan(critic):
    controller = Controller(critic)
    controller.act(HOVER, EIGHT)
    copies = [copy.copy(controller), pickle.loads(pickle.dumps(controller))]
    actions = [[instance.act(HOVER) for _ in range(6)] for instance in (controller, *copies)]
    np.testing.assert_allclose(actions[1:], [actions[0]] * 2)


def test_preview_reduces_a_drives_step_response_error(stored_critic):
    critic = stored_critic("pmsm")
    errors = {}
    target = np.column_stack([np.full(200, -60.0), np.where(np.arange(200) < 100, -90.0, 90.0)])
    for preview_steps in (1, 30):
        env = gymnasium.make("sca/PMSM-v0")
        controller = Controller(critic)
        errors[preview_steps] = 0.0
        observation, _ = env.reset(seed=0, options={"state": [-60, -90, 100, 0, 0]})
        for step in range(150):
            errors[preview_steps] += np.sum((observation[:2] - target[step]) ** 2)
            observation = env.step(controller.act(observation[:3], target[step : step + preview_steps]))[0]
        assert np.hypot(*(observation[:2] - target[-1])) < 3
    assert errors[30] < 0.35 * errors[1]  # a ramp that is centered on the step has a quarter of the squared error


def test_a_drive_far_from_its_path_moves_toward_it_from_the_first_step(stored_critic):
    target = np.array([-69.0, -199.0]) + 0.01 * np.arange(30)[:, None]
    assert Controller(stored_critic("pmsm")).act([-164, 142, -131], target)[1] < -0.8


def test_a_torque_is_tracked_and_an_unreachable_one_is_reported(stored_critic):
    env = gymnasium.make("sca/PMSM-v0")
    controller = Controller(stored_critic("pmsm"))
    observation, _ = env.reset(seed=0, options={"state": [0, 0, 280, 0, 0], "eta": {"flux": 0.055, "l_q": 1e-3}})
    for target in (30.0, -60.0, 400.0, 80.0):
        for _ in range(90):
            observation = env.step(controller.act(observation[:3], reference=target))[0]
        i_d, i_q = env.unwrapped.simulator.states[0, :2]
        torque = 4.5 * i_q * (0.055 + (0.37e-3 - 1e-3) * i_d)
        if target == 400:
            assert float(controller.unreachable.split()[5]) == pytest.approx(torque, rel=0.03)
        else:
            assert controller.unreachable is None
            assert torque == pytest.approx(target, abs=2)


def test_a_heading_change_takes_the_shorter_rotation_across_pi(critic):
    states, _ = run_flight(Controller(critic), lambda step: [0, 0, 0, -2.0], 500, initial_state=rotate_yaw(HOVER, 2.0))
    heading = np.unwrap(np.arctan2(states[:, 9], states[:, 6]))
    assert heading[-1] == pytest.approx(2 * np.pi - 2, abs=0.02)
    assert heading.max() < 2 * np.pi - 2 + 0.15
    assert np.linalg.norm(states[100:, :3], axis=1).max() < 0.03
