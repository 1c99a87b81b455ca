"""Test whether an env has the yaw symmetry that ``CanonicalObservation`` removes."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from scipy.spatial.transform import Rotation
from stable_baselines3.common.vec_env import VecEnv

from sb3_sca.models.adapters.attributes import is_instance_by_name
from sb3_sca.plants.quadrotor.layouts import Layout, LayoutLike, parse_layout
from sb3_sca.plants.quadrotor.symmetry import STATE_SIZE
from sb3_sca.utils.arrays import Array

_TRIAL_COUNT = 24
_STEPS_PER_TRIAL = 5
_OBSERVATION_SLICES = {
    "position": slice(0, 3),
    "velocity": slice(3, 6),
    "attitude": slice(6, 15),
    "angular velocity": slice(15, STATE_SIZE),
    "other observations": slice(STATE_SIZE, None),
}


def _set_pyflyt_state(env: Any, observation: Array) -> None:
    angular_velocity, quaternion, velocity, position, _ = np.split(observation, [3, 7, 10, 13])
    body_to_world = Rotation.from_quat(quaternion)
    aviary = env.env
    (drone,) = aviary.drones
    aviary.resetBasePositionAndOrientation(drone.Id, position, quaternion)
    aviary.resetBaseVelocity(drone.Id, body_to_world.apply(velocity), body_to_world.apply(angular_velocity))
    drone.update_state()


def _set_state(env: Any, observation: Array) -> None:
    if hasattr(env, "sca_model"):
        env.simulator.states[0, env.sca_model.measured_indices] = observation
    elif is_instance_by_name(env, "QuadXBaseEnv"):
        _set_pyflyt_state(env, observation)
    elif hasattr(env, "vehicle_states"):  # rotorpy's QuadrotorEnv
        for key, part in zip("xvqw", np.split(observation, [3, 6, 10]), strict=True):
            env.vehicle_states[key][0] = env.vehicle_states[key].new_tensor(part)
    else:
        env.state = observation


class _FirstEnv(gymnasium.Env):
    """The first env of a vector env, with the API of a single env."""

    def __init__(self, venv: VecEnv) -> None:
        self._venv = venv
        self.action_space = venv.action_space

    @property
    def unwrapped(self) -> Any:
        return self._venv.unwrapped

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._venv.seed(seed)
        return np.asarray(self._venv.reset())[0], {}

    def step(self, action: Array) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, dones, infos = self._venv.step(np.tile(action, (self._venv.num_envs, 1)))
        observations = infos[0].get("terminal_observation", observations)
        return np.atleast_2d(observations)[0], rewards[0], dones[0], False, infos[0]


class _Rollout(NamedTuple):
    final_observation: Array
    total_reward: float
    terminated: bool


def _compute_errors(original: _Rollout, rotated: _Rollout, layout: Layout, angle: float) -> dict[str, float]:
    """Return, by quantity, the relative difference between ``rotated`` and ``original`` rotated by ``angle``."""
    observations = np.array([layout.rotate(original.final_observation, angle), rotated.final_observation])
    expected, actual = layout.standardize(observations)
    relative_errors = np.abs(expected - actual) / (1 + np.abs(expected))
    errors = {name: relative_errors[columns].max(initial=0.0) for name, columns in _OBSERVATION_SLICES.items()}
    errors["reward"] = abs(original.total_reward - rotated.total_reward) / (1 + abs(original.total_reward))
    errors["termination"] = float(original.terminated != rotated.terminated)
    return errors


def check_yaw_symmetry(
    env: gymnasium.Env | VecEnv,
    layout: LayoutLike | None = None,
    set_state: Callable[[Any, Array], None] = _set_state,
    tolerance: float = 1e-4,
) -> None:
    """Raise a ``ValueError`` that names what differs, unless a rotated start gives the rotated rollout.

    Disable the env's noise first.

    :param set_state: ``set_state(unwrapped_env, observation)`` puts the env into an observed state. The default handles
        the built-in envs, PyFlyt's and rotorpy's, and otherwise assigns the observation to ``env.state``.
    """
    layout = parse_layout(layout or Layout())
    single_env = _FirstEnv(env) if isinstance(env, VecEnv) else env

    def run_rollout(seed: int, start: Array, actions: list[Array]) -> _Rollout:
        single_env.reset(seed=seed)
        set_state(single_env.unwrapped, start.copy())
        total_reward = 0.0
        for action in actions:
            observation, reward, terminated, _, _ = single_env.step(action)
            total_reward += float(reward)
            if terminated:
                break
        return _Rollout(np.array(observation, dtype=float), total_reward, terminated)

    rng = np.random.default_rng(0)
    single_env.action_space.seed(0)
    max_errors = defaultdict[str, float](float)
    for seed in range(_TRIAL_COUNT):
        start = np.array(single_env.reset(seed=seed)[0], dtype=float)
        actions = [single_env.action_space.sample() for _ in range(_STEPS_PER_TRIAL)]
        # Distant starts reveal per-axis limits.
        start[layout.position : layout.position + 3] += rng.uniform(-1, 1, 3) * (1.5, 1.5, 0.2) * (seed % 3)
        angle = rng.uniform(0.5, 2 * np.pi - 0.5)
        original = run_rollout(seed, start, actions)
        rotated = run_rollout(seed, layout.rotate(start, angle), actions)
        if np.array_equal(original.final_observation, rotated.final_observation):
            raise ValueError("Setting the state has no effect on this env. Pass a set_state=... that does.")
        for name, error in _compute_errors(original, rotated, layout, angle).items():
            max_errors[name] = max(error, max_errors[name])
    if violations := [f"{name} (by {error:.2g})" for name, error in max_errors.items() if error > tolerance]:
        raise ValueError(
            f"The env isn't yaw-symmetric under this layout. A rotated rollout differs in: {', '.join(violations)}. "
            "Look for wind that isn't among world_vectors, commands in the world frame, per-axis limits, a reward on "
            "heading, sensor noise, or a wrong layout."
        )
