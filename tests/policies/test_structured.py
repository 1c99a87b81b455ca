import gymnasium
import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.vec_env import VecNormalize

from sb3_sca import PlantVecEnv, StructuredSACPolicy, StructuredTD3Policy
from sb3_sca.callbacks import AdaptationMetricsCallback, IdentificationCallback
from sb3_sca.export.graphs import export_actor
from sb3_sca.offline.plants.validation import evaluate_cases, sample_cases
from sb3_sca.plants.quadrotor.symmetry import to_body
from sb3_sca.wrappers import (
    CanonicalObservation,
    IdentifyCondition,
    VaryCondition,
    VecCanonicalObservation,
    VecIdentifyCondition,
)

for_td3_and_sac = pytest.mark.parametrize(
    ("algorithm", "policy"), [(TD3, StructuredTD3Policy), (SAC, StructuredSACPolicy)]
)


def make_env(**kwargs):
    return CanonicalObservation(IdentifyCondition(gymnasium.make("sca/Quadrotor-v0", **kwargs)))


def compute_excess_cost(model, critic):
    def act(states, theta, last):
        return model.predict(to_body(np.hstack([states, theta]), 0), deterministic=True)[0].astype(float)

    result = evaluate_cases(critic.model, act, sample_cases(critic.model, np.random.default_rng(5), 30))
    return result.costs.sum() / result.optima.sum() - 1


def make_body_frame_envs(n):
    return VecCanonicalObservation(VecIdentifyCondition(PlantVecEnv("quadrotor", n)), "body")


@for_td3_and_sac
@pytest.mark.slow
def test_actor_learns_while_the_critic_stays_bit_identical(algorithm, policy, critic):
    extra = {"policy_delay": 1} if algorithm is TD3 else {"ent_coef": 0.002}
    options = {
        "policy_kwargs": {"critic": critic},
        "learning_rate": lambda remaining: 3e-3 * remaining,
        "buffer_size": 32_000,
    }
    model = algorithm(policy, make_body_frame_envs(32), seed=0, device="cpu", **options, **extra)
    probe = torch.tensor(model.env.reset()), torch.linspace(-1, 1, 128).reshape(32, 4)
    frozen_q = model.critic(*probe)[0]
    assert compute_excess_cost(model, critic) > 1
    model.learn(32_000)
    assert compute_excess_cost(model, critic) < 0.05
    assert torch.equal(model.critic(*probe)[0], frozen_q)
    assert not list(model.critic.optimizer.state)
    assert model.critic.source is critic  # the env is as fitted, so nothing was corrected


@for_td3_and_sac
def test_saved_model_outlives_its_critic_file(algorithm, policy, critic_file, tmp_path):
    env = make_env()
    model = algorithm(policy, env, policy_kwargs={"critic": str(critic_file)}, buffer_size=1000).learn(130)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    critic_file.unlink()
    observation = env.reset(seed=0)[0]
    expected = model.predict(observation, deterministic=True)[0]
    resumed = algorithm.load(tmp_path / "model", env)
    for loaded in (algorithm.load(tmp_path / "model"), policy.load(tmp_path / "policy"), resumed):
        np.testing.assert_array_equal(loaded.predict(observation, deterministic=True)[0], expected)
    resumed.learn(20, reset_num_timesteps=False)
    assert (resumed.predict(observation, deterministic=True)[0] != expected).any()


def test_q_is_the_negative_backup_and_has_its_gradient(critic, reference):
    env = IdentifyCondition(gymnasium.make("sca/Quadrotor-v0"))
    q = TD3(StructuredTD3Policy, env, policy_kwargs={"critic": critic}, buffer_size=10, device="cpu").critic
    case = reference["transitions"][2]
    theta = critic.model.space.encode(critic.model.space.vector(case["eta"]))
    observation = torch.tensor([[*case["state"], *theta]], dtype=torch.float32)
    action = torch.tensor([case["action"]], requires_grad=True)
    expected = -(case["cost"] + 0.99 * critic.compute_value(np.array([case["next_state"]]), theta[None])[0])
    for candidate in (action, action.detach()):
        assert q(observation, candidate)[1].item() == pytest.approx(expected, rel=1e-5)
    q.q1_forward(observation.repeat(2, 1), action.repeat(2, 1)).mean().backward()
    forward, backward = (
        q(observation.repeat(4, 1), action.detach() + h * torch.eye(4))[0].detach() for h in (0.05, -0.05)
    )
    np.testing.assert_allclose(action.grad[0], (forward - backward)[:, 0] / 0.1, atol=2e-3)


