"""An action delay that the task doesn't declare."""

import gymnasium
import numpy as np
import pytest

from sb3_sca import Controller
from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.evaluation.scenarios import make_tracking_scenario
from sb3_sca.models.simulation import make_batch_simulator
from sb3_sca.offline.cache import build_model

HOVER = np.r_[np.zeros(6), np.eye(3).ravel(), np.zeros(3)]
HOVER_ACTION = np.full(4, 2 / 2.2 - 1)
PHASE = 2 * np.pi / 400 * np.arange(500)
PATH = np.column_stack([1 - np.cos(PHASE), (1 - np.cos(2 * PHASE)) / 4, 0 * PHASE]) / 2


def measure_tracking_error(controller, env, get_delay=lambda step: 0):
    """Return the RMS distance from PATH over the last 80 of 330 steps."""
    measurement, _ = env.reset(seed=0, options={"state": np.r_[HOVER, [0.45] * env.unwrapped.sca_model.n_hidden]})
    actions = [HOVER_ACTION] * 8
    errors = []
    for step in range(330):
        actions.append(controller.act(measurement, PATH[step : step + 100]))
        measurement, *_ = env.step(actions[-1 - get_delay(step)])
        errors.append(env.unwrapped.simulator.states[0, :3] - PATH[step + 1])
    return np.sqrt(3 * np.mean(np.square(errors[-80:])))


@pytest.mark.parametrize(
    "get_delay",
    [lambda step: 5, lambda step: 3 * (step > 60), lambda step: 3 * (step < 60)],
    ids=["constant", "appears", "disappears"],
)
def test_a_path_is_followed_as_if_the_delay_had_been_declared(critic, get_delay):
    env = gymnasium.make("sca/Quadrotor-v0", schedule={"kind": "constant", "eta": {"mass": 2.0}})
    controller = Controller(critic)
    assert measure_tracking_error(controller, env, get_delay) < 0.004
    assert controller.fallback is None
    assert controller.estimate.eta["mass"] == pytest.approx(2.0, rel=0.01)


@pytest.mark.slow
def test_rotor_lag_on_a_path_is_handled_by_the_actuator_filter(critic):
    env = gymnasium.make("sca/QuadrotorAirframe-v0", parameters={"rotor_lag": 0.06, "drag": 0}, schedule="constant")
    controller = Controller(critic)
    assert measure_tracking_error(controller, env) < 0.03
    assert "residuals" in controller.fallback


@pytest.mark.parametrize("delay", [0, 2])
def test_each_env_identifies_its_delay_and_a_jump_does_not_change_it(critic, delay):
    plant_model = build_model({"plant": "quadrotor", "action_delay": delay})
    simulator = make_batch_simulator(plant_model, make_tracking_scenario(critic.model), 3, seed=3)
    loop = AdaptiveLoop.from_critic(critic, 3)
    first_index = 1 if delay else 0  # env 0 has so much inertia that a delay of two steps is unobservable
    for step in range(240):  # η jumps at step 200
        time_step = simulator.time_step
        simulator.step(loop.act(time_step.measured, None, time_step.goal_shift, references=time_step.preview))
        if step >= 50:
            assert (loop.estimator.action_latency[first_index:] == delay).all()
