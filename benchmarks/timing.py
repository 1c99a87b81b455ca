"""Timing functions that the speed benchmarks share."""

import subprocess
import sys
import time
import timeit

import numpy as np

clock = time.perf_counter


def time_call(function, number=2000, repeat=7):
    """Return the median microseconds per call, with the garbage collector enabled as it is for users."""
    return 1e6 * np.median(timeit.repeat(function, "import gc; gc.enable()", number=number, repeat=repeat)) / number


def time_vec_step(env, number):
    """Return the microseconds per step under random actions, so that crashes and resets count too."""
    env.seed(0)
    env.reset()
    space = env.action_space
    actions = np.random.default_rng(0).uniform(space.low, space.high, (number, env.num_envs, *space.shape))

    def run_steps():
        for batch in actions.astype(np.float32):
            _result = env.step(batch)  # a training loop also holds a step's results during the next step

    return time_call(run_steps, 1, 5) / number


def time_act(controller, env, steps=5000):
    """Return the median and 99th percentile [µs] of ``act`` in closed loop, with resets and changes of η."""
    observation = env.reset(seed=0)[0]
    times = []
    controller.reset()
    model = controller.critic.model
    n_measured = len(observation) - model.n_reference
    for _ in range(steps):
        measurement = observation[:n_measured]
        reference = observation[n_measured:] if model.n_reference else np.zeros(len(model.goal_indices))
        start_time = clock()
        action = controller.act(measurement, reference)
        times.append(clock() - start_time)
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            observation, _ = env.reset()
            controller.reset()
    return 1e6 * np.quantile(times, [0.5, 0.99])


def time_python(*arguments, **options):
    """Return the wall time [s] of a Python subprocess."""
    start_time = clock()
    subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True, **options)
    return clock() - start_time