def test_lookahead_needs_no_training(critic):
    kwargs = {"critic": critic, "improve": "lookahead"}
    assert (
        compute_excess_cost(
            SAC(StructuredSACPolicy, make_body_frame_envs(1), policy_kwargs=kwargs, buffer_size=10), critic
        )
        < 0.005
    )


@pytest.mark.parametrize(
    "options", [{"use_sde": True}, {"n_steps": 3}, {"policy_kwargs": {"critic": "from_env", "net_arch": [16]}}]
)
def test_sac_options_train(options, critic):
    model = SAC(StructuredSACPolicy, make_env(), buffer_size=500, **{"policy_kwargs": {"critic": critic}} | options)
    before = torch.nn.utils.parameters_to_vector(model.actor.parameters()).detach()
    after = torch.nn.utils.parameters_to_vector(model.learn(120).actor.parameters())
    assert after.isfinite().all() and not torch.equal(before, after)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (make_env, {"gamma": 0.95}, "discount of 0.99.*gamma=0.95"),
        (make_env, {"policy_kwargs": {}}, "needs policy_kwargs"),
        (make_env, {"policy_kwargs": {"critic": "gone.sca"}}, "no critic file 'gone.sca'"),
        (lambda: gymnasium.make("sca/Quadrotor-v0"), {}, r"shape \(18,\).*IdentifyCondition"),
        (lambda: make_env(parameters={"arm": 0.1}), {}, "arm = 0.228"),
        (lambda: make_env(conditions={"mass": [1, 2]}), {}, "fitted for the conditions"),
        (lambda: gymnasium.wrappers.NormalizeObservation(make_env()), {}, "changes the observation's values"),
        (lambda: IdentifyCondition(gymnasium.make("sca/PMSM-v0")), {}, "task 'quadrotor'.*'pmsm'"),
    ],
)
def test_mismatches_are_named(env, options, message, critic):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        TD3(StructuredTD3Policy, env(), **{"policy_kwargs": {"critic": critic}} | options)


def test_rewards_may_be_normalised(critic):
    env = VecNormalize(make_body_frame_envs(2), norm_obs=False)
    model = TD3(StructuredTD3Policy, env, policy_kwargs={"critic": critic}, buffer_size=500, seed=0).learn(120)
    assert model.actor.mu[0].weight[:, 4:].abs().max() > 0


def test_a_loaded_model_refuses_another_discount(critic, tmp_path):
    TD3(StructuredTD3Policy, make_env(), policy_kwargs={"critic": critic}, buffer_size=10).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"gamma=0\.9\."):
        TD3.load(tmp_path / "model", make_env(), gamma=0.9)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("improve", ["actor", "lookahead"])
@for_td3_and_sac
def test_it_trains_on_a_gpu_and_acts_alike_on_a_cpu(algorithm, policy, improve, critic, tmp_path):
    env = make_env()
    model = algorithm(policy, env, policy_kwargs={"critic": critic, "improve": improve}, buffer_size=500)
    model.learn(300, [IdentificationCallback(), AdaptationMetricsCallback()]).save(tmp_path / "model")
    assert model.device.type == "cuda"
    observation = env.reset(seed=0)[0]
    on_cpu = algorithm.load(tmp_path / "model", device="cpu").predict(observation, deterministic=True)[0]
    np.testing.assert_allclose(model.predict(observation, deterministic=True)[0], on_cpu, atol=1e-4)
    if improve == "lookahead":  # which has no actor to export
        return
    state = env.get_wrapper_attr("simulator").states.astype(np.float32)
    actions = [
        InferenceSession(export_actor(candidate.policy)).run(None, {"state": state, "eta": np.float32([[2, 1, 1]])})[0]
        for candidate in (model, algorithm.load(tmp_path / "model", device="cpu"))
    ]
    np.testing.assert_allclose(*actions, atol=1e-5)
    assert next(model.actor.parameters()).is_cuda


@for_td3_and_sac
def test_an_untrained_policy_is_the_stored_actor_even_at_the_action_bounds(algorithm, policy, pendulum):
    env = IdentifyCondition(VaryCondition(gymnasium.make("Pendulum-v1"), {"m": [0.4, 2.5]}), critic=pendulum)
    model = algorithm(policy, env, policy_kwargs={"critic": pendulum}, buffer_size=9)
    states = pendulum.model.typical_states()
    theta = np.full((len(states), 2), 0.5)
    expected = 2 * pendulum.get_initial_action(states, theta).clip(-1, 1)
    assert (np.abs(expected) == 2).any()
    np.testing.assert_allclose(model.predict(np.hstack([states, theta]), deterministic=True)[0], expected, atol=1e-5)
