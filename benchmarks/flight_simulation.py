"""Reference paths, and rotorpy's Crazyflie and Hummingbird with a payload, wind and sensor noise.

All vectors are in sb3-sca's frames, with z down. A policy maps a measurement and the step index to an action.
``CompiledVehicle`` has rotorpy's equations in compiled form, for tuning. Reported figures use ``RotorpyVehicle``.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path
from time import thread_time
from typing import NamedTuple

import numpy as np
from rotorpy.vehicles import crazyflie_params, hummingbird_params
from rotorpy.vehicles.multirotor import Multirotor
from scipy.spatial.transform import Rotation

from sb3_sca.config.plant import Parameter
from sb3_sca.config.registry import add_plant
from sb3_sca.config.tasks import Task
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.plants.quadrotor import airframe, rigid_body
from sb3_sca.plants.quadrotor.rigid_body import add_vectors, cross, get_vector3, to_body_frame

EXAMPLES = Path(__file__).parents[1] / "examples"
AIRFRAMES = {"hummingbird": hummingbird_params.quad_params, "crazyflie": crazyflie_params.quad_params}
DT = 0.01
STEPS = 1100
SETTLING_STEPS = 300
PREVIEW_STEPS = 100
PAYLOAD_MASS_RATIO = 1.2
WIND_SPEED = 3.0  # [m/s]
CLOCKWISE_FROM_FRONT_RIGHT = [1, 2, 3, 0]  # rotorpy's indices
Z_UP_TO_Z_DOWN = np.array([1.0, -1.0, -1.0])
TIMES = DT * np.cumsum(np.minimum(np.arange(STEPS + PREVIEW_STEPS) / 150, 1))  # ramps up the speed over the first 1.5 s


def make_figure_eight(period):
    """Return rows of (x, y, z, heading), with amplitudes of 1 m in x, 0.5 m in y and 45° in heading."""
    phase = 2 * np.pi * TIMES / period
    return np.column_stack([np.sin(phase), np.sin(2 * phase) / 2, 0 * phase, np.pi / 4 * np.sin(phase)])


def make_smooth_path(seed):
    """Four sines on each axis, of periods from 2 to 10 s, scaled to a peak acceleration of 5 m/s²."""
    rng = np.random.default_rng([seed, 1])
    rates = 2 * np.pi / rng.uniform(2, 10, (2, 4, 4))[0]
    phases = rng.uniform(0, 2 * np.pi, (4, 4))
    path = (np.sin(TIMES[:, None, None] * rates + phases) / rates).sum(axis=2) * (1, 1, 0.4, 0.3)
    path[:, :3] *= 5 / np.linalg.norm(np.diff(path[:, :3], 2, axis=0) / DT**2, axis=1).max()
    return path - path[0]


def make_zigzag(seed):
    """Straight legs of 0.5 to 1.5 s between points in a level square of 2 m, at up to 2 m/s."""
    rng = np.random.default_rng([seed, 2])
    corners = np.vstack([np.zeros(2), rng.uniform(-1, 1, (30, 2))])
    leg_seconds = np.maximum(rng.uniform(0.5, 1.5, 30), np.linalg.norm(np.diff(corners, axis=0), axis=1) / 2)
    x, y = (np.interp(TIMES, np.r_[0, leg_seconds.cumsum()], coordinates) for coordinates in corners.T)
    return np.column_stack([x, y, 0 * TIMES, 0 * TIMES])


def sample_wind(seed):
    bearing = np.random.default_rng([seed, 3]).uniform(0, 2 * np.pi)
    return WIND_SPEED * np.array([np.cos(bearing), np.sin(bearing), 0.0])


def sample_noise(seed, steps):
    return np.random.default_rng([seed, 4]).standard_normal((steps, 16)) * np.r_[rigid_body.SENSOR_NOISE, np.zeros(4)]


def get_hover_state(name):
    params = AIRFRAMES[name]
    rotor_speed = np.sqrt(params["mass"] * 9.81 / 4 / params["k_eta"]) / params["rotor_speed_max"]
    return np.r_[np.zeros(6), np.eye(3).ravel(), np.zeros(3), [rotor_speed] * 4]


def _compute_rotor_wrench(x, i, front, right, spin, air_velocity, p):
    """One rotor's force and moment in the body frame."""
    speed = x[18 + i] * p.rotor_speed_max
    arm = (front * p.arm / 2**0.5, right * p.arm / 2**0.5, 0.0)
    rotor_air_velocity = add_vectors(air_velocity, cross(get_vector3(x, 15), arm), 1.0)
    thrust = p.k_eta * speed**2 + p.k_h * (rotor_air_velocity[0] ** 2 + rotor_air_velocity[1] ** 2)
    force = (
        -speed * p.k_d * rotor_air_velocity[0],
        -speed * p.k_d * rotor_air_velocity[1],
        -speed * p.k_z * rotor_air_velocity[2] - thrust,
    )
    return force + add_vectors(cross(arm, force), (0.0, 0.0, spin * p.k_m * speed**2), 1.0)


