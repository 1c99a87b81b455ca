"""``MujocoBatch`` reproduces the env, with any thread count and after a fork."""

import multiprocessing

import joblib
import numpy as np
import pytest

from sb3_sca import Task
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.gym.dynamics import SimulatorDynamics
from sb3_sca.models.gym.mujoco_batch import MujocoBatch

ROW_COUNT = 64
MASS = {"mass_scale": [0.5, 2]}


def make_batch(conditions):
    """Return a Hopper batch with the env's 4 substeps, the env, and random (states, actions, theta)."""
    task = Task.parse({"env": "Hopper-v5", "conditions": conditions})
    env = make_env(task)
    rng = np.random.default_rng(0)
    states = np.array([env.reset(seed=seed)[0] for seed in range(ROW_COUNT)])
    states[:, 0] -= 0.04  # in contact with the floor
    inputs = states, rng.uniform(-1, 1, (ROW_COUNT, 3)), rng.uniform(-1, 1, (ROW_COUNT, len(conditions)))
    return MujocoBatch(SimulatorDynamics(make_env(task), np.ones(11)), 4, None), env, inputs


@pytest.mark.parametrize(
    ("conditions", "is_batched"),
    [
        ({"model.opt.viscosity": [0, 2], "friction_scale": [0.1, 2]} | MASS, True),
        ({"model.opt.timestep": [0.001, 0.003], "gravity": [5, 12]}, True),
        ({"model.body_gravcomp[1]": [0, 1], "armature_scale": [0.5, 2], "foot.com_x": [0, 0.1]}, True),
        ({"_forward_reward_weight": [0.5, 2]} | MASS, False),
    ],
)
def test_each_row_matches_the_env_at_its_condition(conditions, is_batched):
    batch, env, (states, actions, theta) = make_batch(conditions)
    assert batch.covers_conditions == is_batched
    batch(states, actions, -theta)
    next_states = batch(states, actions, theta).next_states
    for index in range(0, ROW_COUNT, 8):
        env.reset(options={"eta": env.space.named(env.space.decode(theta[index]))})
        env.unwrapped.set_state(np.append(0, states[index, :5]), states[index, 5:])
        env.step(np.float32(actions[index]))
        np.testing.assert_allclose(next_states[index], env.unwrapped.state_vector()[1:], atol=1e-6)


def test_the_core_count_does_not_change_the_result(monkeypatch):
    batch, _, inputs = make_batch(MASS)
    results = []
    for core_count in (1, 3):
        monkeypatch.setattr(joblib, "cpu_count", lambda count=core_count: count)
        batch.stop_threads()
        results.append(batch(*inputs).next_states)
    np.testing.assert_array_equal(*results)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_the_parents_result(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    batch, _, inputs = make_batch(MASS)
    expected = batch(*inputs).next_states
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(batch(*inputs).next_states, expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
