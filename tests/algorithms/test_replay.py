import numpy as np
import pytest
from stable_baselines3 import TD3
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_sca import PlantVecEnv, StructuredTD3Policy
from sb3_sca.algorithms.replay import RelabelingSampler
from sb3_sca.wrappers import VecIdentifyCondition


def test_batches_hold_real_states_favour_far_ones_and_span_the_family(critic):
    plants = PlantVecEnv("quadrotor", 4, {"kind": "abrupt", "at": 999, "before": {"mass": 2.0}, "after": {}})
    env = VecNormalize(VecFrameStack(VecIdentifyCondition(plants), 2))
    options = {"policy_kwargs": {"critic": critic, "improve": "lookahead"}, "learning_starts": 0, "gradient_steps": 0}
    model = TD3(StructuredTD3Policy, env, buffer_size=1200, seed=0, **options).learn(1200)
    stored = model.replay_buffer.observations.copy()
    batch = RelabelingSampler(model.policy, model.replay_buffer, 0).sample(1000)
    states, theta = model.policy.reader.decode(batch.numpy().astype(float))
    real = stored.reshape(1200, -1)[:, -21:]

    assert np.isin(states[:, 0].astype(np.float32), real[:, 0]).all()
    assert np.median(np.linalg.norm(states[:, :3], axis=1)) > 3 * np.median(np.linalg.norm(real[:, :3], axis=1))
    masses = critic.model.space.decode(theta)[:, 0]
    assert np.median(masses) == pytest.approx(2, rel=0.05) and masses.min() < 1 and masses.max() > 2.6
    np.testing.assert_array_equal(model.replay_buffer.observations, stored)
