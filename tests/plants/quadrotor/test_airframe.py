from pathlib import Path

import gymnasium
import numpy as np
import pytest
from rotorpy.vehicles import crazyflie_params, hummingbird_params
from rotorpy.vehicles.multirotor import Multirotor

from sb3_sca.offline.cache import build_model
from sb3_sca.plants.quadrotor.layouts import parse_layout
from sb3_sca.plants.quadrotor.symmetry import rotate_yaw
from sb3_sca.wrappers import CanonicalObservation, IdentifyCondition

ROTOR_ORDER = [1, 2, 3, 0]  # rotorpy's rotors, clockwise from the front right
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    ("name", "sheet", "hover_speed", "atol"),
    [("crazyflie", crazyflie_params, 1790.0, 2e-3), ("hummingbird", hummingbird_params, 470.0, 1e-2)],
)
def test_airframe_from_its_data_sheet_matches_rotorpy_in_wind(name, sheet, hover_speed, atol, rng):
    model = build_model(EXAMPLES / f"{name}.yml")
    max_speed = sheet.quad_params["rotor_speed_max"]
    vehicle = Multirotor(sheet.quad_params)
    theta = model.space.normalize_conditions({"wind_x": 3.0, "wind_y": 2.0}, 1)
    state = dict.fromkeys(("x", "v", "w"), np.zeros(3)) | {
        "wind": np.array([3.0, -2.0, 0.0]),
        "q": np.array([0, 0, 0, 1.0]),
        "rotor_speeds": np.full(4, hover_speed),
    }

    def convert_state():
        body = parse_layout("rotorpy").standardize(np.concatenate([state[key] for key in "xvqw"])[None])
        return np.append(body, state["rotor_speeds"][ROTOR_ORDER] / max_speed)[None]

    predicted = convert_state()
    for speeds in hover_speed * rng.uniform(0.84, 1.17, (40, 4)):
        state = vehicle.step(state, {"cmd_motor_speeds": speeds}, 0.01)
        predicted = model.predict(predicted, speeds[None, ROTOR_ORDER].copy() * 2 / max_speed - 1, theta)
    np.testing.assert_allclose(predicted, convert_state(), atol=atol)
    theta = model.space.encode(eta := model.space.sample(rng, 20))
    assert np.abs(model.derivative(*model.equilibrium(model.sample_starts(rng, eta), theta), theta)).max() < 3e-3


def test_wind_rotates_with_the_state(rng):
    model = build_model("quadrotor-airframe")
    theta = model.space.encode(eta := model.space.sample(rng, 1))
    state = model.sample_starts(rng, eta)
    action = rng.uniform(-1, 1, (1, 4))
    rotated_state = rotate_yaw(state[0], np.pi / 2)[None]
    rotated_theta = theta.copy()
    rotated_theta[0, -2:] = -theta[0, -1], theta[0, -2]
    np.testing.assert_allclose(
        model.predict(rotated_state, action, rotated_theta)[0],
        rotate_yaw(model.predict(state, action, theta)[0], np.pi / 2),
        atol=1e-12,
    )
    np.testing.assert_allclose(model.features(rotated_state, rotated_theta), model.features(state, theta), atol=1e-6)
    wrapper = CanonicalObservation(IdentifyCondition(gymnasium.make("sca/QuadrotorAirframe-v0")))
    np.testing.assert_allclose(
        wrapper.observation(np.append(rotated_state, rotated_theta)),
        wrapper.observation(np.append(state, theta)),
        atol=1e-6,
    )


def test_hidden_rotor_speeds_are_estimated(rng):
    env = IdentifyCondition(gymnasium.make("sca/QuadrotorAirframe-v0"))
    assert env.unwrapped.observation_space.shape == (18,)
    env.reset(seed=0)
    for action in rng.uniform(-0.2, 0.2, (15, 4)):
        observation = env.step(action)[0]
    np.testing.assert_allclose(observation[18:22], env.unwrapped.simulator.states[0, 18:], atol=0.005)


OPTIONAL_EFFECTS = {
    "frame_angle": 30,
    "flapping": 0.05,
    "rate_damping": 0.03,
    "yaw_damping": 0.02,
    "voltage_sensitivity": 1.5,
}


def test_voltage_flapping_and_damping_match_their_formulas():
    model = build_model({"plant": "quadrotor-airframe", "parameters": OPTIONAL_EFFECTS | {"voltage": 0.9 * 14.8}})
    state = np.r_[0, 0, 0, 2, 0, 0, np.eye(3).ravel(), 0, 0, 1, [0.5] * 4]  # level, flying forward and yawing
    derivative = model.derivative(state[None], np.zeros((1, 4)), model.space.nominal_theta[None])[0]
    np.testing.assert_allclose(derivative[5], 9.81 * (1 - 0.85 * 1.1))
    np.testing.assert_allclose(derivative[15:18], [0, 0.05 * 2 / 0.02, -0.02 / 0.04], atol=1e-12)  # the nose rises
    state[3] = 0
    state[15:18] = 1, 0, 0
    derivative = model.derivative(state[None], np.zeros((1, 4)), model.space.nominal_theta[None])[0]
    np.testing.assert_allclose(derivative[15], -0.03 / 0.02)


def test_equilibrium_balances_the_wind_moment(rng):
    model = build_model(
        {"plant": "quadrotor-airframe", "parameters": OPTIONAL_EFFECTS | {"voltage": 14, "thrust_curve": 0.6}}
    )
    theta = model.space.encode(eta := model.space.sample(rng, 20))
    states, actions = model.equilibrium(model.sample_starts(rng, eta), theta)
    np.testing.assert_allclose(model.predict(states, actions, theta), states, atol=1e-9)
    np.testing.assert_allclose(model.cost(states, actions, theta), 0, atol=1e-12)
