"""``IdentifyCondition`` accepts an env that matches its model, and names any mismatch."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_sca.wrappers import IdentifyCondition, VaryCondition, VecIdentifyCondition

RANGES = {"m": [0.5, 2.5]}
TASK = {"env": "Pendulum-v1", "conditions": RANGES}
SCHEDULE = {"kind": "constant", "eta": {"m": 1.3}}


def make_pendulum(wrap_inner=lambda env: env, **kwargs):
    return VaryCondition(wrap_inner(gymnasium.make("Pendulum-v1", **kwargs)), RANGES, SCHEDULE)


def rescale_actions(env, low=-1, high=1):
    return wrappers.RescaleAction(env, np.float32(low), np.float32(high))


@pytest.mark.parametrize(
    "wrap_inner",
    [
        rescale_actions,
        lambda env: rescale_actions(env, 0, 10),
        lambda env: wrappers.ClipAction(rescale_actions(env)),
        lambda env: wrappers.TransformAction(env, lambda action: -0.5 * action, env.action_space),
        lambda env: wrappers.TimeAwareObservation(wrappers.ClipReward(env, -1)),
    ],
)
def test_inner_wrappers_do_not_bias_the_estimate(wrap_inner):
    single = IdentifyCondition(make_pendulum(wrap_inner))
    single.reset(seed=0)
    batch = VecIdentifyCondition(make_vec_env(lambda: make_pendulum(wrap_inner), 1))
    batch.reset()
    for action in np.float32([[0.9], [0.1]] * 4):
        infos = single.step(action)[4], batch.step(action[None])[3][0]
    assert [info["eta_hat"]["m"] for info in infos] == pytest.approx([1.3, 1.3], rel=0.01)


def edit_length(env):
    env.unwrapped.l = 2.0
    return env


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: make_pendulum(g=5), "g is 5, where the model has 10"),
        (lambda: gymnasium.make("Pendulum-v1", g=5), "g is 5"),
        (lambda: edit_length(make_pendulum()), "l is 2"),
        (lambda: VaryCondition(gymnasium.make("Pendulum-v1"), RANGES, nominal={"l": 2}), "l is 2"),
        (lambda: VaryCondition(gymnasium.make("Pendulum-v1"), {"l": [0.5, 2]}), "l varies"),
        (lambda: wrappers.NormalizeObservation(make_pendulum()), "own units"),
        (lambda: wrappers.RescaleObservation(make_pendulum(), np.float32(-1), np.float32(1)), "own units"),
        (lambda: VecNormalize(make_vec_env(make_pendulum, 1)), "own units"),
        (lambda: wrappers.TransformAction(make_pendulum(), np.cbrt, gymnasium.spaces.Box(-8, 8)), "linearly"),
    ],
)
def test_a_mismatch_is_rejected_without_allow_mismatch(make_env, message):
    wrapper = IdentifyCondition if isinstance(make_env(), gymnasium.Env) else VecIdentifyCondition
    with pytest.raises(ValueError, match=message):
        wrapper(make_env(), TASK)
    assert wrapper(make_env(), TASK, allow_mismatch=True).observation_space.shape == (4,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "env_kwargs"),
    [
        ("Pendulum-v1", {"max_episode_steps": 400, "disable_env_checker": True}),
        ("Pendulum-v1", {"render_mode": "rgb_array"}),
        ("InvertedPendulum-v5", {"width": 64, "camera_id": 0, "reset_noise_scale": 0.01}),
    ],
)
def test_arguments_that_leave_the_dynamics_unchanged_are_no_mismatch(env_id, env_kwargs):
    conditions = RANGES if env_id == "Pendulum-v1" else {"mass_scale": [0.5, 2]}
    for task_kwargs, make_kwargs in ((env_kwargs, env_kwargs), (env_kwargs, {}), ({}, env_kwargs)):
        env = VaryCondition(gymnasium.make(env_id, **make_kwargs), conditions, check=False)
        task = {"env": env_id, "env_kwargs": task_kwargs, "conditions": conditions}
        assert IdentifyCondition(env, task).reset(seed=0)[1]["eta_hat"].keys() == conditions.keys()


@pytest.mark.slow
def test_a_constructor_argument_that_changes_the_dynamics_is_a_mismatch():
    conditions = {"mass_scale": [0.5, 2]}
    env = VaryCondition(gymnasium.make("InvertedPendulum-v5", reset_noise_scale=0.5), conditions)
    with pytest.raises(ValueError, match=r"reset_noise_scale is 0\.5"):
        IdentifyCondition(env, {"env": "InvertedPendulum-v5", "conditions": conditions})


def test_a_plant_mismatch_warns_with_the_parameter_name():
    with pytest.warns(UserWarning, match="rotor3_gain is 0.65, where the model has 1"):
        IdentifyCondition(gymnasium.make("sca/Quadrotor-v0", parameters={"rotor3_gain": 0.65}), "quadrotor")
