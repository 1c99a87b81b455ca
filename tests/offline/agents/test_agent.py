"""A loaded agent acts and values as SB3's own model does, or `fit` refuses it with the cause."""

import base64
import io
import json
import pickle
import sys
import types
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_sca import fit
from sb3_sca.utils.onnx_export import to_onnx
from sb3_sca.utils.onnx_model import OnnxModel


def fit_pendulum(agent, **changes):
    return fit({"env": "Pendulum-v1", "agent": agent, "conditions": {"m": [0.5, 2]}} | changes, progress=False)


def rewrite_archive(path, attributes=None, **members):
    """Replace `attributes` of a saved model, and `members` of its archive. None deletes a member."""
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    contents["data"] = json.dumps(json.loads(contents["data"]) | (attributes or {}))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (contents | members).items():
            if content is not None:
                archive.writestr(name, content)


def encode(content):
    return {":serialized:": base64.b64encode(content).decode()}


def serialize_weights(weights, **options):
    torch.save(weights, stream := io.BytesIO(), **options)
    return {"policy.pth": stream.getvalue()}


@pytest.mark.parametrize(
    ("algorithm", "env_id", "options"),
    [
        *((algorithm, "Pendulum-v1", {}) for algorithm in (PPO, A2C, TRPO, SAC, TD3, DDPG, TQC, CrossQ)),
        *((algorithm, "Pendulum-v1", {"use_sde": True}) for algorithm in (PPO, SAC)),
        *((algorithm, "CartPole-v1", {}) for algorithm in (DQN, QRDQN, PPO)),
        (SAC, "DictPendulum-v0", {}),
    ],
)
def test_every_algorithm_acts_and_values_as_in_sb3(
    algorithm, env_id, options, make_model, open_agent, assert_matches_sb3, tmp_path
):
    model = make_model(algorithm, env_id, **options)
    model.save(tmp_path / "agent")
    agent = open_agent(tmp_path / "agent", env_id)
    assert_matches_sb3(agent, model, env_id)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env_id"), [(CrossQ, "Pendulum-v1"), (SAC, "DictPendulum-v0")])
def test_an_agent_exports_to_onnx(algorithm, env_id, make_model, open_agent, tmp_path):
    make_model(algorithm, env_id).save(tmp_path / "agent")
    agent = open_agent(tmp_path / "agent", env_id)
    states = torch.rand(3, len(agent.limits))
    graph = OnnxModel(to_onnx(agent, {"input": states.shape[1]}, "output"))
    np.testing.assert_allclose(graph(states.numpy()), agent(states), atol=1e-5)


def test_sb3_1_agent_with_dict_observations_loads_without_gym(make_model, open_agent, assert_matches_sb3, tmp_path):
    env = gymnasium.make("DictPendulum-v0")
    env.observation_space = gymnasium.spaces.Dict(sorted(env.observation_space.items()))  # as `gym` sorted its keys
    model = make_model(SAC, env)
    model.save(path := tmp_path / "agent.zip")
    old_spaces = {
        name: encode(pickle.dumps(getattr(model, name), protocol=3).replace(b"cgymnasium.", b"cgym."))
        for name in ("observation_space", "action_space")
    }
    legacy_weights = serialize_weights(model.policy.state_dict(), _use_new_zipfile_serialization=False)
    rewrite_archive(path, old_spaces | {"policy_kwargs": {"net_arch": [16], "device": "cuda"}}, **legacy_weights)
    assert_matches_sb3(open_agent(path, "DictPendulum-v0"), model, "DictPendulum-v0")


def test_sb3_1_agent_with_shared_layers_loads(make_model, open_agent, assert_matches_sb3, tmp_path):
    model = make_model(PPO, "Pendulum-v1", policy_kwargs={"net_arch": {"pi": [16, 8], "vf": [16]}})
    extractor = model.policy.mlp_extractor
    extractor.value_net[0] = extractor.policy_net[0]
    weights = {name: value for name, value in model.policy.state_dict().items() if "mlp_extractor" not in name}
    weights |= extractor.policy_net[0].state_dict(prefix="mlp_extractor.shared_net.0.")
    weights |= extractor.policy_net[2].state_dict(prefix="mlp_extractor.policy_net.0.")
    model.save(path := tmp_path / "agent.zip")
    rewrite_archive(path, {"policy_kwargs": {"net_arch": [16, {"pi": [8]}]}}, **serialize_weights(weights))
    assert_matches_sb3(open_agent(path), model)


