import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers import TransformObservation
from sb3_contrib import TQC
from stable_baselines3 import SAC, TD3

from sb3_sca import Controller, StructuredTQCPolicy, fit, save_critic
from sb3_sca.callbacks import IdentificationCallback
from sb3_sca.critic.modules import build_value_module
from sb3_sca.offline.cache import build_model
from sb3_sca.offline.identifiability import check_identifiability
from sb3_sca.utils.saved_models import load_model
from sb3_sca.wrappers import IdentifyCondition, VaryCondition

TINY = {"base_steps": 0, "sweeps": 90, "transitions": 8000, "updates": 500, "validation_cases": 24}


def test_controller_swings_up_an_unwrapped_pendulum(pendulum, tmp_path):
    save_critic(pendulum, tmp_path / "pendulum.sca")
    controller = Controller.load(tmp_path / "pendulum.sca")
    env = gymnasium.make("Pendulum-v1", g=7.0)
    env.unwrapped.m = 0.6
    observation, _ = env.reset(seed=0)
    for _ in range(150):
        observation, *_ = env.step(controller.act(observation))
    assert observation[0] > 0.9 and abs(observation[2]) < 0.5  # upright and at rest
    assert controller.estimate.eta == pytest.approx({"m": 0.6, "g": 7.0}, rel=0.02)
    assert pendulum.report["model"] == "simulator"
    assert pendulum.report["returns"][pendulum.improve] > pendulum.report["returns"]["fixed"]


def test_beta_is_one_at_the_reference_condition_and_the_base_is_positive(pendulum):
    states = pendulum.model.typical_states()
    assert (pendulum.base(states) > 0).all()
    features = torch.from_numpy(pendulum.model.features(states, np.tile(pendulum.model.space.nominal_theta, (64, 1))))
    base = build_value_module(pendulum).compute_base_value(features)  # J₀ alone, without the network for β
    np.testing.assert_allclose(pendulum.value(states, {"m": 1, "g": 10}) / base.numpy(), 1, rtol=1e-4)
    assert np.ptp(pendulum.beta(states, {"m": 2.5, "g": 18})) > 0.1


@pytest.mark.slow
def test_tqc_trains_and_the_callback_corrects_rows(pendulum):
    varied = VaryCondition(
        gymnasium.make("Pendulum-v1"), {"m": [0.4, 2.5], "g": [5.6, 18]}, {"kind": "constant", "eta": {"m": 2}}
    )
    model = TQC(
        StructuredTQCPolicy, IdentifyCondition(varied), policy_kwargs={"critic": pendulum}, buffer_size=500, seed=0
    )
    model.learn(130, IdentificationCallback())
    assert pendulum.model.space.decode(model.replay_buffer.observations[0, 0, 3:]) == pytest.approx([2, 10], rel=0.02)
    assert model.actor.mu.weight[0, 1:].abs().max() > 0