def _derivative(x, u, p):
    air_velocity = to_body_frame(x, add_vectors(get_vector3(x, 3), (p.wind_x, p.wind_y, 0.0), -1.0))
    speed = np.sqrt(air_velocity[0] ** 2 + air_velocity[1] ** 2 + air_velocity[2] ** 2)
    force = (-speed * p.c_Dx * air_velocity[0], -speed * p.c_Dy * air_velocity[1], -speed * p.c_Dz * air_velocity[2])
    moment = (0.0, 0.0, 0.0)
    for i, (front, right, spin) in enumerate(((1, 1, 1), (-1, 1, -1), (-1, -1, 1), (1, -1, -1))):
        wrench = _compute_rotor_wrench(x, i, front, right, spin, air_velocity, p)
        force = add_vectors(force, get_vector3(wrench, 0), 1.0)
        moment = add_vectors(moment, get_vector3(wrench, 3), 1.0)
    world_force = add_vectors((0.0, 0.0, 0.0), (x[6], x[9], x[12]), force[0])
    world_force = add_vectors(add_vectors(world_force, (x[7], x[10], x[13]), force[1]), (x[8], x[11], x[14]), force[2])
    speed_errors = (u[0] + 1) / 2 - x[18], (u[1] + 1) / 2 - x[19], (u[2] + 1) / 2 - x[20]
    rotor_rates = add_vectors((0.0, 0.0, 0.0), speed_errors, 1 / p.tau_m) + (((u[3] + 1) / 2 - x[21]) / p.tau_m,)
    return rigid_body.compute_derivative(x, 0.0, moment, world_force, p) + rotor_rates


_AERODYNAMIC_PARAMETERS = ("k_eta", "k_m", "k_d", "k_z", "k_h", "c_Dx", "c_Dy", "c_Dz", "tau_m", "rotor_speed_max")
_PARAMETERS = {**airframe.PLANT.parameters, **dict.fromkeys(_AERODYNAMIC_PARAMETERS, Parameter(1.0))}
add_plant(replace(airframe.PLANT, name="rotorpy-copy", parameters=_PARAMETERS, derivative=_derivative, substeps=3))


@cache
def get_compiled_model(name):
    params = AIRFRAMES[name]
    values = {key: params[key] for key in _AERODYNAMIC_PARAMETERS} | {
        f"inertia_{axis}": params[f"I{axis}{axis}"] for axis in "xyz"
    }
    values |= {
        "mass": PAYLOAD_MASS_RATIO * params["mass"],
        "arm": np.linalg.norm(params["rotor_pos"]["r1"]),
        "max_thrust": 100,
    }
    winds = {"wind_x": (-1, 1), "wind_y": (-1, 1)}  # so that θ is the wind
    return PlantModel(Task.parse({"plant": "rotorpy-copy", "parameters": values, "conditions": winds}), refine=False)


