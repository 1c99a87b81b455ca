"""The base adapter, which reads and writes an env's parameters as attributes."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from numbers import Real
from operator import attrgetter
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from sb3_sca.config.setters import Setter
from sb3_sca.models.adapters.checkpoint import Restore, save_state
from sb3_sca.utils.settings import match_name

_MAX_VARIABLE_SIZE = 1024
_ELEMENT = re.compile(r"([\w.]+)((?:\[ *-?\d+(?: *, *-?\d+)* *\])+)")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_float_variable(value: object) -> bool:
    if isinstance(value, tuple | list):
        return 0 < len(value) <= _MAX_VARIABLE_SIZE and all(isinstance(item, float | np.floating) for item in value)
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f" and 0 < value.size <= _MAX_VARIABLE_SIZE
    return isinstance(value, float | np.floating)


@cache
def split_index(name: str) -> tuple[str, tuple[int, ...]]:
    """Split ``path[1, 2]`` or ``path[1][2]`` into the path and the index. Any other name has an empty index."""
    match = _ELEMENT.fullmatch(name)
    return (match[1], tuple(map(int, re.findall(r"-?\d+", match[2])))) if match else (name, ())


def require_element(owner: Any, path: str, index: tuple[int, ...], name: str, *, is_float: bool = False) -> None:
    """Raise a ``ValueError`` unless the attribute ``path`` is a numeric array in which ``index`` selects one number."""
    try:
        array = np.asarray(None if "__" in path else attrgetter(path)(owner))
    except AttributeError, ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in ("f" if is_float else "fiu"):
        raise ValueError(
            f"{name!r} is invalid, since {path!r} isn't an array of {'floats' if is_float else 'numbers'}."
        )
    if len(index) != array.ndim or not all(-size <= i < size for i, size in zip(index, array.shape, strict=True)):
        raise ValueError(f"{name!r} isn't a single element of {path!r}, which has the shape {array.shape}.")


def is_instance_by_name(instance: object, class_name: str) -> bool:
    """Like ``isinstance``, but without importing the class's package."""
    return any(cls.__name__ == class_name for cls in type(instance).__mro__)


def run_with_hook(run: Callable[[], Any], owner: Any, method_names: Iterable[str], hook: Callable[..., Any]) -> Any:
    """Return ``run()``, during which the named methods of ``owner`` go through ``hook(method, *args, **kwargs)``."""
    attributes = vars(owner)
    previous = {name: attributes.get(name) for name in method_names if hasattr(owner, name)}
    for name in previous:
        attributes[name] = partial(hook, getattr(owner, name))
    try:
        return run()
    finally:
        for name, instance_method in previous.items():
            attributes.pop(name, None)
            if instance_method is not None:
                attributes[name] = instance_method


class Variable(NamedTuple):
    """An attribute that holds one or more floats, and so may be part of the env's state."""

    owner: Any
    name: str

    def get_value(self) -> Any:
        return getattr(self.owner, self.name)

    def set_value(self, value: Any) -> None:
        setattr(self.owner, self.name, value)


