import pickle
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from sb3_contrib import TQC
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import A2C, DDPG, PPO, SAC, TD3
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_sca
from sb3_sca import Controller, StructuredPPOPolicy, StructuredTD3Policy, save_critic
from sb3_sca.callbacks import IdentificationCallback
from sb3_sca.wrappers import IdentifyCondition, VaryCondition

RANGES = {"m": [0.4, 2.5], "g": [5.6, 18.0]}


@pytest.fixture
def make_env(pendulum):
    return lambda: IdentifyCondition(VaryCondition(Monitor(gymnasium.make("Pendulum-v1")), RANGES), critic=pendulum)


def build_model(env, critic, **options):
    return TD3(StructuredTD3Policy, env, policy_kwargs={"critic": critic}, buffer_size=500, seed=0, **options)


def compute_return(model, env):
    """Return the reward of one seeded episode."""
    env = env if hasattr(env, "num_envs") else make_vec_env(lambda: env, 1)
    env.seed(3)
    return evaluate_policy(model, env, 1)[0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make_env: VecNormalize(make_vec_env(make_env, 1)),
        lambda make_env: VecFrameStack(make_vec_env(make_env, 1), 3),
        lambda make_env: TimeFeatureWrapper(make_env()),
        lambda make_env: wrappers.FrameStackObservation(wrappers.TimeAwareObservation(make_env()), 2),
        lambda make_env: wrappers.RescaleAction(make_env(), np.float32(0), np.float32(1)),
    ],
)
def test_outer_wrappers_change_nothing(wrap, make_env, pendulum, tmp_path):
    expected = compute_return(build_model(make_env(), pendulum), make_env())
    env = wrap(make_env)
    model = build_model(env, pendulum, gradient_steps=0).learn(120, IdentificationCallback())
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    for loaded in (model, TD3.load(tmp_path / "model"), StructuredTD3Policy.load(tmp_path / "policy")):
        assert compute_return(loaded, env) == pytest.approx(expected, rel=1e-3)


def test_a_later_env_may_be_normalised(make_env, pendulum, tmp_path):
    model = build_model(make_env(), pendulum)
    expected = compute_return(model, make_env())
    model.save(tmp_path / "model")
    model.set_env(VecNormalize(make_vec_env(make_env, 1)))
    for loaded in (model, TD3.load(tmp_path / "model", VecNormalize(make_vec_env(make_env, 1)))):
        assert compute_return(loaded, loaded.get_env()) == pytest.approx(expected, rel=1e-3)


def make_env_with_other_ranges():
    return IdentifyCondition(VaryCondition(Monitor(gymnasium.make("Pendulum-v1")), RANGES | {"m": [0.25, 4]}))


@pytest.mark.parametrize(
    "entry_point",
    [
        lambda model, env, path: model.set_env(env),
        lambda model, env, path: model.save(path) or TD3.load(path, env),
        lambda model, env, path: model.learn(1, EvalCallback(env)),
        lambda model, env, path: evaluate_policy(model, env, 1),
        lambda model, env, path: model.predict(env.reset()[0]),
    ],
)
def test_an_env_that_codes_the_condition_otherwise_is_refused_at_every_entry_point(
    entry_point, make_env, pendulum, tmp_path
):
    with pytest.raises(ValueError, match="fitted for the conditions"):
        entry_point(build_model(make_env(), pendulum), make_env_with_other_ranges(), tmp_path / "model.zip")


def test_conditions_in_another_order_are_taken_in_the_critics(make_env, pendulum):
    model = build_model(make_env(), pendulum)
    env = IdentifyCondition(VaryCondition(gymnasium.make("Pendulum-v1"), dict(sorted(RANGES.items()))))
    observation = env.reset(seed=0, options={"eta": {"m": 2, "g": 7}})[0]
    for _ in range(20):
        observation = env.step(model.predict(observation)[0])[0]
    assert pendulum.model.space.decode(observation[3:].astype(float)) == pytest.approx([2, 7], rel=0.02)


def test_observations_that_were_changed_on_the_way_are_refused(make_env, pendulum):
    with pytest.raises(ValueError, match="changes the observation's values"):
        build_model(wrappers.TransformObservation(make_env(), np.negative, None), pendulum).learn(5)
    with pytest.raises(ValueError, match="can't have given"):
        evaluate_policy(build_model(make_env(), pendulum), wrappers.NormalizeObservation(make_env()), 5)


def test_critics_are_never_mixed(make_env, pendulum, tmp_path):
    other = replace(pendulum, adapts=False)
    save_critic(other, tmp_path / "other.sca")
    build_model(make_env(), pendulum).save(tmp_path / "model")
    with pytest.raises(ValueError, match="trained on another critic"):
        build_model(make_env(), other).set_parameters(tmp_path / "model")
    for objects in ({"critic": tmp_path / "other.sca"}, {"policy_kwargs": {"critic": str(tmp_path / "other.sca")}}):
        assert not TD3.load(tmp_path / "model", custom_objects=objects).policy.structured.adapts
    assert TD3.load(tmp_path / "model").policy.structured.adapts