class CompiledVehicle:
    def __init__(self, name, wind):
        self._model = get_compiled_model(name)
        self._wind = wind[None, :2].copy()
        self.state = get_hover_state(name)

    def step(self, action):
        self.state = self._model.predict(self.state[None], np.clip(action, -1.0, 1.0)[None], self._wind)[0]


class RotorpyVehicle:
    def __init__(self, name, wind):
        params = AIRFRAMES[name]
        self._vehicle = Multirotor(params | {"mass": PAYLOAD_MASS_RATIO * params["mass"]})
        self._max_speed = params["rotor_speed_max"]
        self.state = get_hover_state(name)
        self._rotorpy_state = dict.fromkeys("xvw", np.zeros(3)) | {
            "q": np.array([0, 0, 0, 1.0]),
            "wind": Z_UP_TO_Z_DOWN * wind,
        }
        self._rotorpy_state["rotor_speeds"] = self.state[18:] * self._max_speed

    def step(self, action):
        speeds = np.empty(4)
        speeds[CLOCKWISE_FROM_FRONT_RIGHT] = (np.clip(action, -1, 1) + 1) / 2 * self._max_speed
        state = self._rotorpy_state = self._vehicle.step(self._rotorpy_state, {"cmd_motor_speeds": speeds}, DT)
        attitude = Rotation.from_quat(state["q"]).as_matrix() * np.outer(Z_UP_TO_Z_DOWN, Z_UP_TO_Z_DOWN)
        rotor_speeds = state["rotor_speeds"][CLOCKWISE_FROM_FRONT_RIGHT] / self._max_speed
        self.state = np.r_[
            Z_UP_TO_Z_DOWN * state["x"],
            Z_UP_TO_Z_DOWN * state["v"],
            attitude.ravel(),
            Z_UP_TO_Z_DOWN * state["w"],
            rotor_speeds,
        ]


class DelayedVehicle(RotorpyVehicle):
    """Applies each action ``steps`` steps after it was commanded."""

    def __init__(self, steps, name, wind):
        super().__init__(name, wind)
        self._pending_actions = [2 * self.state[18:] - 1] * steps

    def step(self, action):
        self._pending_actions.append(action)
        super().step(self._pending_actions.pop(0))


class Flight(NamedTuple):
    states: np.ndarray  # (steps, 22), before each action
    actions: np.ndarray
    seconds: np.ndarray  # CPU time per action

    def compute_errors(self, path):
        """The position's RMSE [cm] and the heading's largest error [°], after settling."""
        states = self.states[SETTLING_STEPS:]
        path = path[SETTLING_STEPS : len(self.states)]
        heading_error = (np.arctan2(states[:, 9], states[:, 6]) - path[:, 3] + np.pi) % (2 * np.pi) - np.pi
        return 100 * np.sqrt(((states[:, :3] - path[:, :3]) ** 2).sum(axis=1).mean()), np.degrees(
            np.abs(heading_error).max()
        )

    def compute_peaks(self):
        """The maximum tilt [°], speed [m/s] and body rate [rad/s]."""
        tilt = np.degrees(np.arccos(self.states[:, 14].min().clip(-1, 1)))
        speed = np.linalg.norm(self.states[:, 3:6], axis=1).max()
        body_rate = np.linalg.norm(self.states[:, 15:18], axis=1).max()
        return tilt, speed, body_rate


def simulate_flight(vehicle_class, name, policy, seed, steps=STEPS):
    vehicle = vehicle_class(name, sample_wind(seed))
    retract = get_compiled_model(name).retract
    states = []
    actions = []
    seconds = []
    for k, noise in enumerate(sample_noise(seed, steps)):
        states.append(vehicle.state)
        measurement = retract(vehicle.state[None], noise[None])[0, :18]
        start_time = thread_time()
        actions.append(policy(measurement, k))
        seconds.append(thread_time() - start_time)
        vehicle.step(actions[-1])
    return Flight(np.array(states), np.array(actions), np.array(seconds))