class Adapter:
    """Reads and writes the parameters of an unwrapped env. A name is an attribute, a dotted path to one, or an
    element of one, as in ``gains[0]``.

    A parameter at its value in ``defaults`` is left to the env, which may edit it. Any other value overrides the env's
    edits. A *deviation* is a parameter whose value in the env differs from the applied one.
    """

    has_complete_reset = True  # whether an episode is independent of the episodes before its reset
    display_arguments: tuple[str, ...] = ("render_mode", "visualization")  # of the constructor; they affect no physics

    def __init__(self, env: Any) -> None:
        self.env = env
        self.defaults: dict[str, float] = {}
        self._eta: Mapping[str, float] = {}
        self._env_values: dict[str, Any] = {}  # the value that the env itself assigned last
        self._overrides: dict[str, Any] = {}  # the value that this adapter wrote over it

    def list_names(self) -> list[str]:
        attributes = {key: value for owner in (*type(self.env).__mro__, self.env) for key, value in vars(owner).items()}
        return [name for name, value in attributes.items() if _is_number(value) and not name.startswith("_")]

    def resolve_name(self, env_name: str, name: str) -> str:
        """Return the exact spelling of the parameter ``name``, or raise a ``ValueError`` that lists the valid names."""
        path, index = split_index(name)
        if index:
            require_element(self.env, path, index, name)
            return name
        try:
            if "__" not in name and _is_number(attrgetter(name)(self.env)):
                return name
        except AttributeError:
            pass
        return self._match_name(env_name, name)

    def _match_name(self, env_name: str, name: str) -> str:
        return match_name(env_name, "parameter", name, self.list_names())

    def get_value(self, name: str) -> float:
        return float(self._read_value(name))

    def get_nominal(self, name: str, low: float, high: float) -> float:
        """Return η₀ for a parameter that is to vary between ``low`` and ``high``."""
        return self.get_value(name)

    def _read_value(self, name: str) -> Any:
        path, index = split_index(name)
        value = attrgetter(path)(self.env)
        return np.asarray(value)[index] if index else value

    def _write_value(self, name: str, value: Any) -> None:
        name, index = split_index(name)
        if index:  # write to a copy, since other envs may share the array
            previous = attrgetter(name)(self.env)
            array = np.asarray(previous) * 1.0  # keeps float32, and converts integers
            array[index] = value
            value = array if isinstance(previous, np.ndarray) else type(previous)(array.tolist())
        path, _, attribute = name.rpartition(".")
        owner = attrgetter(path)(self.env) if path else self.env
        setattr(owner, attribute, value)

    def _set_override(self, name: str, value: float | None) -> None:
        """Write ``value``, or with ``None`` restore the value that the env itself assigned last."""
        current = self._read_value(name)
        if current != self._overrides.pop(name, None):
            self._env_values[name] = current
        target = self._env_values[name] if value is None else value
        if target != current:
            self._write_value(name, target)
        if value is not None:
            self._overrides[name] = self._read_value(name)  # the env may store it at another precision

    def apply_eta(self, eta: Mapping[str, float]) -> None:
        self._eta = eta
        for name, value in eta.items():
            self._set_override(name, None if value == self.defaults[name] else value)

    def _reapply_eta(self) -> None:
        self.apply_eta(self._eta)

    def get_deviations(self) -> dict[str, float]:
        return {
            name: float(current)
            for name, value in self._eta.items()
            if (current := self._read_value(name)) != self._overrides.get(name, value)
        }

    def reset(self, env: gymnasium.Env, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """Reset ``env``, which is ``self.env`` or a wrapper of it. η also governs the first observation."""

        def observe(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._reapply_eta()
            return method(*args, **kwargs)

        result = run_with_hook(partial(env.reset, **kwargs), self.env, ("_get_obs", "_get_ob"), observe)
        self._reapply_eta()
        return result

    def step(self, env: gymnasium.Env, action: Any) -> tuple[Any, dict[str, float]]:
        """Return the result of ``env.step(action)``, and the deviations during that step."""
        result = env.step(action)
        if deviations := self.get_deviations():
            for name in deviations.keys() & self._overrides.keys():
                warnings.warn(
                    f"The env changed {name!r} during step(), after VaryCondition had set it. info['eta'] reports the "
                    "changed value, which governed the step only if the env assigned it before using it.",
                    stacklevel=3,
                )
            self._reapply_eta()
        return result, deviations

    def save_state(self, env: gymnasium.Env) -> Restore:
        """Return a function that restores the current state of ``env``, which is ``self.env`` or a wrapper of it."""
        return save_state(env)

    def find_variables(self) -> dict[str, Variable]:
        """Return the candidates for the env's state. ``StateMap`` matches them with the observation."""
        return {name: Variable(self.env, name) for name, value in vars(self.env).items() if _is_float_variable(value)}

    def recompute_derived_state(self) -> None:
        """Update what the env derives from its variables, after they have been written."""

    def randomize_state(self, rng: np.random.Generator) -> None:
        """Set an extreme state, which reveals whether the env clips its observation."""


class CartPoleAdapter(Adapter):
    """Also updates the two values that CartPole's constructor derives from its parameters."""

    def apply_eta(self, eta: Mapping[str, float]) -> None:
        super().apply_eta(eta)
        env = self.env
        is_overridden = not self._overrides.keys().isdisjoint(("masspole", "masscart", "length"))
        self._set_override("total_mass", env.masspole + env.masscart if is_overridden else None)
        self._set_override("polemass_length", env.masspole * env.length if is_overridden else None)


class SetterAdapter(Adapter):
    """Passes the whole condition to a user's ``setter(env, eta)``, instead of the built-in ``adapter``."""

    def __init__(self, adapter: Adapter, setter: Setter) -> None:
        super().__init__(adapter.env)
        self._adapter = adapter
        self._setter = setter
        self.has_complete_reset = adapter.has_complete_reset
        if hasattr(adapter, "simulation"):  # MuJoCo's, for batched rollouts
            self.simulation = adapter.simulation

    def apply_eta(self, eta: Mapping[str, float]) -> None:
        self._eta = eta
        self._setter(self.env, eta)

    def get_deviations(self) -> dict[str, float]:
        return {}

    def save_state(self, env: gymnasium.Env) -> Restore:
        return self._adapter.save_state(env)

    def find_variables(self) -> dict[str, Variable]:
        return self._adapter.find_variables()

    def recompute_derived_state(self) -> None:
        self._adapter.recompute_derived_state()

    def randomize_state(self, rng: np.random.Generator) -> None:
        self._adapter.randomize_state(rng)
