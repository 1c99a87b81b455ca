"""Control through sensors that are noisier than declared, glitchy, partial or late, and through small model errors.

python benchmarks/sensors.py [quadrotor] [bounds] [ramps] [servo] [drives] [latency]
"""

import sys
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from sb3_sca import Controller
from sb3_sca.config.schedules import PerEpisode
from sb3_sca.estimation.ekf.change_detection import inflate_covariance
from sb3_sca.evaluation.arms import EstimatingController, OracleController, StructuredCriticController
from sb3_sca.evaluation.baselines.tuning import make_classical_controller, tune_classical_gains
from sb3_sca.evaluation.scenarios import Scenario, make_scenarios, make_switch_scenario
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.offline.cache import build_model, cached_fit
from sb3_sca.wrappers import Layout

ROOT = Path(__file__).parents[1]
RUNS = 100
SEED = 2024
VECTOR_CHANNELS = np.r_[0:6, 15:18]  # the quadrotor's position, velocity and angular velocity
HOVERING = np.s_[450:600]
AFTER_JUMP = np.s_[300:600]
AWAY_FROM_JUMPS = np.r_[50:300, 350:900]
sys.path.insert(0, str(ROOT))


class CorruptedSensorController(StructuredCriticController):
    """Applies ``corrupt(step, measured, rng)`` to each measurement, in place."""

    def __init__(self, critic, corrupt, n, seed=SEED):
        super().__init__(critic, n)
        self._corrupt = corrupt
        self._rng = np.random.default_rng(seed)
        self._step = 0

    def act(self, time_step):
        measured = time_step.measured[:, :18].copy()
        self._corrupt(self._step, measured, self._rng)
        self._step += 1
        return super().act(time_step._replace(measured=measured))

    def compute_value(self, states):
        return np.zeros(len(states))


def keep_measurements(step, measured, rng):
    pass


def add_single_glitches(step, measured, rng):
    """In 1% of samples, one channel is off by 0.5 m, m/s or rad/s."""
    indices = np.flatnonzero(rng.random(len(measured)) < 0.01)
    measured[indices, rng.choice(VECTOR_CHANNELS, len(indices))] += rng.choice([-0.5, 0.5], len(indices))


def add_channel_glitches(step, measured, rng):
    """Each channel has independent glitches of random size."""
    shape = len(measured), len(VECTOR_CHANNELS)
    measured[:, VECTOR_CHANNELS] += (rng.random(shape) < 0.01) * rng.normal(0, 0.3, shape)


def drop_velocities(step, measured, rng):
    measured[:, 3:6] = measured[:, 15:] = np.nan


def subsample_position(step, measured, rng):
    measured[:, 3:6] = np.nan
    if step % 5 != 2:
        measured[:, :3] = np.nan


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2))


def format_coverage(trial, steps):
    fractions = (np.abs(trial.theta_hat - trial.theta) <= 2 * trial.theta_std)[steps].mean(axis=(0, 1))
    return ", ".join(f"{fraction:.1%}" for fraction in fractions)


def scale_sensor_noise(model, factor):
    return build_model(model.task.replace(sensor_noise=list(factor * np.array(model.plant.sensor_noise))))


def get_condition_ranges(model):
    return {
        condition.name: {"range": (condition.low, condition.high), "scale": condition.scale}
        for condition in model.space.conditions
    }


def build_airframe(model, **parameters):
    """Return a quadrotor with ``model``'s conditions, and with rotor lag, drag and wind."""
    conditions = get_condition_ranges(model)
    return build_model({"plant": "quadrotor-airframe", "conditions": conditions, "parameters": parameters})


def run_quadrotor():
    critic = cached_fit("quadrotor")
    model = critic.model
    cases = {
        "as declared": (model, keep_measurements),
        "half the noise": (scale_sensor_noise(model, 0.5), keep_measurements),
        "four times the noise": (scale_sensor_noise(model, 4), keep_measurements),
        "glitches of 0.5": (model, add_single_glitches),
        "glitches in each channel": (model, add_channel_glitches),
        "position and attitude only": (model, drop_velocities),
        "position at 20 Hz": (model, subsample_position),
        "undeclared wind": (build_airframe(model, rotor_lag=0.004, drag=0.2, wind_x=2.0), keep_measurements),
    }
    for name, (true_model, corrupt) in cases.items():
        trial = run_trial(
            true_model, partial(CorruptedSensorController, critic, corrupt), make_switch_scenario(model), RUNS, SEED
        )
        estimate, truth = (model.space.decode(theta[AFTER_JUMP])[..., 0] for theta in (trial.theta_hat, trial.theta))
        halved = np.abs(estimate - truth) < np.abs(estimate[0] - truth) / 2
        error = 100 * trial.error[:, ~trial.ended[-1]]
        print(
            f"{name}: hover {compute_rms(error[HOVERING]):.2f} cm, "
            f"through the jump {compute_rms(error[AFTER_JUMP]):.2f} cm, "
            f"median peak {np.median(error[AFTER_JUMP].max(axis=0)):.2f} cm, mass error halved in "
            f"{np.median(halved.argmax(axis=0)):.0f} steps, flagged {trial.fallback.mean():.1%}, "
            f"{trial.ended[-1].sum()} crashes, "
            f"±2σ {format_coverage(trial, AWAY_FROM_JUMPS)}",
            flush=True,
        )


