"""Every interface on every kind of task, at a typical size and at ten times that. Use an idle machine.

python benchmarks/interfaces.py [fit] [online] [training] [zoo] [logs] [first]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import torch
from stable_baselines3 import TD3
from timing import clock, time_act, time_call, time_python, time_vec_step

from sb3_sca import Controller, StructuredTD3Policy
from sb3_sca.callbacks import AdaptationMetricsCallback, IdentificationCallback
from sb3_sca.envs.batch import make_vec_env
from sb3_sca.envs.registration import BUILT_IN
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.cache import cached_fit
from sb3_sca.wrappers import IdentifyCondition, VecIdentifyCondition

torch.set_num_threads(1)
PLANTS = ("quadrotor", "pmsm", "dc-motor", "vehicle")
ENVS = {"Pendulum-v1": {"m": [0.4, 2.5], "g": [5.6, 18.0]}}
CONFIGS = Path(__file__).resolve().parents[1] / "zoo_configs"


def iter_tasks():
    """Yield each task's name, critic, and a function that makes its env."""
    for name in PLANTS:
        yield name, cached_fit(name), partial(gymnasium.make, BUILT_IN[name].env_id)
    for name, conditions in ENVS.items():
        critic = cached_fit({"env": name, "conditions": conditions})
        yield name, critic, partial(make_env, critic.model.task)


def time_env_step(env):
    env.reset(seed=0)
    action = np.zeros(env.action_space.shape, np.float32)
    return time_call(lambda: any(env.step(action)[2:4]) and env.reset(), 500)


def benchmark_online():
    for name, critic, make_single_env in iter_tasks():
        model = critic.model
        median, p99 = time_act(Controller(critic), make_single_env(), 3000)
        bare_time = time_env_step(make_single_env())
        identified_time = time_env_step(IdentifyCondition(make_single_env(), critic=critic))
        sizes = (64, 640) if model.task.plant else (8, 80)
        batch_times = [
            time_vec_step(VecIdentifyCondition(make_vec_env(model.task, n), model), 10 * sizes[1] // n) / n
            for n in sizes
        ]
        print(
            f"{name}: act ({critic.improve}) {median:.0f} µs, p99 {p99:.0f}; step {bare_time:.1f}, "
            f"identified {identified_time:.0f}; per env among {sizes}: {np.round(batch_times, 1)}",
            flush=True,
        )


def benchmark_training():
    def measure_step_rates(algorithm, callbacks=None):
        """Yield the steps per second of a short ``learn`` call and of a longer one."""
        algorithm.learn(200, callbacks)
        for steps in (800, 3200):
            start_time = clock()
            algorithm.learn(steps, callbacks, reset_num_timesteps=False)
            yield steps / (clock() - start_time)

    for name, critic, make_single_env in iter_tasks():
        env = IdentifyCondition(make_single_env(), critic=critic)
        structured = TD3(StructuredTD3Policy, env, policy_kwargs={"critic": critic}, buffer_size=5000)
        callbacks = [IdentificationCallback(), AdaptationMetricsCallback()]
        rates = np.array([*measure_step_rates(structured, callbacks)])
        baseline = TD3("MlpPolicy", make_single_env(), buffer_size=5000, policy_kwargs={"net_arch": [64, 64]})
        ratios = rates / [*measure_step_rates(baseline)]
        print(f"{name}: TD3 {rates.round()} steps/s, {ratios.round(2)} of two layers of 64", flush=True)


def benchmark_zoo():
    for config, steps in (("td3", 8000), ("td3_batched", 80_000), ("td3_vanilla", 16_000)):
        arguments = f"--algo td3 --env sca/Quadrotor-v0 --gym-packages sb3_sca --eval-freq -1 -n {steps}".split()
        with tempfile.TemporaryDirectory() as output_directory:
            command = [sys.executable, "-m", "rl_zoo3.train", *arguments, "--conf-file", CONFIGS / f"{config}.yml"]
            output = subprocess.run(command, cwd=output_directory, capture_output=True, text=True, check=True).stdout
        print(f"zoo, {config}: {re.findall(r'fps +[|] ([0-9]+)', output)[-1]} steps/s")


def benchmark_fit():
    """Run the command in a subprocess. This part comes first, because a child inherits its parent's peak memory."""
    for name in PLANTS:
        for trajectories in (500, 5000):
            with tempfile.TemporaryDirectory() as output_directory:
                task = {"plant": name, "fit": {"trajectories": trajectories, "updates": 1000}}
                Path(output_directory, "task.yml").write_text(json.dumps(task))
                command = [sys.executable, "-m", "sb3_sca", "fit", "task.yml", "--out", "critic.sca"]
                start_time = clock()
                process = subprocess.Popen(
                    command, cwd=output_directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                )
                _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            print(
                f"fit {name}, {trajectories} trajectories: {clock() - start_time:.0f} s, {usage.ru_maxrss // 1000} MB"
            )


def benchmark_logs():
    controller = Controller.load("quadrotor")
    env = gymnasium.make("sca/Quadrotor-v0", max_episode_steps=10**6)
    measurement = env.reset(seed=0)[0]
    rows = []
    for _ in range(100_000):
        action = controller.act(measurement)
        rows.append([*measurement, *action])
        measurement = env.step(action)[0]
    for size in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as output_directory:
            pd.DataFrame(rows[:size]).add_prefix("x").to_csv(Path(output_directory, "log.csv"), index=False)
            seconds = time_python("-m", "sb3_sca", "identify", "quadrotor", "log.csv", cwd=output_directory)
        print(f"identify, {size} rows: {seconds:.1f} s")


def benchmark_first_use():
    """Each program runs twice on one kernel cache that starts empty."""
    cached_fit("quadrotor")
    programs = {
        "an env step": "import gymnasium, sb3_sca; e = gymnasium.make('sca/Quadrotor-v0'); e.reset(); e.step([0] * 4)",
        "a controller": "import sb3_sca; sb3_sca.Controller.load('quadrotor')",
        "a small fit": "import sb3_sca; sb3_sca.fit('quadrotor', fit={'trajectories': 400, 'updates': 1200})",
    }
    for name, program in programs.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (time_python("-c", program, env=os.environ | {"NUMBA_CACHE_DIR": cache}) for _ in range(2))
        print(f"{name}: {cold:.1f} s at first, then {warm:.1f} s")


PARTS = {
    "fit": benchmark_fit,
    "online": benchmark_online,
    "training": benchmark_training,
    "zoo": benchmark_zoo,
    "logs": benchmark_logs,
    "first": benchmark_first_use,
}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
