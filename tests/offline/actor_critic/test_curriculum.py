import numpy as np

from sb3_sca.config.tasks import Task
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.adapters.pool import EnvPool
from sb3_sca.offline.actor_critic.curriculum import Curriculum


def make_curriculum(env, conditions, rng):
    envs = EnvPool(lambda: make_env(Task(env=env, conditions=conditions)), 10)
    curriculum = Curriculum(envs, rng)
    envs.reset(0, curriculum.eta)
    return envs, curriculum


def step_envs(envs, curriculum, action):
    curriculum.update_conditions(envs.step(np.tile(action, (len(envs), 1)), curriculum.eta).theta)


def test_a_condition_is_kept_across_early_terminations(rng):
    envs, curriculum = make_curriculum("CartPole-v1", {"length": [0.3, 1.0]}, rng)
    initial_eta = curriculum.eta.copy()
    reset_counts = 0
    for _ in range(140):
        step_envs(envs, curriculum, [1.0, -1.0])
        reset_counts += envs.episode_start
    assert reset_counts.min() > 5 and (curriculum.eta == initial_eta).all()
    for _ in range(40):
        step_envs(envs, curriculum, [1.0, -1.0])
    assert (curriculum.eta != initial_eta).all()
    np.testing.assert_allclose(curriculum.theta, envs.space.encode(curriculum.eta))


def test_a_condition_jumps_within_a_long_episode(rng):
    envs, curriculum = make_curriculum("Pendulum-v1", {"m": [0.5, 2.0]}, rng)
    jump_steps = []
    for step in range(1, 150):
        eta = curriculum.eta.copy()
        has_jumped = curriculum.update_conditions(envs.step(np.zeros((len(envs), 1)), eta).theta)
        np.testing.assert_array_equal(has_jumped, (curriculum.eta != eta)[:, 0])
        jump_steps += [step] * bool(has_jumped.any())
    assert jump_steps == [100]


def test_only_episodes_with_low_advantages_are_truncated(rng):
    envs, curriculum = make_curriculum("Pendulum-v1", {"m": [0.5, 2.0]}, rng)
    squared_advantages = np.array([0.0] * 3 + [2.0] * 7)
    reset_counts = 0
    for _ in range(40):
        curriculum.truncate_uninformative(squared_advantages)
        step_envs(envs, curriculum, [0.0])
        reset_counts += envs.episode_start
    assert reset_counts[:3].min() > 0 == reset_counts[3:].max()
