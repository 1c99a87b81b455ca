"""A wrapped env's controller under noise, and while its estimate is rejected."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from sb3_sca import Controller
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.episodes import Evaluator
from sb3_sca.wrappers import IdentifyCondition


def make_reversed_env(pendulum):
    """No condition explains an actuator that acts in the opposite direction."""
    env = make_env(pendulum.model.task)
    step = env.unwrapped.step
    env.unwrapped.step = lambda action: step(-action)  # IdentifyCondition would detect an action wrapper
    return env


@pytest.mark.slow
def test_an_unexplained_env_gets_the_actor_at_the_nominal_condition_without_lookahead(pendulum):
    controller = Controller(replace(pendulum, improve="lookahead", plan={"horizon": 2, "candidates": 6}))
    nominal_controller = Controller(replace(pendulum, improve="actor"))
    env = make_reversed_env(pendulum)
    observation, _ = env.reset(seed=0)
    rejected_count = 0
    for _ in range(100):
        action = controller.act(observation)
        if "residuals" in (controller.fallback or ""):
            rejected_count += 1
            np.testing.assert_allclose(action, nominal_controller.act(controller.estimate.state, eta={}), atol=1e-5)
        observation, *_ = env.step(action)
    assert rejected_count > 20


def test_the_wrapper_shows_the_nominal_condition_for_an_unexplained_env(pendulum):
    env = IdentifyCondition(make_reversed_env(pendulum), critic=pendulum, allow_mismatch=True)
    observation, _ = env.reset(seed=0)
    shown_theta = []
    for _ in range(100):
        action = pendulum.get_initial_action(observation[None, :3], observation[None, 3:])[0]
        observation, *_, info = env.step(pendulum.model.unscale_action(action))
        if "residuals" in (info["fallback"] or ""):
            shown_theta.append(observation[3:])
    assert len(shown_theta) > 20
    np.testing.assert_allclose(shown_theta - pendulum.model.space.nominal_theta, 0.0, atol=1e-6)


def test_an_estimate_outside_the_fitted_range_is_shown_at_its_edge(pendulum, rng):
    env = IdentifyCondition(make_env(pendulum.model.task), critic=pendulum)
    env.reset(seed=0, options={"eta": {"m": 3.5}})
    for action in rng.uniform(-2, 2, (40, 1)).astype(np.float32):
        observation, *_, info = env.step(action)
    assert "coverage" in info["fallback"]
    assert info["eta_hat"]["m"] == pytest.approx(3.5, rel=0.01)
    assert observation[3] == 1


def test_frequent_jumps_that_are_identified_keep_the_estimate(pendulum, rng):
    def get_condition(step, rng):
        return {"m": (0.6, 2.0)[step // 25 % 2]}

    env = IdentifyCondition(make_env(pendulum.model.task, schedule=get_condition), critic=pendulum)
    env.reset(seed=0)
    infos = [env.step(action)[4] for action in rng.uniform(-1, 1, (150, 1)).astype(np.float32)]
    assert sum(bool(info["fallback"]) for info in infos) <= 3


@pytest.mark.slow
def test_sensor_noise_costs_little_on_pendulum(pendulum, rng):
    def make_noisy_env():
        def add_noise(observation):
            return observation + 0.01 * rng.standard_normal(3)

        return gymnasium.wrappers.TransformObservation(make_env(pendulum.model.task), add_noise, None)

    eta = pendulum.model.space.sample(rng, 6)
    clean, noisy = (
        Evaluator.from_conditions(pendulum.model, eta, 120, 0, factory).run_with_estimate(pendulum)
        for factory in (None, make_noisy_env)
    )
    assert noisy.errors.mean() > 2 * clean.errors.mean()  # the noise has reached the estimator
    assert noisy.costs.mean() < 1.15 * clean.costs.mean()
