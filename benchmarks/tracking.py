"""Follow paths, take far steps and keep limits in rotorpy, against tuned baselines. docs/tracking.md has the figures.

python benchmarks/tracking.py FOLDER [PART ...] [--seeds N] [--pilots A,B]

The parts are eights, paths, floors, late, streams, steps and limits. Each flight is cached in FOLDER, so a second run
resumes where the first stopped. FOLDER/NAME.sca is an airframe's critic; without it, examples/NAME.yml is fitted.
"""

import argparse
import json
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import flight_simulation
import geometric
import numpy as np
import pandas as pd
from casadi_mpc import PathMpc
from error_bounds import compute_actuator_bound, compute_sensor_bound
from flight_simulation import (
    AIRFRAMES,
    PREVIEW_STEPS,
    RotorpyVehicle,
    make_figure_eight,
    make_smooth_path,
    make_zigzag,
    simulate_flight,
)
from scipy import stats

from sb3_sca import Controller
from sb3_sca.config.tracking import Tracking
from sb3_sca.control.action_selectors import make_action_selector
from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.control.pipeline import ControlPipeline
from sb3_sca.control.tracking.reference_tracker import ReferenceTracker
from sb3_sca.control.tracking.references import ReferenceManager
from sb3_sca.deploy.loading import resolve_critic
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.files import write_atomically

parser = argparse.ArgumentParser()
parser.add_argument("output_directory", type=Path)
parser.add_argument("parts", nargs="*")
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--pilots", default="ours,se3,indi,casadi,linear_drag")
arguments = parser.parse_args()
PATH_FAMILIES = {"smooth": make_smooth_path, "zigzag": make_zigzag}
TUNING_SEEDS = (100, 101, 105, 106)
LIMITS = {"tilt": 25, "speed": 2, "body_rate": 2}


def load_or_compute(key, compute):
    path = arguments.output_directory / f"{'-'.join(map(str, key))}.json"
    if not path.exists():
        write_atomically(path, json.dumps(compute()).encode())
    return json.loads(path.read_text())


@cache
def load_airframe_critic(name):
    path = arguments.output_directory / f"{name}.sca"
    return resolve_critic(path if path.exists() else flight_simulation.EXAMPLES / f"{name}.yml")


def make_sca_policy(name, path, family, get_reference=lambda path, k: path[k : k + PREVIEW_STEPS], **settings):
    controller = Controller.load(load_airframe_critic(name), **settings)
    return lambda measurement, k: controller.act(measurement, reference=get_reference(path, k))


def make_geometric_policy(name, path, family, indi):
    """Tuned for each airframe and family of paths, on other seeds. sb3-sca has one setting for them all."""
    tuning_paths = {seed: PATH_FAMILIES[family](seed) for seed in TUNING_SEEDS}
    gains = load_or_compute(("gains", name, family, indi), lambda: geometric.tune_gains(name, tuning_paths, indi)[0])
    return geometric.make_policy(name, path, geometric.Gains(*gains), indi)


def make_policy_without_critic(name, path, family, horizon=None, plan_every=None):
    critic = load_airframe_critic(name)
    model = critic.model
    guide = model.plant.guide(model.plant, model.nominal, Tracking(horizon=horizon), {})
    guide.plan_every = plan_every or guide.plan_every
    loop = AdaptiveLoop(model, make_action_selector(critic), 1, critic, trackers=[ReferenceTracker(model, guide)])
    loop.warm_up_kernels()

    def act(measurement, k):
        measured = model.from_observations(np.r_[measurement[:3] - path[k, :3], measurement[3:]][None])
        shift = (path[k] - path[k - 1])[None, :3]
        return loop.act(measured, shift=shift, references=path[None, k : k + PREVIEW_STEPS])[0]

    return act


def make_linear_drag_policy(name, path, family):
    """The same critic with only the linear drag at hover as aerodynamics, so that the model isn't the simulator's."""
    critic = load_airframe_critic(name)
    parameters = critic.model.task.parameters
    drag = parameters["rotor_drag"] * flight_simulation.get_hover_state(name)[18]
    task = critic.model.task.replace(
        parameters=parameters | dict.fromkeys(geometric.AerodynamicParameters._fields[1:], 0.0) | {"drag": drag}
    )
    controller = Controller(replace(critic, model=PlantModel(task)))
    return lambda measurement, k: controller.act(measurement, reference=path[k : k + PREVIEW_STEPS])


