"""Baselines for agents.py: fine-tune the agent with its original algorithm, for as much CPU time as a fit takes."""

import time
from functools import partial

import gymnasium
import numpy as np
import torch
from sb3_contrib import TQC
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_sca.config.tasks import Task
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.agents.saved_policy import load_policy
from sb3_sca.offline.agents.zoo_run import find_run

N_ENVS = 8
BUFFER_FILL_STEPS = 20_000


class _AppendTheta(gymnasium.Wrapper):
    """Appends the true θ, which in training costs nothing and is at least as good as an estimate."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(
            -np.inf, np.inf, (env.observation_space.shape[0] + len(env.space),)
        )

    def _append_theta(self, observation, info):
        return np.append(observation, self.env.space.encode(np.array(list(info["eta"].values())))).astype(np.float32)

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self._append_theta(observation, info), info

    def step(self, action):
        observation, *rest, info = self.env.step(action)
        return self._append_theta(observation, info), *rest, info


def _pad_input_weights(weights, target_weights, n_state):
    """Insert zero weights for θ into each input layer, so that training starts from the agent's policy."""
    for name, tensor in weights.items():
        if extra_columns := target_weights[name].shape[-1] - tensor.shape[-1]:
            weights[name] = torch.cat(
                [tensor[:, :n_state], torch.zeros(len(tensor), extra_columns), tensor[:, n_state:]], dim=1
            )
    return weights


def fine_tune(critic, arm, seconds, seed):
    """Return a TQC agent's action selector after training over the conditions. ``arm`` is `randomised`, or `given` θ.

    ``arm`` may end in `-RATE` or `-RATE-UPDATES`: the learning rate, and the updates for each step of eight envs.
    """
    kind, learning_rate, updates = [*arm.split("-"), *("0.0003", "1")[arm.count("-") :]]
    model = critic.model
    observes_theta = kind == "given"
    run = find_run(model.task.agent)
    policy = load_policy(run)
    wrap = _AppendTheta if observes_theta else lambda env: env
    envs = DummyVecEnv([lambda: wrap(make_env(model.task))] * N_ENVS)
    algorithm = TQC(
        "MlpPolicy",
        envs,
        learning_rate=float(learning_rate),
        gradient_steps=0,
        learning_starts=0,
        ent_coef="auto_0.05",
        top_quantiles_to_drop_per_net=run.data["top_quantiles_to_drop_per_net"],
        seed=seed,
    )
    algorithm.policy.load_state_dict(
        _pad_input_weights(policy.state_dict(), algorithm.policy.state_dict(), model.n_state)
    )
    deadline = time.process_time() + seconds
    algorithm.learn(BUFFER_FILL_STEPS)  # the agent's replay buffer wasn't saved, so it fills a new one first
    algorithm.gradient_steps = int(updates)
    algorithm.learn(10**9, ConvertCallback(lambda *_: time.process_time() < deadline), reset_num_timesteps=False)

    def select_actions(states, theta, last_actions):
        observations = states.clip(-model.limits, model.limits)
        if observes_theta:
            observations = np.hstack([observations, theta])
        return model.read_actions(algorithm.predict(np.nan_to_num(observations), deterministic=True)[0])

    return select_actions


def train_ppo_agent(env_id, path):
    """Return the path of a trained PPO agent, for an env without a published agent."""
    if not path.with_suffix(".zip").exists():
        make_env(Task(env=env_id, conditions={})).close()  # imports the package that registers the env
        envs = make_vec_env(partial(gymnasium.make, env_id), 16, seed=0)
        policy = "MultiInputPolicy" if isinstance(envs.observation_space, gymnasium.spaces.Dict) else "MlpPolicy"
        settings = {
            "n_steps": 128,
            "batch_size": 256,
            "learning_rate": lambda progress_remaining: 2e-3 * progress_remaining,
            "gamma": 0.95,
        }
        agent = PPO(policy, envs, seed=0, policy_kwargs={"log_std_init": -1}, **settings).learn(200_000)
        agent.save(path)
    return path.with_suffix(".zip")
