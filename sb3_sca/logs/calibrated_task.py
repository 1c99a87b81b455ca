"""Build the task with a calibration's results, and write it as YAML."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import yaml

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.config.tasks import Task
from sb3_sca.logs.calibration import Calibration
from sb3_sca.logs.reading import Log
from sb3_sca.logs.recordings import DraftModel
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.offline.validation import sample_range_ends
from sb3_sca.utils.arrays import Array

_RANGE_MARGIN = 0.1  # the fraction of its width by which an extended range passes the nominal value
_FEASIBILITY_SAMPLES = 20_000
_MIN_FEASIBLE_SAMPLES = 21  # at a new end of a range, so that the fit's smaller sample finds a feasible point too
_IDENTIFIER = re.compile(r"(?!(inf|infinity|nan)$)[a-z][\w.-]*", re.IGNORECASE | re.ASCII)
Ranges = dict[str, tuple[float, float]]


def _round_significant(values: Array | float, digits: int) -> Any:
    """Return a float, or a list of them."""
    return np.vectorize(lambda value: float(f"{value:.{digits}g}"))(values).tolist()


def _extend_ranges_to_nominal(space: ConditionSpace) -> Ranges:
    """Extend each range that doesn't contain its nominal value. A positive range stays positive."""
    ranges = {}
    for condition in space.conditions:
        low = condition.low
        high = condition.high
        margin = _RANGE_MARGIN * (high - low)
        if condition.nominal < low:
            low = _round_significant(condition.nominal - (min(margin, condition.nominal / 2) if low > 0 else margin), 3)
        if condition.nominal > high:
            high = _round_significant(condition.nominal + margin, 3)
        ranges[condition.name] = (low, high)
    return ranges


def _shrink_ranges_to_feasible(space: ConditionSpace) -> Ranges:
    """Move each end of a range at which the plant is never feasible towards the nominal value."""
    eta = space.decode(np.random.default_rng(0).uniform(-1, 1, (_FEASIBILITY_SAMPLES, len(space))))

    def count_feasible(index: int, value: float) -> int:
        return space.is_feasible(np.where(np.arange(len(space)) == index, value, eta)).sum()

    def find_feasible_end(index: int, end: float) -> float:
        if count_feasible(index, end):
            return end
        candidates = _round_significant(np.linspace(end, space.nominal[index], 51)[1:], 3)
        return next((value for value in candidates if count_feasible(index, value) >= _MIN_FEASIBLE_SAMPLES), end)

    return {
        condition.name: (find_feasible_end(index, condition.low), find_feasible_end(index, condition.high))
        for index, condition in enumerate(space.conditions)
    }


def _replace_ranges(task: Task, space: ConditionSpace, ranges: Ranges, reason: str, notes: list[str]) -> Task:
    """Return ``task`` with ``ranges``, and append a note for each one that differs from that of ``space``."""
    old_ranges = {condition.name: (condition.low, condition.high) for condition in space.conditions}
    if ranges == old_ranges:
        return task
    for name, (low, high) in ranges.items():
        if (low, high) != old_ranges[name]:
            notes.append(f"The range of {name} is now [{low:g}, {high:g}], {reason}.")
    settings = [condition.model_dump(exclude_unset=True) for condition in (task.conditions or {}).values()]
    settings_by_name = dict(zip(ranges, settings or [{}] * len(ranges), strict=True))
    return task.replace(conditions={name: settings_by_name[name] | {"range": ranges[name]} for name in ranges})


def _adjust_ranges(task: Task) -> tuple[Task, list[str]]:
    """Adjust the conditions' ranges to the new parameters, as far as ``fit`` needs. Also return notes on that."""
    notes: list[str] = []
    space = DraftModel(task).space
    task = _replace_ranges(task, space, _extend_ranges_to_nominal(space), "so that it holds the fitted value", notes)
    try:
        space = PlantModel(task).space
        ranges = _shrink_ranges_to_feasible(space)
        task = _replace_ranges(task, space, ranges, "since no controller could hold the rest", notes)
        sample_range_ends(PlantModel(task).space, np.random.default_rng(0))
    except ValueError as error:
        notes.append(f"`fit` will refuse the task until you edit it: {error}")
    return task, notes


def _get_task_noise(model: PlantModel, calibration: Calibration) -> tuple[Array, Array]:
    """Return ``sensor_noise`` and ``process_noise``.

    In a smoothed log, sensor noise is identified as process noise, as if a position were a random walk. If hidden
    states can carry the disturbances, each channel's whole one-step error is therefore attributed to its sensor.
    """
    is_logged = calibration.logged_channel_mask
    n_channels = len(is_logged)
    sensor_std = np.where(is_logged, calibration.noise.sensor_std, model.sensor_std[:n_channels])
    process_std = calibration.noise.process_std.copy()
    process_std[list(model.plant.exogenous)] = 0.0
    if calibration.horizon > 1 and model.n_hidden and not model.n_outputs and is_logged.all():
        sensor_std = np.hypot(sensor_std, process_std[:n_channels])
        process_std[:n_channels] = 0.0
    return sensor_std, process_std


def build_calibrated_task(
    task: Task, model: PlantModel, logs: Sequence[Log], calibration: Calibration
) -> tuple[Task, list[str]]:
    """Return ``task`` with the calibration's results, and notes for the user. A logged parameter takes its mean."""
    fitted = {name: interval.value for name, interval in calibration.parameters.items()}
    for name in logs[0].parameters:
        fitted[name] = np.concatenate([log.parameters[name][log.usable] for log in logs]).mean()
    fitted_keys = {name.casefold() for name in fitted}
    unchanged = {name: value for name, value in task.parameters.items() if name.casefold() not in fitted_keys}
    sensor_std, process_std = _get_task_noise(model, calibration)
    task = task.replace(
        parameters=unchanged | {name: _round_significant(value, 5) for name, value in fitted.items()},
        sensor_noise=_round_significant(sensor_std, 3),
        process_noise=_round_significant(process_std, 3),
        action_delay=calibration.delay.value,
    )
    return _adjust_ranges(task)


def _to_shorthand(value: Any) -> Any:
    """Replace ``{columns: [a, b]}`` and ``{range: [0, 1]}`` by their lists, recursively."""
    match value:
        case {"columns": list(items)} | {"range": list(items)} if len(value) == 1:
            return items
        case dict():
            return {key: _to_shorthand(item) for key, item in value.items()}
    return value


class _Dumper(yaml.SafeDumper):
    """Quotes all text but identifiers, because the task loader reads more scalars as numbers than YAML 1.1 does."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if _IDENTIFIER.fullmatch(data) else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(task: Task, comments: Sequence[str]) -> bytes:
    """Return a task file that starts with ``comments``."""
    printable_comments = ("".join(char if char.isprintable() else " " for char in line) for line in comments)
    text = "".join(f"# {line}\n" for line in printable_comments)
    for key, value in task.model_dump(mode="json", exclude_unset=True).items():
        is_inline = isinstance(value, list | dict) and key != "parameters"
        text += yaml.dump(
            {key: _to_shorthand(value) if key in ("conditions", "log") else value},
            Dumper=_Dumper,
            sort_keys=False,
            allow_unicode=True,
            width=120,
            default_flow_style=None if is_inline else False,
        )
    return text.encode()