def make_casadi_policy(name, path, family):
    model = load_airframe_critic(name).model
    pipeline = ControlPipeline(model, 1, ReferenceManager(model, 1))
    mpc = PathMpc(model)

    def act(measurement, k):
        (pipeline.observe if k else pipeline.start)(model.from_observations(measurement[None]))
        pipeline.compute_control_state()
        (state,), (theta,), (bias,) = pipeline.compute_planning_state()
        action = mpc(state, model.space.decode(theta), bias, path[k : k + PREVIEW_STEPS])
        return pipeline.compensate_action(action[None], bypass_mask=np.ones((1, 1), dtype=bool))[0]

    return act


POLICY_FACTORIES = {
    "ours": make_sca_policy,
    "se3": partial(make_geometric_policy, indi=False),
    "indi": partial(make_geometric_policy, indi=True),
    "long": partial(make_policy_without_critic, horizon=85, plan_every=1),  # the compiled MPC, replanning at every step
    "casadi": make_casadi_policy,
    "no_critic": make_policy_without_critic,
    "linear_drag": make_linear_drag_policy,
}


def evaluate_tracking(name, policy, path, seed, vehicle_class=RotorpyVehicle):
    flight = simulate_flight(vehicle_class, name, policy, seed)
    metrics = *flight.compute_errors(path), 1e3 * flight.seconds[1:].mean(), 1e3 * np.quantile(flight.seconds[1:], 0.99)
    return dict(zip(("rmse [cm]", "heading [°]", "mean [ms]", "p99 [ms]"), metrics, strict=True))


def compare_policies(name, label, family, path, seed, policy_names):
    for policy_name in policy_names:

        def evaluate(policy_name=policy_name):
            return evaluate_tracking(name, POLICY_FACTORIES[policy_name](name, path, family), path, seed)

        metrics = load_or_compute((name, label, seed, policy_name), evaluate)
        yield {"airframe": name, "case": label, "pilot": policy_name} | metrics


def run_figure_eights(seed):
    policy_names = [name for name in arguments.pilots.split(",") if name in ("ours", "se3", "indi")]
    for period in (8, 5, 3.5):
        yield from compare_policies(
            "hummingbird", f"eight {period} s", "smooth", make_figure_eight(period), seed, policy_names
        )


def run_paths(seed):
    for name in AIRFRAMES:
        for family, make_path in PATH_FAMILIES.items():
            yield from compare_policies(name, family, family, make_path(seed), seed, arguments.pilots.split(","))


