"""The buffer of one plant's reference: its recent history, and the rows that were given for this step and later."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from sb3_sca.config.tracking import MAX_ABS_VALUE
from sb3_sca.control.tracking.extrapolation import extrapolate_path
from sb3_sca.utils.arrays import Array

_HISTORY_STEPS = 80


class Preview:
    """Stores a reference, and extrapolates it beyond the given rows.

    :param forms: The meaning of each valid width of a reference. The initial reference is zero, of the first width.
    :param angle_indices: The columns that wrap around at 2π.
    :param extrapolates_rows: Whether successive single rows are samples of a motion, rather than separate setpoints.
    """

    future: Array
    """(n_steps, width): the reference at this step and the following ones."""

    def __init__(self, forms: Mapping[int, str], angle_indices: tuple[int, ...], extrapolates_rows: bool) -> None:
        self._forms = forms
        self._angle_indices = angle_indices
        self._extrapolates_rows = extrapolates_rows
        self.reset()

    def reset(self) -> None:
        self.future = np.zeros((1, next(iter(self._forms))))
        self._history: Array | None = None
        self._constant_bytes: bytes | None = None  # the latest reference, if all its rows are equal
        self._constant_steps = 0  # steps at ``future[0]`` that haven't been appended to the history yet

    @property
    def has_reference(self) -> bool:
        """Whether a reference has been given since the reset."""
        return self._history is not None

    @property
    def is_constant(self) -> bool:
        """Whether the history and the future all equal the current reference."""
        if self._history is None or self._constant_steps >= _HISTORY_STEPS:
            return True
        current = self.future[0]
        return bool((self._history[self._constant_steps :] == current).all() and (self.future == current).all())

    def set_reference(self, reference: ArrayLike | None) -> tuple[bool, bool]:
        """Advance by one step. Return whether the reference may have changed, and whether ``reference`` was finite.

        ``None``, or a reference that isn't finite, continues with the previous rows.
        """
        if reference is None:
            return self._advance_future(), True
        values = np.asarray(reference, dtype=np.float64)
        if values.tobytes() == self._constant_bytes and values.size == self.future.size:
            self._constant_steps += 1
            return False, True
        rows = np.array(values, ndmin=2, order="C")
        if rows.ndim != 2 or not len(rows) or rows.shape[1] not in self._forms:
            shapes = " or ".join(
                f"({width},) for {meaning}" if meaning else f"({width},)" for width, meaning in self._forms.items()
            )
            raise ValueError(
                f"The reference must have shape {shapes}, or be n such rows for n steps. It has {values.shape}."
            )
        if not np.abs(rows).max() < MAX_ABS_VALUE:
            self._advance_future()
            return True, False
        if self._history is None or rows.shape[1] != self._history.shape[1]:
            self._history = rows[:1].repeat(_HISTORY_STEPS, axis=0)
            self._constant_steps = 0
        else:
            self._append_to_history(self._constant_steps + 1)
        self.future = rows
        self._constant_bytes = values.tobytes() if len(rows) == 1 or (rows == rows[0]).all() else None
        return True, True

    def get_window(self, step_count: int) -> Array:
        """Return the reference for ``step_count`` steps from this one on, with its angles unwrapped."""
        rows = self.future[:step_count]
        is_setpoint = len(self.future) == 1 and not self._extrapolates_rows
        if self._history is None or self._constant_steps >= _HISTORY_STEPS or is_setpoint:
            return rows[:1].repeat(step_count, axis=0)
        constant_rows = rows[:1].repeat(self._constant_steps, axis=0)
        path = np.concatenate([self._history[self._constant_steps :], constant_rows, rows])
        for column in self._angle_indices:
            if column < path.shape[1]:
                turns = np.rint((path[1:, column] - path[:-1, column]) / (2 * np.pi))
                path[1:, column] -= 2 * np.pi * turns.cumsum()
        if len(rows) < step_count:
            path = np.concatenate([path, path[-1:].repeat(step_count - len(rows), axis=0)])
            extrapolate_path(path, _HISTORY_STEPS + len(rows))
        return path[_HISTORY_STEPS:]

    def _advance_future(self) -> bool:
        """Drop the current row unless the rest is constant. Return whether it was dropped."""
        if self._constant_bytes is not None or len(self.future) == 1:
            self._constant_steps += 1
            return False
        self._append_to_history(1)
        self.future = self.future[1:]
        return True

    def _append_to_history(self, step_count: int) -> None:
        assert self._history is not None
        new_rows = self.future[:1].repeat(min(step_count, _HISTORY_STEPS), axis=0)
        self._history = np.concatenate([self._history[step_count:], new_rows])
        self._constant_steps = 0
