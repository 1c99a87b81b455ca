"""A model's checks and correction reach the envs on which it predicts, in any process."""

import resource
import zipfile
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3 import TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_sca import StructuredTD3Policy
from sb3_sca.algorithms.residual_network import ResidualModule
from sb3_sca.models.correction import Correction
from sb3_sca.wrappers import IdentifyCondition, VaryCondition

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
RANGES = {"m": [0.4, 2.5], "g": [5.6, 18.0]}
VECTOR_ENVS = {
    "dummy": DummyVecEnv,
    "subprocess": partial(SubprocVecEnv, start_method="fork"),
    "normalized subprocess": lambda factories: VecNormalize(SubprocVecEnv(factories, "fork"), norm_reward=False),
}


class SideLoad(gymnasium.Wrapper):
    def step(self, action):
        self.unwrapped.max_torque = 10.0
        return self.env.step(np.clip(action, -2, 2) + np.float32(0.8))


def make_env(ranges=RANGES):
    return IdentifyCondition(VaryCondition(gymnasium.make("Pendulum-v1"), ranges, check=False))


def build_model(env, critic, **options):
    return TD3(StructuredTD3Policy, env, policy_kwargs={"critic": critic}, buffer_size=4000, seed=0, **options)


def run_steps(model, envs, step_count):
    """Return the last observations and infos of a run under m = 2 and g = 7."""
    with closing(envs):
        envs.seed(0)
        envs.set_options({"eta": {"m": 2.0, "g": 7.0}})
        observations = envs.reset()
        for _ in range(step_count):
            observations, _, _, infos = envs.step(model.predict(observations, deterministic=True)[0])
        return envs.get_original_obs() if isinstance(envs, VecNormalize) else observations, infos


@pytest.mark.parametrize("kind", VECTOR_ENVS)
def test_conditions_in_another_order_give_the_same_run(kind, pendulum):
    model = build_model(make_env(), pendulum)
    expected, _ = run_steps(model, DummyVecEnv([make_env] * 2), 30)
    actual, _ = run_steps(model, VECTOR_ENVS[kind]([make_env, partial(make_env, dict(sorted(RANGES.items())))]), 30)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_other_ranges_are_refused_in_worker_processes(pendulum):
    model = build_model(make_env(), pendulum)
    factories = [make_env, partial(make_env, RANGES | {"m": [0.25, 4]})]
    with (
        closing(SubprocVecEnv(factories, "fork")) as envs,
        pytest.raises(ValueError, match="fitted for the conditions"),
    ):
        evaluate_policy(model, envs, 1, warn=False)
    with closing(AsyncVectorEnv(factories[1:], context="fork")) as envs:
        observations, _ = envs.reset(seed=0)
        with pytest.raises(ValueError, match="fitted for the conditions"):
            model.predict(observations)


def test_the_correction_reaches_worker_processes(pendulum):
    """At m = 2 the side load adds 3·0.8/m·dt to the speed in each step. Without that term, η̂ is biased."""

    def make_loaded_env():
        return IdentifyCondition(SideLoad(VaryCondition(gymnasium.make("Pendulum-v1"), RANGES)), critic=pendulum)

    model = build_model(make_loaded_env(), pendulum)
    _, uncorrected_infos = run_steps(model, SubprocVecEnv([make_loaded_env], "fork"), 60)
    assert uncorrected_infos[0]["eta_hat"] != pytest.approx({"m": 2.0, "g": 7.0}, rel=0.05)

    module = ResidualModule(np.eye(6), output_scale=np.array([0.0, 0.0, 3 * 0.8 / 2.0 * 0.05]))
    module.body[-1].bias.data[:] = 1.0
    dynamics = module.to_residual(error_std=np.full(3, 0.003), load=np.zeros((1, 2)))
    model.policy.set_correction(Correction(dynamics))
    expected, _ = run_steps(model, DummyVecEnv([make_loaded_env]), 60)
    actual, infos = run_steps(model, SubprocVecEnv([make_loaded_env], "fork"), 60)
    np.testing.assert_array_equal(actual, expected)
    assert infos[0]["eta_hat"] == pytest.approx({"m": 2.0, "g": 7.0}, rel=0.03)


def test_a_model_trained_behind_vec_normalize_acts_the_same_without_it(pendulum):
    expected, _ = run_steps(build_model(make_env(), pendulum), DummyVecEnv([make_env]), 30)
    model = build_model(VecNormalize(DummyVecEnv([make_env])), pendulum)
    np.testing.assert_array_equal(run_steps(model, DummyVecEnv([make_env]), 30)[0], expected)
    model.policy.reader.view = model.policy.reader.view._replace(scale=1024.0)  # as 0.5.0 saved such a model
    with pytest.raises(ValueError, match="load the statistics of any VecNormalize"):
        run_steps(model, DummyVecEnv([make_env]), 5)


@pytest.mark.parametrize("part", ["model", "policy"])
def test_a_failed_save_leaves_the_previous_file(part, pendulum, tmp_path):
    model = build_model(make_env(), pendulum)
    save = partial(model.save if part == "model" else model.policy.save, tmp_path / "saved.zip")
    save()
    expected = (tmp_path / "saved.zip").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(expected) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [expected]


def test_a_flipped_bit_in_the_weights_is_refused(pendulum, tmp_path):
    model = build_model(make_env(), pendulum)
    model.save(path := tmp_path / "model.zip")
    content = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        start = archive.getinfo("policy.pth").header_offset
    content[content.index(model.policy.actor.mu[0].weight.detach().numpy().tobytes(), start) + 3] ^= 0x80
    path.write_bytes(content)
    for load in (TD3.load, model.set_parameters):
        with pytest.raises(ValueError, match="corrupt"):
            load(path)
