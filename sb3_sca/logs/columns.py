"""Find a log's columns, by the names that the user gave or else by convention, and choose their unit conversions."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sb3_sca.config.log_layout import Channel
from sb3_sca.logs.formats import LogFile
from sb3_sca.logs.units import Conversion, get_conversion
from sb3_sca.utils.settings import match_name

_WITH_UNIT = re.compile(r"(.+?)[ _]*(?:\[([^\]]*[^\]\d][^\]]*)\]|\(([^)]*[^)\d][^)]*)\)| / (\S+))")  # q[0] has no unit
_UNIT_SUFFIX = re.compile(r"[_ /]([a-zA-Z]{2,}(?:[_/]s)?)$")  # omega_rpm, yaw_rate_deg_s
_TIME = re.compile(
    r"(?:t|time|time[ _]?stamp|elapsed(?:[ _]?time)?)(?:[ _]*(s|ms|us|µs|ns|[mun]?sec|\w*seconds))?", re.IGNORECASE
)
_ACTION = re.compile(r"(a|u|action)[ _]?\[?(\d+|[dq])?\]?", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)[ _\[]?(\d+)\]?")


class Column(NamedTuple):
    header: str | None  # None for a number that wasn't logged
    conversion: Conversion = Conversion()


def split_unit(header: str) -> tuple[str, str | None]:
    """Return ``("omega", "rpm")`` for ``omega [rpm]`` or ``omega (rpm)``, and ``("time_ms", "ms")`` for ``time_ms``."""
    if match := _WITH_UNIT.fullmatch(header):
        return match[1], (match[2] or match[3] or match[4]).strip()
    match = _TIME.fullmatch(header)
    return header, match[1].lower() if match and match[1] else None


def _normalize_name(header: str) -> str:
    return re.sub(r"[\s_-]+", "", split_unit(header)[0]).casefold()


def find_column(file: LogFile, name: str) -> str:
    """Return the header that matches ``name``, with or without its unit."""
    headers = [*file.numeric_columns, *file.text_columns]
    matches = [header for header in headers if header == name] or [
        header
        for header in headers
        if _normalize_name(header) == _normalize_name(name) and split_unit(name)[1] in (None, split_unit(header)[1])
    ]
    if len(matches) > 1:
        raise ValueError(f"{file.path} has {len(matches)} columns called {name!r}. Give them distinct names.")
    return matches[0] if matches else match_name(str(file.path), "column", name, headers)


def find_time_column(file: LogFile) -> str | None:
    """Return the first column that is named like a time."""
    headers = [*file.numeric_columns, *file.text_columns]
    return next((header for header in headers if _TIME.fullmatch(split_unit(header)[0])), None)


def _sort_by_number(headers: list[str]) -> list[str]:
    """Sort headers such as x2 and x1, if all of them are numbered and have the same prefix."""
    matches = {header: match for header in headers if (match := _NUMBERED.fullmatch(_normalize_name(header)))}
    if len(matches) == len(headers) and len({match[1] for match in matches.values()}) == 1:
        return sorted(headers, key=lambda header: int(matches[header][2]))
    return headers


def _infer_actions(unused: list[str], n_actions: int, n_unnamed: int, plant_keys: list[str]) -> list[str]:
    """Return the columns named like actions, or else the last ones, if no column is spare and no name contradicts."""
    named = [header for header in unused if _ACTION.fullmatch(split_unit(header)[0])]
    if len(named) == n_actions:
        return _sort_by_number(sorted(named, key=_normalize_name))
    last = _sort_by_number(unused[-n_actions:])
    keys = [_normalize_name(header) for header in last]
    is_contradicted = set(keys) & set(plant_keys) or [key[-1:] for key in keys] == ["q", "d"]
    return last if len(unused) == n_unnamed and not is_contradicted else []


def _infer_measurements(file: LogFile, unused: list[str], actions: list[str], plant_keys: list[str]) -> list[str]:
    """Return the remaining columns, unless the plant's names among them contradict their order."""
    headers = _sort_by_number([header for header in unused if header not in actions])
    plant_indices = {
        index: plant_keys.index(key) for index, key in enumerate(map(_normalize_name, headers)) if key in plant_keys
    }
    if not plant_indices:
        return headers
    positions = [file.numeric_columns.index(header) for header in headers]
    is_misordered = any(index != plant_index for index, plant_index in plant_indices.items())
    encloses_action = set(actions) & set(file.numeric_columns[min(positions) : max(positions)])
    return [] if is_misordered or encloses_action else headers


