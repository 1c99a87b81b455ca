import gymnasium
import numpy as np
import pytest
from stable_baselines3 import TD3

from sb3_sca import Controller, StructuredTD3Policy, fit, save_critic
from sb3_sca.callbacks import IdentificationCallback
from sb3_sca.config.tasks import load_task
from sb3_sca.evaluation.arms import NominalController, OracleController, StructuredCriticController
from sb3_sca.evaluation.scenarios import make_switch_scenario
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.adapters.pool import EnvPool
from sb3_sca.models.gym.history import History
from sb3_sca.offline.envs.observability import detect_partial_observability, estimate_sensor_noise
from sb3_sca.offline.envs.probe import probe_env, resolve_env_task
from sb3_sca.offline.summary import describe_fit
from sb3_sca.wrappers import IdentifyCondition, VaryCondition

NOISE = 0.02


class Puck(gymnasium.Env):
    """Stop at 0 on a slope of unknown pull. Only the position is observed, and the state can't be set from outside."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    pull = 0.0

    def __init__(self, noise=NOISE, process_noise=0.0, channels=1):
        self._noise = noise
        self._process_noise = process_noise
        self._channels = channels
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (channels,))

    def _observe(self):
        return np.float32([self._state.real + self._noise * self._rng.normal(), self._state.imag][: self._channels])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state = complex(self.np_random.uniform(-1, 1))  # position + i·speed
        self._rng = np.random.default_rng(self.np_random.integers(9**9))
        return self._observe(), {}

    def step(self, action):
        speed = (
            0.9 * self._state.imag + 0.05 * (float(action[0]) + self.pull) + self._process_noise * self._rng.normal()
        )
        self._state = complex(self._state.real + speed, speed)
        return self._observe(), -(self._state.real**2), False, False, {}


gymnasium.register("Puck-v0", Puck, max_episode_steps=40)
TASK = {"env": "Puck-v0", "conditions": {"pull": [-0.6, 0.6]}, "discount": 0.9}


@pytest.fixture(scope="module")
def critic_file(tmp_path_factory):
    budget = {"base_steps": 0, "sweeps": 36, "transitions": 9000, "updates": 250, "validation_cases": 24}
    save_critic(fit(TASK, fit=budget, progress=False), path := tmp_path_factory.mktemp("puck") / "puck.sca")
    return path


def detect_for_task(**settings):
    task = resolve_env_task(load_task(TASK | settings))
    return detect_partial_observability(probe_env(task), lambda: make_env(task))


def test_sensor_noise_is_measured_and_distinguished_from_process_noise():
    def measure_noise(**settings):
        return estimate_sensor_noise(EnvPool(lambda: make_env(load_task(TASK | {"env_kwargs": settings})), 8))

    assert measure_noise(noise=1e-4, channels=2) == pytest.approx([1e-4, 0], rel=0.1)
    assert measure_noise(noise=0.05, process_noise=0.005) == pytest.approx([0.05], rel=0.1)
    assert not measure_noise(noise=0, process_noise=0.05, channels=2).any()


@pytest.mark.slow
def test_a_hidden_speed_is_found_without_noise_and_a_full_state_needs_no_observer():
    assert "earlier steps" in detect_for_task(env_kwargs={"noise": 0}).reason
    assert detect_for_task(env_kwargs={"noise": 0, "process_noise": 0.02, "channels": 2}) is None
    assert detect_for_task(fit={"history": False}) is None


def test_a_history_holds_changes_and_mean_actions_since_the_start():
    history = History([1, 3], 1, 1, 1)
    history.start(slice(None), np.array([[10.0]]))
    for action, observation in ((0.2, 11.0), (0.4, 14.0)):
        history.push(np.array([[action]]), np.array([[observation]]))
    np.testing.assert_allclose(history.rows()[0], [14, 14 - 11, 11 - 10, 0.4, 1, 0.1, 0.5], rtol=1e-6)
    np.testing.assert_allclose(
        history.get_forecast_inputs(np.array([[0.6]]))[0], [10, *[0] * 6, 0.2, 1, 0.4, 1, 0.6, 1]
    )


@pytest.mark.slow
def test_the_controller_stops_a_puck_from_noisy_positions(critic_file):
    controller = Controller.load(critic_file)
    env = Puck()
    assert "since the observation is noisy (σ = 0.02" in describe_fit(controller.critic)
    observation, _ = env.reset(seed=0)
    for env.pull in (0.45, -0.45):  # it jumps
        for step in range(100):
            observation, *_ = env.step(controller.act(None if step % 25 == 20 else observation))
        assert abs(env._state.real) < 0.08 and abs(env._state.imag) < 0.03
        assert controller.estimate.eta["pull"] == pytest.approx(env.pull, abs=0.06)
    for observation in ([np.nan], [1e300], [0.0]):
        assert abs(controller.act(observation)[0]) <= 1 and np.isfinite(controller.estimate.state).all()


@pytest.mark.slow
def test_the_learned_state_estimates_the_speed_better_than_a_finite_difference(critic_file):
    controller = Controller.load(critic_file)
    env = Puck()
    states = []
    speeds = []
    for seed in range(12):
        observation, _ = env.reset(seed=seed)
        controller.reset()
        for _ in range(15):
            action = controller.act(observation, eta={"pull": 0})
            states.append([1, *controller.estimate.state])
            speeds.append(env._state.imag)
            observation, *_ = env.step(action)
    residual_std = np.sqrt(np.linalg.lstsq(states, speeds)[1].item() / len(speeds))
    assert residual_std < 0.6 * np.sqrt(2) * NOISE < 0.5 * np.std(speeds)


@pytest.mark.slow
def test_the_compared_controllers_use_the_history(critic_file):
    critic = Controller.load(critic_file).critic
    cost = {
        arm: run_trial(
            critic.model, lambda n, arm=arm: arm(critic, n), make_switch_scenario(critic.model), 16, 0
        ).cost.mean()
        for arm in (NominalController, StructuredCriticController, OracleController)
    }
    assert cost[StructuredCriticController] - cost[OracleController] < 0.5 * (
        cost[NominalController] - cost[OracleController]
    )
    assert cost[NominalController] < 0.1  # it starts at ⅓, and without a speed the actor would swing


@pytest.mark.parametrize("filtering", [True, False])
@pytest.mark.slow
def test_the_wrapper_and_the_callback_identify_while_sb3_trains(critic_file, filtering):
    varied = VaryCondition(gymnasium.make("Puck-v0"), TASK["conditions"], {"kind": "constant", "eta": {"pull": 0.4}})
    env = IdentifyCondition(varied, critic=critic_file, filter=filtering)
    options = {"policy_kwargs": {"critic": critic_file}, "learning_starts": 0, "buffer_size": 100, "train_freq": 12}
    model = TD3(StructuredTD3Policy, env, 1e-5, gamma=0.9, seed=0, **options).learn(36, IdentificationCallback())
    assert model.replay_buffer.observations[[0, 35], 0, -1] == pytest.approx(0.4 / 0.6, abs=0.1)
