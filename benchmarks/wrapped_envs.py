"""Default fits of Gymnasium envs, scored on whole episodes at random conditions with η estimated.

python benchmarks/wrapped_envs.py [NAME[:SEED] ...]
"""

import sys
import time
from functools import partial

import gymnasium
import numpy as np
from pendulum_optimum import compute_optimal_costs
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.adapters.pool import EnvPool
from sb3_sca.offline.cache import cached_fit
from sb3_sca.offline.episodes import Evaluator

TASKS = {
    "pendulum": ("Pendulum-v1", {"m": [0.4, 2.5], "g": [5.6, 18.0]}),
    "pendulum-length": ("Pendulum-v1", {"m": [0.4, 2.5], "l": [0.7, 1.3]}),
    "inverted-pendulum": ("InvertedPendulum-v5", {"pole.mass_scale": [0.3, 4.0], "gear_scale": [0.1, 2.0]}),
    "electric-motor": ("Cont-CC-PermExDc-v0", {"r_a": [0.008, 0.04], "l_a": [1e-5, 5e-5], "psi_e": [0.11, 0.22]}),
    "mountain-car": ("MountainCarContinuous-v0", {"power": [0.0007, 0.003]}),
    "reacher": ("Reacher-v5", {"gear_scale": [0.25, 3.0], "damping_scale": [0.25, 4.0]}),
    "hopper": ("Hopper-v5", {"mass_scale": [0.6, 1.6], "friction_scale": [0.5, 1.5]}),
}
SEED = 4242


def format_interval(values):
    return f"{values.mean():.1f} ± {1.96 * values.std(ddof=1) / np.sqrt(len(values)):.1f}"


def compute_pendulum_optima(model, eta):
    """``eta`` repeats each condition three times."""
    pool = EnvPool(partial(make_env, model.task), len(eta))
    observations = pool.reset(SEED, eta)
    costs = []
    starts = np.column_stack([np.arctan2(observations[:, 1], observations[:, 0]), observations[:, 2]])
    for first_episode in range(0, len(eta), 3):
        p = {"g": 10.0, "m": 1.0, "l": 1.0} | pool.space.named(eta[first_episode])
        costs.append(compute_optimal_costs(starts[first_episode : first_episode + 3].copy(), p["g"], p["m"], p["l"]))
    return np.concatenate(costs)


class AppendTrueTheta(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(
            -np.inf, np.inf, (env.observation_space.shape[0] + len(env.space),)
        )

    def observation(self, observation):
        return np.append(observation, self.env.space.encode(np.array(self.env.get_eta()))).astype(np.float32)


def evaluate_warm_started_sac(model, evaluator):
    """Default SAC, one update per four steps, on as many transitions as our fit: half at η₀, then half over η."""
    task = model.task
    start_time = time.process_time()
    half = task.fit.transitions // 2
    nominal_envs, varied_envs = (
        make_vec_env(lambda schedule=schedule: AppendTrueTheta(make_env(task, schedule=schedule)), 4)
        for schedule in ("constant", "per_episode")
    )
    sac = SAC("MlpPolicy", nominal_envs, learning_rate=1e-3, learning_starts=2000, buffer_size=2 * half, seed=0)
    sac.learn(half)
    sac.set_env(varied_envs)
    sac.learn(half, reset_num_timesteps=False)
    seconds = time.process_time() - start_time
    theta = model.space.encode(evaluator.scenario.eta)

    def act(time_step, active_mask):
        return sac.predict(np.hstack([time_step.measured, theta]), deterministic=True)[0]

    returns = evaluator.run(act).returns
    return f"warm-started SAC given η {format_interval(returns)} in {seconds:.0f} s"


for argument in sys.argv[1:] or TASKS:
    name, _, seed = argument.partition(":")
    env_id, conditions = TASKS[name]
    critic = cached_fit({"env": env_id, "conditions": conditions, "fit": {"base_steps": 0}}, seed=int(seed or 0))
    model = critic.model
    rng = np.random.default_rng(SEED)
    eta = model.space.sample(rng, 32).repeat(3, axis=0) if env_id == "Pendulum-v1" else model.space.sample(rng, 32)
    evaluator = Evaluator.from_conditions(model, eta, model.episode_steps, SEED)
    returns = evaluator.run_with_estimate(critic).returns
    fixed_returns = evaluator.run_with_parameters(critic, truth=False).returns
    line = f"{argument}: {critic.report['model']}, {critic.improve}, {critic.report['seconds']} s. "
    line += f"Return {format_interval(returns)}, fixed {format_interval(fixed_returns)}, "
    line += f"gain {format_interval(returns - fixed_returns)}"
    if env_id == "Pendulum-v1":
        line += f", cost over the optimum {-returns.sum() / compute_pendulum_optima(model, eta).sum():.3f}"
    print(line, flush=True)
    if name == "hopper" and not seed:
        print(evaluate_warm_started_sac(model, evaluator), flush=True)
