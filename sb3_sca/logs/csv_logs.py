"""Read numeric columns from a CSV file, as spreadsheets and loggers save it.

The delimiter and the header are detected from the first lines. pyarrow then reads the cells.
"""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sb3_sca.logs.formats import TIMESTAMP, Table, check_size, parse_timestamps
from sb3_sca.logs.units import AS_LOGGED, parse_unit
from sb3_sca.utils.arrays import Array

_MAX_TITLE_ROWS = 100
_SAMPLED_ROWS = 200  # from which the columns' types are inferred
_DELIMITERS = ";\t|, "  # in order of precedence: commas may be decimal marks, and spaces may be anywhere
_MISSING = ("", "nan", "-nan", "na", "n/a", "null", "none", "#n/a", "-", "–", "—")
_NUMBER = re.compile(r"[-+−]?((\d[\d.,]*|[.,]\d+)(e[-+−]?\d+)?|inf(inity)?)", re.IGNORECASE)
_QUANTITY = re.compile(r"\(?[-+−]?[\d.,][\d\s.,]*\)?-?[^\d\s]{0,6}")  # such as "12 V": an invalid number, not text
_FLOAT = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
_GROUPED_BY_THOUSANDS = r"^[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+([^\d{0}]\d*)?$"  # {0} is the separator
_DECIMAL_HINT = "put `log: {decimal: point}` or `log: {decimal: comma}` in the task file."


def _split_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _is_text(cell: str) -> bool:
    return cell.lower() not in _MISSING and not _NUMBER.fullmatch(cell)


def _is_data_row(cells: list[str], min_columns: int) -> bool:
    """A title row may hold a few numbers, and a data row some text or empty cells."""
    number_count = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    text_count = sum(map(_is_text, cells))
    return len(cells) >= min_columns and (number_count >= min_columns or number_count > text_count)


def _is_unit_row(cells: list[str]) -> bool:
    if any(cell.lower() in ("t", "time", "timestamp") for cell in cells):  # t, u and a are also symbols of units
        return False
    is_unit = [
        cell in AS_LOGGED or cell.startswith(("[", "(")) or (parse_unit(cell) or parse_unit(cell.lower())) is not None
        for cell in cells
        if cell
    ]
    return 2 * sum(is_unit) > len(is_unit)


def _normalize_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_lower(pc.replace_substring(pc.utf8_trim(cells, ' \t\xa0"'), "−", "-"))


def _contains(cells: pa.ChunkedArray, substring: str) -> bool:
    return pc.any(pc.match_substring(cells, substring)).as_py()


def _find_ungrouped(cells: pa.ChunkedArray, separator: str) -> pa.ChunkedArray:
    """Return the mask of cells that contain ``separator``, but not as a thousands separator."""
    is_grouped = pc.match_substring_regex(_normalize_cells(cells), _GROUPED_BY_THOUSANDS.format(separator))
    return pc.and_not(pc.match_substring(cells, separator), is_grouped)