def infer_columns(
    file: LogFile,
    sizes: tuple[int, int],
    measurement_names: Sequence[str],
    measurements: list[str],
    actions: list[str],
    reserved: list[str],
) -> tuple[list[str], list[str]]:
    """Return the headers of the measurements and of the actions, inferring whichever of the two lists is empty.

    :param sizes: The number of measurements and of actions.
    :param measurement_names: The plant's names for its measurements.
    :param reserved: Columns that have another purpose.
    """
    n_measurements, n_actions = sizes
    used = reserved + file.label_columns + measurements + actions
    unused = [name for name in file.numeric_columns if name not in used and not _TIME.fullmatch(_normalize_name(name))]
    plant_keys = [_normalize_name(name) for name in measurement_names]
    by_name = [header for key in plant_keys for header in unused if _normalize_name(header) == key]
    if not measurements and list(map(_normalize_name, by_name)) == plant_keys:
        measurements = by_name
        unused = [header for header in unused if header not in by_name]
    n_unnamed = sum(sizes) - len(measurements + actions)
    while len(unused) > n_unnamed and unused[-1] in file.empty_columns:
        unused.pop()  # such as an empty column for remarks
    actions = actions or _infer_actions(unused, n_actions, n_unnamed, plant_keys)
    measurements = measurements or _infer_measurements(file, unused, actions, plant_keys)
    has_duplicates = any(file.numeric_columns.count(header) > 1 for header in measurements + actions)
    if (len(measurements), len(actions)) != sizes or has_duplicates:
        expected_names = f" ({', '.join(measurement_names)})" if measurement_names else ""
        raise ValueError(
            f"{file.path} must have {n_measurements} measurement{expected_names} and {n_actions} action columns with "
            f"distinct names, but has: {', '.join(file.numeric_columns)}. Name them in the task file's `log` section, "
            "or with --measurements and --actions."
        )
    return measurements, actions


def _check_suffix(header: str, target_unit: str) -> None:
    """Reject a suffix that may be a unit. It is ambiguous: ``x_cm`` may be in centimeters, or the center of mass."""
    conversion = Conversion()
    if match := _UNIT_SUFFIX.search(header):
        with suppress(ValueError):
            conversion = get_conversion(match[1].replace("_", "/"), target_unit)
        if conversion != Conversion():
            raise ValueError(f"the suffix {match[1]!r} may be a unit other than {target_unit}")


def _get_header_conversion(header: str, scale: float, target_unit: str | None, in_si_units: bool) -> Conversion:
    """Return the conversion that ``header`` implies, for a column to which the task file gives no ``unit``."""
    unit = split_unit(header)[1]
    if abs(scale) != 1:  # `scale` converts the column, unless the header's unit implies a different factor
        factor = 1.0
        with suppress(ValueError):
            factor = get_conversion(unit or "1", target_unit).factor
        if factor != 1 and not math.isclose(factor, abs(scale), rel_tol=0.01):
            raise ValueError(f"scale={scale:g} may apply to the numbers in {unit}, or after their conversion")
    elif unit is not None:
        conversion = get_conversion(unit, target_unit)
        if target_unit or in_si_units:
            return conversion
        if not math.isclose(conversion.factor, 1):
            raise ValueError(f"{unit!r} isn't an SI unit, and the model doesn't declare its own unit")
    elif target_unit:
        _check_suffix(header, target_unit)
    return Conversion()


def resolve_columns(
    file: LogFile, channel: Channel, target_units: Sequence[str | None], in_si_units: bool
) -> list[Column]:
    """Return the header and the conversion of each of ``channel``'s columns.

    :param target_units: The model's unit for each column, or ``None`` where it isn't declared.
    :param in_si_units: Whether the units that aren't declared are known to be SI.
    """
    columns = []
    scales = np.broadcast_to(channel.scale, len(channel.columns))
    has_range = getattr(channel, "range", None) is not None  # which is in the logged unit
    for name, unit, scale, target_unit in zip(channel.columns, channel.get_units(), scales, target_units, strict=True):
        header = None if name is None else find_column(file, name)
        conversion = Conversion()
        try:
            if unit:
                conversion = get_conversion(unit, target_unit)
            elif header and not has_range:
                conversion = _get_header_conversion(header, scale, target_unit, in_si_units)
        except ValueError as error:
            raise ValueError(
                f"{file.path}, column {header!r}: {error}. Give the column's `unit` in the task file's `log` section, "
                "or `unit: 1` to read it without conversion."
            ) from None
        columns.append(Column(header, Conversion(scale * conversion.factor, scale * conversion.offset)))
    return columns
