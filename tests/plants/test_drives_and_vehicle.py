from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from vehiclemodels.parameters_vehicle2 import parameters_vehicle2
from vehiclemodels.vehicle_dynamics_std import vehicle_dynamics_std

from sb3_sca import Controller, fit
from sb3_sca.offline.cache import build_model
from sb3_sca.wrappers import IdentifyCondition, VaryCondition

EXAMPLES = Path(__file__).parents[2] / "examples"


def predict_next_state(model, state, action, **eta):
    theta = model.space.encode(model.space.vector(eta))
    return model.predict(np.array([state], float), np.array([action], float), theta[None])[0]


class GemPmsm:
    """gym-electric-motor's PMSM, driven by dq voltages over 150 V."""

    def __init__(self, speed, schedule):
        from gym_electric_motor.physical_systems import ConstantSpeedLoad

        env = gymnasium.make(
            "Cont-CC-PMSM-v0", visualization=(), load=ConstantSpeedLoad(speed), disable_env_checker=True
        )
        self.env = VaryCondition(env, {"r_s": [0.012, 0.036], "psi_p": [0.049, 0.073]}, schedule)
        self._read_observation(self.env.reset(seed=0)[0])

    def _read_observation(self, observation):
        values = dict(zip(self.env.unwrapped.state_names, observation[:14] * self.env.unwrapped.limits, strict=True))
        self.angle = values["epsilon"]
        self.measurement = np.array([values["i_sd"], values["i_sq"], values["omega"]])

    def step(self, action):
        phases = self.angle - np.array([0, 2, 4]) * np.pi / 3
        observation, _, over_current, _, _ = self.env.step(action[0] * np.cos(phases) - action[1] * np.sin(phases))
        assert not over_current
        self._read_observation(observation)


@pytest.mark.slow
def test_pmsm_matches_gym_electric_motor(rng):
    model = build_model("pmsm")
    gem = GemPmsm(200, {"kind": "constant", "eta": {"r_s": 0.03, "psi_p": 0.055}})
    state = np.append(gem.measurement, [0, 0])
    for action in rng.uniform(-0.4, 0.4, (200, 2)) + (0, 0.2):
        gem.step(action)
        state = predict_next_state(model, state, action, resistance=0.03, flux=0.055)
        np.testing.assert_allclose(state[:3], gem.measurement, atol=0.05)


@pytest.mark.slow
def test_pmsm_controller_runs_in_gym_electric_motor_while_it_drifts(stored_critic):
    gem = GemPmsm(200, {"kind": "gradual", "duration": 700, "before": {}, "after": {"r_s": 0.034, "psi_p": 0.052}})
    controller = Controller(stored_critic("pmsm"))
    for reference in [(-20, 100), (-120, -80), (0, 40), (-90, 150), (-140, -20)] * 2:
        for _ in range(80):
            gem.step(controller.act(gem.measurement, reference))
        assert np.hypot(*(gem.measurement[:2] - reference)) < 1
    assert controller.estimate.eta["flux"] == pytest.approx(0.052, rel=0.03)
    assert controller.estimate.eta["resistance"] == pytest.approx(0.034, rel=0.15)


def test_inverter_delay_is_compensated(stored_critic):
    env = gymnasium.make("sca/PMSM-v0", action_delay=1, schedule="per_episode")
    controller = Controller(replace(stored_critic("pmsm"), model=env.unwrapped.sca_model))
    observation, _ = env.reset(seed=1)
    errors = []
    for _ in range(400):
        errors.append(np.hypot(*(env.unwrapped.simulator.states[0, :2] - observation[3:])))
        observation, *_ = env.step(controller.act(observation[:3], observation[3:]))
    assert np.reshape(errors, (5, 80))[1:, -10:].mean() < 1


@pytest.mark.slow
def test_dc_motor_matches_gym_electric_motor(rng):
    from gym_electric_motor.physical_systems import PolynomialStaticLoad

    load = PolynomialStaticLoad({"a": 0.0, "b": 0.2, "c": 0.0, "j_load": 0.02})
    options = {
        "motor": {"motor_parameter": {"l_a": 2e-4}},
        "supply": {"u_nominal": 24.0},
        "tau": 1e-3,
        "constraints": (),
    }
    gem = gymnasium.make(
        "Cont-SC-PermExDc-v0", visualization=(), load=load, disable_env_checker=True, **options
    ).unwrapped
    gem.reset(seed=0)
    model = build_model("dc-motor")
    state = np.zeros(4)
    for action in rng.uniform(-0.3, 0.5, (150, 1)):
        speed, _, current = (gem.step(action)[0][0] * gem.limits)[:3]
        state = predict_next_state(model, state, action, inertia=0.045, friction=0.2)
        np.testing.assert_allclose(state[1:3], [speed, current], atol=0.02, rtol=1e-3)


