"""Read a log of measurements and actions onto a task's steps, in the plant's units and axes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sb3_sca.config.log_layout import Actions, Attitude, Channel, LogLayout
from sb3_sca.logs import flights
from sb3_sca.logs.clocks import Timeline, read_px4_timeline, read_table_timeline
from sb3_sca.logs.columns import Column, find_column, infer_columns, resolve_columns
from sb3_sca.logs.csv_logs import CsvLog
from sb3_sca.logs.formats import LogFile, Table, check_size
from sb3_sca.logs.parquet_logs import ParquetLog
from sb3_sca.logs.px4_logs import Px4Log
from sb3_sca.logs.resampling import HeldSeries, Series, hold_series, interpolate_series, iter_chunks, mark_changes
from sb3_sca.utils.arrays import Array

MAX_LOG_BYTES = 256 * 2**20
_MIN_LOGGED_FRACTION = 0.8


@dataclass(frozen=True)
class Log:
    """Row k holds a measurement, and the action sent after it. Missing measurements are NaN."""

    name: str
    dt: float  # [s] between rows, or 1 if that isn't known
    measurements: Array
    actions: Array
    parameters: dict[str, Array]  # the plant parameters that were logged
    usable: Array  # False on the ground, in interruptions, during resets, and outside the layout's `only`
    action_logged: Array  # False where the action is only interpolated or held
    action_recent: Array  # False where the action's last sample is overdue, because samples were lost
    resets: Array  # True while the state estimator that produced the measurements resets them
    measurement_columns: list[str]
    action_columns: list[str]
    unlogged_angles: list[int]  # the coordinates of δ for which `measurements` only holds a placeholder

    @property
    def time(self) -> Array:
        return np.arange(len(self.actions)) * self.dt

    @property
    def is_undersampled(self) -> bool:
        """Whether the actions are regularly logged at a lower rate than the model's."""
        logged_count = self.action_logged[self.usable].sum()
        return bool(logged_count < _MIN_LOGGED_FRACTION * self.action_recent[self.usable].sum())


def _open_log(path: Path, layout: LogLayout, sizes: tuple[int, int]) -> Table | Px4Log:
    if path.stat().st_size > MAX_LOG_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_LOG_BYTES >> 20} MiB. Split it.")
    if path.suffix.lower() in (".parquet", ".pq"):
        return ParquetLog(path)
    names = [name for channel in layout.channels for name in channel.columns if name]
    names += [layout.only.column] if layout.only else []
    if path.suffix.lower() in (".ulg", ".ulog"):
        return Px4Log(path, names)
    n_unnamed = (0 if layout.measurements or layout.flight else sizes[0]) + (0 if layout.actions else sizes[1])
    return CsvLog(path, len(set(names)) + n_unnamed, layout.decimal)


def _get_channels(
    file: LogFile, layout: LogLayout, sizes: tuple[int, int], measurement_names: Sequence[str]
) -> tuple[dict[str, Channel], Actions]:
    """Return the channels of the measurement by key, and that of the actions. Infer those that ``layout`` lacks."""
    if layout.flight and sizes[0] != flights.MEASUREMENT_SIZE:
        raise ValueError(f"`{next(iter(layout.flight))}` is for quadrotors. Name this plant's `measurements` instead.")
    if layout.measurements:
        layout.measurements.require("measurements", sizes[0])
    if layout.actions:
        layout.actions.require("actions", sizes[1])
        if layout.flight:
            return layout.flight, layout.actions
        if layout.measurements:
            return {"measurements": layout.measurements}, layout.actions

    def find_columns(*channels: Channel | None) -> list[str]:
        return [find_column(file, name) for channel in channels if channel for name in channel.columns if name]

    measurements = find_columns(layout.measurements)
    reserved = find_columns(layout.time, *layout.parameters.values())
    reserved += [find_column(file, layout.only.column)] if layout.only else []
    sizes = (len(measurements) or sizes[0], sizes[1])
    measurements, actions = infer_columns(
        file, sizes, measurement_names, measurements, find_columns(layout.actions), reserved
    )
    return {"measurements": layout.measurements or Channel.parse(measurements)}, layout.actions or Actions.parse(
        actions
    )


def _hold_columns(path: Path, timeline: Timeline, columns: list[Column], is_decimated: bool = False) -> HeldSeries:
    """Return values (n_steps, n_columns), with masks that are true where they are for every column."""
    values = np.empty((timeline.n_steps, len(columns)), order="F")
    masks = np.ones((3, timeline.n_steps), dtype=bool)
    for index, column in enumerate(columns):
        series = timeline.pop_series(column)
        if not np.isfinite(series.values).any():
            raise ValueError(f"The column {column.header!r} of {path} holds no number.")
        values[:, index], *column_masks = hold_series(series, timeline.n_steps, is_decimated)
        masks &= column_masks
    return HeldSeries(values, *masks)


