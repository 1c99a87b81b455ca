"""Plants whose sensors give y = h(x; η), mainly the example servo with its one encoder."""

import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from sb3_sca import Controller, Parameter, Plant
from sb3_sca.config.registry import add_plant
from sb3_sca.config.schedules import PerEpisode
from sb3_sca.estimation.estimator import ParameterEstimator
from sb3_sca.estimation.window import identify_window
from sb3_sca.evaluation.arms import OracleController, StructuredCriticController
from sb3_sca.evaluation.scenarios import Scenario
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.models.compiled.simulator import Simulator
from sb3_sca.offline.cache import build_model
from sb3_sca.offline.identifiability import check_identifiability
from sb3_sca.wrappers import IdentifyCondition

ETA = {"load_inertia": 0.008, "stiffness": 28.0}
CONSTANT_SCHEDULE = {"kind": "constant", "eta": ETA}


@pytest.fixture(scope="module")
def servo(stored_critic):
    if "Servo-v0" not in gymnasium.registry:
        runpy.run_path(str(Path(__file__).parents[2] / "examples/servo.py"))
    return stored_critic("servo")


@pytest.mark.slow
def test_cost_with_one_encoder_is_close_to_the_oracle(servo):
    estimated, oracle = (
        run_trial(servo.model, partial(controller, servo), Scenario(PerEpisode(), 500), 12, 0)
        for controller in (StructuredCriticController, OracleController)
    )
    assert estimated.cost.sum() < 1.01 * oracle.cost.sum()
    assert np.abs(estimated.theta_hat - estimated.theta)[-1].max() < 0.05
    assert not estimated.fallback.any()


def test_the_controller_takes_y_and_estimates_the_hidden_state(servo):
    env = gymnasium.make("Servo-v0", schedule=CONSTANT_SCHEDULE)
    controller = Controller(servo)
    observation, _ = env.reset(seed=0)
    errors = []
    for _ in range(300):
        action = controller.act(observation[:1], observation[1:])
        errors.append(controller.estimate.state - env.unwrapped.simulator.states[0, :4])
        observation = env.step(action)[0]
    assert observation.shape == (2,)
    assert controller.fallback is None
    assert (np.abs(errors[40:]).max(axis=0) < [1e-3, 2e-3, 0.2, 0.2]).all()
    assert controller.estimate.eta == pytest.approx(ETA, rel=0.01)
    with pytest.raises(ValueError, match=r"measurement must have shape \(1,\)"):
        controller.act(np.zeros(4))


def test_the_state_is_filtered_when_eta_is_given(servo):
    env = gymnasium.make("Servo-v0", schedule=CONSTANT_SCHEDULE)
    controller = Controller(servo)
    observation = env.reset(seed=0)[0]
    for _ in range(200):
        observation = env.step(controller.act(observation[:1], observation[1:], ETA))[0]
    np.testing.assert_allclose(env.unwrapped.simulator.states[0, :2], observation[1], atol=1e-3)
    assert controller.fallback is None