class KnownJumpTimeController(CorruptedSensorController):
    """Resets the covariance at the true time of the jump, which bounds what any detector can achieve."""

    def act(self, time_step):
        if self._step == AFTER_JUMP.start + 1:
            ekf = self.loop.estimator.filter
            jacobian = np.zeros((ekf.model.n_tangent, ekf.covariance.shape[1]))
            for covariance, theta, conditions in zip(ekf.covariance, ekf.theta, ekf.conditions, strict=True):
                inflate_covariance(covariance, jacobian, theta, conditions, 0)
        return super().act(time_step)


def compute_min_peaks(model, before, after, noise=0.002, threshold=4.0):
    """Return the peak height error if a matched filter detects the jump at ``threshold`` σ, then brakes fully."""
    mass, _, gain = before.T
    new_mass, _, new_gain = after.T
    gravity = 9.81
    acceleration = gravity * (mass / new_mass * (3 + new_gain / gain) / 4 - 1)
    times = model.dt * np.arange(1, 301)[:, None]
    signal_to_noise = np.sqrt(np.cumsum((acceleration * times**2 / 2 / noise) ** 2, axis=0))
    detection_time = times[(signal_to_noise < threshold).sum(axis=0).clip(max=len(times) - 1), 0]
    lift = 2 * (1 + new_gain) * model.get_resolved_task().parameters["max_thrust"] / new_mass - gravity
    return np.abs(acceleration) * detection_time**2 / 2 + (acceleration * detection_time) ** 2 / (
        2 * np.where(acceleration < 0, lift, gravity)
    )


def run_bounds():
    """Lower bounds on the peak error when only position and attitude are measured."""
    critic = cached_fit("quadrotor")
    model = critic.model
    trial = run_trial(
        model,
        partial(KnownJumpTimeController, critic, drop_velocities),
        replace(make_switch_scenario(model), steps=400),
        RUNS,
        SEED,
    )
    min_peaks = compute_min_peaks(model, *model.space.decode(trial.theta[[0, -1]]))
    for name, peaks in (("known jump time", trial.error[AFTER_JUMP].max(axis=0)), ("full braking", min_peaks)):
        print(f"{name}: median peak {100 * np.median(peaks):.2f} cm, {np.mean(peaks < 0.015):.0%} under 1.5 cm")


def run_ramps():
    for name, factor in (("quadrotor", 1), ("quadrotor", 4), ("pmsm", 1), ("dc-motor", 1), ("vehicle", 1)):
        critic = cached_fit(name)
        true_model = scale_sensor_noise(critic.model, factor)
        scenario = make_scenarios(critic.model)["gradual"]
        trial = run_trial(true_model, partial(StructuredCriticController, critic), scenario, RUNS, SEED)
        print(f"{name}, {factor} times the noise: ±2σ {format_coverage(trial, np.s_[50:])}", flush=True)


class ActionRecorder(StructuredCriticController):
    def __init__(self, critic, actions, n):
        super().__init__(critic, n)
        self._recorded_actions = actions

    def act(self, time_step):
        self._recorded_actions.append(super().act(time_step))
        return self._recorded_actions[-1]


def run_servo():
    """Measure the last quarter of four moves, after a first move in which the filter adapts."""
    import examples.servo  # noqa: F401

    critic = cached_fit("servo")
    for friction in ({}, {"motor_friction": 0.04}, {"load_friction": 0.04}):
        actions = []
        true_model = build_model({"plant": "servo", "parameters": friction})
        trial = run_trial(
            true_model, partial(ActionRecorder, critic, actions), Scenario(PerEpisode(), 1250), RUNS // 2, SEED
        )
        error, action = (np.reshape(series, (5, 250, -1))[1:, -60:] for series in (1000 * trial.error, actions))
        worst = error.max(axis=1)
        ripple = action.std(axis=1)
        print(
            f"{friction}: largest error per move, median {np.median(worst):.1f} mrad, worst {worst.max():.1f}, "
            f"under 3 in {np.mean(worst < 3):.1%}; torque ripple median {np.median(ripple):.1%}, "
            f"worst {ripple.max():.1%}; flagged {trial.fallback.mean():.1%}",
            flush=True,
        )


