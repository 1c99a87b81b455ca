"""Hover rotorpy's Crazyflie and Hummingbird, in rotorpy, through a payload change, a rotor loss and wind.

sb3-sca is fitted from examples/*.yml. The SE(3) controller gets the same airframe data. RAPTOR gets none.
"""

import sys
from pathlib import Path

import numpy as np
from foundation_policy import Raptor
from rotorpy.controllers.quadrotor_control import SE3Control
from rotorpy.vehicles import crazyflie_params, hummingbird_params
from rotorpy.vehicles.multirotor import Multirotor
from scipy.spatial.transform import Rotation

from sb3_sca import Controller
from sb3_sca.wrappers import Layout

DT = 0.01
STEPS = 900
SETTLING_STEPS = 200
FLIGHT_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 8
CLOCKWISE_FROM_FRONT_RIGHT = [1, 2, 3, 0]  # rotorpy's indices
LAYOUT = Layout(attitude_format="quaternion_xyzw", angular_velocity=10, z_up=True)


def to_speeds(action, params):
    speeds = np.empty(4)
    speeds[CLOCKWISE_FROM_FRONT_RIGHT] = (np.clip(action, -1, 1) + 1) / 2 * params["rotor_speed_max"]
    return speeds


def make_sca_policy(name, params):
    controller = Controller.load(Path(__file__).parents[1] / "examples" / f"{name}.yml")
    return lambda state: to_speeds(
        controller.act(LAYOUT.standardize(np.r_[state["x"], state["v"], state["q"], state["w"]][None])[0]), params
    )


def make_se3_policy(name, params):
    controller = SE3Control(params)
    hover = dict.fromkeys(("x", "x_dot", "x_ddot"), np.zeros(3)) | {"yaw": 0, "yaw_dot": 0}
    return lambda state: controller.update(0, state, hover)["cmd_motor_speeds"]


def make_raptor_policy(name, params):
    policy = Raptor()
    last_action = np.zeros(4)
    policy.reset()

    def act(state):
        last_action[:] = policy.evaluate_step(
            np.r_[state["x"], Rotation.from_quat(state["q"]).as_matrix().ravel(), state["v"], state["w"], last_action][
                None
            ]
        )[0]
        return to_speeds(last_action, params)

    return act


def add_sensor_noise(state, rng):
    noisy = {key: state[key] + rng.normal(0, std, 3) for key, std in (("x", 0.002), ("v", 0.01), ("w", 0.02))}
    return noisy | {"q": (Rotation.from_quat(state["q"]) * Rotation.from_rotvec(rng.normal(0, 0.003, 3))).as_quat()}


def simulate_flight(params, act, seed, disturbed):
    """Return the position RMSE after the first 2 s, or NaN for a crash."""
    rng = np.random.default_rng(seed)
    vehicle = Multirotor(params)
    gains = np.ones(4)
    payload, loss = rng.uniform((0.1, 0.1), (0.25, 0.25))
    rotor = rng.integers(4)
    wind = rng.uniform(2, 4)
    bearing = rng.uniform(0, 7)
    hover = np.sqrt(params["mass"] * 9.81 / 4 / params["k_eta"])
    state = dict.fromkeys(("v", "w", "wind"), np.zeros(3)) | {
        "q": np.array([0, 0, 0, 1.0]),
        "rotor_speeds": np.full(4, hover),
    }
    state["x"] = rng.uniform(-0.1, 0.1, 3)
    errors = []
    for k in range(STEPS):
        if disturbed and k == 250:
            vehicle.mass *= 1 + payload
            vehicle.weight = vehicle.weight * (1 + payload)
        if disturbed and k == 450:
            gains[rotor] = np.sqrt(1 - loss)  # on the speed, since rotorpy has one thrust coefficient for all rotors
        if disturbed and k == 650:
            state["wind"] = wind * np.array([np.cos(bearing), np.sin(bearing), 0])
        speeds = np.clip(act(add_sensor_noise(state, rng)), 0, params["rotor_speed_max"])
        state = vehicle.step(state, {"cmd_motor_speeds": gains * speeds}, DT)
        errors.append(np.linalg.norm(state["x"]))
        if errors[-1] > 3:
            return np.nan
    return np.sqrt(np.mean(np.square(errors[SETTLING_STEPS:])))


for name, params in (("crazyflie", crazyflie_params.quad_params), ("hummingbird", hummingbird_params.quad_params)):
    for label, make_policy in (("ours", make_sca_policy), ("se3", make_se3_policy), ("raptor", make_raptor_policy)):
        nominal = 100 * simulate_flight(params, make_policy(name, params), 100, disturbed=False)
        errors = [
            simulate_flight(params, make_policy(name, params), seed, disturbed=True) for seed in range(FLIGHT_COUNT)
        ]
        rmse = 100 * np.array(errors)
        print(
            f"{name:12}{label:7} nominal {nominal:5.1f} cm   disturbed {np.nanmean(rmse):5.1f} cm "
            f"(range {np.nanmin(rmse):.1f} to {np.nanmax(rmse):.1f})   "
            f"crashes {np.isnan(rmse).sum()} of {FLIGHT_COUNT}",
            flush=True,
        )
