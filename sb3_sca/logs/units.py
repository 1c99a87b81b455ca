"""Convert the units of a log's columns with pint, which is imported on first use because that takes a second."""

import math
import re
from functools import cache
from typing import Any, NamedTuple

AS_LOGGED = ("1", "-")
"""Units that mean: read the numbers without conversion."""
_SPELLINGS = {  # Spellings that pint lacks or reads differently ("amps" is attometers per second), in lower case.
    "a": "A",
    "amps": "A",
    "ma": "mA",
    "ka": "kA",
    "v": "V",
    "mv": "mV",
    "dps": "deg/s",
    "pu": "dimensionless",
    "p.u.": "dimensionless",
}
_DEFINITIONS = ("@alias turn = rev = revs = r", "newton_meter = N * m = Nm")
_BARE_EXPONENT = re.compile(r"(?<=[a-zA-Z])-?\d")  # m/s2, min-1
_LARGE_EXPONENT = re.compile(r"[\d⁰-⁹¹²³][\W_]*[\d⁰-⁹¹²³]")  # pint would evaluate 9**9**9
_MAX_LENGTH = 60


class Conversion(NamedTuple):
    """``converted = factor * logged + offset``"""

    factor: float = 1.0
    offset: float = 0.0


@cache
def _get_registry() -> Any:
    import pint

    registry: Any = pint.UnitRegistry()
    for definition in _DEFINITIONS:
        registry.define(definition)
    return registry


def parse_unit(text: str) -> Any:
    """Return the pint unit that ``text`` spells, or ``None``."""
    if not text or len(text) > _MAX_LENGTH or _LARGE_EXPONENT.search(text):
        return None
    registry = _get_registry()
    try:
        unit = registry.parse_units(_BARE_EXPONENT.sub(r"^\g<0>", _SPELLINGS.get(text.lower(), text)))
        _get_root_unit(unit)
    except Exception:  # pint's expression parser raises a dozen unrelated types, AssertionError among them
        return None
    return unit


def _get_root_unit(unit: Any) -> Any:
    """Unlike ``unit.dimensionality``, the root unit distinguishes an angle from a ratio."""
    return _get_registry().get_root_units(unit)[1]


def _list_interpretations(text: str, target: Any) -> list[Any]:
    """Return the units that ``text`` may stand for, the most likely first."""
    registry = _get_registry()
    # In a header, MM and Ms are millimeters and milliseconds. A known target rejects a wrong case by its dimension.
    prefers_lower_case = target is not None or (text.isupper() and len(text) > 1)
    spellings = (text.lower(), text) if prefers_lower_case else (text, text.lower())
    units = [unit for spelling in spellings if (unit := parse_unit(spelling)) is not None]
    if text.lower() in ("g", "mg"):
        units.insert(0, parse_unit(text.lower() + "_n"))  # standard gravity
    if registry.Unit("1/min") in units:
        units.insert(0, registry.rpm)
    if target is not None and text.lower().endswith(("hz", "hertz")):
        units += [unit * registry.turn for unit in units]  # revolutions, not radians, per second
    return units


def get_conversion(text: str, target_text: str | None) -> Conversion:
    """Return the conversion from the unit ``text`` to ``target_text``, or to SI base units if that is ``None``.

    A ``target_text`` that isn't a unit counts as ``None``, because a plant's ``Parameter.unit`` is free text.
    """
    if text in (*AS_LOGGED, target_text):
        return Conversion()
    target = parse_unit(target_text or "")
    units = _list_interpretations(text, target)
    if not units:
        raise ValueError(f"the unit {text!r} is unknown")
    for unit in units:
        if target is None or _get_root_unit(unit) == _get_root_unit(target):
            quantities = (_get_registry().Quantity(value, unit) for value in (0.0, 1.0, 2.0))
            converted = (quantity.to_base_units() if target is None else quantity.to(target) for quantity in quantities)
            zero, one, two = (float(quantity.m) for quantity in converted)
            if not math.isclose(two - one, one - zero):
                raise ValueError(f"the unit {text!r} isn't linear")
            return Conversion(one - zero, zero)
    raise ValueError(f"the unit {text!r} can't be converted to {target_text}")
