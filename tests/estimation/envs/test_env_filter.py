"""``EnvFilter`` and the delay estimator on recorded episodes of real envs, whose true states and θ are known."""

from typing import NamedTuple

import numpy as np
import pytest

from sb3_sca.estimation.estimator import ParameterEstimator
from sb3_sca.estimation.validity_monitor import REJECTED
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.cache import build_model

THETA = np.array([[0.7, -0.6], [-0.2, 0.5], [0.4, 0.1]])
NOISE_STD = np.array([0.01, 0.01, 0.1])


class Episodes(NamedTuple):
    states: np.ndarray  # (steps + 1, n_envs, n_state)
    actions: np.ndarray  # (steps, n_envs, n_action)


class Estimates(NamedTuple):
    states: np.ndarray
    theta: np.ndarray
    theta_std: np.ndarray
    is_rejected: np.ndarray
    estimator: ParameterEstimator


def record_episodes(model, theta=THETA, step_count=80, delay=0, amplitude=0.6):
    actions = np.random.default_rng(0).uniform(-amplitude, amplitude, (step_count, len(theta), model.n_action))
    applied = np.concatenate([np.zeros_like(actions[:delay]), actions])[:step_count]
    env = make_env(model.task)
    states = []
    for index, eta in enumerate(model.space.decode(theta).tolist()):
        first_state, _ = env.reset(seed=index, options={"eta": dict(zip(model.space.names, eta, strict=True))})
        states.append([first_state, *(env.step(model.unscale_action(action))[0] for action in applied[:, index])])
    return Episodes(np.array(states, dtype=float).swapaxes(0, 1), actions)


def run_estimator(model, measurements, actions):
    estimator = ParameterEstimator(model, actions.shape[1])
    estimator.start(measurements[0])
    records = []
    for measured, action in zip(measurements[1:], actions, strict=True):
        estimator.update(measured, action)
        env_filter = estimator.filter
        is_rejected = estimator.monitor.reasons & REJECTED > 0
        records.append((env_filter.states.copy(), env_filter.theta.copy(), env_filter.theta_std, is_rejected))
    return Estimates(*map(np.array, zip(*records, strict=True)), estimator)


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2, axis=(0, 1)))


@pytest.fixture(scope="module")
def episodes(pendulum):
    return record_episodes(pendulum.model)


@pytest.mark.slow
def test_unknown_noise_is_measured_and_filtered(pendulum, rng):
    theta = rng.uniform(-1, 1, (12, 2))
    episodes = record_episodes(pendulum.model, theta)
    measurements = episodes.states + NOISE_STD * rng.standard_normal(episodes.states.shape)
    estimates = run_estimator(pendulum.model, measurements, episodes.actions)
    assert 0.85 < np.mean(np.abs(estimates.theta - theta) < 2 * estimates.theta_std) < 0.99
    assert estimates.theta_std[-1].mean() < 0.1  # the prior's is 0.58
    assert not estimates.is_rejected.any()
    assert (compute_rms(estimates.states - episodes.states[1:]) < 0.75 * NOISE_STD).all()
    noise_std = np.sqrt(estimates.estimator.filter.noise.sensor_variance.mean(axis=0))
    np.testing.assert_allclose(noise_std, NOISE_STD, rtol=0.3)


def test_quantization_leaves_the_estimate_within_its_standard_deviation(pendulum, episodes):
    estimates = run_estimator(pendulum.model, np.round(episodes.states * 50) / 50, episodes.actions)
    assert np.mean(np.abs(estimates.theta - THETA) < 2 * estimates.theta_std) > 0.85
    np.testing.assert_allclose(estimates.theta[-1], THETA, atol=0.1)


def test_without_noise_a_converged_estimate_costs_one_prediction_per_step(pendulum, episodes, monkeypatch):
    model = pendulum.model.replace()
    estimator = run_estimator(model, episodes.states[:31], episodes.actions[:30]).estimator
    np.testing.assert_allclose(estimator.filter.theta, THETA, atol=0.002)
    simulator = model.source
    row_counts = []
    monkeypatch.setattr(model, "source", lambda *inputs: row_counts.append(len(inputs[0])) or simulator(*inputs))
    for measured, action in zip(episodes.states[31:], episodes.actions[30:], strict=True):
        estimator.update(measured, action)
        np.testing.assert_allclose(estimator.filter.states, measured, atol=1e-3)
    assert sum(row_counts) < 1.2 * 50 * len(THETA)


@pytest.mark.parametrize("glitch", [0.5, 1e7, 1e300, np.inf, np.nan])
def test_a_glitch_in_one_channel_is_ignored(pendulum, episodes, glitch):
    measurements = episodes.states[:46].copy()
    measurements[[30, 35, 40], :, [0, 1, 2]] += glitch
    estimates = run_estimator(pendulum.model, measurements, episodes.actions[:45])
    assert np.abs(estimates.states - episodes.states[1:46])[25:].max() < 0.002
    assert np.abs(estimates.theta - THETA)[25:].max() < 0.01


@pytest.mark.parametrize("step", [0, 20])
@pytest.mark.parametrize("magnitude", [5.0, 1e7, 1e300])
def test_the_estimate_recovers_from_a_wholly_wrong_observation(pendulum, episodes, step, magnitude):
    measurements = episodes.states.copy()
    measurements[step] = magnitude
    estimates = run_estimator(pendulum.model, measurements, episodes.actions)
    assert np.isfinite(estimates.states).all()
    assert estimates.theta_std.max() < 1
    np.testing.assert_allclose(estimates.theta[-1], THETA, atol=0.01)


@pytest.mark.parametrize("delay", range(4))
def test_an_undeclared_delay_is_identified_and_predicted_through(pendulum, delay):
    states, actions = record_episodes(pendulum.model, step_count=50, delay=delay)
    estimator = run_estimator(pendulum.model, states[:46], actions[:45]).estimator
    assert estimator.action_latency.tolist() == [delay] * len(THETA)
    np.testing.assert_allclose(estimator.filter.theta, THETA, atol=0.01)
    predicted = estimator.delay_line.predict_through_delay(*estimator.get_estimate())
    np.testing.assert_allclose(predicted, states[45 + delay], atol=0.005)


def test_an_estimate_is_independent_of_its_batch_and_of_earlier_episodes(pendulum, rng):
    states, actions = record_episodes(pendulum.model, step_count=30, delay=1)
    measurements = states + [[0.0], [0.01], [0.002]] * rng.standard_normal(states.shape)
    batch = run_estimator(pendulum.model, measurements, actions)
    estimator = run_estimator(pendulum.model, measurements[:, :1], actions[:, :1]).estimator
    estimator.start(measurements[0, 1:2])
    for measured, action in zip(measurements[1:, 1:2], actions[:, 1:2], strict=True):
        estimator.update(measured, action)
    np.testing.assert_allclose(estimator.filter.theta[0], batch.theta[-1, 1], atol=1e-6)


@pytest.mark.slow
def test_hopper_is_identified_through_noise_and_contacts(rng):
    model = build_model({"env": "Hopper-v5", "conditions": {"mass_scale": [0.5, 2], "gear_scale": [0.5, 2]}})
    states, actions = record_episodes(model, THETA[:2], step_count=60, amplitude=0.5)
    measurements = states + 0.02 * states.std(axis=(0, 1)) * rng.standard_normal(states.shape)
    estimates = run_estimator(model, measurements, actions)
    assert np.mean(np.abs(estimates.theta - THETA[:2]) < 2 * estimates.theta_std) > 0.85
    np.testing.assert_allclose(estimates.theta[-1], THETA[:2], atol=0.1)
