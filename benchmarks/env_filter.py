"""The accuracy of a wrapped env's filter under noise, glitches, delay and undeclared physics.

python benchmarks/env_filter.py AGENTS OUT [ENV...]

AGENTS is a clone of DLR-RM/rl-trained-agents (MIT, Antonin Raffin). Its TQC agents drive the walkers, and the filter
replays their episodes with the sensor errors added. Episodes are cached in OUT, so two versions of the package can be
compared on the same ones. The ENV `Pendulum` runs the stored critic in closed loop instead.
"""

import pickle
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
from scipy import stats

from sb3_sca import load_critic
from sb3_sca.estimation.estimator import ParameterEstimator
from sb3_sca.estimation.validity_monitor import REJECTED
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.agents.loading import build_agent, compute_agent_actions
from sb3_sca.offline.agents.zoo_run import find_run
from sb3_sca.offline.cache import build_model
from sb3_sca.offline.episodes import Evaluator

SEEDS = range(100, 104)
STEP_COUNT = 130
BURN_IN_STEPS = 30  # after the start, or after the jump; the error is scored from then on
JUMP_STEP = 50
GLITCH_STD = 3.0  # relative to each channel's standard deviation, like the noise
ACTUATORS = {
    "HalfCheetah": ("bthigh", "bshin", "bfoot", "fthigh", "fshin", "ffoot"),
    "Walker2d": range(6),
    "Hopper": range(3),
}


class Plant(NamedTuple):
    delay: int = 0
    has_undeclared_physics: bool = False
    has_jump: bool = False


class Scenario(NamedTuple):
    plant: Plant = Plant()
    noise: float = 0.0
    glitch_probability: float = 0.0  # of each sample


SCENARIOS = {
    "Clean": Scenario(),
    "Clean, with a jump": Scenario(Plant(has_jump=True)),
    "2% noise": Scenario(noise=0.02),
    "2% noise and undeclared physics": Scenario(Plant(has_undeclared_physics=True), noise=0.02),
    "5% noise": Scenario(noise=0.05),
    "1% glitches": Scenario(glitch_probability=0.01),
    "One step of delay": Scenario(Plant(delay=1)),
}


def build_walker_model(name):
    scales = ("mass_scale", *(f"{actuator}.gear_scale" for actuator in ACTUATORS[name]))
    ranges = dict.fromkeys(scales, (0.625, 1.6)) | dict.fromkeys(("friction_scale", "damping_scale"), (0.5, 2))
    conditions = {condition: {"range": bounds, "scale": "log"} for condition, bounds in ranges.items()}
    return build_model({"env": f"{name}-v5", "conditions": conditions})


def add_undeclared_physics(env):
    """Add 25% armature, and make the torso 15% heavier with its centre 2 cm forward."""
    env.reset(seed=0, options={"eta": {}})
    mujoco_model = env.unwrapped.model
    mujoco_model.dof_armature[:] *= 1.25
    mujoco_model.body_mass[1] *= 1.15
    mujoco_model.body_inertia[1] *= 1.15
    mujoco_model.body_ipos[1, 0] += 0.02


def record_episode(model, agent, plant, seed):
    """Return the observations, the commanded actions and the true θ."""
    env = make_env(model.task)
    if plant.has_undeclared_physics:
        add_undeclared_physics(env)
    theta = np.random.default_rng(seed).uniform(-1, 1, (2, len(model.space)))
    etas = [dict(zip(model.space.names, eta, strict=True)) for eta in model.space.decode(theta).tolist()]
    observations = [env.reset(seed=seed, options={"eta": etas[0]})[0]]
    actions = [np.zeros(model.n_action)] * plant.delay
    phases = plant.has_jump * (np.arange(STEP_COUNT) >= JUMP_STEP).astype(int)
    for step, phase in enumerate(phases):
        env.set_condition(etas[phase])
        actions.append(compute_agent_actions(agent, observations[-1][None])[0])
        observation, _, terminated, _, _ = env.step(model.unscale_action(actions[step]))
        observations.append(observation)
        if terminated:
            break
    return np.array(observations), np.array(actions[plant.delay :]), theta[phases[: len(observations) - 1]]


