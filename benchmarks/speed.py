"""Speed, as ratios to a peer that is timed in the same run. Use an idle machine.

python benchmarks/speed.py [steps] [batches] [fit] [command] [soak]
"""

import resource
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from timing import time_act, time_call, time_python, time_vec_step

from sb3_sca import Controller, FitFailed, PlantVecEnv, fit
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.cache import cached_fit
from sb3_sca.wrappers import IdentifyCondition, VaryCondition, VecIdentifyCondition

torch.set_num_threads(1)
PENDULUM = {"env": "Pendulum-v1", "conditions": {"m": [0.4, 2.5], "g": [5.6, 18.0]}}
EXAMPLES = Path(__file__).parents[1] / "examples"
WARM_UP_FIT = {
    "trajectories": 20,
    "updates": 20,
    "sweeps": 6,
    "transitions": 2000,
    "validation_cases": 4,
    "base_steps": 0,
}


def make_small_sac(**options):
    return SAC("MlpPolicy", "sca/Quadrotor-v0", policy_kwargs={"net_arch": [64, 64]}, buffer_size=10_000, **options)


def compare_act_with_predict(label, controller, env):
    """The two are timed alternately, because a shared machine's speed drifts."""
    predict = partial(make_small_sac().predict, np.zeros(18, np.float32), deterministic=True)
    median, p99, predict_time = np.transpose(
        [[*time_act(controller, env, 500), time_call(predict, 40, 5)] for _ in range(21)]
    )
    print(
        f"act, {label}: {np.median(median):.0f} µs = {np.median(median / predict_time):.2f} of SAC's predict "
        f"({np.median(predict_time):.0f} µs), p99 {np.median(p99 / median):.1f} medians"
    )


def benchmark_steps():
    pendulum = cached_fit(PENDULUM)
    compare_act_with_predict(
        "quadrotor", Controller.load("quadrotor"), gymnasium.make("sca/Quadrotor-v0", schedule="constant")
    )
    compare_act_with_predict("Pendulum", Controller(pendulum), make_env(pendulum.model.task))

    def time_env_step(env):
        env.reset(seed=0)
        return time_call(partial(env.step, np.zeros(env.action_space.shape, np.float32)))

    pendulum_time = time_env_step(gymnasium.make("Pendulum-v1"))
    quadrotor_time = time_env_step(gymnasium.make("sca/Quadrotor-v0"))
    ratio = quadrotor_time / pendulum_time
    print(f"Quadrotor-v0 step: {quadrotor_time:.1f} µs = {ratio:.2f} of Pendulum-v1's ({pendulum_time:.1f} µs)")
    for schedule in ("per_episode", "random_walk", lambda step, rng: {"m": 1 + step % 2}):
        added = (
            time_env_step(VaryCondition(gymnasium.make("Pendulum-v1"), {"m": [0.5, 2]}, schedule)) / pendulum_time - 1
        )
        print(f"VaryCondition, {schedule if isinstance(schedule, str) else 'a function'}: adds {added:.2f} of a step")


def benchmark_batches():
    for n in (1024, 10_240):
        step_microseconds = time_vec_step(PlantVecEnv("quadrotor", n), 300_000 // n)
        print(f"{n} quadrotors: {n / step_microseconds:.2f}M steps/s on one core")
    single = time_vec_step(make_vec_env("sca/Quadrotor-v0", 64, wrapper_class=IdentifyCondition), 60)
    single -= time_vec_step(make_vec_env("sca/Quadrotor-v0", 64), 60)
    batch = time_vec_step(VecIdentifyCondition(PlantVecEnv("quadrotor", 64)), 60)
    batch -= time_vec_step(PlantVecEnv("quadrotor", 64), 60)
    print(f"Identification over 64 envs: {batch:.0f} µs, {single / batch:.1f} times faster than single wrappers")


def benchmark_fit():
    sac = make_small_sac(learning_starts=1000).learn(1100)
    sac_seconds = 20_000 * time_call(partial(sac.train, 100, 256), 1) / 1e8
    for task in "quadrotor", "quadrotor-airframe", EXAMPLES / "crazyflie.yml", EXAMPLES / "hummingbird.yml", PENDULUM:
        with suppress(FitFailed):  # a first fit compiles the kernels
            fit(task, fit=WARM_UP_FIT, progress=False)
        critic = fit(task, progress=False)
        seconds = critic.report["seconds"]
        name = getattr(task, "stem", critic.model.task.name)
        excess = f", excess {critic.report['lookahead']['excess']:.2%}" if "lookahead" in critic.report else ""
        ratio = seconds / sac_seconds
        print(f"fit {name}: {seconds} s = {ratio:.2f} of 20,000 SAC updates ({sac_seconds:.0f} s){excess}")


def benchmark_command():
    commands = ["-m", "sb3_sca", "--help"], ["-c", "import stable_baselines3"]
    help_seconds, import_seconds = (min(time_python(*arguments) for _ in range(3)) for arguments in commands)
    print(f"--help: {help_seconds:.2f} s = {help_seconds / import_seconds:.2f} of importing SB3")


def run_soak_test():
    """A million control steps under every schedule, with 2% of samples dropped, singly and in bursts."""
    controller = Controller.load("quadrotor")
    rng = np.random.default_rng(0)
    memory = []
    crashes = 0
    for schedule in ("jumps", "gradual", "recurring", "random_walk", "abrupt"):
        env = gymnasium.make("sca/Quadrotor-v0", schedule=schedule, max_episode_steps=20_000)
        observation, _ = env.reset(seed=0)
        controller.reset()
        for dropped in (rng.random(200_000) < 0.01) | (rng.random(20_000) < 0.01).repeat(10):
            action = controller.act(None if dropped else observation)
            assert np.abs(action).max() <= 1
            observation, _, crashed, truncated, _ = env.step(action)
            if crashed or truncated:
                observation = env.reset()[0]
                crashes = crashes + crashed
                controller.reset()
        memory.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000)
    print(f"soak: no bad action, {crashes} crashes, peak memory after each fifth {memory} MB")


PARTS = {
    "steps": benchmark_steps,
    "batches": benchmark_batches,
    "command": benchmark_command,
    "soak": run_soak_test,
    "fit": benchmark_fit,
}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