@pytest.mark.parametrize(("load", "friction"), [(1.0, 1.0489), (1.5, 0.4)])
@pytest.mark.slow
def test_vehicle_matches_commonroad_into_saturation(load, friction):
    model = build_model("vehicle")
    p = parameters_vehicle2()
    p.m *= load
    p.I_z *= load
    p.tire.p_dy1 = friction
    p.tire.p_ky1 /= load
    expected = np.array([0, 0, 0, 20, 0, 0, 0, 20 / p.R_w, 20 / p.R_w])
    state = np.zeros(7)
    max_yaw_rate = 0

    def compute_derivative(t, x, steering_rate):
        return np.array(vehicle_dynamics_std(list(x), [steering_rate, 0], p)) * (np.arange(9) != 3)  # constant speed

    for k in range(80):
        action = 0.25 * np.cos(k / 12)
        expected = solve_ivp(compute_derivative, (0, 0.02), expected, args=(0.4 * action,), rtol=1e-6).y[:, -1]
        state = predict_next_state(model, state, [action], mass=1093.3 * load, friction=friction)
        np.testing.assert_allclose(state[:5], expected[[1, 4, 6, 5, 2]], atol=0.004, rtol=0.02)
        max_yaw_rate = max(max_yaw_rate, abs(state[3]))
    assert max_yaw_rate > 0.15


@pytest.mark.parametrize("name", ["pmsm", "dc-motor", "vehicle", "quadrotor-airframe"])
def test_equilibrium_is_a_fixed_point_with_zero_cost(name, rng):
    model = build_model(name)
    theta = model.space.encode(eta := model.space.sample(rng, 40))
    states, actions = model.equilibrium(model.sample_starts(rng, eta), theta)
    np.testing.assert_allclose(model.predict(states, actions, theta), states, atol=1e-7)
    np.testing.assert_allclose(model.cost(states, actions, theta), 0, atol=1e-12)


def run_position_steps(task, critic, step_count, **env_kwargs):
    """Follow a square wave in the example ``task``, for which ``critic`` must have been fitted."""
    env = gymnasium.make("sca/DCMotor-v0", task=task, **env_kwargs)
    assert critic.model.space.conditions == env.unwrapped.sca_model.space.conditions
    controller = Controller(critic)
    observation, _ = env.reset(seed=0)
    info = {}
    currents = []
    for k in range(step_count):
        reference = [0.5 if k // 100 % 2 else -0.5]
        env.unwrapped.simulator.states[0, 3] = reference[0]
        action = controller.act(observation[:3], reference, cost=info.get("cost"), activity=info.get("activity"))
        observation, _, _, _, info = env.step(action)
        currents.append(abs(observation[2]))
    return controller, currents


def test_derated_limit_is_identified_from_activity_and_respected(stored_critic):
    controller, currents = run_position_steps(EXAMPLES / "thermal_derating.yml", stored_critic("thermal_derating"), 800)
    assert controller.estimate.eta["current_limit"] == pytest.approx(120, rel=0.02)
    assert 110 < max(currents[600:]) < 121
    assert max(currents[:60]) > 180


def test_cost_weight_is_identified_from_the_observed_cost(stored_critic):
    task = EXAMPLES / "varying_cost.yml"
    schedule = {"kind": "constant", "eta": {"current_weight": 1e-5}}
    controller, _ = run_position_steps(task, stored_critic("varying_cost"), 100, schedule=schedule)
    assert controller.estimate.eta["current_weight"] == pytest.approx(1e-5, rel=0.05)
    env = IdentifyCondition(gymnasium.make("sca/DCMotor-v0", task=task, schedule=schedule))
    env.reset(seed=0)
    for _ in range(30):
        *_, info = env.step(np.array([0.1]))
    assert info["eta_hat"]["current_weight"] == pytest.approx(1e-5, rel=0.05)


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"position_weight": {"range": [0.5, 2], "source": "transition"}}, "from the transitions, which it doesn't"),
        ({"current_limit": {"range": [100, 200], "source": "cost"}}, "from the observed cost.*source: constraint"),
        ({"stroke": [0.2, 1]}, "doesn't measurably change"),
        ({"load_torque": [100, 200]}, "infeasible"),
    ],
)
def test_condition_that_its_source_cannot_identify_is_rejected(conditions, message):
    with pytest.raises(ValueError, match=message):
        fit({"plant": "dc-motor", "conditions": conditions}, progress=False)
