"""The adapter for gym-electric-motor, and a wrapper that makes its envs compatible with SB3."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from sb3_sca.models.adapters.attributes import Adapter
from sb3_sca.utils.arrays import Array

_EPISODE_STEPS = 1000
_LOAD_COEFFICIENTS = {"load_a": "a", "load_b": "b", "load_c": "c"}  # torque = a·sign(ω) + b·ω + c·ω·|ω|


class ElectricMotorAdapter(Adapter):
    """Parameters are the keys of ``motor_parameter``, ``j_load``, and a polynomial load's ``load_a`` to ``load_c``."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._motor = env.physical_system.electrical_motor
        self._load = env.physical_system.mechanical_load

    def _get_values(self) -> dict[str, float]:
        load = self._load
        friction = {
            name: getattr(load, f"_{key}") for name, key in _LOAD_COEFFICIENTS.items() if hasattr(load, f"_{key}")
        }
        return {**self._motor.motor_parameter, "j_load": load._j_load, **friction}

    def list_names(self) -> list[str]:
        return list(self._get_values())

    def _read_value(self, name: str) -> Any:
        values = self._get_values()
        return values[name] if name in values else super()._read_value(name)

    def _write_value(self, name: str, value: Any) -> None:
        motor = self._motor
        load = self._load
        if name in motor.motor_parameter:
            motor.motor_parameter[name] = value
        elif name == "j_load" or name in _LOAD_COEFFICIENTS:
            setattr(load, f"_{_LOAD_COEFFICIENTS.get(name, name)}", value)
        else:
            super()._write_value(name, value)
        motor._update_model()
        load._j_total = load._j_load  # set_j_rotor adds to it, then updates the derived values
        load.set_j_rotor(motor.motor_parameter["j_rotor"])


class FlatElectricMotor(gymnasium.Wrapper[Array, Array, Any, Array], gymnasium.utils.RecordConstructorArgs):
    """Joins the state and the reference into one unbounded Box, and makes unseeded resets follow the last seed."""

    def __init__(self, env: gymnasium.Env) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        bound = np.finfo(np.float32).max
        size = gymnasium.spaces.flatdim(env.observation_space)
        self.observation_space = gymnasium.spaces.Box(-bound, bound, (size,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        gymnasium.Env.reset(self.unwrapped, seed=seed)
        if seed is None:
            seed = int(self.np_random.integers(2**31))
        observation, info = self.env.reset(seed=seed, options=options)
        return np.concatenate(observation, dtype=np.float32), info

    def step(self, action: Array) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return np.concatenate(observation, dtype=np.float32), float(reward), bool(terminated), truncated, info


def wrap_electric_motor(env: gymnasium.Env) -> gymnasium.Env:
    """Flatten the env and give it a time limit, unless that has been done."""
    if isinstance(env.observation_space, gymnasium.spaces.Tuple):
        env = FlatElectricMotor(env)
    return env if env.has_wrapper_attr("_max_episode_steps") else gymnasium.wrappers.TimeLimit(env, _EPISODE_STEPS)
