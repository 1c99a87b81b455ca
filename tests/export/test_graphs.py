from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from stable_baselines3 import SAC, TD3

from sb3_sca import StructuredSACPolicy, StructuredTD3Policy
from sb3_sca.critic.actor import MlpActor
from sb3_sca.critic.critic import Critic
from sb3_sca.critic.network import StructuredCritic
from sb3_sca.critic.shape import CriticArchitecture
from sb3_sca.envs.batch import make_vec_env
from sb3_sca.export.graphs import export_actor, export_graphs
from sb3_sca.offline.cache import build_model
from sb3_sca.utils.onnx_export import export_onnx_model
from sb3_sca.wrappers import VecIdentifyCondition

pytestmark = pytest.mark.slow  # each fixture exports a torch module


def make_untrained_critic(task):
    """Random weights reveal an error in the preprocessing as well as fitted ones do."""
    model = build_model(task)
    network = StructuredCritic(
        CriticArchitecture(n_errors=model.n_errors, n_context=model.n_context, n_conditions=len(model.space), width=16)
    )
    torch.nn.init.normal_(network.change.gather.weight, std=0.2)
    features = model.features(model.typical_states(), np.zeros((64, len(model.space))))
    network.calibrate(torch.from_numpy(features), torch.tensor(model.space.nominal_theta).float(), 1.0)
    return Critic(model, export_onnx_model(network, features.shape[1]), network.shape)


def run_graph(graph, model):
    """Return the graph's outputs at some states and conditions, with those states and their θ."""
    states = model.typical_states()
    eta = model.space.sample(np.random.default_rng(0), len(states))
    inputs = {"state": np.float32(states), "eta": np.float32(eta)}
    return onnxruntime.InferenceSession(graph).run(None, inputs)[0], states, model.space.encode(eta)


@pytest.fixture(scope="module")
def plant_critic():
    return make_untrained_critic("pmsm")


@pytest.fixture(scope="module")
def env_critic():
    """An env's critic that has ONNX graphs and no torch weights, like one that was fitted from an agent."""
    critic = make_untrained_critic(
        {"env": "Pendulum-v1", "conditions": {"m": [0.4, 2.5], "g": {"range": [5, 18], "scale": "log"}}}
    )
    return replace(critic, shape=None, actor=replace(export_onnx_model(MlpActor(5, 1), 5), weights={}))


def test_exported_plant_critic_matches_the_critic(plant_critic):
    graphs = export_graphs(plant_critic)
    assert list(graphs) == ["critic"]
    values, states, theta = run_graph(graphs["critic"], plant_critic.model)
    np.testing.assert_allclose(values, plant_critic.compute_value(states, theta), rtol=1e-3)


def test_exported_env_critic_and_actor_match_the_critic(env_critic):
    graphs = export_graphs(env_critic)
    values, states, theta = run_graph(graphs["critic"], env_critic.model)
    np.testing.assert_allclose(values, env_critic.compute_value(states, theta), rtol=1e-3)
    torques = 2 * env_critic.get_initial_action(states, theta)
    np.testing.assert_allclose(run_graph(graphs["actor"], env_critic.model)[0], torques, atol=1e-5)


def test_non_adaptive_actor_is_exported_at_the_nominal_condition(env_critic):
    torques, states, theta = run_graph(export_graphs(replace(env_critic, adapts=False))["actor"], env_critic.model)
    nominal = np.broadcast_to(env_critic.model.space.nominal_theta, theta.shape)
    np.testing.assert_allclose(torques, 2 * env_critic.get_initial_action(states, nominal), atol=1e-5)


def test_discrete_actions_give_only_a_critic(env_critic, monkeypatch):
    monkeypatch.setattr(env_critic.model, "choices", np.eye(3), raising=False)
    assert list(export_graphs(env_critic)) == ["critic"]
    with pytest.raises(ValueError, match="discrete actions"):
        export_actor(env_critic)


def make_algorithm(algorithm, policy, critic, **policy_kwargs):
    env = VecIdentifyCondition(make_vec_env(critic.model.task, 1), critic.model)
    return algorithm(policy, env, policy_kwargs={"critic": critic, **policy_kwargs}, buffer_size=10)


@pytest.mark.parametrize(
    ("algorithm", "policy", "fixture_name"),
    [
        (TD3, StructuredTD3Policy, "plant_critic"),
        (SAC, StructuredSACPolicy, "plant_critic"),
        (SAC, StructuredSACPolicy, "env_critic"),
    ],
)
def test_exported_trained_actor_matches_predict(algorithm, policy, fixture_name, request):
    critic = request.getfixturevalue(fixture_name)
    if fixture_name == "env_critic":
        shape = CriticArchitecture(n_errors=1, n_context=3, n_conditions=2, width=16)
        critic = replace(critic, shape=shape)
    model = make_algorithm(algorithm, policy, critic)
    for parameter in model.actor.mu.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    actions, states, theta = run_graph(export_graphs(model.policy)["actor"], critic.model)
    np.testing.assert_allclose(actions, model.predict(np.hstack([states, theta]), deterministic=True)[0], atol=1e-3)


def test_lookahead_policy_is_rejected(plant_critic):
    with pytest.raises(ValueError, match="improve: lookahead"):
        export_graphs(make_algorithm(TD3, StructuredTD3Policy, plant_critic, improve="lookahead").policy)