def _interpolate_columns(timeline: Timeline, columns: list[Column], channel: Channel) -> Array:
    """Return values (n_steps, n_columns)."""
    all_series: Iterable[Series] = map(timeline.pop_series, columns)  # lazily, so that only one copy is in memory
    if isinstance(channel, Attitude):
        all_series = list(all_series)
        flights.unwrap_attitude(channel, [series.values for series in all_series])
    values = np.empty((timeline.n_steps, len(columns)), order="F")
    for index, series in enumerate(all_series):
        values[:, index] = interpolate_series(series, timeline.n_steps)
    return values


def _assemble_measurements(layout: LogLayout, quantities: dict[str, Array], n_steps: int) -> Array:
    if not layout.flight:
        return quantities["measurements"]
    measurements = np.empty((n_steps, flights.MEASUREMENT_SIZE), order="F")
    for chunk in iter_chunks(n_steps):
        chunk_quantities = {key: values[chunk] for key, values in quantities.items()}
        measurements[chunk] = flights.assemble_measurements(layout, chunk_quantities)
    return measurements


def read_log(
    path: Path,
    sizes: tuple[int, int],
    dt: float | None,
    layout: LogLayout | None = None,
    measurement_names: Sequence[str] = (),
    in_si_units: bool = True,
    measurement_units: Sequence[str | None] = (),
    parameter_units: Mapping[str, str] | None = None,
) -> Log:
    """Read a CSV, Parquet or ULog file. Actions are scaled to [−1, 1] if ``layout`` gives their range.

    :param sizes: The model's number of measurements and of actions.
    :param dt: The model's step [s]. If it isn't known, the log's typical interval counts as one step.
    :param measurement_names: The plant's names for its measurements.
    :param in_si_units: Whether the plant is known to use SI units, so that units in the header can be converted.
    :param measurement_units: The plant's unit for each measurement, where it declares one.
    :param parameter_units: The same for the layout's ``parameters``.
    """
    layout = layout or LogLayout()
    file = _open_log(path, layout, sizes)
    channels, action_channel = _get_channels(file, layout, sizes, measurement_names)
    action_columns = resolve_columns(file, action_channel, [None] * sizes[1], in_si_units=False)
    measurement_columns = {}
    for key, channel in channels.items():
        default_units = [flights.UNITS.get(key)] * len(channel.columns)
        units = measurement_units if measurement_units and not layout.flight else default_units
        measurement_columns[key] = resolve_columns(file, channel, units, in_si_units)
    parameter_columns = {
        name: resolve_columns(file, channel, [(parameter_units or {}).get(name)], in_si_units)
        for name, channel in layout.parameters.items()
    }
    selection_columns = [Column(find_column(file, layout.only.column))] if layout.only else []

    measurement_headers = _list_headers(*measurement_columns.values())
    headers = _list_headers(
        selection_columns, *parameter_columns.values(), *measurement_columns.values(), action_columns
    )
    reset_counters = []
    if isinstance(file, Px4Log):
        reset_counters = file.list_reset_counters(measurement_headers)
        timeline = read_px4_timeline(file, reset_counters + headers, dt)
    else:
        timeline = read_table_timeline(file, headers, layout.time, dt)
    n_steps = timeline.n_steps
    check_size(path, n_steps * sum(sizes), f"It spans {n_steps:,} steps. Split it, or correct its times.")

    # PX4's logger limits each topic's rate, whereas a table's action holds until the next row.
    actions, logged, recent, usable = _hold_columns(path, timeline, action_columns, isinstance(file, Px4Log))
    if action_channel.range:
        actions -= np.mean(action_channel.range)
        actions /= np.ptp(action_channel.range) / 2
    if only := layout.only:
        level = _hold_columns(path, timeline, selection_columns).values[:, 0]
        usable &= (only.above is None or level > only.above) & (only.below is None or level < only.below)
    resets = np.zeros(n_steps, dtype=bool)
    for counter in reset_counters:
        resets |= mark_changes(timeline.pop_series(Column(counter)), n_steps)
    parameters = {
        name: _hold_columns(path, timeline, columns).values[:, 0] for name, columns in parameter_columns.items()
    }
    quantities = {key: _interpolate_columns(timeline, measurement_columns[key], channels[key]) for key in channels}
    return Log(
        name=path.name,
        dt=timeline.dt,
        measurements=_assemble_measurements(layout, quantities, n_steps),
        actions=actions,
        parameters=parameters,
        usable=usable,
        action_logged=logged,
        action_recent=recent,
        resets=resets,
        measurement_columns=measurement_headers,
        action_columns=_list_headers(action_columns),
        unlogged_angles=flights.get_unlogged_angles(layout),
    )


def _list_headers(*groups: list[Column]) -> list[str]:
    return [column.header for columns in groups for column in columns if column.header]
