"""The quadrotor's default critic, with sensors that differ from their declaration."""

import numpy as np
import pytest

from sb3_sca.config.schedules import Abrupt, Gradual
from sb3_sca.estimation.ekf.joint_ekf import JointEKF
from sb3_sca.evaluation.arms import StructuredCriticController
from sb3_sca.evaluation.scenarios import Scenario
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.offline.cache import build_model

NOISE = np.repeat([0.002, 0.01, 0.003, 0.02], 3)
VECTOR_CHANNELS = np.r_[0:6, 15:18]  # position, velocity and angular velocity
JUMP = Scenario(Abrupt(at=300), 550)
HOVERING = np.s_[450:]
AWAY_FROM_JUMP = np.r_[50:300, 350:550]


def run_flights(critic, corrupt=lambda step, measured: None, noise=1, scenario=JUMP, n=12):
    """Return the trial and the final filter. ``corrupt(step, measured)`` modifies the measurements in place."""
    controller = StructuredCriticController(critic, n)
    steps = iter(range(scenario.steps))
    act = controller.act

    def act_on_corrupted(time_step):
        corrupt(next(steps), time_step.measured)
        return act(time_step)

    controller.act = act_on_corrupted
    true_model = build_model({"plant": "quadrotor", "sensor_noise": list(noise * NOISE)})
    trial = run_trial(true_model, lambda n: controller, scenario, n, 3)
    assert not trial.ended.any()
    return trial, controller.loop.estimator.filter


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2))


def compute_coverage(trial, steps):
    return (np.abs(trial.theta_hat - trial.theta) <= 2 * trial.theta_std)[steps].mean(axis=(0, 1))


def compute_mass_error(critic, trial):
    estimate, truth = (critic.model.space.decode(theta)[..., 0] for theta in (trial.theta_hat, trial.theta))
    return np.abs(estimate / truth - 1)


@pytest.fixture(scope="module")
def clean_trial(critic):
    return run_flights(critic)[0]


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.5, 4])
def test_misdeclared_noise_is_learned(critic, clean_trial, factor):
    trial, ekf = run_flights(critic, noise=factor)
    np.testing.assert_allclose(np.median(ekf.noise_std, axis=0), factor * NOISE, rtol=0.1)
    assert compute_rms(trial.error[HOVERING]) < 1.25 * max(factor, 1) * compute_rms(clean_trial.error[HOVERING])
    assert trial.fallback.mean() < 0.02
    assert (compute_coverage(trial, AWAY_FROM_JUMP) > 0.9).all()


@pytest.mark.slow
def test_noise_that_rises_in_flight_is_learned(critic, rng):
    def add_gyro_noise(step, measured):
        measured[:, 15:] += (step > 150) * rng.normal(0, 0.1, (len(measured), 3))

    trial, ekf = run_flights(critic, add_gyro_noise)
    np.testing.assert_allclose(np.median(ekf.noise_std, axis=0), np.r_[NOISE[:9], [0.102] * 3], rtol=0.1)
    assert trial.fallback.mean() < 0.05
    assert compute_rms(trial.error[HOVERING]) < 0.01


@pytest.mark.slow
def test_glitches_move_neither_the_estimate_nor_the_vehicle(critic, clean_trial, rng):
    def add_glitches(step, measured):
        indices = np.flatnonzero(rng.random(len(measured)) < 0.01 * (step > 0))
        measured[indices, rng.choice(VECTOR_CHANNELS, len(indices))] += rng.choice([-0.5, 0.5], len(indices))

    trial, _ = run_flights(critic, add_glitches)
    assert compute_rms(trial.error[300:]) < 1.3 * compute_rms(clean_trial.error[300:])
    worst = compute_mass_error(critic, trial)[AWAY_FROM_JUMP].max(axis=0)
    clean_worst = compute_mass_error(critic, clean_trial)[AWAY_FROM_JUMP].max(axis=0)
    assert (worst < clean_worst + 0.015).all()
    assert np.median(worst) < 0.005


@pytest.mark.slow
def test_a_persistent_sensor_offset_is_accepted(critic):
    def add_position_offset(step, measured):
        measured[:, 0] += 0.2 * (step >= 200)

    trial, _ = run_flights(critic, add_position_offset)
    np.testing.assert_allclose(trial.states[-1, :, 0], -0.2, atol=0.01)
    assert compute_mass_error(critic, trial)[250:300].max() < 0.01


def drop_velocities(step, measured):
    measured[:, 3:6] = measured[:, 15:] = np.nan


def subsample_position(step, measured):
    measured[:, 3:6] = np.nan
    if step % 5 != 2:
        measured[:, :3] = np.nan


@pytest.mark.slow
@pytest.mark.parametrize("corrupt", [drop_velocities, subsample_position])
def test_channels_may_be_missing_from_the_first_step(critic, corrupt):
    trial, _ = run_flights(critic, corrupt)
    assert compute_rms(trial.error[HOVERING]) < 0.01
    assert np.median(trial.error[300:].max(axis=0)) < 0.06
    assert np.median(compute_mass_error(critic, trial)[-1]) < 0.002


@pytest.mark.slow
def test_intervals_are_calibrated_under_a_ramp(critic):
    trial, _ = run_flights(critic, scenario=Scenario(Gradual(duration=900), 600, goal_moves=(300,)), n=30)
    coverage = compute_coverage(trial, np.s_[50:])
    assert ((coverage > 0.9) & (coverage < 0.995)).all()


def test_without_model_error_the_covariance_follows_the_riccati_recursion(rng):
    """The DC motor is linear in its state, so with η fixed the covariance must follow Riccati's recursion."""
    model = build_model({"plant": "dc-motor", "conditions": {}, "process_noise": [1e-4, 0.01, 0.2]})
    ekf = JointEKF(model, 1)
    state = model.equilibrium_state[None]
    empty_theta = np.empty((1, 0))
    transition = model.linearize(state, np.zeros((1, 1)), empty_theta).jacobian[0]
    ekf.start(slice(None), state)
    expected = ekf.covariance[0].copy()
    for step in range(30):
        action = rng.uniform(-0.1, 0.1, (1, 1))
        noise = ekf.noise_std[0] ** 2
        state = model.predict(state, action, empty_theta)
        channels = [0, 2] if step % 2 else [0, 1, 2]
        measured = np.full((1, 4), np.nan)
        measured[0, channels] = state[0, channels] + rng.normal(size=len(channels)) * model.sensor_std[channels]
        ekf.update(action, measured)
        expected = transition @ expected @ transition.T + np.diag(model.process_std**2)
        innovation_covariance = (expected + np.diag(noise))[np.ix_(channels, channels)]
        expected -= expected[:, channels] @ np.linalg.solve(innovation_covariance, expected[channels])
        np.testing.assert_allclose(ekf.covariance[0], expected, rtol=1e-3, atol=1e-14)
