import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_sca import Controller, load_critic
from sb3_sca.wrappers import VaryCondition

DATA = Path(__file__).parents[1] / "data"


def make_pendulum(schedule="per_episode"):
    return VaryCondition(gymnasium.make("Pendulum-v1", max_episode_steps=50), {"m": [0.4, 2.5]}, schedule, check=False)


def make_quadrotor():
    return gymnasium.make("sca/Quadrotor-v0", schedule="per_episode", max_episode_steps=50)


@pytest.fixture(params=["pendulum", "critic"])
def critic_and_factory(request):
    return request.getfixturevalue(request.param), make_pendulum if request.param == "pendulum" else make_quadrotor


def run_with_act(critic, env, seed, step_count):
    """Return the actions of a controller that serves one env and is reset with it."""
    controller = Controller(critic)
    observation, _ = env.reset(seed=seed)
    actions = []
    for _ in range(step_count):
        actions.append(controller.act(observation))
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        if terminated or truncated:
            observation, _ = env.reset()
            controller.reset()
    return actions


@pytest.mark.parametrize("passes_episode_start", [True, False])
@pytest.mark.parametrize("passes_state", [True, False])
def test_interleaved_envs_have_separate_states(critic_and_factory, passes_state, passes_episode_start):
    critic, make_env = critic_and_factory
    controller = Controller(critic)
    envs = [make_env() for _ in range(3)]
    observations = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    states = [None] * 3
    actions = [[], [], []]
    for step in range(100):
        for index, env in enumerate(envs):
            episode_start = np.array([step % 50 == 0]) if passes_episode_start else None
            action, state = controller.predict(observations[index], states[index], episode_start)
            states[index] = state if passes_state else None
            assert env.action_space.contains(action)
            actions[index].append(action)
            observations[index], _, _, truncated, _ = env.step(action)
            if truncated:
                observations[index], _ = env.reset()
    expected = [run_with_act(critic, make_env(), seed, 100) for seed in range(3)]
    np.testing.assert_allclose(actions, expected, atol=1e-4)


def test_a_vector_env_needs_no_episode_start(critic):
    options = {"env_kwargs": {"schedule": "per_episode", "max_episode_steps": 30}, "seed": 0}
    results = []
    for passes_episode_start in (True, False):
        controller = Controller(critic)
        envs = make_vec_env("sca/Quadrotor-v0", 3, **options)
        observations = envs.reset()
        dones = np.ones(3, dtype=bool)
        for step in range(70):
            if step == 11:  # the episodes no longer end together
                observations[1], _ = envs.envs[1].reset()
                dones[1] = True
            actions, _ = controller.predict(observations, episode_start=dones if passes_episode_start else None)
            observations, _, dones, _ = envs.step(actions)
        results.append(observations)
    np.testing.assert_array_equal(*results)


def test_a_jump_of_the_condition_or_high_noise_is_not_detected_as_a_reset(critic):
    after = {"mass": 1.1, "inertia_scale": 3.0, "rotor1_gain": 0.7}
    schedule = {"kind": "abrupt", "at": 30, "before": {"mass": 2.5}, "after": after}
    env = gymnasium.make("sca/Quadrotor-v0", schedule=schedule, sensor_noise=0.02)
    expected = run_with_act(critic, env, 0, 80)
    controller = Controller(critic)
    observation, _ = env.reset(seed=0)
    for expected_action in expected:
        np.testing.assert_allclose(controller.predict(observation)[0], expected_action, atol=1e-3)
        observation = env.step(expected_action)[0]


def test_a_state_can_be_used_again_and_pickled(critic):
    controller = Controller(critic)
    env = gymnasium.make("sca/Quadrotor-v0")
    observation, _ = env.reset(seed=0)
    state = None
    history = []
    for _ in range(140):  # past a checkpoint
        action, next_state = controller.predict(observation, state)
        history.append((observation, state, action))
        observation = env.step(action)[0]
        state = next_state
    for observation, state, expected in (history[135], history[20], history[135]):
        np.testing.assert_array_equal(controller.predict(observation, state)[0], expected)
        np.testing.assert_array_equal(controller.predict(observation, pickle.loads(pickle.dumps(state)))[0], expected)


def test_estimate_and_fallback_cover_every_env(pendulum):
    controller = Controller(pendulum)
    envs = make_vec_env(lambda: make_pendulum("constant"), 3, seed=0)
    observations = envs.reset()
    for index, mass in enumerate([0.6, 2.0, 9.0]):
        envs.env_method("set_condition", {"m": mass}, indices=index)
    state = None
    for _ in range(45):
        actions, state = controller.predict(observations, state)
        observations, *_ = envs.step(actions)
    assert controller.estimate.eta["m"][:2] == pytest.approx([0.6, 2.0], rel=0.02)
    assert controller.estimate.state.shape == (3, 3)
    assert controller.fallback[:2] == [None, None]
    assert "coverage" in controller.fallback[2]


def test_a_users_fallback_acts_only_in_the_rejected_envs_of_a_batch(pendulum):
    controller = Controller(pendulum, fallback=lambda measurement, reference: [1.234])
    envs = make_vec_env(lambda: make_pendulum("constant"), 2, seed=0)
    observations = envs.reset()
    envs.env_method("set_condition", {"m": 9.0}, indices=1)
    for _ in range(45):
        actions, _ = controller.predict(observations)
        observations, *_ = envs.step(actions)
    assert np.isclose(actions[:, 0], 1.234).tolist() == [False, True]


@pytest.mark.parametrize("n_envs", [1, 4])
def test_vec_normalize_changes_nothing(critic_and_factory, n_envs):
    critic, make_env = critic_and_factory
    controller = Controller(critic)
    expected = evaluate_policy(controller, make_vec_env(make_env, n_envs, seed=0), 4)
    assert evaluate_policy(controller, VecNormalize(make_vec_env(make_env, n_envs, seed=0)), 4) == expected


def test_observations_in_another_scale_are_rejected(critic_and_factory):
    critic, make_env = critic_and_factory
    envs = make_vec_env(lambda: gymnasium.wrappers.NormalizeObservation(make_env()), 2, seed=0)
    with pytest.raises(ValueError, match="needs the env's own units"):
        evaluate_policy(Controller(critic), envs, 6)


def test_a_foreign_state_is_rejected(pendulum):
    controller = Controller(pendulum)
    observation = np.array([1.0, 0.0, 0.0])
    _, state = controller.predict(observation)
    with pytest.raises(ValueError, match="state is for 1 envs, but the observation has 2"):
        controller.predict([observation] * 2, state)
    with pytest.raises(ValueError, match="what predict returned for this critic"):
        Controller(load_critic(DATA / "agent-0.3.0.sca")).predict(observation, state)
