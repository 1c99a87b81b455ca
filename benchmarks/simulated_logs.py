"""Calibrate wrong data sheets from logs of two independent simulators: rotorpy and gym-electric-motor.

python benchmarks/simulated_logs.py DIRECTORY [SEEDS]   # caches the logs in DIRECTORY

Each seed draws the latency, the maneuver, the noise, and an error of 20–60% either way in each calibrated figure.
The quadrotors are calibrated with and without naming the damping, which rotorpy has and their data sheets leave out.
"""

import sys
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
from gym_electric_motor.physical_systems import ConstantSpeedLoad
from rotorpy.controllers.quadrotor_control import SE3Control
from rotorpy.vehicles import crazyflie_params, hummingbird_params
from rotorpy.vehicles.multirotor import Multirotor
from scipy.spatial.transform import Rotation

from sb3_sca.config.tasks import load_task
from sb3_sca.logs.calibration import calibrate
from sb3_sca.logs.recordings import DraftModel, load_log

EXAMPLES = Path(__file__).parents[1] / "examples"
STATE = [*"xyz", "vx", "vy", "vz", "qx", "qy", "qz", "qw", "wx", "wy", "wz"]
AIRFRAME = ["max_thrust", "inertia_x", "inertia_y", "inertia_z", "rotor_lag", "drag"]
PMSM = {"resistance": 18e-3, "l_d": 0.37e-3, "l_q": 1.2e-3, "flux": 0.066}


def simulate_flight(params, delay, rng):
    """Log 25 s of rotorpy's controller on a Lissajous path, with the built-in quadrotor's sensor noise."""
    vehicle = Multirotor(params)
    controller = SE3Control(params)
    controller.kp_att = 100  # the default attitude gains are unstable with a latency
    controller.kd_att = 20
    controller.kp_pos = np.array([4, 4, 8])
    controller.kd_pos = np.array([3, 3, 5])
    hover_speeds = np.full(4, np.sqrt(params["mass"] * 9.81 / 4 / params["k_eta"]))
    state = dict.fromkeys(("x", "v", "w", "wind"), np.zeros(3)) | {"q": np.eye(4)[3], "rotor_speeds": hover_speeds}
    pending_commands = [hover_speeds] * delay
    rates = rng.uniform(0.8, 2.0, 3)
    rows = []
    for t in np.arange(2500) / 100:
        measured = {key: state[key] + rng.normal(0, std, 3) for key, std in (("x", 0.002), ("v", 0.01), ("w", 0.02))}
        measured["q"] = (Rotation.from_quat(state["q"]) * Rotation.from_rotvec(rng.normal(0, 0.003, 3))).as_quat()
        sin = 0.5 * np.sin(rates * t)
        cos = 0.5 * np.cos(rates * t)
        path = {"x": 0.5 - cos, "x_dot": rates * sin, "x_ddot": rates**2 * cos, "yaw": 0.3 * np.sin(t), "yaw_dot": 0}
        command = controller.update(t, measured, path)["cmd_motor_speeds"].clip(0, params["rotor_speed_max"])
        rows.append(np.r_[t, measured["x"], measured["v"], measured["q"], measured["w"], command])
        pending_commands.append(command)
        state = vehicle.step(state, {"cmd_motor_speeds": pending_commands.pop(0)}, 0.01)
    return pd.DataFrame(rows, columns=["t", *STATE, "m0", "m1", "m2", "m3"])


def simulate_drive(delay, rng):
    """Log 0.25 s of gym-electric-motor's PMSM at a fixed speed, under a PI current loop with random references."""
    load = ConstantSpeedLoad(rng.uniform(80, 200))
    env = gymnasium.make("Cont-CC-PMSM-v0", visualization=(), load=load, disable_env_checker=True).unwrapped
    observation, _ = env.reset(seed=0)
    pending_actions = [np.zeros(2)] * delay
    integral = np.zeros(2)
    rows = []
    for k in range(2500):
        values = dict(zip(env.state_names, observation[0] * env.limits, strict=True))
        if k % 100 == 0:
            reference = rng.uniform((-120, -120), (0, 120))
        currents = np.array([values["i_sd"], values["i_sq"]]) + rng.normal(0, 0.5, 2)
        integral = np.clip(integral + 1e-4 * (reference - currents), -0.7, 0.7)
        action = (0.003, 0.008) * (reference - currents) + integral
        action /= max(np.linalg.norm(action), 1)
        rows.append([k * 1e-4, *currents, values["omega"], *action])
        pending_actions.append(action)
        u_d, u_q = pending_actions.pop(0)
        phases = values["epsilon"] - np.array([0, 2, 4]) * np.pi / 3
        observation = env.step(u_d * np.cos(phases) - u_q * np.sin(phases))[0]
    return pd.DataFrame(rows, columns=["time", "i_d", "i_q", "omega", "u_d", "u_q"])


def build_case(name, seed):
    """Return the true task, the names to calibrate, the true delay, and a function that simulates the log."""
    rng = np.random.default_rng(seed)
    if name == "pmsm":
        delay = (3 - seed) % 4
        return load_task({"plant": "pmsm", "parameters": PMSM}), list(PMSM), delay, partial(simulate_drive, delay, rng)
    delay = (2 - seed) % 3
    params = (crazyflie_params if name == "crazyflie" else hummingbird_params).quad_params
    layout = {
        "z_up": True,
        "position": STATE[:3],
        "velocity": STATE[3:6],
        "attitude": {"columns": STATE[6:10], "format": "xyzw"},
        "angular_velocity": STATE[10:],
        "actions": {"columns": ["m1", "m2", "m3", "m0"], "range": [0, params["rotor_speed_max"]]},
    }
    task = load_task(EXAMPLES / f"{name}.yml").replace(log=layout)
    return task, AIRFRAME, delay, partial(simulate_flight, params, delay, rng)


def run_case(name, seed, output_directory, extra_names):
    task, names, delay, simulate_log = build_case(name, seed)
    path = output_directory / f"{name}-{seed}.csv"
    if not path.exists():
        simulate_log().to_csv(path, index=False)
    rng = np.random.default_rng([seed, 1])
    true_values = task.parameters
    perturbed_values = {key: true_values[key] * (1 + rng.choice([-1, 1]) * rng.uniform(0.2, 0.6)) for key in names}
    model = DraftModel(task.replace(parameters=true_values | perturbed_values))
    start_time = time.process_time()
    result = calibrate(model, [load_log(model, path)], names + extra_names)
    errors = ", ".join(f"{key} {result.parameters[key].value / true_values[key] - 1:+.1%}" for key in names)
    print(
        f"{name} {seed}{' with damping' * bool(extra_names)}: delay {delay}, fitted {result.delay.value}; {errors}; "
        f"{time.process_time() - start_time:.1f} s of CPU",
        flush=True,
    )


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in ("crazyflie", "hummingbird", "pmsm"):
        for extra_names in [[]] if name == "pmsm" else [["rate_damping", "yaw_damping"], []]:
            for seed in range(int(sys.argv[2]) if len(sys.argv) > 2 else 3):
                run_case(name, seed, output_directory, extra_names)
