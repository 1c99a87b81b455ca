"""What ``learn`` gains from the real env, with the shipped zoo configs. Results are cached.

python benchmarks/learning.py FOLDER [CONFIG:WORLD:SEED[:STEPS] ...]

CONFIG is a shipped config, ``fit`` for the untrained fit's Controller, or ``stock_sac`` or ``stock_ppo`` for SB3's
algorithm with η̂ in its observation. By default, it makes all the runs of docs/rl-zoo.md. If FOLDER/ENV.sca exists, it
is the critic.
"""

import contextlib
import io
import json
import sys
import time
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_sca import Controller, save_critic
from sb3_sca.deploy.loading import resolve_critic
from sb3_sca.wrappers.lookup import get_identified_model

CONFIGS = Path(__file__).parents[1] / "zoo_configs"
EPISODES = 128
IDENTIFY = "sb3_sca.wrappers.IdentifyCondition"
ENV_VARIANTS = {
    "pendulum": ("Pendulum-v1", None),
    "load": ("Pendulum-v1", "real_envs.SideLoad"),
    "spin": ("Pendulum-v1", "real_envs.Spin"),
    "inverted": ("InvertedPendulum-v5", None),
    "quadrotor": ("sca/Quadrotor-v0", None),
    "drag": ("sca/Quadrotor-v0", "real_envs.DragAndOffset"),
}
TRAINED_RUNS = [
    *(f"td3:{variant}" for variant in ENV_VARIANTS if variant != "quadrotor"),
    "ppo:pendulum",
    "ppo:quadrotor",
]
PUBLISHED_RUNS = [
    *(f"fit:{variant}:0" for variant in ENV_VARIANTS),
    *(f"{run}:{seed}" for seed in range(3) for run in TRAINED_RUNS),
]
# The zoo has no settings for the quadrotor. Its PPO gets what helps the peers of `compare`: the body frame and shaping.
QUADROTOR_PPO = {
    "env_wrapper": [IDENTIFY, {"sb3_sca.wrappers.CanonicalObservation": {"frame": "body"}}],
    "policy_kwargs": {"log_std_init": -1.5},
    "normalize": True,
    "n_timesteps": 1_000_000,
    "n_envs": 64,
    "n_steps": 128,
    "batch_size": 512,
    "learning_rate": "lin_0.001",
}


def load_config_entry(path, env_id):
    entries = yaml.safe_load(path.read_text())
    return entries.get(env_id, entries.get("default"))


def load_settings(config, env_id):
    shipped = load_config_entry(CONFIGS / f"{'ppo' if config.startswith(('stock_', 'fit')) else config}.yml", env_id)
    if not config.startswith("stock_"):
        return shipped | {
            "callback": [callback for callback in shipped["callback"] if "Metrics" not in str(callback)]
        }  # it only logs
    tuned = yaml.safe_load((files("rl_zoo3") / f"hyperparams/{config[6:]}.yml").read_text()).get(env_id, QUADROTOR_PPO)
    # The same wrappers draw the same episodes. Fusing Adam's arithmetic only saves time.
    settings = {"policy": "MlpPolicy", "env_wrapper": shipped["env_wrapper"]} | tuned
    return settings | {"policy_kwargs": tuned.get("policy_kwargs", {}) | {"optimizer_kwargs": {"fused": True}}}


def run_episodes(model, envs, episodes):
    """Return the returns and lengths of seeded episodes, which are the same for every model."""
    rounds = []
    for first_episode in range(0, episodes, envs.num_envs):
        envs.seed(1000 + first_episode)
        observations = envs.reset()
        active_mask = np.ones(envs.num_envs, dtype=bool)
        totals = np.zeros((2, envs.num_envs))
        dones = active_mask
        while active_mask.any():
            actions = model.predict(observations, episode_start=dones, deterministic=True)[0]
            observations, rewards, dones, _ = envs.step(actions)
            totals += active_mask * np.array([rewards, active_mask])
            active_mask = active_mask & ~dones
        rounds.append(totals)
    return dict(zip(("returns", "lengths"), np.hstack(rounds).tolist(), strict=True))


