"""Speed against other libraries. It needs sbx-rl, crazyflow, torchdiffeq, roma, rltools, OpenBLAS and a C++ compiler.

SCIPY_ARRAY_API=1 RL_TOOLS_DISABLE_MKL=1 python benchmarks/other_libraries.py [simulators] [learners]
"""

import math
import sys

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.vec_env import VecEnvWrapper
from timing import clock

from sb3_sca import PlantVecEnv, fit
from sb3_sca.control.action_selectors import make_action_selector
from sb3_sca.offline.cache import build_model
from sb3_sca.offline.plants.validation import evaluate_cases, sample_cases
from sb3_sca.plants.quadrotor.symmetry import to_body

N_ENVS = 1024
STAGE_COUNT = 12
STAGE_STEPS = 50_000  # env steps
QUICK_FIT = {"trajectories": 400, "updates": 800, "validation_cases": 16}
MODEL = build_model("quadrotor")


def measure_steps_per_second(env, low, high, steps):
    actions = np.random.default_rng(0).uniform(low, high, (steps, N_ENVS, 4)).astype(np.float32)
    env.reset()
    seconds = []
    for _ in range(6):  # the first pass compiles
        start_time = clock()
        for action in actions:
            result = env.step(action)
            np.asarray(result[1])  # waits for JAX's asynchronous result
        seconds.append(clock() - start_time)
    return N_ENVS * steps / np.median(seconds[1:])


def benchmark_simulators():
    """All at 100 Hz, under random actions, and free to use both cores."""
    from crazyflow.envs import ReachPosEnv
    from rotorpy.learning.quadrotor_environments import make_default_vec_env
    from rotorpy.vehicles.crazyflie_params import quad_params

    rate = measure_steps_per_second(PlantVecEnv("quadrotor", N_ENVS), -1, 1, 300)
    print(f"sb3-sca: {rate / 1e6:.2f}M steps/s")
    for dynamics in ("so_rpy", "first_principles"):
        env = ReachPosEnv(num_envs=N_ENVS, freq=100, dynamics=dynamics)
        other_rate = measure_steps_per_second(env, env.single_action_space.low, env.single_action_space.high, 200)
        print(f"Crazyflow, {dynamics}: {other_rate / 1e6:.2f}M steps/s; we are {rate / other_rate:.1f} times as fast")
    other_rate = measure_steps_per_second(
        make_default_vec_env(N_ENVS, quad_params, "cmd_motor_speeds", torch.device("cpu")), -1, 1, 5
    )
    print(f"rotorpy: {other_rate / 1e6:.3f}M steps/s; we are {rate / other_rate:.0f} times as fast")


class VecAppendTrueTheta(VecEnvWrapper):
    """The body frame, the true η, and the reward shaping that suited SB3's SAC best."""

    def __init__(self, venv):
        super().__init__(venv, Box(-np.inf, np.inf, (15,)))

    def _encode(self, observations, envs=slice(None)):
        simulator = self.venv.simulator
        return to_body(np.hstack([observations, simulator.model.space.encode(simulator.scheduler.eta[envs])]), 0)

    def reset(self):
        return self._encode(self.venv.reset())

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        space = self.venv.sca_model.space
        for info in (infos[env] for env in np.flatnonzero(dones)):
            terminal_observation = np.append(info["terminal_observation"], space.encode(space.vector(info["eta"])))
            info["terminal_observation"] = to_body(terminal_observation[None], 0)[0]
        return self._encode(observations), np.exp(24 * (rewards - 1)), dones, infos


class AppendTrueTheta(gymnasium.Wrapper):
    """The same for one env."""

    def __init__(self):
        super().__init__(gymnasium.make("sca/Quadrotor-v0"))
        self.observation_space = Box(-np.inf, np.inf, (15,))
        self._eta = None

    def _encode(self, observation, info):
        if info["eta"] != self._eta:
            self._eta = info["eta"]
            self._theta = MODEL.space.encode(MODEL.space.vector(info["eta"]))
        return to_body(np.concatenate([observation, self._theta])[None], 0)[0].astype(np.float32)

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return self._encode(observation, info), info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._encode(observation, info), math.exp(24 * (reward - 1)), terminated, truncated, info


def make_sbx(seed):
    """Return functions that train for one stage, and that act."""
    from sbx import SAC

    options = {"learning_rate": 1e-3, "ent_coef": "auto_0.01", "learning_starts": 4000}
    options |= {"train_freq": 8, "gradient_steps": 8, "policy_kwargs": {"net_arch": [64, 64]}}
    sac = SAC("MlpPolicy", VecAppendTrueTheta(PlantVecEnv("quadrotor", 8)), seed=seed, **options)
    return lambda: sac.learn(STAGE_STEPS, reset_num_timesteps=False), lambda observations: sac.predict(
        observations, deterministic=True
    )[0]


def make_rltools(seed):
    """SBX's settings. Compiling isn't timed."""
    from rltools import SAC

    options = {"N_ENVIRONMENTS": 8, "ACTOR_BATCH_SIZE": 256, "CRITIC_BATCH_SIZE": 256, "ALPHA": 0.01}
    options |= {"STEP_LIMIT": STAGE_COUNT * STAGE_STEPS // 8, "N_WARMUP_STEPS": 500, "EPISODE_STEP_LIMIT": 500}
    state = SAC(AppendTrueTheta, enable_evaluation=False, **options).State(seed)

    def act(observations):
        return np.array([state.action(observation) for observation in observations.astype(np.float32)])

    return lambda: [state.step() for _ in range(STAGE_STEPS // 8)], act


def compute_total_excess(policy, cases):
    result = evaluate_cases(MODEL, policy, cases)
    return result.costs.sum() / result.optima.sum() - 1


def train_and_score(train, act, cases):
    """Return the lowest excess cost after any stage, and the training time until then."""
    results = []
    seconds = 0.0
    for _ in range(STAGE_COUNT):
        start_time = clock()
        train()
        seconds += clock() - start_time
        excess = compute_total_excess(lambda x, theta, _: act(to_body(np.hstack([x, theta]), 0)).astype(float), cases)
        results.append((excess, seconds))
    return min(results)


def benchmark_learners():
    cases = sample_cases(MODEL, np.random.default_rng(777), 60)
    fit("quadrotor", fit=QUICK_FIT, progress=False)  # loads the kernels
    critics = [fit("quadrotor", fit=QUICK_FIT, seed=seed, progress=False) for seed in range(3)]
    fit_seconds = np.mean([critic.report["seconds"] for critic in critics])
    print(
        f"quick fit: {fit_seconds:.1f} s, to",
        *(f"{compute_total_excess(make_action_selector(critic), cases):.1%}" for critic in critics),
    )
    for name, seed in (("rltools", 0), ("sbx", 0), ("sbx", 1), ("sbx", 2)):
        make_learner = make_rltools if name == "rltools" else make_sbx
        best, seconds = train_and_score(*make_learner(seed), cases)
        print(f"{name}, seed {seed}: {best:.1%}, after {seconds:.0f} s = {seconds / fit_seconds:.1f} fits", flush=True)


PARTS = {"simulators": benchmark_simulators, "learners": benchmark_learners}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
