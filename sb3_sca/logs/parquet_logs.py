"""Read numeric columns from a Parquet file, including the index that pandas stores."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from sb3_sca.logs.formats import TIMESTAMP, Table, check_size, parse_timestamps
from sb3_sca.utils.arrays import Array

_NUMERIC_TESTS = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null
_TEMPORAL_TESTS = pa.types.is_timestamp, pa.types.is_duration, pa.types.is_time


def _get_header(field_name: str | None) -> str:
    """Name an unnamed index as ``pandas.read_csv`` does."""
    return re.sub(r"^__index_level_(\d+)__$", r"Unnamed: \1", "Unnamed: 0" if field_name is None else str(field_name))


class ParquetLog(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._translate_errors("isn't a whole Parquet file"):
            self._file = pyarrow.parquet.ParquetFile(path)
            schema = self._file.schema_arrow
            self._fields = {_get_header(field.name): field for field in schema}
            indexes = (schema.pandas_metadata or {}).get("index_columns", [])
            self._range_indexes = {  # pandas stores a RangeIndex in the metadata alone
                _get_header(index["name"]): (float(index["start"]), float(index["step"]))
                for index in indexes
                if isinstance(index, dict) and _get_header(index["name"]) not in self._fields
            }
            stored_indexes = [_get_header(index) for index in indexes if isinstance(index, str)]
            self.timestamp_columns = [name for name, field in self._fields.items() if self._is_temporal(field)]
        self.index_columns = [*self._range_indexes, *stored_indexes]
        self.text_columns = [
            name
            for name, field in self._fields.items()
            if name not in self.timestamp_columns and not any(test(field.type) for test in _NUMERIC_TESTS)
        ]
        headers = [*self._range_indexes, *map(_get_header, schema.names)]
        self.numeric_columns = [name for name in headers if name not in self.text_columns]

    @contextmanager
    def _translate_errors(self, problem: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"{self.path} {problem}: {error}") from None

    def _is_temporal(self, field: pa.Field) -> bool:
        if pa.types.is_string(field.type) or pa.types.is_large_string(field.type):
            batch = next(self._file.iter_batches(100, columns=[field.name], use_threads=False), None)
            return batch is not None and any(TIMESTAMP.fullmatch(cell or "") for cell in batch[0].to_pylist())
        return any(test(field.type) for test in _TEMPORAL_TESTS)

    def _read_columns(self, names: Sequence[str]) -> dict[str, Array]:
        check_size(self.path, self._file.metadata.num_rows * len(names))
        columns = {}
        with self._translate_errors(f"has no readable numbers in one of the columns {', '.join(names)}"):
            stored_names = [self._fields[name].name for name in names if name in self._fields]
            table = self._file.read(stored_names, use_threads=False)
            for name in names:
                if name in self._range_indexes:
                    start, step = self._range_indexes[name]
                    columns[name] = start + step * np.arange(len(table))
                elif name in self.timestamp_columns:
                    columns[name] = parse_timestamps(table[self._fields[name].name])
                else:
                    columns[name] = table[self._fields[name].name].cast(pa.float64(), safe=False).to_numpy()
        return columns
