"""Resample irregularly sampled series onto a task's steps. All times are in steps, so step k is at time k."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sb3_sca.utils.arrays import Array

_CHUNK_STEPS = 2**16
_DROPOUT_RATIO = 1.6  # an interval of more than this many typical ones means that a sample was lost
_MAX_LOST_SAMPLES = 100  # in a row, before the log counts as interrupted


class Series(NamedTuple):
    times: Array
    values: Array

    def drop_missing(self) -> Series:
        is_finite = np.isfinite(self.values)
        return self if is_finite.all() else Series(self.times[is_finite], self.values[is_finite])


class HeldSeries(NamedTuple):
    """One entry per step."""

    values: Array
    logged: Array  # whether the value was logged, rather than interpolated or overdue
    recent: Array  # whether no sample is overdue
    uninterrupted: Array


def iter_chunks(n_steps: int) -> Iterator[slice]:
    """Split the steps into slices, which keeps a long log's temporary arrays small."""
    for start in range(0, n_steps, _CHUNK_STEPS):
        yield slice(start, min(start + _CHUNK_STEPS, n_steps))


def get_typical_interval(times: Array) -> float:
    intervals = np.diff(times[: 4 * _CHUNK_STEPS])
    return float(np.median(intervals[intervals > 0])) if (intervals > 0).any() else 1.0


def snap_to_steps(times: Array, tolerance: float) -> None:
    """Round the intervals to whole steps, in place, if all of them are within ``tolerance`` of one."""
    intervals = np.diff(times)
    rounded = np.rint(intervals)
    intervals -= rounded
    if (rounded >= 1).all() and np.abs(intervals, out=intervals).max(initial=0) <= tolerance:
        times[1:] = times[0] + np.cumsum(rounded, out=rounded)


def interpolate_series(series: Series, n_steps: int) -> Array:
    """Return the value at each step that has a sample nearby, and NaN elsewhere."""
    times, values = series.drop_missing()
    result = np.full(n_steps, np.nan)
    if not len(times):
        return result
    max_interval = _DROPOUT_RATIO * max(get_typical_interval(times), 1.0)
    for chunk in iter_chunks(n_steps):
        steps = np.arange(chunk.start, chunk.stop, dtype=float)
        after = np.minimum(np.searchsorted(times, steps), len(times) - 1)
        before = np.maximum(after - 1, 0)
        nearest = np.where(times[after] - steps < steps - times[before], after, before)
        is_contiguous = times[after] - times[before] <= max_interval
        resampled = np.where(is_contiguous, np.interp(steps, times, values), values[nearest])
        # A log at about the task's rate covers all steps between its samples. A slower one only covers the nearest.
        is_enclosed = is_contiguous & (max_interval < 2) & (times[before] <= steps) & (steps <= times[after])
        result[chunk] = np.where(is_enclosed | (np.abs(times[nearest] - steps) <= 0.5), resampled, np.nan)
    return result


def _find_latest_samples(times: Array, steps: Array) -> Array:
    return np.maximum(np.searchsorted(times, steps, side="right") - 1, 0)


def _average_over_steps(series: Series, edges: Array) -> Array:
    """Return the mean of the zero-order hold of ``series`` between consecutive ``edges``."""
    times, values = series
    latest = _find_latest_samples(times, edges)
    samples = slice(latest[0], latest[-1] + 1)
    sample_integrals = np.append(0, np.cumsum(np.diff(times[samples]) * values[samples][:-1]))
    edge_integrals = sample_integrals[latest - latest[0]] + (edges - times[latest]) * values[latest]
    changes_within_step = np.searchsorted(times, edges[1:]) - 1 > latest[:-1]
    return np.where(changes_within_step, np.diff(edge_integrals), values[latest[:-1]])  # exact where it is constant


def hold_series(series: Series, n_steps: int, is_decimated: bool) -> HeldSeries:
    """Resample with a zero-order hold, averaged over each step.

    :param is_decimated: Whether the logger skipped values. Steps without a sample are then interpolated linearly.
    """
    times, values = series = series.drop_missing()
    typical_interval = max(get_typical_interval(times), 1.0)
    held = HeldSeries(np.empty(n_steps), *np.empty((3, n_steps), dtype=bool))
    for chunk in iter_chunks(n_steps):
        steps = np.arange(chunk.start, chunk.stop, dtype=float)
        held.values[chunk] = _average_over_steps(series, np.append(steps, chunk.stop))
        latest = _find_latest_samples(times, steps)
        age = steps - times[latest]
        next_time = times[np.minimum(latest + 1, len(times) - 1)]
        interval = np.maximum(next_time - times[latest], age)
        is_on_time = age + 1 <= _DROPOUT_RATIO * typical_interval
        has_sample_per_step = (next_time >= steps) & (interval <= _DROPOUT_RATIO) & (age >= 0)  # at any phase
        is_skipped = is_decimated & (age >= 1) & ~has_sample_per_step
        recent = is_on_time | has_sample_per_step
        held.values[chunk][is_skipped & recent] = np.interp(steps[is_skipped & recent], times, values)
        held.logged[chunk] = recent & ~is_skipped
        held.recent[chunk] = recent
        held.uninterrupted[chunk] = (age > -1) & (is_on_time | (interval <= _MAX_LOST_SAMPLES * typical_interval))
    return held


def mark_changes(series: Series, n_steps: int) -> Array:
    """Return the mask of steps from the last sample before each change of ``series`` to the first one after."""
    mask = np.zeros(n_steps, dtype=bool)
    for index in np.flatnonzero(np.diff(series.values)):
        start = int(np.floor(series.times[index]))
        stop = int(np.ceil(series.times[index + 1])) + 1
        mask[max(start, 0) : max(stop, 0)] = True
    return mask
