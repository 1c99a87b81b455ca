import gymnasium
import numpy as np
import pytest
from stable_baselines3 import TD3

from sb3_sca import StructuredTD3Policy
from sb3_sca.callbacks import IdentificationCallback
from sb3_sca.wrappers import CanonicalObservation, IdentifyCondition

SCHEDULE = {"kind": "abrupt", "at": 200, "before": {"mass": 2.4}, "after": {"mass": 1.2, "rotor1_gain": 0.7}}


def collect_replay(critic, callback, steps=499, filtering=False):
    env = CanonicalObservation(
        IdentifyCondition(gymnasium.make("sca/Quadrotor-v0", schedule=SCHEDULE), filter=filtering)
    )
    kwargs = {"critic": critic, "improve": "lookahead"}
    model = TD3(
        StructuredTD3Policy, env, policy_kwargs=kwargs, learning_starts=0, gradient_steps=0, buffer_size=2000, seed=0
    )
    return model.learn(steps, callback).replay_buffer.observations[:steps, 0].astype(float)


def decode_masses(critic, rows):
    return critic.model.space.decode(rows[:, -3:])[:, 0]


def test_its_estimate_alone_adapts_the_policy(critic):
    adapted = collect_replay(critic, IdentificationCallback())
    nominal = collect_replay(critic, None)
    assert np.hypot(*adapted[-1, :2]) < 0.02
    assert np.hypot(*nominal[-1, :2]) > 0.1
    np.testing.assert_allclose(decode_masses(critic, adapted)[:190], 2.4, rtol=0.03)
    np.testing.assert_allclose(decode_masses(critic, adapted)[210:], 1.2, rtol=0.03)


def test_it_corrects_the_filters_stale_rows_without_crossing_a_reset(critic):
    stale = decode_masses(critic, collect_replay(critic, None, 600, True))
    corrected = decode_masses(critic, collect_replay(critic, IdentificationCallback(), 600, True))
    assert stale[0] == pytest.approx(1.735) and stale[500] == pytest.approx(1.735)
    np.testing.assert_allclose(corrected[[0, 1, 499, 500, 501]], [2.4, 2.4, 1.2, 2.4, 2.4], rtol=0.03)


def test_it_needs_the_wrapper():
    with pytest.raises(ValueError, match="IdentifyCondition"):
        TD3("MlpPolicy", "sca/Quadrotor-v0", buffer_size=10).learn(1, IdentificationCallback())


@pytest.mark.parametrize("window", [1, 2.5, "many", None])
def test_a_bad_window_is_named(window):
    with pytest.raises(ValueError, match="window must be a whole number of at least 2"):
        IdentificationCallback(window)


def test_terminal_rows_keep_their_own_state_and_condition_under_n_step_replay(critic):
    schedule = {"kind": "abrupt", "at": 20, "before": {"mass": 2.4}, "after": {"mass": 1.2}}
    env = IdentifyCondition(gymnasium.make("sca/Quadrotor-v0", schedule=schedule, sensor_noise=0, max_episode_steps=50))
    kwargs = {"critic": critic, "improve": "lookahead"}
    model = TD3(StructuredTD3Policy, env, policy_kwargs=kwargs, learning_starts=0, n_steps=3, buffer_size=99, seed=0)
    buffer = model.learn(70, IdentificationCallback(every=5)).replay_buffer
    last = buffer.observations[49]
    terminal = buffer.next_observations[49]
    first = buffer.observations[50]
    theta = critic.model.space.encode(critic.model.space.vector({"mass": 1.2}))[None]
    expected = critic.model.predict(last[:, :18].astype(float), buffer.actions[49].astype(float), theta)
    np.testing.assert_allclose(terminal[:, :3], expected[:, :3], atol=1e-5)  # a reset would move it by a metre
    np.testing.assert_allclose(decode_masses(critic, np.vstack([terminal, first]).astype(float)), [1.2, 2.4], rtol=0.03)
