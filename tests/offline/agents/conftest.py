"""Small saved agents, and the loader that `fit` uses on them."""

from collections import OrderedDict
from functools import cache, partial

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium.envs.classic_control import PendulumEnv
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_sca.config.tasks import load_task
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.agents.loading import build_agent
from sb3_sca.offline.agents.zoo_run import find_run
from sb3_sca.offline.envs.probe import probe_env, resolve_env_task

CONDITIONS = {"CartPole-v1": {"length": [0.3, 1]}, "MountainCarContinuous-v0": {"power": [0.001, 0.002]}}


class DictPendulum(gymnasium.ObservationWrapper):
    def __init__(self, **kwargs):
        super().__init__(PendulumEnv(**kwargs))
        subspaces = [
            ("observation", gymnasium.spaces.Box(-1, 1, (2,))),
            ("direction", gymnasium.spaces.Discrete(2)),
            ("speed", gymnasium.spaces.Box(-8, 8, (1, 1))),
        ]
        self.observation_space = gymnasium.spaces.Dict(subspaces)

    def observation(self, observation):
        return {"observation": observation[:2], "direction": int(observation[2] > 0), "speed": observation[None, 2:]}


gymnasium.register("DictPendulum-v0", lambda **kwargs: DictPendulum(**kwargs), max_episode_steps=200)


@cache
def get_env_model(env_id):
    return probe_env(
        resolve_env_task(load_task({"env": env_id, "conditions": CONDITIONS.get(env_id, {"m": [0.5, 2]})}))
    )


@pytest.fixture
def open_agent():
    def open_agent(path, env_id="Pendulum-v1"):
        model = get_env_model(env_id)
        return build_agent(find_run(path), model, partial(make_env, model.task))

    return open_agent


@pytest.fixture
def make_model():
    def make_model(algorithm, env, seed=0, **options):
        """Return a model with random weights. Its `learn` collects steps in multiples of 16, with few updates."""
        env = gymnasium.make(env) if isinstance(env, str) else env
        policy = "MultiInputPolicy" if isinstance(env.observation_space, gymnasium.spaces.Dict) else "MlpPolicy"
        defaults = {"n_steps": 16} if issubclass(algorithm, OnPolicyAlgorithm) else {"buffer_size": 10}
        if algorithm.__name__.endswith("PPO"):
            defaults |= {"batch_size": 16, "n_epochs": 1}
        elif algorithm.__name__ == "TRPO":
            defaults["batch_size"] = 16
        elif "buffer_size" in defaults:
            defaults["learning_starts"] = 1000
        defaults["policy_kwargs"] = {"net_arch": [16]}
        model = algorithm(policy, env, seed=seed, device="cpu", **defaults | options)
        for parameter in model.policy.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        return model

    return make_model


@pytest.fixture
def save_zoo_run(tmp_path):
    def save_zoo_run(model, env_id="Pendulum-v1", **config):
        (tmp_path / env_id).mkdir()
        model.save(tmp_path / f"{env_id}.zip")
        model.save(tmp_path / "best_model")
        for name, settings in (("config", config), ("args", {"env": env_id, "env_kwargs": None})):
            (tmp_path / env_id / f"{name}.yml").write_text(yaml.dump(OrderedDict(settings)))
        if normalizer := model.get_vec_normalize_env():
            normalizer.save(tmp_path / env_id / "vecnormalize.pkl")
        return tmp_path

    return save_zoo_run


@pytest.fixture
def assert_matches_sb3():
    def assert_matches_sb3(agent, model, env_id="Pendulum-v1", wrap=lambda env: env, convert_value=lambda value: value):
        """Compare with `model`, behind its own VecNormalize if it has one, and behind `wrap`."""
        env = gymnasium.make(env_id)
        wrapped = wrap(gymnasium.make(env_id))
        normalizer = model.get_vec_normalize_env()
        for seed in range(5):
            state = gymnasium.spaces.flatten(env.observation_space, env.reset(seed=seed)[0])
            state = torch.tensor(state[None], dtype=torch.float32)
            observation = wrapped.reset(seed=seed)[0]
            observation = normalizer.normalize_obs(observation) if normalizer else observation
            expected_action = model.predict(observation, deterministic=True)[0]
            if agent.is_discrete:
                assert agent(state).argmax() == expected_action
            else:
                expected_action = model.policy.scale_action(expected_action)
                np.testing.assert_allclose(agent(state)[0], expected_action, atol=1e-4)
            batch = model.policy.obs_to_tensor(observation)[0]
            if isinstance(model.policy, ActorCriticPolicy):
                value = model.policy.predict_values(batch).item()
            elif agent.is_discrete:
                is_quantile = hasattr(model, "quantile_net")
                value = (model.quantile_net(batch).mean(dim=1) if is_quantile else model.q_net(batch)).max().item()
            else:
                value = torch.stack(list(model.critic(batch, torch.tensor(expected_action[None])))).mean().item()
            expected_value = convert_value(normalizer.unnormalize_reward(value) if normalizer else value)
            assert agent.value(state).item() == pytest.approx(expected_value, rel=1e-4, abs=1e-3)

    return assert_matches_sb3
