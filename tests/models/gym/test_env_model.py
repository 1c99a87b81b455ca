"""``EnvModel`` predicts and identifies real envs."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv

from sb3_sca.estimation.estimator import ParameterEstimator
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.cache import build_model
from sb3_sca.wrappers import IdentifyCondition, VaryCondition


@pytest.fixture(scope="module")
def hopper():
    return build_model({"env": "Hopper-v5", "conditions": {"mass_scale": [0.5, 2]}})


def test_the_simulator_reproduces_hopper_transitions(hopper, rng):
    env = make_env(hopper.task)
    theta = hopper.space.encode(np.array([[1.6]]))
    state = env.reset(seed=5, options={"eta": {"mass_scale": 1.6}})[0]
    for action in rng.uniform(-0.2, 0.2, (25, 3)):
        predicted = hopper.linearize(state[None], action[None], theta).state[0]
        state = env.step(action)[0]
        np.testing.assert_allclose(predicted, state, atol=1e-5)


def test_velocities_that_hopper_clips_are_recovered_and_leave_the_mass_unbiased(hopper, rng):
    env = make_env(hopper.task)
    estimator = ParameterEstimator(hopper, 1)
    estimator.start(env.reset(seed=0, options={"eta": {"mass_scale": 0.6}})[0][None])
    max_speed = 0
    for action in np.repeat([[-1, -1, 1.0], [1, 1, -1], [-1, 1, 1]], 6, axis=0):
        estimator.update(env.step(action)[0][None], applied=action[None])
        max_speed = max(max_speed, np.abs(env.unwrapped.data.qvel).max())
    assert max_speed > 10.5
    np.testing.assert_allclose(estimator.filter.states[0, 5:], env.unwrapped.data.qvel, atol=0.02)
    assert hopper.space.decode(estimator.filter.theta).item() == pytest.approx(0.6, rel=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "name", "values"),
    [
        ("Reacher-v5", "gear_scale", (0.6, 1.8)),  # sines and cosines, and a target among the joints
        ("Acrobot-v1", "LINK_MASS_2", (0.6, 1.8)),  # discrete actions
        ("PointMaze_OpenDense-v3", "mass_scale", (0.6, 1.8)),  # a Dict, a goal, and MuJoCo inside another env
        ("Ant-v5", "gear_scale", (0.6, 1.8)),  # contact forces follow the state
    ],
)
def test_the_simulator_identifies_a_parameter_jump(env_id, name, values):
    model = build_model({"env": env_id, "conditions": {name: [0.5, 2]}, "fit": {"model": "simulator"}})
    schedule = {"kind": "abrupt", "at": 12, "before": {name: values[0]}, "after": {name: values[1]}}
    env = make_env(model.task, schedule=schedule)
    estimator = ParameterEstimator(model, 1)
    estimates = []
    estimator.start(model.flatten(env.reset(seed=3)[0])[None])
    env.action_space.seed(0)
    for _ in range(24):
        action = env.action_space.sample()
        estimator.update(model.flatten(env.step(action)[0])[None], applied=model.read_actions(action))
        estimates.append(model.space.decode(estimator.filter.theta).item())
    assert (estimates[11], estimates[23]) == pytest.approx(values, rel=0.01)


@pytest.mark.slow
def test_walker2d_is_a_simulator_despite_clipped_velocities():
    conditions = {"mass_scale": [0.625, 1.6], "gear_scale": [0.625, 1.6], "friction_scale": [0.5, 2]}
    assert build_model({"env": "Walker2d-v5", "conditions": conditions, "fit": {"model": "simulator"}}).is_simulator


def test_float32_observations_and_a_clipped_speed_leave_the_mass_unbiased():
    env = IdentifyCondition(VaryCondition(gymnasium.make("Pendulum-v1"), {"m": [0.4, 2.5], "g": [5.6, 18]}))
    env.reset(seed=0, options={"eta": {"m": 0.45, "g": 6.0}})
    steps = [env.step(np.float32([torque])) for torque in [2] * 60 + [-2] * 8 + [2, -2] * 15]
    assert all(step[0][2] == 8 for step in steps[10:60])
    for *_, info in steps[10:60]:
        assert all(abs(info["eta_hat"][name] - info["eta"][name]) < 3 * info["eta_std"][name] for name in "mg")
    assert steps[-1][4]["eta_hat"] == pytest.approx({"m": 0.45, "g": 6.0}, rel=0.005)


class StrictPendulum(PendulumEnv):
    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(action)


def test_the_simulator_passes_actions_within_the_action_space(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("StrictPendulum-v0", StrictPendulum, max_episode_steps=200)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    model = build_model({"env": spec.id, "conditions": {"m": [0.5, 2]}, "fit": {"model": "simulator"}})
    next_states = model.predict(np.array([[1.0, 0, 0]] * 2), np.array([[0.5], [1.5]]), np.zeros((2, 1)))
    np.testing.assert_allclose(next_states[:, 2], 3 * 0.05 * np.array([1, 2]), rtol=1e-6)


@pytest.mark.slow
def test_mujoco_log_is_suppressed_only_for_private_envs(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    env = make_env(build_model({"env": "HalfCheetah-v5", "conditions": {"mass_scale": [0.5, 2]}}).task)
    assert "WARNING" not in "".join(capfd.readouterr())
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()
    env.reset(seed=0)
    env.unwrapped.data.qvel[0] = np.nan
    env.step(np.zeros(6, np.float32))
    assert "unstable" in (tmp_path / "MUJOCO_LOG.TXT").read_text()