def load_or_record_episodes(name, agents_directory, output_directory):
    """Return the model, and the episodes of each plant."""
    path = output_directory / f"{name}.pkl"
    if not path.exists():
        model = build_walker_model(name)
        agent = build_agent(find_run(agents_directory / f"tqc/{name}-v3_1"), model, partial(make_env, model.task))
        plants = {scenario.plant for scenario in SCENARIOS.values()}
        episodes = {tuple(plant): [record_episode(model, agent, plant, seed) for seed in SEEDS] for plant in plants}
        path.write_bytes(pickle.dumps((model, episodes)))
    return pickle.loads(path.read_bytes())


def replay_episode(model, measurements, actions, true_theta):
    """Return each step's mean error as a fraction of the range, its ±2σ coverage, and whether it is rejected."""
    estimator = ParameterEstimator(model, 1)
    estimator.start(measurements[:1])
    rows = []
    for measured, action, theta in zip(measurements[1:], actions, true_theta, strict=True):
        estimator.update(measured[None], action[None])
        errors = np.abs(estimator.filter.theta - theta)
        is_rejected = estimator.monitor.combined_reasons & REJECTED > 0
        rows.append((errors.mean() / 2, np.mean(errors < 2 * estimator.filter.theta_std), is_rejected))
    return np.array(rows)


def format_interval(values):
    return f"{np.mean(values):.1f} ± {stats.sem(values) * stats.t.ppf(0.975, len(values) - 1):.1f}"


def count_halving_steps(errors):
    """Return the steps after the jump until the error is half of its size in the step of the jump."""
    is_halved = errors[JUMP_STEP:] < errors[JUMP_STEP] / 2
    return is_halved.argmax() + 1 if is_halved.any() else np.inf


def measure_walker(name, agents_directory, output_directory):
    model, episodes = load_or_record_episodes(name, agents_directory, output_directory)
    channel_std = np.vstack([observations for observations, _, _ in episodes[Plant()]]).std(axis=0)
    print(f"\n| {name} | Error [% of range] | ±2σ covers [%] | Flagged [%] | CPU per step [ms] |")
    for label, scenario in SCENARIOS.items():
        start_time = time.process_time()
        replays = []
        for seed, (observations, actions, theta) in zip(SEEDS, episodes[scenario.plant], strict=True):
            rng = np.random.default_rng(seed)
            is_glitch = rng.random(observations.shape) < scenario.glitch_probability
            error_std = np.where(is_glitch, GLITCH_STD, scenario.noise) * channel_std
            replays.append(replay_episode(model, rng.normal(observations, error_std), actions, theta))
        steps = np.vstack(replays)
        milliseconds = 1e3 * (time.process_time() - start_time) / len(steps)
        first_step = BURN_IN_STEPS + JUMP_STEP * scenario.plant.has_jump
        errors = [100 * replay[first_step:, 0].mean() for replay in replays if len(replay) > first_step]
        _, coverage, flagged = 100 * steps.mean(axis=0)
        print(f"| {label} | {format_interval(errors)} | {coverage:.0f} | {flagged:.0f} | {milliseconds:.1f} |")
        if scenario.plant.has_jump:
            counts = [float(count_halving_steps(replay[:, 0])) for replay in replays if len(replay) > first_step]
            print("Steps until the error has halved:", counts)


def measure_pendulum(episode_count=32):
    critic = load_critic(Path(__file__).parents[1] / "tests/data/critics/pendulum.sca")
    rng = np.random.default_rng(SEEDS[0])

    def make_noisy_env():
        return gymnasium.wrappers.TransformObservation(
            make_env(critic.model.task), partial(rng.normal, scale=0.01), None
        )

    eta = critic.model.space.sample(rng, episode_count)
    clean, noisy = (
        Evaluator.from_conditions(critic.model, eta, 200, SEEDS[0], factory).run_with_estimate(critic).costs
        for factory in (None, make_noisy_env)
    )
    print(f"\nPendulum costs {clean.mean():.1f}, and {format_interval(noisy - clean)} more with noise of 0.01.")


if __name__ == "__main__":
    agents_directory, output_directory = map(Path, sys.argv[1:3])
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[3:] or [*ACTUATORS, "Pendulum"]:
        if name == "Pendulum":
            measure_pendulum()
        else:
            measure_walker(name, agents_directory, output_directory)
