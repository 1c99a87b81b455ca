"""TD3 and SAC on the structured critic: excess cost after 50,000 steps, and training speed against MlpPolicy.

python benchmarks/actors.py [td3|sac]:[default|zoo]:SEED ...
python benchmarks/actors.py faults [MODEL.zip]  # a trained actor against Controller, under model mismatch
"""

import sys
import time
from functools import partial

import numpy as np
import torch
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.env_util import make_vec_env

from sb3_sca import Controller, PlantVecEnv, StructuredSACPolicy, StructuredTD3Policy
from sb3_sca.callbacks import AdaptationMetricsCallback, IdentificationCallback
from sb3_sca.critic.storage import to_bytes
from sb3_sca.offline.cache import cached_fit
from sb3_sca.offline.plants.validation import evaluate_cases, sample_cases
from sb3_sca.utils.saved_models import load_model
from sb3_sca.wrappers import CanonicalObservation, IdentifyCondition, VecCanonicalObservation, VecIdentifyCondition

ALGORITHMS = {
    "td3": (TD3, StructuredTD3Policy, {"policy_delay": 1}),
    "sac": (SAC, StructuredSACPolicy, {"ent_coef": "auto_0.02"}),
}
EPISODES = 24
STEPS = 600


def measure_steps_per_second(model, steps, callbacks=None):
    start_time = time.process_time()
    model.learn(steps, callbacks)
    return steps / (time.process_time() - start_time)


def evaluate_actor(name, settings, seed):
    critic = cached_fit("quadrotor")
    algorithm, policy, zoo_options = ALGORITHMS[name]
    n_envs = 1
    options = {}
    if settings == "zoo":
        n_envs = 8
        options = zoo_options | {"gradient_steps": 2, "learning_rate": lambda remaining: 2e-3 * remaining}
    env = make_vec_env(
        "sca/Quadrotor-v0", n_envs, wrapper_class=lambda env: CanonicalObservation(IdentifyCondition(env))
    )
    critic_bytes = to_bytes(critic)
    model = algorithm(policy, env, policy_kwargs={"critic": critic}, seed=int(seed), **options)
    callbacks = [IdentificationCallback(), AdaptationMetricsCallback(reference_episodes=0)]
    structured_rate = measure_steps_per_second(model, 50_000, callbacks)
    vanilla = algorithm("MlpPolicy", make_vec_env("sca/Quadrotor-v0", n_envs), **options)
    update_fraction = 1 - 100 / (600 * n_envs)  # the first 100 steps make no updates
    vanilla_rate = measure_steps_per_second(vanilla, 600 * n_envs) * update_fraction
    cases = sample_cases(critic.model, np.random.default_rng(777), 200)
    result = evaluate_cases(critic.model, lambda states, theta, _: model.policy.act(states, theta), cases)
    quality = (
        f"{result.excess:.2%}, {result.crashed.sum()} crashes, critic unchanged: {critic_bytes == to_bytes(critic)}"
    )
    return f"{quality}, {structured_rate:.0f} steps/s against {vanilla_rate:.0f}"


def evaluate_episodes(policy, envs):
    envs.seed(777)
    observations = envs.reset()
    active_mask = np.ones(EPISODES, dtype=bool)
    costs = np.zeros(EPISODES)
    for _ in range(STEPS):
        observations, _, dones, infos = envs.step(policy.predict(observations, deterministic=True)[0])
        costs = costs + active_mask * [info["cost"] for info in infos]
        active_mask = active_mask & ~dones
    error = 100 * np.median(np.linalg.norm(envs.unwrapped.simulator.states[active_mask, :3], axis=1))
    crash_count = EPISODES - active_mask.sum()
    return f"{crash_count} of {EPISODES} crashed, median cost {np.median(costs):.0f}, final error {error:.1f} cm"


def train_default_actor():
    envs = VecCanonicalObservation(VecIdentifyCondition(PlantVecEnv("quadrotor", 32)), "body")
    settings = {
        "policy_kwargs": {"critic": "quadrotor"},
        "learning_rate": lambda remaining: 3e-3 * remaining,
        "policy_delay": 1,
    }
    return TD3(StructuredTD3Policy, envs, buffer_size=50_000, seed=0, **settings).learn(50_000)


def compare_under_faults(path=None):
    model = load_model(path) if path else train_default_actor()
    critic = model.policy.structured
    frame = model.policy.reader.view.frame
    conditions = critic.model.get_resolved_task().model_dump()["conditions"]
    jump = {"kind": "abrupt", "at": 300}
    tasks = {
        "as fitted": {"plant": "quadrotor", "schedule": jump},
        "45 ms of rotor lag": {
            "plant": "quadrotor-airframe",
            "conditions": conditions,
            "parameters": {"drag": 0, "rotor_lag": 0.045},
            "schedule": jump,
        },
    }
    for initial_eta in ({}, {"mass": 1.2, "inertia_scale": 0.6}, {"mass": 2.0, "inertia_scale": 6}):
        tasks[f"rotor 3 at 65%, {initial_eta}"] = {
            "plant": "quadrotor",
            "conditions": conditions | {"rotor3_gain": [0.5, 1]},
            "schedule": jump | {"before": initial_eta, "after": initial_eta | {"rotor3_gain": 0.65}},
        }
    for name, task in tasks.items():
        make_envs = partial(PlantVecEnv, task, EPISODES, max_episode_steps=STEPS + 1)
        wrapped = VecIdentifyCondition(make_envs(), critic=critic, allow_mismatch=True)
        print(f"{name}\n  Controller: {evaluate_episodes(Controller(critic), make_envs())}")
        actor_envs = VecCanonicalObservation(wrapped, frame) if frame else wrapped
        print(f"  actor:      {evaluate_episodes(model, actor_envs)}", flush=True)


torch.set_num_threads(1)
if sys.argv[1:2] == ["faults"]:
    compare_under_faults(*sys.argv[2:])
else:
    for run in sys.argv[1:] or ("td3:zoo:0", "sac:zoo:0", "td3:default:0", "sac:default:0"):
        print(run, evaluate_actor(*run.split(":")), flush=True)
