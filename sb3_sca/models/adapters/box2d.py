"""The adapter for Gymnasium's Box2D envs, such as LunarLander and BipedalWalker."""

import math
import threading
from collections.abc import Mapping
from typing import Any

from sb3_sca.models.adapters.attributes import Adapter

_MOTOR_CONSTANTS = ("MAIN_ENGINE_POWER", "SIDE_ENGINE_POWER", "MOTORS_TORQUE")  # module-level
_GUST_ATTRIBUTES = {"wind_power": "wind_idx", "turbulence_power": "torque_idx"}  # amplitude: phase
_CONSTANTS_LOCK = threading.RLock()


def _find_motor_constants(env: Any) -> list[tuple[dict[str, Any], str]]:
    """Return (module namespace, name) for the motor constants of each ``step`` in the env's class hierarchy."""
    namespaces = {
        cls.__module__: getattr(vars(cls).get("step"), "__globals__", {})
        for cls in type(env).__mro__
        if "step" in vars(cls)
    }
    return [(namespace, name) for namespace in namespaces.values() for name in _MOTOR_CONSTANTS if name in namespace]


class Box2DAdapter(Adapter):
    """Parameters are ``gravity`` [m/s², of either sign], a steady ``wind`` to the right [N], and ``motor_scale``.

    The lander also has ``main_engine_power``, ``side_engine_power``, and its gusts' ``wind_power`` and
    ``turbulence_power``. The walker has ``motors_torque``. Other names are the env's attributes.
    """

    has_complete_reset = False  # the solver's contact order depends on earlier episodes

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._has_gusts = getattr(env, "enable_wind", False)
        self._gravity_sign = -1.0  # of the user's values; Box2D's is negative
        self._step_values = {"wind": 0.0, "motor_scale": 1.0}  # applied by _step_env
        self._step_values |= {name.lower(): float(namespace[name]) for namespace, name in _find_motor_constants(env)}

    def list_names(self) -> list[str]:
        return list(dict.fromkeys(["gravity", *self._step_values, *super().list_names()]))

    def get_nominal(self, name: str, low: float, high: float) -> float:
        return math.copysign(self.get_value(name), low + high) if name == "gravity" else self.get_value(name)

    def _read_value(self, name: str) -> Any:
        if name == "gravity":
            return self.env.world.gravity[1]
        if name in _GUST_ATTRIBUTES and not getattr(self.env, "enable_wind", True):
            return 0.0
        return self._step_values[name] if name in self._step_values else super()._read_value(name)

    def _write_value(self, name: str, value: Any) -> None:
        env = self.env
        if name in self._step_values:
            self._step_values[name] = value
        elif name == "gravity":
            env.gravity = value  # the lander's reset reads it
            env.world.gravity = (env.world.gravity[0], value)
        elif name in _GUST_ATTRIBUTES and hasattr(env, "enable_wind"):
            amplitudes = {gust: self._read_value(gust) for gust in _GUST_ATTRIBUTES} | {name: value}
            env.enable_wind = self._has_gusts or any(amplitudes.values())
            for gust, phase in _GUST_ATTRIBUTES.items():
                setattr(env, gust, amplitudes[gust])
                vars(env).setdefault(phase, 0)
        else:
            super()._write_value(name, value)

    def apply_eta(self, eta: Mapping[str, float]) -> None:
        if "gravity" in eta:
            self._gravity_sign = math.copysign(1.0, eta["gravity"])
            eta = {**eta, "gravity": -abs(eta["gravity"])}
        super().apply_eta(eta)
        self.env.step = self._step_env

    def _reapply_eta(self) -> None:
        super().apply_eta(self._eta)

    def get_deviations(self) -> dict[str, float]:
        deviations = super().get_deviations()
        if "gravity" in deviations:
            deviations["gravity"] *= -self._gravity_sign
        return deviations

    def _step_env(self, action: Any) -> Any:
        """Replace the env's ``step``, which its ``reset`` also calls to compute the first observation.

        The motor constants are shared by all envs of a module, so they are changed only for the duration of the call.
        """
        self._reapply_eta()
        env = self.env
        wind = self._step_values["wind"]
        if wind and not hasattr(env, "lander"):
            env.hull.ApplyForceToCenter((wind, 0.0), True)
        elif wind and not any(leg.ground_contact for leg in env.legs):  # else it would never come to rest
            env.lander.ApplyForceToCenter((wind, 0.0), True)
        with _CONSTANTS_LOCK:
            constants = [(namespace, name, namespace[name]) for namespace, name in _find_motor_constants(env)]
            for namespace, name, default in constants:
                namespace[name] = self._overrides.get(name.lower(), default) * self._step_values["motor_scale"]
            try:
                return type(env).step(env, action)
            finally:
                for namespace, name, default in constants:
                    namespace[name] = default