class CsvLog(Table):
    """A CSV file, which may have title rows, a header and a row of units.

    :param min_columns: The minimum number of columns in a data row.
    :param decimal: ``point`` or ``comma``, which makes the other mark a thousands separator.
    """

    def __init__(self, path: Path, min_columns: int, decimal: str | None) -> None:
        self.path = path
        self._decimal = decimal
        self._skipped_lines: list[int] = []  # among the data rows
        lines = list(islice(self._iter_lines(), _MAX_TITLE_ROWS + _SAMPLED_ROWS))
        self._data_start, self._delimiter = self._find_data_start(lines, min_columns)
        rows = [_split_line(line, self._delimiter) for line in lines[self._data_start :]]
        self._header = self._find_header(lines[: self._data_start], rows[0], min_columns)
        for index, cell in enumerate(rows[0]):  # pandas writes its index as leading columns without a name
            if self._header[index] or not cell:
                break
            self._header[index] = f"Unnamed: {index}"
        self.index_columns = [name for name in self._header if name.startswith("Unnamed: ")]
        self._infer_column_types(rows)

    def _iter_lines(self) -> Iterator[str]:
        max_length = csv.field_size_limit()
        try:
            with self.path.open(encoding="utf-8-sig") as stream:
                while line := stream.readline(max_length + 1):
                    if len(line) > max_length:
                        raise ValueError(f"{self.path} has a line of over {max_length:,} characters.")
                    yield line.rstrip("\n")
        except UnicodeDecodeError:
            raise ValueError(f"{self.path} isn't UTF-8 text. Save it as CSV UTF-8.") from None

    def _find_data_start(self, lines: list[str], min_columns: int) -> tuple[int, str]:
        """Return the index of the first data row, and its delimiter. Spaces are tried last."""
        for delimiters in (_DELIMITERS.strip(" "), " "):
            for index, line in enumerate(lines[: _MAX_TITLE_ROWS + 2]):
                for delimiter in delimiters:
                    if _is_data_row(_split_line(line, delimiter), min_columns):
                        return index, delimiter
        raise ValueError(
            f"{self.path} has no line of numbers with at least {min_columns} columns, separated by commas, "
            f"semicolons, tabs, bars or spaces, after at most {_MAX_TITLE_ROWS} title rows."
        )

    def _find_header(self, titles: list[str], first_row: list[str], min_columns: int) -> list[str]:
        """Return the column names: from the last line of ``titles`` that is wide enough, or else 1, 2 and so on."""
        rows = [_split_line(line.lstrip("#% ") if line[:1] in "#%" else line, self._delimiter) for line in titles]
        rows = [cells for cells in rows if len(cells) >= min_columns and sum(map(bool, cells)) > 1]
        if not rows:
            if titles and titles[-1].strip(_DELIMITERS) and len(_split_line(titles[-1], self._delimiter)) > 2:
                raise ValueError(f"{self.path}, line {len(titles)}: the header names fewer than {min_columns} columns.")
            return [str(index + 1) if any(first_row[index:]) else "" for index in range(len(first_row))]
        header = rows[-1]
        if len(rows) > 1 and len(rows[-2]) == len(header) and _is_unit_row(header):
            units = [f" [{cell.strip('[]()')}]" if cell.strip("[]()-") else "" for cell in header]
            header = [name and name + unit for name, unit in zip(rows[-2], units, strict=True)]
        has_trailing_delimiter = not header[-1]
        ends_unnamed = has_trailing_delimiter and len(first_row) == len(header) and _NUMBER.fullmatch(first_row[-1])
        if any(first_row[len(header) :]) or ends_unnamed:
            raise ValueError(
                f"{self.path} has more cells than its header. Decimal commas need quotes, or another separator."
            )
        column_count = max(len(first_row), len(header) - has_trailing_delimiter)
        return (header + [""] * len(first_row))[:column_count]

    def _infer_column_types(self, rows: list[list[str]]) -> None:
        self.timestamp_columns = []
        self.text_columns = []
        self.empty_columns = []
        for index, name in enumerate(self._header):
            cells = [row[index] for row in rows if index < len(row)]
            if not name or any(map(_NUMBER.fullmatch, cells)):
                continue
            if any(map(TIMESTAMP.fullmatch, cells)):
                self.timestamp_columns.append(name)
            elif not any(map(_is_text, cells)):
                self.empty_columns.append(name)
            elif not any(map(_QUANTITY.fullmatch, cells)):
                self.text_columns.append(name)
        self.numeric_columns = [name for name in self._header if name and name not in self.text_columns]

    def _check_quotes(self) -> int:
        """Reject an unclosed quote, which would join the following lines into one cell. Return the line count."""
        delimiter = re.escape(self._delimiter)
        closed_cells = re.compile(f'(?:(?:"(?:[^"]|"")*+"|(?!"))[^{delimiter}]*+(?:{delimiter}|$))*+')
        number = 0
        for number, line in enumerate(self._iter_lines(), 1):
            if '"' in line and number > self._data_start and not closed_cells.fullmatch(line):
                raise ValueError(f"{self.path}, line {number}: a quote is opened but not closed. Remove or close it.")
        return number

    def _read_cells(self, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        """Return the columns ``names`` as strings."""
        line_count = self._check_quotes()
        row_errors = []

        def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            is_truncated_last_line = row.number == line_count and row.actual_columns < row.expected_columns
            if is_truncated_last_line or row.text.startswith("#") or not row.text.strip(_DELIMITERS):
                self._skipped_lines.append(row.number)
                return "skip"
            row_errors.append(f"line {row.number} has {row.actual_columns} cells, not {row.expected_columns}")
            return "error"

        keys = [str(index) for index in range(len(self._header))]  # names may be empty or repeated
        types = {keys[self._header.index(name)]: pa.string() for name in names}
        options = (
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=self._data_start, column_names=keys),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter, ignore_empty_lines=False, invalid_row_handler=handle_invalid_row
            ),
            pyarrow.csv.ConvertOptions(include_columns=list(types), column_types=types),
        )
        batches = []
        try:
            reader = pyarrow.csv.open_csv(self.path, *options)
            for batch in reader:
                batches.append(batch)
                check_size(self.path, sum(map(len, batches)) * len(names))
        except pa.ArrowInvalid as error:
            raise ValueError(f"{self.path}: {row_errors[0] if row_errors else error}.") from None
        return dict(zip(names, pa.Table.from_batches(batches, reader.schema).columns, strict=True))

    def _read_columns(self, names: Sequence[str]) -> dict[str, Array]:
        cells = self._read_cells(names)
        ambiguous_cell = None if self._decimal else self._find_ambiguous_comma(cells)
        columns = {}
        for name in names:
            if name in self.timestamp_columns:
                columns[name] = parse_timestamps(cells.pop(name))
            else:
                columns[name] = self._parse_numbers(name, cells.pop(name))
            pa.default_memory_pool().release_unused()  # so that a large log isn't held as both strings and floats
        if ambiguous_cell:
            raise ValueError(
                f"{ambiguous_cell} could have a decimal comma or a thousands separator. To settle it, {_DECIMAL_HINT}"
            )
        return columns

    def _find_ambiguous_comma(self, columns: Mapping[str, pa.ChunkedArray]) -> str | None:
        """Commas are decimal marks if no number has a point, and at least one comma can't separate thousands."""
        columns = {name: cells for name, cells in columns.items() if name not in self.timestamp_columns}
        names = [name for name, cells in columns.items() if _contains(cells, ",")]
        if not names:
            return None
        has_points = any(_contains(cells, ".") for cells in columns.values())
        if not has_points and any(pc.any(_find_ungrouped(columns[name], ",")).as_py() for name in names):
            return None
        return self._describe_cell(names[0], columns[names[0]], pc.match_substring(columns[names[0]], ","))

    def _parse_numbers(self, name: str, cells: pa.ChunkedArray) -> Array:
        if self._decimal != "comma":
            with suppress(pa.ArrowInvalid):
                return cells.cast(pa.float64()).to_numpy()
        text = _normalize_cells(cells)
        if self._decimal:
            separator = "," if self._decimal == "point" else "."
            if invalid_cell := self._describe_cell(name, cells, _find_ungrouped(cells, separator)):
                raise ValueError(f"{invalid_cell} isn't a number with a decimal {self._decimal}.")
            text = pc.replace_substring(text, separator, "")
        text = pc.if_else(pc.is_in(text, pa.array(_MISSING)), None, pc.replace_substring(text, ",", "."))
        if invalid_cell := self._describe_cell(name, cells, pc.invert(pc.match_substring_regex(text, _FLOAT))):
            raise ValueError(
                f"{invalid_cell} isn't a number. Give it with no unit, or a time in ISO 8601. "
                f"If it has thousands separators, {_DECIMAL_HINT}"
            )
        return text.cast(pa.float64()).to_numpy()

    def _describe_cell(self, name: str, cells: pa.ChunkedArray, mask: pa.ChunkedArray) -> str | None:
        """Return the location and content of the first cell in ``mask``, if there is one."""
        index = pc.index(mask, True).as_py()
        if index < 0:
            return None
        return f"{self.path}, {self.locate_row(index)}, column {name!r}: {cells[index].as_py().strip()[:40]!r}"

    def locate_row(self, row_index: int) -> str:
        line = self._data_start + row_index + 1
        for skipped_line in self._skipped_lines:
            line += skipped_line <= line
        return f"line {line}"
