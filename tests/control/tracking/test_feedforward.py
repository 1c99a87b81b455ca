import gymnasium
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from stable_baselines3 import TD3

from sb3_sca import Controller, PlantVecEnv
from sb3_sca.control.newton_lookahead import NewtonLookahead
from sb3_sca.estimation.window import identify_window
from sb3_sca.plants.quadrotor.symmetry import rotate_yaw
from sb3_sca.policies import StructuredTD3Policy
from sb3_sca.wrappers import CanonicalObservation, IdentifyCondition, VecIdentifyCondition
from sb3_sca.wrappers.steps import STEP_KEY, Steps

HOVER = np.r_[np.zeros(6), np.eye(3).ravel(), np.zeros(3)]
HEAVY = {"mass": 2.1, "inertia_scale": 1.5, "rotor1_gain": 0.9}
PHASE = 2 * np.pi / 500 * np.arange(600)
EIGHT = np.column_stack([np.sin(PHASE), np.sin(2 * PHASE) / 2, 0 * PHASE, 0.3 + 0.3 * np.sin(PHASE)])


def make_wrapped_env(path, **settings):
    return IdentifyCondition(gymnasium.make("sca/Quadrotor-v0", path=path, **settings))


def make_lookahead_policy(critic):
    lookahead = NewtonLookahead(critic)

    def select_actions(observations):
        states, theta = np.split(np.atleast_2d(observations), [critic.model.n_state], axis=1)
        return lookahead(states.astype(float), theta.astype(float))

    return select_actions


@pytest.mark.slow
def test_an_sb3_policy_tracks_a_figure_eight_with_its_heading(critic):
    env = CanonicalObservation(make_wrapped_env(EIGHT))
    model = TD3(StructuredTD3Policy, env, buffer_size=1, policy_kwargs={"critic": critic, "improve": "lookahead"})
    observation, _ = env.reset(seed=0, options={"state": np.r_[0.5, HOVER[1:]], "eta": HEAVY})
    states = []
    infos = []
    rewards = []
    for _ in range(450):
        observation, reward, _, _, info = env.step(model.predict(observation, deterministic=True)[0])
        states.append(env.unwrapped.simulator.states[0].copy())
        infos.append(info)
        rewards.append(reward)
    final_states = np.array(states[300:])
    assert np.sqrt(np.mean(np.sum(final_states[:, :3] ** 2, axis=1))) < 0.01
    assert np.abs(np.arctan2(final_states[:, 9], final_states[:, 6]) - EIGHT[301:451, 3]).max() < np.radians(5)

    # The transitions for training are the plant's, without the feed-forward's transformation.
    steps = Steps.split(np.array([info[STEP_KEY] for info in infos[300:]]), critic.model)
    np.testing.assert_allclose(steps.rewards(critic.model), rewards[300:], atol=2e-4)
    assert np.abs(steps.compute_state_errors(critic.model)[:, :3]).max() < 1e-3
    window = identify_window(critic.model, [info["transition"] for info in infos[-60:]], np.zeros(3))
    assert window.fits
    assert critic.model.space.decode(window.theta)[0] == pytest.approx(2.1, rel=0.01)


def test_a_far_waypoint_is_reached_with_a_bounded_tilt(critic):
    env = make_wrapped_env([0, 0, 0], max_episode_steps=600)
    select_actions = make_lookahead_policy(critic)
    observation, _ = env.reset(seed=0, options={"state": HOVER, "eta": HEAVY})
    env.unwrapped.set_goal([6, -6, 0])
    goal = np.zeros(3)
    for _ in range(500):
        observation, _, crashed, _, info = env.step(select_actions(observation)[0])
        state = env.unwrapped.simulator.states[0]
        goal += info["goal_shift"]
        assert not crashed
        assert state[14] > np.cos(np.radians(45))
    np.testing.assert_allclose(goal + state[:3], [6, -6, 0], atol=0.02)


def test_the_canonical_observation_is_invariant_to_yaw(reference, rng):
    state = np.array(reference["optima"][1]["state"])
    actions = rng.uniform(-0.2, 0.1, (10, 4))

    def collect_observations(angle):
        path = np.column_stack([Rotation.from_euler("z", angle).apply(EIGHT[:, :3]), EIGHT[:, 3] + angle])
        env = CanonicalObservation(make_wrapped_env(path, sensor_noise=0))
        env.reset(options={"state": rotate_yaw(state, angle), "eta": {}})
        return [env.step(action)[0] for action in actions]

    np.testing.assert_allclose(collect_observations(2.0), collect_observations(0.0), atol=5e-3)


def test_drives_in_a_batch_follow_each_episodes_path(stored_critic):
    plant_envs = PlantVecEnv("pmsm", 2, "per_episode", max_episode_steps=120, path="random")
    envs = VecIdentifyCondition(plant_envs)
    select_actions = make_lookahead_policy(stored_critic("pmsm"))
    states = []
    envs.seed(0)
    observations = envs.reset()
    for _ in range(239):
        observations = envs.step(select_actions(observations))[0]
        states.append(plant_envs.simulator.states.copy())
    currents, _, references = np.split(np.array(states[170:]), [2, 3], axis=2)
    assert np.std(currents - references) < 0.3 * np.std(
        np.diff(references, axis=0)
    )  # far less than the error of a one-step delay


@pytest.mark.slow
def test_a_controller_follows_a_path_with_the_saved_models_actor(critic, tmp_path):
    env = make_wrapped_env(EIGHT, sensor_noise=0.0)
    model = TD3(StructuredTD3Policy, env, buffer_size=1, policy_kwargs={"critic": critic}, seed=0)
    model.policy.actor.mu[0].bias.data += 0.02  # which neither lookahead nor the planner would add
    model.save(tmp_path / "model.zip")
    observation, _ = env.reset(seed=0, options={"state": HOVER})
    plant = gymnasium.make("sca/Quadrotor-v0", schedule="constant", sensor_noise=0.0)
    measurement, _ = plant.reset(seed=0, options={"state": HOVER})
    env.unwrapped.set_condition({})
    controller = Controller.load(tmp_path / "model.zip")
    for step in range(60):
        observation, *_ = env.step(model.predict(observation, deterministic=True)[0])
        measurement, *_ = plant.step(controller.act(measurement, EIGHT[step:]))
    expected = env.unwrapped.simulator.states[0].copy()
    expected[:3] += EIGHT[60, :3]
    np.testing.assert_allclose(measurement, expected, atol=2e-3)
