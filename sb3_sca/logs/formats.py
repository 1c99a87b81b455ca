"""What the CSV, Parquet and ULog readers share: their interface, the size limit and timestamp parsing."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from sb3_sca.utils.arrays import Array

MAX_NUMBERS = 42_000_000
_DATETIME = r"\d{4}(?:[-/]\d\d[-/]\d\d[T ]\d\d:|\d{4}T\d{4})[\d:.,]+ ?(?:Z|UTC|[-+][\d:]+)?"
_DURATION = r"(?:-?\d+ days?,? \+?)?\d+:\d\d:\d\d(?:[.,]\d+)?"
TIMESTAMP = re.compile(f"{_DATETIME}|{_DURATION}", re.IGNORECASE)
"""An ISO 8601 date and time, a time of day, or a duration as pandas writes it."""


def check_size(path: Path, number_count: int, hint: str = "Split it.") -> None:
    if number_count > MAX_NUMBERS:
        raise ValueError(f"{path} exceeds the limit of {MAX_NUMBERS:,} numbers in the columns that are read. {hint}")


class LogFile:
    """A log's column names, by type."""

    path: Path
    numeric_columns: list[str]  # including those that hold timestamps or are empty
    text_columns: Sequence[str] = ()
    empty_columns: Sequence[str] = ()
    timestamp_columns: Sequence[str] = ()
    index_columns: Sequence[str] = ()  # pandas' index

    @property
    def label_columns(self) -> list[str]:
        """The columns that label the rows: timestamps, then pandas' index."""
        return [name for name in (*self.timestamp_columns, *self.index_columns) if name in self.numeric_columns]


class Table(LogFile, ABC):
    """A log whose columns share their rows."""

    @abstractmethod
    def _read_columns(self, names: Sequence[str]) -> dict[str, Array]:
        """Return float64 columns, with NaN for missing cells."""

    def locate_row(self, row_index: int) -> str:
        """Return the row's location, for an error message."""
        return f"row {row_index + 1}"

    def read_table(self, names: Sequence[str]) -> tuple[dict[str, Array], Array]:
        """Return the columns ``names`` without the rows that are empty in all of them, and the mask of kept rows."""
        columns = self._read_columns(names)
        row_mask = np.any([np.isfinite(values) for values in columns.values()], axis=0)
        if row_mask.sum() < 2:
            raise ValueError(f"{self.path} needs at least two rows of numbers.")
        for name, values in columns.items():
            columns[name] = np.where(np.isinf(values), np.nan, values)[row_mask]
            pa.default_memory_pool().release_unused()
        return columns, row_mask


def parse_timestamps(cells: pa.ChunkedArray) -> Array:
    """Return the seconds since the first valid cell, and NaN for invalid ones. The default time zone is UTC."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_duration(cells.type):
        times = cells.to_pandas()
    else:
        text = cells.cast(pa.string()).to_pandas().str.strip(' \t"').str.replace(r"(\d),(\d)", r"\1.\2", regex=True)
        is_datetime = text.str.fullmatch(_DATETIME, case=False, na=False)
        if is_datetime.any():
            text = text.where(is_datetime).str.upper().str.replace("UTC", "Z")
            times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
        else:
            times = pd.to_timedelta(text.where(text.str.fullmatch(_DURATION, case=False, na=False)), errors="coerce")
    if times.isna().all():
        return np.full(len(times), np.nan)
    elapsed = times - times[times.first_valid_index()]
    return (elapsed / pd.Timedelta(seconds=1)).to_numpy(float, na_value=np.nan)