def run_streams(seed):
    path = make_figure_eight(5)
    noisy_path = path + np.random.default_rng(seed).normal(0, 0.005, path.shape)
    reference_formats = {
        "one row": lambda path, k: path[k],
        "one row at 50 Hz": lambda path, k: path[k // 2 * 2],
        "one row at 10 Hz": lambda path, k: path[k // 10 * 10],
        "one row, 5 mm of jitter": lambda path, k: noisy_path[k],
        "preview, 5 mm of jitter": lambda path, k: noisy_path[k : k + PREVIEW_STEPS],
    }
    for label, get_reference in reference_formats.items():
        evaluate = partial(
            evaluate_tracking, "hummingbird", make_sca_policy("hummingbird", path, "", get_reference), path, seed
        )
        yield {"airframe": "hummingbird", "case": label, "pilot": "ours"} | load_or_compute((label, seed), evaluate)


def evaluate_step_response(name, goal, seed, seconds, **settings):
    policy = make_sca_policy(name, goal, "", lambda goal, k: goal * (k >= 100), **settings)
    flight = simulate_flight(RotorpyVehicle, name, policy, seed, 100 + round(seconds / flight_simulation.DT))
    distance = np.linalg.norm(flight.states[100:, :3] - goal, axis=1)
    params = AIRFRAMES[name]
    thrust = params["k_eta"] * (params["rotor_speed_max"] * flight.states[:, 18:].min()) ** 2
    metrics = (
        *flight.compute_peaks(),
        thrust / (params["mass"] * 9.81 / 4),
        flight_simulation.DT * (distance > 0.05).sum(),
        100 * distance[-1],
    )
    return dict(zip(("tilt", "speed", "rate", "least thrust", "arrival [s]", "left [cm]"), metrics, strict=True))


def sample_direction(seed):
    """Seeds 0 and 1 give down and up, which are the hardest directions. Other seeds give random ones."""
    direction = np.array([0, 0, 1.0 - 2 * seed]) if seed < 2 else np.random.default_rng(seed).standard_normal(3)
    return direction / np.linalg.norm(direction)


def run_steps(seed):
    for name in AIRFRAMES:
        for length in (2, 100):
            evaluate = partial(evaluate_step_response, name, length * sample_direction(seed), seed, 4 + length / 4.5)
            metrics = load_or_compute((name, length, seed), evaluate)
            yield {"airframe": name, "case": f"{length} m", "pilot": "ours"} | metrics


def run_limits(seed):
    for name, params in AIRFRAMES.items():
        declared = LIMITS | {"min_thrust": 0.5 * params["mass"] * 9.81 / 4}
        evaluate = partial(evaluate_step_response, name, 8 * sample_direction(seed), seed, 9, limits=declared)
        metrics = load_or_compute((name, "limited", seed), evaluate)
        yield {"airframe": name, "case": "8 m, limited", "pilot": "ours"} | metrics


def run_delays(seed):
    """The controller isn't given the action delay."""
    for name in AIRFRAMES:
        for delay in (2, 4):
            path = make_smooth_path(seed)
            vehicle_class = partial(flight_simulation.DelayedVehicle, delay)
            evaluate = partial(evaluate_tracking, name, make_sca_policy(name, path, ""), path, seed, vehicle_class)
            metrics = load_or_compute((name, "late", delay, seed), evaluate)
            yield {"airframe": name, "case": f"{delay} late", "pilot": "ours"} | metrics


def run_bounds(seed):
    def compute_bound(name, path):
        flight = simulate_flight(flight_simulation.CompiledVehicle, name, make_sca_policy(name, path, ""), seed)
        return {"rmse [cm]": compute_actuator_bound(name, path, seed, flight)}

    yield {"airframe": "any", "case": "any", "pilot": "position estimate", "rmse [cm]": compute_sensor_bound()}
    for name in AIRFRAMES:
        metrics = load_or_compute((name, "zigzag", seed, "best"), partial(compute_bound, name, make_zigzag(seed)))
        yield {"airframe": name, "case": "zigzag", "pilot": "best flight"} | metrics


def compute_half_width(values):
    """Return the half-width of the mean's 95% confidence interval."""
    return stats.t.ppf(0.975, len(values) - 1) * values.sem()


def print_error_ratios(table):
    """Print the geometric mean of sb3-sca's error over each baseline's on the same flights, with its 95% interval."""
    log_errors = np.log(table.pivot(index=["airframe", "case", "seed"], columns="pilot", values="rmse [cm]"))
    for (name, case), flights in log_errors.groupby(["airframe", "case"]):
        for policy_name in flights.columns.drop("ours"):
            log_ratios = (flights["ours"] - flights[policy_name]).dropna()
            middle, low, high = np.exp(log_ratios.mean() + compute_half_width(log_ratios) * np.array([0, -1, 1]))
            print(f"{name}, {case}: ours / {policy_name} = {middle:.2f} ({low:.2f}-{high:.2f})")


PARTS = {
    "eights": run_figure_eights,
    "paths": run_paths,
    "floors": run_bounds,
    "late": run_delays,
    "streams": run_streams,
    "steps": run_steps,
    "limits": run_limits,
}
for part in arguments.parts or PARTS:
    table = pd.DataFrame([row | {"seed": seed} for seed in range(arguments.seeds) for row in PARTS[part](seed)])
    groups = table.drop(columns="seed").groupby(["airframe", "case", "pilot"], sort=False)
    print(groups.agg(["mean", compute_half_width, "min", "max"]).round(3).to_string(), end="\n\n", flush=True)
    if "ours" in set(table.pilot) and table.pilot.nunique() > 1:
        print_error_ratios(table)