@pytest.mark.parametrize("improve", ["actor", "lookahead"])
def test_a_critic_that_must_not_adapt_is_held_at_the_nominal_condition(improve, make_env, pendulum):
    states = [[np.cos(angle), np.sin(angle), 0] for angle in (0.14, 0.05, -0.02)]  # the first may saturate at both
    rows = np.float32([[*x, *theta] for theta in (pendulum.model.space.nominal_theta, (0.8, 0.8)) for x in states])
    for adapts in (True, False):
        kwargs = {"critic": replace(pendulum, adapts=adapts), "improve": improve}
        actions = TD3(StructuredTD3Policy, make_env(), policy_kwargs=kwargs, buffer_size=9).predict(rows)[0]
        assert np.allclose(*np.split(actions, 2)) != adapts


def test_a_discount_that_is_changed_later_is_refused(make_env, pendulum):
    model = build_model(make_env(), pendulum)
    model.gamma = 0.9
    with pytest.raises(ValueError, match=r"gamma=0\.9\."):
        model.learn(1)


def test_a_policy_for_another_algorithm_is_named(make_env, pendulum):
    with pytest.raises(ValueError, match=r"PPO can't use StructuredTD3Policy\. Use StructuredPPOPolicy"):
        PPO(StructuredTD3Policy, make_env(), policy_kwargs={"critic": pendulum})


@pytest.mark.parametrize("stock_class", [TD3, SAC, TQC, PPO, A2C])
def test_the_stock_class_and_the_structured_class_train_the_same_model(stock_class, make_env, pendulum, tmp_path):
    structured_class = getattr(sb3_sca, f"Structured{stock_class.__name__}")
    options = {"n_steps": 64} if stock_class in (PPO, A2C) else {"buffer_size": 200}
    options |= {"policy_kwargs": {"critic": pendulum}, "seed": 0}
    direct = structured_class("MlpPolicy", make_env(), **options)
    initial = direct.policy.parameters_to_vector()
    direct.learn(110).save(tmp_path / "model")
    dispatched = stock_class(direct.policy_class, make_env(), **options).learn(110)
    assert not np.array_equal(direct.policy.parameters_to_vector(), initial)
    for model in (dispatched, stock_class.load(tmp_path / "model"), structured_class.load(tmp_path / "model")):
        assert type(model) is structured_class
        np.testing.assert_array_equal(model.policy.parameters_to_vector(), direct.policy.parameters_to_vector())


def test_other_policies_stay_stock_and_are_refused_by_a_structured_class():
    assert type(TD3("MlpPolicy", "Pendulum-v1", buffer_size=9)) is TD3
    with pytest.raises(ValueError, match="needs a structured policy, not TD3Policy"):
        sb3_sca.StructuredTD3(TD3.policy_aliases["MlpPolicy"], "Pendulum-v1")


@pytest.mark.parametrize("algorithm", [TD3, DDPG])
def test_a_model_can_be_pickled(algorithm, make_env, pendulum):
    model = algorithm(StructuredTD3Policy, make_env(), policy_kwargs={"critic": pendulum}, buffer_size=9)
    model.env = None
    copy = pickle.loads(pickle.dumps(model))
    assert isinstance(copy, algorithm) and isinstance(copy, sb3_sca.StructuredTD3)
    assert compute_return(copy, make_env()) == compute_return(model, make_env())


@pytest.mark.parametrize(("algorithm", "policy"), [(TD3, StructuredTD3Policy), (A2C, StructuredPPOPolicy)])
def test_a_controller_acts_as_the_saved_model_does(algorithm, policy, make_env, pendulum, tmp_path):
    model = algorithm(policy, make_env(), policy_kwargs={"critic": pendulum}, seed=0).learn(130)
    model.save(tmp_path / "model")
    controller = Controller.load(tmp_path / "model.zip")
    env = make_env()
    observation, _ = env.reset(seed=1)
    action = None
    for _ in range(60):
        deployed = controller.act(observation[:3], applied=action)
        action = model.predict(observation, deterministic=True)[0]
        np.testing.assert_allclose(deployed, action, atol=0.02)
        observation = env.step(action)[0]


@pytest.mark.slow
def test_a_controller_opens_a_model_of_0_2_0_and_names_a_stock_one(tmp_path):
    path = Path(__file__).parents[1] / "data/td3-0.2.0.zip"
    model = TD3.load(path)
    state = np.r_[0.3, 0, -0.2, 0, 0, 0, np.eye(3).ravel(), 0, 0, 0]
    row = np.r_[np.delete(state, 1), model.policy.structured.model.space.nominal_theta]
    np.testing.assert_allclose(Controller.load(path).act(state), model.predict(row)[0], atol=1e-5)
    PPO("MlpPolicy", "Pendulum-v1").save(tmp_path / "stock")
    with pytest.raises(ValueError, match="nor a saved SB3 model with a structured policy"):
        Controller.load(tmp_path / "stock.zip")


def test_from_env_takes_the_wrappers_critic_and_never_opens_the_agent_that_it_names():
    path = Path(__file__).parents[1] / "data/agent-0.3.0.sca"
    critic = sb3_sca.load_critic(path)
    task = critic.model.task
    assert not Path(task.agent).exists()
    env = IdentifyCondition(VaryCondition(gymnasium.make(task.env), task.conditions), critic=path)
    assert build_model(env, "from_env", gamma=task.discount).policy.structured.fingerprint == critic.fingerprint
