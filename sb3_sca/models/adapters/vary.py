"""``VaryCondition``: a wrapper that changes any env's parameters on a schedule."""

import inspect
import json
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.core import Env
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence

from sb3_sca.config.conditions import Condition, ConditionSpace
from sb3_sca.config.schedules import NEVER, Sampler, ScheduleIterator, ScheduleLike, as_schedule
from sb3_sca.config.setters import Setter, load_setter
from sb3_sca.config.tasks import Range, Task
from sb3_sca.models.adapters.attributes import Adapter, CartPoleAdapter, SetterAdapter, is_instance_by_name
from sb3_sca.models.adapters.box2d import Box2DAdapter
from sb3_sca.models.adapters.effect import check_parameter_effects
from sb3_sca.models.adapters.electric_motor import ElectricMotorAdapter, wrap_electric_motor

_LOG_RATIO = 3.0  # a positive range whose ends are at least this factor apart gets a log scale
_PASSIVE_WRAPPERS = {"Monitor", "RecordEpisodeStatistics", "RecordVideo", "TimeLimit"}
_SCHEDULE_STREAM = 0x5CA  # makes the schedule's random numbers independent of the env's


def _make_adapter(env: Any) -> Adapter:
    if "mujoco" in sys.modules:  # it is optional, and an env that uses it has imported it
        from sb3_sca.models.adapters.mujoco import MujocoAdapter, find_simulation

        if find_simulation(env) is not None:
            return MujocoAdapter(env)
    if is_instance_by_name(getattr(env, "world", None), "b2World"):
        return Box2DAdapter(env)
    if is_instance_by_name(env, "ElectricMotorEnvironment"):
        return ElectricMotorAdapter(env)
    return CartPoleAdapter(env) if is_instance_by_name(env, "CartPoleEnv") else Adapter(env)


def _resolve_task(task: Task, adapter: Adapter) -> Task:
    """Return ``task`` with exact parameter names, and with a nominal value and a scale for every condition."""
    has_setter = isinstance(adapter, SetterAdapter)

    def resolve_name(name: str) -> str:
        if has_setter and name in task.parameters:
            return name
        try:
            return adapter.resolve_name(task.name, name)
        except ValueError as error:
            hint = f" If the setter defines it, give its default as nominal={{{name!r}: ...}}, or under `parameters`."
            raise ValueError(f"{error}{hint if has_setter else ''}") from None

    ranges = {resolve_name(name): spec for name, spec in (task.conditions or {}).items()}
    nominal = {name: adapter.get_nominal(name, *ranges[name].range) for name in ranges if name not in task.parameters}
    nominal |= {resolve_name(name): value for name, value in task.parameters.items()}
    for name, spec in ranges.items():
        low, high = spec.range
        is_wide = min(low, nominal[name]) > 0 and high >= _LOG_RATIO * low
        ranges[name] = Range(range=spec.range, scale=spec.scale or ("log" if is_wide else "linear"), unit=spec.unit)
    return task.replace(conditions=ranges, parameters=nominal)


def make_condition_space(task: Task) -> ConditionSpace:
    """Return the conditions of an env's resolved ``task``."""
    conditions = [
        Condition(name, task.parameters[name], *spec.range, spec.unit or "", spec.scale or "linear")
        for name, spec in (task.conditions or {}).items()
    ]
    return ConditionSpace(task.name, conditions)


class Origin(NamedTuple):
    """The information needed to rebuild an env."""

    arguments: dict[str, Any] | None  # for gymnasium.make; None if they can't reproduce the env
    values: dict[str, float]  # of the parameters that don't vary


def _get_custom_arguments(spec: EnvSpec, adapter: Adapter) -> dict[str, Any] | None:
    """Return the constructor arguments that differ from the env's defaults and aren't display options."""
    registered = gymnasium.registry.get(spec.id)
    if registered is None or any(wrapper.name not in _PASSIVE_WRAPPERS for wrapper in spec.additional_wrappers):
        return None
    parameters = inspect.signature(type(adapter.env)).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()} | registered.kwargs
    arguments = {
        name: value
        for name, value in spec.kwargs.items()
        if name not in adapter.display_arguments
        and not (name in defaults and data_equivalence(value, defaults[name], exact=True))
    }
    try:
        return json.loads(json.dumps(arguments))
    except TypeError:
        return None


