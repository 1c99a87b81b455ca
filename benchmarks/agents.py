"""Returns of trained agents with and without adaptation, at random conditions with η estimated. Results are cached.

python benchmarks/agents.py AGENTS OUT JOB...

AGENTS is a clone of DLR-RM/rl-trained-agents (MIT, Antonin Raffin). A JOB is TASK:ARM[:SEED], or `table`.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from agent_baselines import fine_tune, train_ppo_agent
from scipy import stats

from sb3_sca import Controller, fit, load_critic, save_critic
from sb3_sca.config.schedules import Abrupt
from sb3_sca.control.action_selectors import get_nominal_critic
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.simulation import Scenario
from sb3_sca.offline.episodes import Evaluator
from sb3_sca.offline.summary import describe_fit

EPISODES = 96
SEED = 90_210
SHORT_PLAN = {"horizon": 4, "candidates": 10, "every": 1, "passes": 1}  # the terminal value dominates
torch.set_num_threads(1)


def make_log_range(low, high):
    return {"range": [low, high], "scale": "log"}


def make_walker_conditions(*actuators):
    scales = dict.fromkeys(
        ("mass_scale", *(f"{actuator}.gear_scale" for actuator in actuators)), make_log_range(0.625, 1.6)
    )
    return scales | dict.fromkeys(("friction_scale", "damping_scale"), make_log_range(0.5, 2))


CHEETAH = make_walker_conditions("bthigh", "bshin", "bfoot", "fthigh", "fshin", "ffoot")
CART = {"length": [0.1, 2.5], "masspole": [0.05, 2.0], "force_mag": [2.5, 20]}
LANDER = {"gravity": [-13, -3], "motor_scale": [0.8, 2.5], "wind": [-14, 14]}
TASKS = {  # env, agent (or how to train one), conditions
    "cheetah": ("HalfCheetah-v5", "tqc/HalfCheetah-v3_1", CHEETAH),
    "walker": ("Walker2d-v5", "tqc/Walker2d-v3_1", make_walker_conditions(*range(6))),
    "hopper": ("Hopper-v5", "tqc/Hopper-v3_1", make_walker_conditions(*range(3))),
    "cheetah-ppo": ("HalfCheetah-v5", "ppo/HalfCheetah-v3_1", CHEETAH),
    "walker-ppo": ("Walker2d-v5", "ppo/Walker2d-v3_1", make_walker_conditions(*range(6))),
    "lander": ("LunarLanderContinuous-v3", "ppo/LunarLanderContinuous-v2_1", LANDER),
    "lander-alone": ("LunarLanderContinuous-v3", None, LANDER),
    "bipedal": ("BipedalWalker-v3", "ppo/BipedalWalker-v3_1", {"gravity": [7, 13], "motor_scale": [0.7, 1.4]}),
    "cartpole-dqn": ("CartPole-v1", "dqn/CartPole-v1_1", CART),
    "cartpole-ppo": ("CartPole-v1", "ppo/CartPole-v1_1", CART),
    "pendulum": ("Pendulum-v1", "sac/Pendulum-v1_1", {"m": [0.4, 2.5], "g": [5.6, 18.0]}),
    "reacher": ("Reacher-v5", train_ppo_agent, {"gear_scale": [0.25, 4.0], "damping_scale": [0.25, 4.0]}),
    "maze": ("PointMaze_OpenDense-v3", train_ppo_agent, {"gear_scale": [0.1, 3.0], "mass_scale": [0.3, 8.0]}),
}


def load_or_fit_critic(name, seed):
    """Return the cached fit. Its report includes ``cpu_seconds``."""
    env, agent, conditions = TASKS[name]
    if not (path := OUTPUT_DIRECTORY / f"{name}-{seed}.sca").exists():
        agent = (
            agent(env, OUTPUT_DIRECTORY / f"{name}-agent") if callable(agent) else agent and AGENTS_DIRECTORY / agent
        )
        start_time = time.process_time()
        critic = fit({"env": env, "agent": agent, "conditions": conditions}, seed=seed, progress=False)
        critic.report["cpu_seconds"] = time.process_time() - start_time
        print(describe_fit(critic), flush=True)
        save_critic(critic, path)
    return load_critic(path)


def measure_act_times(critic):
    """Return the CPU milliseconds of each ``act`` call, in a run with two jumps of η."""
    controller = Controller(critic)
    env = make_env(critic.model.task, schedule={"kind": "jumps", "every": 200})
    times = []
    observation = env.reset(seed=SEED)[0]
    for _ in range(600):
        start_time = time.thread_time()
        action = controller.act(observation)
        times.append(1e3 * (time.thread_time() - start_time))
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            observation = env.reset()[0]
            controller.reset()
    return times


def replace_plan(critic, **changes):
    return replace(critic, improve="lookahead", plan=critic.plan | changes)


def run_job(name, arm, seed):
    """Return the returns of ``arm``, which may end in `@nominal` or `@jump`. The episodes depend only on ``seed``."""
    critic = load_or_fit_critic(name, seed)
    model = critic.model
    arm, _, variant = arm.partition("@")
    if arm == "time":
        return measure_act_times(critic)
    selected_arm = critic.improve == "lookahead" and ("beta" if critic.plan["reconfigure"] else "no-beta")
    if arm == selected_arm and (cached_path := OUTPUT_DIRECTORY / f"{name}:ours:{seed}.json").exists():
        return json.loads(cached_path.read_text())
    eta = model.space.sample(np.random.default_rng([SEED, seed]), EPISODES)
    steps = model.episode_steps
    evaluator = {
        "": Evaluator.from_conditions(model, eta, steps, SEED + seed),
        "nominal": Evaluator.from_conditions(
            model, np.tile(model.space.nominal, (EPISODES // 8, 1)), steps, SEED + seed
        ),
        "jump": Evaluator(model, Scenario(Abrupt(at=steps // 3, before={}), steps), EPISODES // 4, SEED + seed),
    }[variant]
    arms = {
        "ours": lambda: evaluator.run_with_estimate(critic),
        "agent": lambda: evaluator.run_with_parameters(get_nominal_critic(critic), truth=False),
        "no-lookahead": lambda: evaluator.run_with_estimate(replace(critic, improve="actor")),
        "no-identification": lambda: evaluator.run_with_parameters(critic, truth=False),
        "beta": lambda: evaluator.run_with_estimate(replace_plan(critic, reconfigure=True)),
        "no-beta": lambda: evaluator.run_with_estimate(replace_plan(critic, reconfigure=False)),
        "short-beta": lambda: evaluator.run_with_estimate(replace_plan(critic, reconfigure=True, **SHORT_PLAN)),
        "short-no-beta": lambda: evaluator.run_with_estimate(replace_plan(critic, reconfigure=False, **SHORT_PLAN)),
    }
    if arm in arms:
        return arms[arm]().returns.tolist()
    selector = fine_tune(critic, arm, critic.report["cpu_seconds"], seed)
    return evaluator.run_with_estimate(replace(critic, adapts=True), selector).returns.tolist()


def format_interval(values):
    return f"{np.mean(values):.5g} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.3g}"


def print_table():
    results = {}
    for path in sorted(OUTPUT_DIRECTORY.glob("*.json")):
        name, arm, seed = path.stem.split(":")
        results.setdefault((name, arm), {})[int(seed)] = np.array(json.loads(path.read_text()))
    for (name, arm), seeds in results.items():
        values = np.concatenate(list(seeds.values()))
        if arm == "time":
            print(f"{name}: act takes {values.mean():.2f} ms on average, p99 {np.quantile(values, 0.99):.2f}")
            continue
        means = [round(float(returns.mean()), 1) for returns in seeds.values()]
        line = f"{name} {arm}: {format_interval(values)}, by seed {means}"
        for other in ("agent", "ours"):
            other_seeds = results.get((name, other + "".join(arm.partition("@")[1:])), {})
            if other_seeds is not seeds and set(seeds) <= set(other_seeds):
                differences = np.concatenate([seeds[seed] - other_seeds[seed] for seed in seeds])
                line += f"; minus {other} {format_interval(differences)}"
        print(line)


if __name__ == "__main__":
    AGENTS_DIRECTORY, OUTPUT_DIRECTORY = map(Path, sys.argv[1:3])
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for job in sys.argv[3:]:
        if job == "table":
            print_table()
            continue
        name, arm, seed = [*job.split(":"), "0"][:3]
        if not (path := OUTPUT_DIRECTORY / f"{name}:{arm}:{seed}.json").exists():
            values = run_job(name, arm, int(seed))
            path.write_text(json.dumps(values))
            print(job, format_interval(values), flush=True)
