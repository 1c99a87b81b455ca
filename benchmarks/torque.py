"""Torque steps and speed ramps in gym-electric-motor's PMSM, while its flux falls and its resistance rises.

python benchmarks/torque.py [CRITIC] [RUNS]   # currents are measured with 0.5 A of noise

The error is the simulator's torque minus the reference, from 5 ms after each step, as a fraction of rated torque.
"""

import sys

import gymnasium
import numpy as np
from gym_electric_motor.physical_systems import ExternalSpeedLoad

from sb3_sca import Controller
from sb3_sca.wrappers import VaryCondition

STEPS = 4000
DWELL_STEPS = 200
SETTLING_STEPS = 50
DT = 1e-4
DRIFT = {"kind": "gradual", "duration": STEPS, "before": {}, "after": {"r_s": 0.034, "psi_p": 0.052}}


def evaluate_run(seed):
    rng = np.random.default_rng(seed)
    speeds = np.r_[0, rng.permutation([-290, -100, 150, 290])]
    load = ExternalSpeedLoad(lambda t: np.interp(t, np.linspace(0, STEPS * DT, len(speeds)), speeds))
    motor_env = gymnasium.make("Cont-CC-PMSM-v0", visualization=(), load=load, disable_env_checker=True)
    env = VaryCondition(motor_env, {"r_s": [0.012, 0.036], "psi_p": [0.049, 0.073]}, DRIFT)
    names = env.unwrapped.state_names
    limits = env.unwrapped.limits
    rated_torque = env.unwrapped.physical_system.nominal_state[names.index("torque")]
    controller = Controller.load(sys.argv[1] if len(sys.argv) > 1 else "pmsm")
    observation = env.reset(seed=seed)[0]
    errors = []
    unreachable_count = 0
    for k, reference_torque in enumerate(
        rng.uniform(-0.7, 0.7, STEPS // DWELL_STEPS).repeat(DWELL_STEPS) * rated_torque
    ):
        state = dict(zip(names, observation[: len(names)] * limits, strict=True))
        if k % DWELL_STEPS >= SETTLING_STEPS and controller.unreachable:
            unreachable_count += 1
        elif k % DWELL_STEPS >= SETTLING_STEPS:
            errors.append(100 * (state["torque"] - reference_torque) / rated_torque)
        measurement = np.array([state["i_sd"], state["i_sq"], state["omega"]]) + rng.normal(0, (0.5, 0.5, 0))
        u_d, u_q = controller.act(measurement, reference=reference_torque)
        phases = state["epsilon"] - np.array([0, 2, 4]) * np.pi / 3
        observation, _, over_current, _, _ = env.step(u_d * np.cos(phases) - u_q * np.sin(phases))
        assert not over_current
    rms = np.sqrt(np.mean(np.square(errors)))
    worst = np.abs(errors).max()
    print(
        f"seed {seed}: RMS {rms:.2f}%, 99th percentile {np.quantile(np.abs(errors), 0.99):.2f}%, worst {worst:.2f}% of "
        f"{rated_torque:.0f} N·m; {unreachable_count} steps reported as unreachable",
        flush=True,
    )


for seed in range(int(sys.argv[2]) if len(sys.argv) > 2 else 5):
    evaluate_run(seed)