class Slider(gymnasium.Env):
    """Reach x = 1 against a drift, for a bonus and nothing else. Its state can't be set from outside."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Box(-3, 3, (1,))
    gain = 0.5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._x = self.np_random.uniform(-1, 0)
        return np.float32([self._x]), {}

    def step(self, action):
        self._x = max(self._x + 0.05 * self.gain * action[0] - 0.002, -1.5)
        return np.float32([self._x]), 10.0 * (self._x > 1), bool(self._x > 1), False, {}


@pytest.mark.slow
def test_an_unregistered_env_with_sparse_reward_gets_a_learned_model(tmp_path):
    def make_env():
        return VaryCondition(gymnasium.wrappers.TimeLimit(Slider(), 100), {"gain": [-1, 1]})

    critic = fit(make_env, fit=TINY, progress=False)
    assert critic.report["model"] == "learned"
    assert critic.report["returns"][critic.improve] > 1.4 * critic.report["returns"]["fixed"]
    save_critic(critic, tmp_path / "slider.sca")
    controller = Controller.load(tmp_path / "slider.sca")
    env = Slider()
    env.gain = -0.8
    observation, _ = env.reset(seed=0)
    for _ in range(10):
        observation, *_ = env.step(action := controller.act(observation))
    assert controller.estimate.eta["gain"] == pytest.approx(-0.8, abs=0.1)
    assert action[0] < -2


class Regulator(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-2, 2, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    gain = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 1)
        return np.float32(self.state), {}

    def step(self, action):
        reward = -float(self.state[0] ** 2)
        self.state = np.clip(self.state + 0.5 * self.gain * action, -2, 2)
        return np.float32(self.state), reward, False, False, {}


gymnasium.register("Regulator-v0", Regulator, max_episode_steps=8)


@pytest.mark.slow
def test_teachers_are_checked_and_distilled(tmp_path):
    def train_teacher(gain, algorithm=TD3, steps=1200, **options):
        env = gymnasium.make("Regulator-v0")
        env.unwrapped.gain = gain
        path = tmp_path / f"{algorithm.__name__}{gain}_{steps}.zip"
        options |= {
            "gamma": 0.5,
            "learning_rate": 3e-3,
            "tau": 0.05,
            "learning_starts": 500,
            "batch_size": 64,
            "seed": 0,
        }
        algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [32, 32]}, buffer_size=2000, **options).learn(
            steps
        ).save(path)
        return {"model": str(path), "eta": {"gain": gain}}

    def mirror_teacher(source, scale=1.0):
        """Negating its actions gives the teacher for the opposite gain, here for ``scale`` times the reward."""
        model = load_model(Path(source["model"]))
        output = model.actor.mu if isinstance(model, SAC) else model.actor.mu[-2]
        with torch.no_grad():
            for parameter in output.parameters():
                parameter.neg_()
            for network in model.critic.q_networks:
                network[0].weight[:, -1].neg_()
                for parameter in network[-1].parameters():
                    parameter.mul_(scale)
        model.save(path := source["model"].replace(".zip", f"_mirrored_{scale}.zip"))
        return {"model": path, "eta": {"gain": -source["eta"]["gain"]}}

    def fit_from(*teachers, discount=0.5):
        task = {"env": "Regulator-v0", "conditions": {"gain": [-1, 1]}, "discount": discount}
        return fit(task, fit=TINY | {"teachers": list(teachers), "validation_cases": 200}, progress=False)

    nominal = train_teacher(1.0)
    soft_nominal = train_teacher(1.0, algorithm=SAC, ent_coef=0.01)
    mirrored = mirror_teacher(nominal)
    np.random.seed(1)
    controller = Controller(fit_from(nominal, mirrored))
    assert np.random.random() == np.random.RandomState(1).random()  # loading a teacher must not reseed it
    assert controller.act([0.9], eta={"gain": 1})[0] < -0.7 and controller.act([0.9], eta={"gain": -1})[0] > 0.7
    soft = Controller(fit_from(soft_nominal, mirror_teacher(soft_nominal)))
    assert soft.act([0.9], eta={"gain": 1})[0] < -0.7 and soft.act([0.9], eta={"gain": -1})[0] > 0.7
    for teachers, options, message in [
        ((nominal, mirrored), {"discount": 0.9}, "gamma=0.5"),
        ((nominal, mirror_teacher(nominal, scale=4.0)), {}, "doesn't match the task's objective"),
        ((nominal, train_teacher(-1.0, algorithm=SAC, steps=1)), {}, "entropy bonus"),
        ((mirrored,), {}, "one teacher at η₀"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_from(*teachers, **options)


@pytest.mark.filterwarnings("ignore:The data can't tell")
@pytest.mark.parametrize(("names", "expected"), [("mg", []), ("ml", []), ("mgl", [["m", "g", "l"]])])
def test_confounded_parameters_are_named(names, expected, rng):
    ranges = {"m": [0.5, 2], "g": [5, 15], "l": [0.5, 2]}
    model = build_model({"env": "Pendulum-v1", "conditions": {name: ranges[name] for name in names}})
    assert check_identifiability(model, model.typical_states(), rng.uniform(-1, 1, (64, 1))) == expected


def make_transformed_factory(space, convert):
    return lambda: VaryCondition(TransformObservation(PendulumEnv(), convert, space), {"m": [0.5, 2]})


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"env": "CartPole-v1", "conditions": {"length": [0.2, 1]}, "fit": {"base_steps": 0}}, "needs an `agent`"),
        (make_transformed_factory(gymnasium.spaces.Text(9), str), "observes a Text"),
        (
            make_transformed_factory(
                gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8), lambda x: np.zeros((8, 8, 3), np.uint8)
            ),
            "Images",
        ),
        (
            {"env": "LunarLanderContinuous-v3", "conditions": {"gravity": [5, 12]}, "fit": {"model": "simulator"}},
            "own simulator",
        ),
    ],
)
def test_refusals_come_before_any_fitting(task, message, monkeypatch):
    monkeypatch.setattr("sb3_sca.offline.envs.trainers.make_dynamics", lambda data: pytest.fail("it began to fit"))
    with pytest.raises(ValueError, match=message):
        fit(task, progress=False)


@pytest.mark.slow
def test_a_factory_leaves_no_mujoco_warnings_or_log_file(tmp_path):
    """In a new process, since the first copy of the env is made before anything else has imported MuJoCo."""
    code = """
import gymnasium, sb3_sca.wrappers
def make_env():
    return sb3_sca.wrappers.VaryCondition(gymnasium.make("HalfCheetah-v5"), {"mass_scale": [0.5, 2]})
sb3_sca.fit(make_env, fit={"model": "simulator"})
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "can't be rebuilt from an id" in result.stderr  # raised after five copies have been made
    assert "WARNING" not in result.stdout + result.stderr
    assert not list(tmp_path.iterdir())


def test_missing_and_extreme_observations_give_valid_actions(pendulum):
    controller = Controller(pendulum)
    for observation in (None, [1, 0, 0], [np.nan, 0, 0], [1e30, -1e30, 1e300], [1, 0, 0]):
        assert abs(controller.act(observation)[0]) <= 2