def run_drives():
    critic = cached_fit("dc-motor")
    model = critic.model
    gains = tune_classical_gains(model)
    controllers = {
        "ours": partial(StructuredCriticController, critic),
        "cascade": lambda n: EstimatingController(model, make_classical_controller(model, gains), n),
    }
    for name, make_controller in controllers.items():
        trials = {
            label: run_trial(model, make_controller, scenario, RUNS, SEED)
            for label, scenario in make_scenarios(model).items()
        }
        counts = {label: int(trial.violation.sum()) for label, trial in trials.items()}
        print(f"dc-motor, {name}: steps over a limit {counts}, cost {sum(t.cost.sum() for t in trials.values()):.0f}")
    critic = cached_fit("pmsm")
    model = critic.model
    held_out = make_scenarios(model)["held_out"]
    controllers = {
        "ours": partial(StructuredCriticController, critic),
        "β = 1": partial(StructuredCriticController, critic, reconfigure=False),
    }
    oracle = run_trial(model, partial(OracleController, critic), held_out, RUNS, SEED)
    outside = (np.abs(oracle.theta[0]) > 1).any(axis=1)
    for name, make_controller in controllers.items():
        excess = (
            run_trial(model, make_controller, held_out, RUNS, SEED).cost[:, outside].sum()
            / oracle.cost[:, outside].sum()
            - 1
        )
        print(f"pmsm outside its range, {name}: {excess:.2%} above the oracle")


def _hover_in_rotorpy(controller, seed, delay, payload):
    """Return the position RMSE from 2 s to 6 s. The ``payload`` comes at 3 s, as a fraction of the mass."""
    from rotorpy.vehicles.crazyflie_params import quad_params as params
    from rotorpy.vehicles.multirotor import Multirotor

    layout = Layout(attitude_format="quaternion_xyzw", angular_velocity=10, z_up=True)
    rng = np.random.default_rng(seed)
    vehicle = Multirotor(params)
    errors = []
    hover = np.full(4, np.sqrt(params["mass"] * 9.81 / 4 / params["k_eta"]))
    state = dict.fromkeys(("v", "w", "wind"), np.zeros(3)) | {"q": np.eye(4)[3], "rotor_speeds": hover}
    state["x"] = rng.uniform(-0.1, 0.1, 3)
    pending = deque([hover] * delay)
    controller.reset()
    for step in range(600):
        if step == 300:
            vehicle.mass *= 1 + payload
            vehicle.weight = vehicle.weight * (1 + payload)
        x, v, w = (state[key] + rng.normal(0, std, 3) for key, std in (("x", 0.002), ("v", 0.01), ("w", 0.02)))
        q = (Rotation.from_quat(state["q"]) * Rotation.from_rotvec(rng.normal(0, 0.003, 3))).as_quat()
        action = controller.act(layout.standardize(np.r_[x, v, q, w][None])[0])
        pending.append(np.roll(action + 1, 1) / 2 * params["rotor_speed_max"])
        state = vehicle.step(state, {"cmd_motor_speeds": pending.popleft()}, 0.01)
        errors.append(np.linalg.norm(state["x"]))
    return compute_rms(np.array(errors[200:]))


def run_latency():
    """rotorpy's Crazyflie, whose commands arrive late. The critic doesn't depend on the delay."""
    fitted = cached_fit(ROOT / "examples/crazyflie.yml")
    for delay, payload in ((4, 0.0), (4, 0.2), (12, 0.0)):
        controller = Controller(replace(fitted, model=build_model(fitted.model.task.replace(action_delay=delay))))
        errors = 100 * np.array([_hover_in_rotorpy(controller, seed, delay, payload) for seed in range(3)])
        print(f"Crazyflie, {10 * delay} ms late, payload {payload:.0%}: RMSE {errors.round(2)} cm", flush=True)


BENCHMARKS = {
    "quadrotor": run_quadrotor,
    "bounds": run_bounds,
    "ramps": run_ramps,
    "servo": run_servo,
    "drives": run_drives,
    "latency": run_latency,
}

if __name__ == "__main__":
    for benchmark in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[benchmark]()
