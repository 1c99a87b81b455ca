"""Apply a task's settings to a plant's declared period, parameters and conditions."""

import math
from dataclasses import replace

from sb3_sca.config.conditions import Condition
from sb3_sca.config.plant import Plant
from sb3_sca.config.tasks import Range, Task
from sb3_sca.utils.settings import match_name

_MAX_PERIOD_RATIO = 50
_MIN_STEP_COUNT = 20


def override_period(plant: Plant, dt: float | None) -> Plant:
    """Return ``plant`` with period ``dt``. The RK4 step, episodes, references and horizon keep their durations."""
    if dt is None or dt == plant.dt:
        return plant
    ratio = dt / plant.dt
    if not 1 / _MAX_PERIOD_RATIO <= ratio <= _MAX_PERIOD_RATIO:
        raise ValueError(
            f"dt = {dt:g} s is more than {_MAX_PERIOD_RATIO} times from {plant.name}'s own {plant.dt:g} s. "
            "Give it in seconds, or define a plant with that period."
        )

    def rescale_steps(step_count: int) -> int:
        return max(round(step_count / ratio), min(step_count, _MIN_STEP_COUNT))

    return replace(
        plant,
        dt=dt,
        substeps=math.ceil(plant.substeps * ratio - 1e-9),
        horizon=rescale_steps(plant.horizon),
        episode_steps=rescale_steps(plant.episode_steps),
        reference_steps=plant.reference_steps and rescale_steps(plant.reference_steps),
    )


def _check_sign(plant: Plant, name: str, value: float) -> None:
    parameter = plant.parameters[name]
    is_positive = parameter.nominal > 0 and (parameter.range is None or parameter.range[0] > 0)
    if is_positive and value < 0:
        raise ValueError(f"{name!r} of {plant.name} can't be negative, but is given as {value}.")


def resolve_nominal_parameters(plant: Plant, task: Task) -> dict[str, float]:
    """Return the value of every parameter, in the plant's order."""
    nominal = {name: parameter.nominal for name, parameter in plant.parameters.items()}
    for key, value in task.parameters.items():
        name = match_name(plant.name, "parameter", key, plant.parameters)
        _check_sign(plant, name, value)
        nominal[name] = value
    return nominal


def _get_default_ranges(plant: Plant, nominal: dict[str, float]) -> dict[str, Range]:
    ranges = {}
    for name, parameter in plant.parameters.items():
        if parameter.times:
            ranges[name] = Range(range=(parameter.times[0] * nominal[name], parameter.times[1] * nominal[name]))
        elif parameter.range:
            ranges[name] = Range(range=parameter.range)
    return ranges


def resolve_conditions(plant: Plant, task: Task, nominal: dict[str, float]) -> list[Condition]:
    """Return the task's conditions, or else the plant's parameters that declare a range."""
    ranges = _get_default_ranges(plant, nominal) if task.conditions is None else task.conditions
    conditions = []
    for key, override in ranges.items():
        name = match_name(plant.name, "parameter", key, plant.parameters)
        parameter = plant.parameters[name]
        low, high = override.range
        _check_sign(plant, name, low)
        unit = override.unit or parameter.unit
        scale = override.scale or parameter.scale
        source = override.source or parameter.source
        conditions.append(Condition(name, nominal[name], low, high, unit, scale, source))
    return conditions


def resolve_tracked_coordinates(plant: Plant, n_tangent: int) -> dict[str, int]:
    """Return the coordinates of δ in the tracking error, by label: the plant's choice, or else all."""
    return dict(plant.tracked) or {f"x{i}": i for i in range(n_tangent)}
