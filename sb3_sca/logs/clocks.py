"""Read a log's columns as series whose times are counted in the task's steps."""

from typing import NamedTuple

import numpy as np

from sb3_sca.config.log_layout import Channel
from sb3_sca.logs.columns import Column, find_column, find_time_column, resolve_columns, split_unit
from sb3_sca.logs.formats import Table
from sb3_sca.logs.px4_logs import Px4Log
from sb3_sca.logs.resampling import Series, get_typical_interval, snap_to_steps
from sb3_sca.logs.units import AS_LOGGED
from sb3_sca.utils.arrays import Array

_MIN_ROW_INTERVAL = 1 / 200  # [steps]
_MAX_ROW_INTERVAL = 25.0  # [steps]
_COMMON_TIME_UNITS = (1.0, 1e-3, 1e-6, 1e-9)  # [s]
_MAX_STEPS = 2.0**53  # the largest integer that float64 represents exactly


class Timeline(NamedTuple):
    series: list[tuple[str, Series]]  # as logged, with one entry for each use of a header
    n_steps: int
    dt: float  # [s]

    def pop_series(self, column: Column) -> Series:
        """Return a copy of the column in the model's unit. Its last use frees it, so a large log is held only once."""
        if column.header is None:
            return Series(np.empty(0), np.empty(0))
        index = [header for header, _ in self.series].index(column.header)
        _, (times, values) = self.series.pop(index)
        return Series(times, values * column.conversion.factor + column.conversion.offset)


@np.errstate(invalid="ignore", over="ignore")
def _convert_to_steps(
    file: Table, header: str, times: Array, row_mask: Array, seconds_per_unit: float | None, dt: float | None
) -> tuple[Array, float]:
    """Return a column of times as steps since the first row, and the step [s].

    Without ``seconds_per_unit`` or without ``dt``, the typical interval between rows must be one step.
    """
    is_invalid = np.append(np.isnan(times[0]), ~(np.diff(times) >= 0))
    if is_invalid.any() or times[-1] == times[0]:
        location = file.locate_row(np.flatnonzero(row_mask)[is_invalid.argmax()])
        raise ValueError(
            f"{file.path}, {location}: time must advance from row to row, but in the column {header!r} it is missing, "
            "invalid or doesn't."
        )
    interval = get_typical_interval(times)
    if dt is None:
        dt = interval * seconds_per_unit if seconds_per_unit else 1.0
        seconds_per_unit = seconds_per_unit or 1 / interval
    elif seconds_per_unit is None:
        seconds_per_unit = next((unit for unit in (*_COMMON_TIME_UNITS, dt) if 0.9 < interval * unit / dt < 1.1), None)
    if seconds_per_unit is None or not _MIN_ROW_INTERVAL <= interval * seconds_per_unit / dt <= _MAX_ROW_INTERVAL:
        raise ValueError(
            f"{file.path} has a row every {interval:g}, but the model's step is {dt:g} s. If the column {header!r} is "
            "the time, give its unit in the task file, as `log: {time: {column: NAME, unit: ms}}`, and the log is "
            "resampled. Otherwise remove it. The task's `dt` sets the step."
        )
    steps = (times - times[0]) * (seconds_per_unit / dt)
    if not steps[-1] < _MAX_STEPS:
        raise ValueError(f"{file.path}, column {header!r}: the times span {times[0]:g} to {times[-1]:g}. Correct them.")
    return steps, dt


def _get_seconds_per_unit(file: Table, header: str, channel: Channel | None) -> float | None:
    """Return ``None`` if neither the task file nor the header states the time's unit."""
    if header in file.timestamp_columns:
        return 1.0
    channel = channel or Channel.parse(header)
    unit = channel.get_units()[0] or split_unit(header)[1] or "1"
    factor = resolve_columns(file, channel, ["s"], in_si_units=True)[0].conversion.factor
    return None if factor == 1 and unit in AS_LOGGED else factor


def _is_time_axis(values: Array, is_timestamp: bool) -> bool:
    """Exclude a constant timestamp, which dates the whole log, and an index that restarts, as in joined tables."""
    if not is_timestamp and (values == np.rint(values)).all():
        return bool((np.diff(values) > 0).all())
    return bool((values != values[0]).any())


def read_table_timeline(file: Table, headers: list[str], time_channel: Channel | None, dt: float | None) -> Timeline:
    """The time is ``time_channel``, a column named like a time, a column of timestamps, or pandas' index."""
    time_header = find_column(file, str(time_channel.columns[0])) if time_channel else find_time_column(file)
    candidates = [time_header] if time_header else [name for name in file.label_columns if name not in headers]
    table, row_mask = file.read_table(list(dict.fromkeys(headers + candidates)))
    time_axes = (name for name in candidates if _is_time_axis(table[name], name in file.timestamp_columns))
    time_header = time_header or next(time_axes, None)
    if time_header is None:
        times = np.arange(row_mask.sum(), dtype=float)
        dt = dt or 1.0
    else:
        seconds_per_unit = _get_seconds_per_unit(file, time_header, time_channel)
        times = table[time_header] if time_header in headers else table.pop(time_header)
        times, dt = _convert_to_steps(file, time_header, times, row_mask, seconds_per_unit, dt)
        drift = abs(times[-1] - np.rint(np.diff(times)).sum()) / times[-1]
        if time_channel is None:  # each row is a whole step, whatever its jitter
            snap_to_steps(times, tolerance=0.5)
        else:  # only a clock that runs at the task's rate is rounded
            snap_to_steps(times, tolerance=0.1 if drift < 1e-3 else 0.0)
    return Timeline([(name, Series(times, table[name])) for name in headers], int(times[-1] + 1e-6) + 1, dt)


def read_px4_timeline(file: Px4Log, headers: list[str], dt: float | None) -> Timeline:
    """Count steps from when all topics have begun until half have ended. ``dt`` defaults to the last topic's."""
    seconds = {topic: file.get_seconds(topic) for topic in dict.fromkeys(map(file.get_topic, headers))}
    dt = dt or get_typical_interval(seconds[file.get_topic(headers[-1])])
    start = max(times[0] for times in seconds.values())
    end = sorted(times[-1] for times in seconds.values())[len(seconds) // 2]
    if end - start < dt:
        raise ValueError(f"The topics of {file.path} don't overlap in time.")
    steps = {topic: np.round((times - start) / dt, 6) for topic, times in seconds.items()}
    series = [(name, Series(steps[file.get_topic(name)], file.get_values(name))) for name in headers]
    return Timeline(series, int((end - start) / dt + 1e-6) + 1, dt)