def test_the_wrapper_observes_the_full_state_and_its_transitions_identify_eta(servo, rng):
    env = IdentifyCondition(gymnasium.make("Servo-v0", schedule=CONSTANT_SCHEDULE))
    env.reset(seed=0)
    steps = [env.step(action) for action in rng.uniform(-0.5, 0.5, (12, 1)).repeat(10, axis=0)]
    np.testing.assert_allclose(steps[-1][0][:5], env.unwrapped.simulator.states[0], atol=0.05)
    assert steps[-1][4]["eta_hat"] == pytest.approx(ETA, rel=0.02)
    space = servo.model.space
    window = [step[4]["transition"] for step in steps]
    estimate = identify_window(servo.model, window, space.nominal_theta)
    assert space.named(space.decode(estimate.theta)) == pytest.approx(ETA, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("friction", ["motor_friction", "load_friction"])
def test_unmodeled_dry_friction_causes_no_limit_cycle(servo, friction):
    true_model = build_model({"plant": "servo", "parameters": {friction: 0.04}})  # 2% of the torque
    trial = run_trial(true_model, partial(StructuredCriticController, servo), Scenario(PerEpisode(), 1000), 12, 0)
    settled = np.s_[np.r_[690:750, 940:1000]]
    assert np.quantile(trial.error[settled].max(axis=0), 0.75) < 0.003
    assert trial.cost[settled].mean() < 0.03 * 0.03**2  # which bounds the torque's RMS at 3%
    assert np.median(np.abs(trial.theta_hat - trial.theta)[-1]) < 0.05


@pytest.mark.slow
def test_a_controller_with_a_goal_takes_absolute_outputs(critic):
    """A position in centimetres, and two columns of R. The critic doesn't depend on the sensors."""

    def measure_pose(x, p):
        return 100 * x[0], 100 * x[1], 100 * x[2], x[6], x[9], x[12], x[7], x[10], x[13]

    add_plant(replace(critic.model.plant, name="posed", measure=measure_pose, sensor_noise=(0.2,) * 3 + (0.003,) * 6))
    simulator = Simulator("posed", 1, "per_episode")
    goal = np.array([0.5, -0.4, 0.3])
    simulator.seed(1)
    controller = Controller(replace(critic, model=simulator.model))
    outputs = simulator.reset(np.arange(1))[0]
    for step in range(500):
        outputs = simulator.step(controller.act(outputs, goal * (step >= 150))[None]).observations[0]
        assert step < 100 or controller.fallback is None
    np.testing.assert_allclose(simulator.states[0, :3], goal, atol=0.01)
    np.testing.assert_allclose(controller.estimate.state, simulator.states[0], atol=0.03)


def measure_ranges(x, p):
    return np.hypot(x[0] + 3, 1.0), np.hypot(x[0] - 2, 2.0), x[1] + p.bias


CART = Plant(
    name="ranged-cart",
    dt=0.05,
    parameters={
        "mass": Parameter(1.0, range=(0.5, 2.0)),
        "bias": Parameter(0.0, range=(-0.2, 0.2)),
        "idle": Parameter(1),
    },
    derivative=lambda x, u, p: (x[1], u[0] / p.mass),
    measure=measure_ranges,
    sensor_noise=0.005,
    cost=lambda x, u, r, p: x[0] ** 2 + u[0] ** 2,
    cost_bound=10.0,
    equilibrium=lambda x, r, p: ((0.0, 0.0), (0.0,)),
    start=lambda rng, p: rng.uniform(-1, 1, 2),
    goal_indices=(0,),
)


@pytest.mark.slow
def test_a_nonlinear_map_with_more_outputs_than_states_and_a_sensor_bias(rng):
    add_plant(CART)
    simulator = Simulator("ranged-cart", 8, {"kind": "constant", "eta": {"mass": 1.6, "bias": 0.1}})
    simulator.seed(0)
    model = simulator.model
    estimator = ParameterEstimator(model, 8)
    estimator.start(model.from_observations(simulator.reset(np.arange(8))))
    np.testing.assert_allclose(estimator.filter.states[:, 0], simulator.states[:, 0], atol=0.02)
    for step in range(100):
        actions = (rng.uniform(-0.5, 0.5, (8, 1)) - simulator.states.sum(axis=1, keepdims=True)).clip(-1, 1)
        observations = simulator.step(actions).observations
        shift = None
        if step == 60:
            shift = np.full((8, 1), 0.5)
            simulator.move_goal(shift, observations)
        estimator.update(model.from_observations(observations), actions, shift=shift)
        assert step < 20 or not estimator.filter.events.any()
    np.testing.assert_allclose(estimator.filter.states, simulator.states, atol=0.01)
    np.testing.assert_allclose(model.space.decode(estimator.filter.theta), [[1.6, 0.1]] * 8, rtol=0.02, atol=0.01)


@pytest.mark.slow
def test_invalid_maps_are_rejected():
    add_plant(CART)
    with pytest.raises(ValueError, match="sensor_noise needs one number, or a list of 3"):
        build_model({"plant": "ranged-cart", "sensor_noise": [0.1, 0.1]})
    model = build_model({"plant": "ranged-cart", "conditions": {"bias": [-1, 1], "idle": [0, 2]}})
    with pytest.raises(ValueError, match="'idle' is to be identified"):
        check_identifiability(model, model.typical_states(), np.ones((64, 1)))
    add_plant(replace(CART, name="doubly-hidden", n_hidden=1))
    with pytest.raises(ValueError, match="replaces n_hidden"):
        build_model("doubly-hidden")