class VaryCondition(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Changes the env's parameters as time passes. ``info["eta"]`` holds the values that governed each step.

    A parameter that the env reads only when it resets changes at the next reset. The env may edit its own
    parameters: a ``_scale`` multiplies the edited value, and any other condition overrides it, except at its default.

    A gym-electric-motor env is also flattened and given a time limit, without which SB3 can't use it.

    :param conditions: ``{name: [low, high]}``, or ``{name: {"range": [low, high], "scale": "log"}}``.
    :param schedule: A schedule, its YAML form, or a function ``(step, rng) -> {name: value}``.
    :param setter: ``setter(unwrapped_env, eta)`` applies a whole condition, instead of the built-in adapters. If it is
        given as ``"module.function"``, copies of the env can be built, and serve as its model.
    :param nominal: η₀ by name. By default it is read from the env.
    :param check: Whether to try each parameter on the env first, and reject one that changes nothing.
    """

    def __init__(
        self,
        env: Env,
        conditions: Mapping[str, Any],
        schedule: ScheduleLike = "per_episode",
        setter: Setter | str | None = None,
        nominal: Mapping[str, float] | None = None,
        check: bool = True,
    ) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, conditions=conditions, schedule=schedule, setter=setter, nominal=nominal, check=check
        )
        spec = env.spec
        unwrapped = env.unwrapped
        if hasattr(unwrapped, "sca_model"):
            raise ValueError(
                "This env is a plant, which has a schedule already. Pass conditions= and schedule= to gymnasium.make."
            )
        if is_instance_by_name(unwrapped, "ElectricMotorEnvironment"):
            env = wrap_electric_motor(env)
        super().__init__(env)

        adapter = _make_adapter(unwrapped)
        env_name = spec.id if spec else type(unwrapped).__name__
        task = Task.parse({"env": env_name, "conditions": conditions, "parameters": nominal or {}})
        if isinstance(setter, str):
            task = task.replace(setter=setter)
            setter = load_setter(setter)
        self.adapter = adapter if setter is None else SetterAdapter(adapter, setter)
        is_rebuildable = setter is None or task.setter is not None
        self.sca_task = _resolve_task(task, self.adapter)
        self.space = make_condition_space(self.sca_task)
        parameters = self.sca_task.parameters
        if setter is None:
            adapter.defaults = {name: adapter.get_value(name) for name in parameters}
        excluded_names = {*parameters, *adapter.display_arguments}
        self.sca_origin = Origin(
            _get_custom_arguments(spec, adapter) if spec and is_rebuildable else None,
            {name: self.adapter.get_value(name) for name in self.adapter.list_names() if name not in excluded_names},
        )

        self._fixed_parameters = {name: value for name, value in parameters.items() if name not in self.space.names}
        self._eta: dict[str, float] = {}
        self._schedule = as_schedule(schedule)
        self._reset_only_names = check_parameter_effects(self.adapter, self.space) if check else []
        self._reset_only_eta: dict[str, float] = {}  # their values at the last reset
        self._seed_schedule(None)

    def _seed_schedule(self, seed: int | None) -> None:
        self._sampler = Sampler(self.space, np.random.default_rng(None if seed is None else [seed, _SCHEDULE_STREAM]))
        self._restart_schedule()

    def _restart_schedule(self) -> None:
        self._schedule_iterator = ScheduleIterator(self._schedule, self._sampler)
        self._remaining_steps = 0  # for which the current η holds

    def _advance_schedule(self) -> None:
        eta, self._remaining_steps = self._schedule_iterator.next()
        self.apply_eta(eta)

    def apply_eta(self, eta: list[float]) -> None:
        """Write ``eta``, in the order of ``space.names``, to the env. It isn't validated."""
        self._eta = dict(zip(self.space.names, eta))  # noqa: B905 (this may run at every step)
        self.adapter.apply_eta(self._eta | self._fixed_parameters if self._fixed_parameters else self._eta)

    def get_eta(self) -> list[float]:
        """Return the η that was applied last."""
        return list(self._eta.values())

    def _get_effective_eta(self, deviations: dict[str, float]) -> dict[str, float]:
        """Return the η that governs the physics, given the adapter's ``deviations``."""
        return self._eta | self._reset_only_eta | {name: deviations[name] for name in deviations if name in self._eta}

    def set_schedule(self, schedule: ScheduleLike) -> None:
        """Follow another schedule, from its beginning."""
        self._schedule = as_schedule(schedule)
        self._restart_schedule()

    def set_condition(self, eta: Mapping[str, float]) -> None:
        """Hold ``eta`` until the schedule restarts. In a VecEnv, call it through ``env_method``."""
        self.apply_eta(self.space.values(eta))
        self._remaining_steps = NEVER

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """The option ``eta`` does what ``set_condition`` does."""
        if seed is not None:
            self._seed_schedule(seed)
        elif not self._schedule.survives_reset:
            self._restart_schedule()
        if options and "eta" in options:
            self.set_condition(options["eta"])
            options = {key: value for key, value in options.items() if key != "eta"} or None
        if not self._remaining_steps:
            self._advance_schedule()
        observation, info = self.adapter.reset(self.env, seed=seed, options=options)
        self._reset_only_eta = {name: self._eta[name] for name in self._reset_only_names}
        return observation, info | {"eta": self._get_effective_eta(self.adapter.get_deviations())}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if not self._remaining_steps:
            self._advance_schedule()
        self._remaining_steps -= 1
        result, deviations = self.adapter.step(self.env, action)
        result[4]["eta"] = self._get_effective_eta(deviations)
        return result