def make_manager(output_directory, algo, env_id, settings, steps=0, seed=0):
    config = output_directory / "config.yml"
    config.write_text(yaml.safe_dump({"default": settings}, sort_keys=False))
    options = {"n_timesteps": steps, "seed": seed, "eval_freq": -1, "log_interval": -1, "verbose": 0, "device": "cpu"}
    return ExperimentManager(Namespace(), algo, env_id, str(output_directory / "logs"), config=str(config), **options)


def train_and_evaluate(output_directory, config, variant, seed, steps=0):
    env_id, mismatch_wrapper = ENV_VARIANTS[variant]
    algo = config.removeprefix("stock_")[:3].replace("fit", "ppo")
    settings = load_settings(config, env_id)
    critic = output_directory / f"{env_id.replace('/', '-')}.sca"
    episodes = EPISODES // 4 if variant == "inverted" else EPISODES  # its episodes are long and have little variance
    n_envs = episodes // (1 if env_id.startswith("sca/") else 4)  # a wrapped env is slow to build
    identify_index = settings["env_wrapper"].index(IDENTIFY)
    settings["env_wrapper"][identify_index:identify_index] = [mismatch_wrapper] if mismatch_wrapper else []
    if "critic" in settings["policy_kwargs"]:
        if not critic.exists():
            model, _ = make_manager(output_directory, algo, env_id, settings).setup_experiment()
            save_critic(resolve_critic(get_identified_model(model.env, "the fit").get_resolved_task()), critic)
        settings["policy_kwargs"]["critic"] = str(critic)
    if config == "fit":
        settings = {"policy": "MlpPolicy", "n_timesteps": 1, "env_wrapper": settings["env_wrapper"][:-1]}
    batch_settings = {"env_wrapper": [], "vec_env_wrapper": "real_envs.make_shaped_batch"}
    is_batched = (config, variant) == ("stock_ppo", "quadrotor")
    manager = make_manager(
        output_directory, algo, env_id, settings | (batch_settings if is_batched else {}), int(steps), int(seed)
    )
    model, _ = manager.setup_experiment()
    start_time = time.process_time()
    if config == "fit":
        return run_episodes(Controller.load(critic), manager.create_envs(n_envs, eval_env=True), episodes)
    manager.learn(model)
    training_stats = {"steps": model.num_timesteps, "cpu_seconds": round(time.process_time() - start_time)}
    model.save(output_directory / f"{config}-{variant}-{seed}.zip")
    if is_batched:
        manager = make_manager(output_directory, algo, env_id, settings | {"n_envs": 1, "batch_size": 128})
        manager.setup_experiment()
    envs = manager.create_envs(n_envs, eval_env=True)
    if manager.normalize:
        envs.obs_rms = model.env.obs_rms
    return run_episodes(model, envs, episodes) | training_stats


def describe_result(name, result):
    returns = np.array(result["returns"])
    lengths = np.array(result["lengths"])
    env_id, _ = ENV_VARIANTS[name.split(":")[1]]
    if env_id.startswith("sca/"):  # the reward is 1 − cost / 17.5, and 0 after a crash
        returns = 17.5 * (500 - returns)
        label = f"cost, median {np.median(returns):.1f},"
    else:
        label = "return"
    half_width = 1.96 * returns.std(ddof=1) / np.sqrt(len(returns))
    trained = f", {result['steps']} steps in {result['cpu_seconds']} CPU s" if "steps" in result else ""
    early_count = sum(lengths < lengths.max())
    return f"{name}: {label} mean {returns.mean():.1f} ± {half_width:.1f}, {early_count} ended early{trained}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # which otherwise slow an MlpPolicy as its weights decay
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or PUBLISHED_RUNS:
        if not (path := output_directory / f"{name.replace(':', '-')}.json").exists():
            with contextlib.redirect_stdout(io.StringIO()):
                path.write_text(json.dumps(train_and_evaluate(output_directory, *name.split(":"))))
        print(describe_result(name, json.loads(path.read_text())), flush=True)
