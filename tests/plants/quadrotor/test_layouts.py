import gymnasium
import numpy as np
import pytest
import torch
from rotorpy.learning.quadrotor_environments import make_default_vec_env
from rotorpy.vehicles.hummingbird_params import quad_params
from rotorpy.vehicles.multirotor import Multirotor
from scipy.spatial.transform import Rotation

from sb3_sca.plants.quadrotor.layouts import Layout, parse_layout
from sb3_sca.wrappers import CanonicalObservation, VecCanonicalObservation, check_yaw_symmetry


@pytest.mark.parametrize("attitude_format", ["matrix", "matrix_by_columns", "quaternion_wxyz", "quaternion_xyzw"])
@pytest.mark.parametrize("z_up", [False, True])
def test_every_layout_of_one_observation_gives_the_same_state(attitude_format, z_up, rng):
    x, v, omega, wind, goal = rng.normal(size=(5, 3))
    matrix = Rotation.random(rng=rng).as_matrix()
    flip = np.diag([1, -1, -1] if z_up else [1, 1, 1])
    flipped_matrix = flip @ matrix @ flip
    quaternion = Rotation.from_matrix(flipped_matrix).as_quat()
    attitude = {
        "matrix": flipped_matrix.ravel(),
        "matrix_by_columns": flipped_matrix.T.ravel(),
        "quaternion_xyzw": quaternion,
        "quaternion_wxyz": np.roll(quaternion, 1),
    }
    parts = [
        [7],
        goal,
        flip @ x + goal,
        flip @ matrix.T @ v,
        flip @ matrix @ omega,
        flip @ wind,
        attitude[attitude_format],
    ]
    indices = {"goal": 1, "position": 4, "velocity": 7, "angular_velocity": 10, "world_vectors": [13], "attitude": 16}
    layout = Layout(
        **indices, velocity_frame="body", angular_velocity_frame="world", attitude_format=attitude_format, z_up=z_up
    )
    np.testing.assert_allclose(
        layout.standardize(np.concatenate(parts)[None])[0], np.r_[x, v, matrix.ravel(), omega, wind, 7], atol=1e-12
    )


class RotorpyEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-99, 99, (16,), float)
    action_space = gymnasium.spaces.Box(400, 550, (4,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.r_[
            self.np_random.normal(size=6), Rotation.random(rng=self.np_random).as_quat(), 0.1, 0.2, 0.3, 3, 0, 0
        ]
        return self.state, {}

    def step(self, action):
        state = dict(zip(("x", "v", "q", "w", "wind"), np.split(self.state, [3, 6, 10, 13]), strict=True))
        state = Multirotor(quad_params).step(
            state | {"rotor_speeds": action.astype(float)}, {"cmd_motor_speeds": action}, 0.01
        )
        self.state = np.concatenate([state[key] for key in ("x", "v", "q", "w", "wind")])
        return self.state, -np.linalg.norm(self.state[:3]), False, False, {}


@pytest.mark.slow
def test_rotorpy_is_symmetric_only_if_its_wind_rotates():
    layout = {"preset": "rotorpy", "world_vectors": [13]}
    check_yaw_symmetry(RotorpyEnv(), layout)
    with pytest.raises(ValueError, match=r"isn't yaw-symmetric.*velocity"):
        check_yaw_symmetry(gymnasium.wrappers.TransformObservation(RotorpyEnv(), lambda x: x, None), "rotorpy")
    env = CanonicalObservation(RotorpyEnv(), layout=layout)
    raw = env.env.reset(seed=0)[0]
    np.testing.assert_allclose(env.observation(parse_layout(layout).rotate(raw, 1.0)), env.observation(raw), atol=1e-5)
    assert env.observation_space.shape == (20,)


@pytest.mark.slow
def test_symmetry_check_reports_a_heading_dependent_reward():
    check_yaw_symmetry(gymnasium.make("sca/QuadrotorPaper-v0"))
    env = gymnasium.make("sca/Quadrotor-v0", sensor_noise=0)
    with pytest.raises(ValueError, match="differs in: reward"):
        check_yaw_symmetry(
            gymnasium.wrappers.TransformReward(env, lambda reward: reward + env.unwrapped.simulator.states[0, 6])
        )


def test_pyflyt_preset_converts_body_velocity_to_the_world_frame():
    observation = np.r_[
        0.1, 0.2, 0.3, Rotation.from_euler("z", 90, degrees=True).as_quat(), 1, 0, 0, 0, 0, 1.5, [9] * 8
    ]
    state = parse_layout("pyflyt").standardize(observation[None])[0]
    np.testing.assert_allclose(state[np.r_[:6, 15:19]], [0, 0, -0.5, 0, -1, 0, 0.1, -0.2, -0.3, 9], atol=1e-12)


def test_overlapping_indices_are_rejected():
    with pytest.raises(ValueError, match=r"indices \[2\]"):
        parse_layout({"velocity": 2})


def make_rotorpy_vec_env(env_count, mode="cmd_motor_speeds"):
    pytest.importorskip("roma")  # rotorpy's batched env needs these two
    pytest.importorskip("torchdiffeq")
    return make_default_vec_env(env_count, quad_params, mode, torch.device("cpu"))


@pytest.mark.parametrize("wrapper", [CanonicalObservation, VecCanonicalObservation])
@pytest.mark.slow
def test_rotorpy_vec_env_is_canonicalized_across_resets(wrapper):
    inner = make_rotorpy_vec_env(2)
    inner.max_time = 0.025
    env = wrapper(inner, layout="rotorpy")
    env.reset()
    for _ in range(3):
        radii = inner.vehicle_states["x"][:, :2].norm(dim=1).numpy()
        observations, _, dones, infos = env.step(np.zeros((2, 4), np.float32))
    assert dones.all() and observations.shape == (2, 17)
    np.testing.assert_allclose([info["terminal_observation"][0] for info in infos], radii, atol=1e-3)


@pytest.mark.slow
def test_symmetry_check_sets_the_state_of_rotorpy_vec_env():
    with pytest.raises(ValueError, match=r"isn't yaw-symmetric"):  # its velocity commands are in the world frame
        check_yaw_symmetry(make_rotorpy_vec_env(1, "cmd_vel"), "rotorpy")


@pytest.mark.slow
def test_symmetry_check_sets_the_state_of_pyflyt():
    pytest.importorskip("PyFlyt.gym_envs")
    check_yaw_symmetry(gymnasium.make("PyFlyt/QuadX-Hover-v4", sparse_reward=True), "pyflyt")