class NegatedPolicy(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return -super()._predict(observation, deterministic)


@pytest.mark.parametrize(
    ("algorithm", "policy", "env_id", "message"),
    [
        (MaskablePPO, "MlpPolicy", "CartPole-v1", "action masks"),
        (RecurrentPPO, "MlpLstmPolicy", "Pendulum-v1", "recurrent policy"),
        (ARS, "LinearPolicy", "Pendulum-v1", "no critic"),
        (PPO, NegatedPolicy, "Pendulum-v1", "NegatedPolicy computes actions differently"),
    ],
)
def test_unsupported_policy_is_refused(algorithm, policy, env_id, message, tmp_path):
    algorithm(policy, env_id).save(tmp_path / "agent")
    conditions = {"length": [0.3, 1]} if env_id == "CartPole-v1" else {"m": [0.5, 2]}
    with pytest.raises(ValueError, match=message):
        fit_pendulum(tmp_path / "agent.zip", env=env_id, conditions=conditions)


@pytest.mark.parametrize("is_installed", [False, True])
def test_sbx_agent_is_refused_as_jax(is_installed, make_model, tmp_path, monkeypatch):
    make_model(SAC, "Pendulum-v1").save(path := tmp_path / "agent.zip")
    policy_class = encode(b"csbx.sac.policies\nSACPolicy\n.") | {"__module__": "sbx.sac.policies"}
    rewrite_archive(path, {"policy_class": policy_class}, **{"policy.pth": None})
    module = types.SimpleNamespace(SACPolicy=object) if is_installed else None
    monkeypatch.setitem(sys.modules, "sbx.sac.policies", module)
    with pytest.raises(ValueError, match=r"SBX.*JAX"):
        fit_pendulum(path)


@pytest.mark.parametrize(
    ("attributes", "members"),
    [
        ({}, {"data": "[1]"}),
        ({}, {"data": '{"gamma": 0.99}'}),
        ({}, {"policy.pth": None}),
        ({}, {"policy.pth": b"damaged"}),
        ({}, serialize_weights({"log_std": torch.zeros(7)})),
        ({}, serialize_weights({"log_std": torch.tensor([np.nan])})),
        ({"gamma": "high"}, {}),
        ({"policy_kwargs": {"no_such_option": 1}}, {}),
        *(
            ({name: value}, {})
            for name in ("policy_class", "observation_space", "_last_obs", "ep_info_buffer")
            for value in (encode(b"damaged"), 7)
        ),
    ],
)
def test_damaged_agent_is_refused_with_its_path(attributes, members, make_model, tmp_path):
    make_model(PPO, "Pendulum-v1").save(path := tmp_path / "agent.zip")
    rewrite_archive(path, attributes, **members)
    with pytest.raises(ValueError, match=r"agent\.zip"):
        fit_pendulum(path)


@pytest.mark.parametrize(
    ("env_id", "config", "changes", "message"),
    [
        ("MountainCarContinuous-v0", {}, {}, "trained on MountainCarContinuous-v0"),
        ("Pendulum-v1", {}, {"discount": 0.9}, "gamma=0.99.*discount is 0.9"),
        ("Pendulum-v1", {"normalize": True}, {}, "vecnormalize.pkl is missing"),
        ("Pendulum-v1", {"frame_stack": 4}, {}, "frame_stack=4"),
        ("Pendulum-v1", {"env_wrapper": "sb3_contrib.common.wrappers.TimeFeatureWrapper"}, {}, "observes 3.*gives 4"),
        ("Pendulum-v1", {"env_kwargs": "g=5"}, {}, "env_kwargs"),
        ("Pendulum-v1", {}, {"agent": "nowhere"}, "no agent 'nowhere'"),
    ],
)
def test_agent_that_does_not_match_the_task_is_refused(env_id, config, changes, message, make_model, save_zoo_run):
    run = save_zoo_run(make_model(PPO, env_id), env_id, **config)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        fit_pendulum(**{"agent": run} | changes)


def test_agent_that_scored_far_more_in_training_is_refused(make_model, tmp_path):
    env = gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1", max_episode_steps=10), lambda reward: 0.0)
    make_model(PPO, Monitor(env)).learn(64).save(tmp_path / "agent")
    with pytest.raises(ValueError, match=r"scored 0 in training, but scores -1\d\d\d"):
        fit_pendulum(tmp_path / "agent.zip")
