"""Validation of the names and settings that users type."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, Literal, Self, get_args, get_origin

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

_EXPONENT = re.compile(r"[0-9]+(\.[0-9]*)?[eE]\+?[0-9]+")


def make_unknown_name_error(owner: str, kind: str, name: object, choices: Collection[str]) -> ValueError:
    """Build the error for a name that ``owner`` lacks, with the nearest match and the valid choices."""
    suggestions = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
    return ValueError(f"{owner} has no {kind} {name!r}.{hint} It has: {', '.join(choices) or 'none'}.")


def match_name(owner: str, kind: str, name: object, choices: Collection[str]) -> str:
    """Return the choice that equals ``name``, ignoring letter case if that is unambiguous."""
    if isinstance(name, str) and name in choices:
        return name
    matches = [choice for choice in choices if choice.casefold() == str(name).strip().casefold()]
    if len(matches) != 1:
        raise make_unknown_name_error(owner, kind, name, choices)
    return matches[0]


def count_booleans(value: Any) -> int:
    """Count the booleans in a scalar, an array, or nested lists and mappings."""
    if isinstance(value, np.ndarray):
        return value.size if value.dtype == bool else 0
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(count_booleans, value))
    return int(isinstance(value, bool | np.bool))


def as_number(value: Any, name: str) -> float:
    """Convert ``value`` to a float. A boolean isn't a number."""
    if type(value) is float:  # schedules call this at every step
        return value
    if not count_booleans(value):
        with suppress(ValueError, TypeError, OverflowError):
            return float(value)
    raise ValueError(f"{name} must be a number, not {value!r:.60}.")


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """Convert ``value`` to an integer ≥ ``minimum``. Text such as ``1e3`` is accepted."""
    with suppress(ValueError):
        number = as_number(value, name)
        if number.is_integer() and number >= minimum:
            return int(number)
    raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def _is_boolean_coerced(given: Any, validated: Any) -> bool:
    """Return whether validation turned a boolean in ``given`` into a number. Nested ``Settings`` check themselves."""
    if isinstance(validated, dict) and isinstance(given, Mapping):
        return any(map(_is_boolean_coerced, given.values(), validated.values(), strict=False))
    if isinstance(validated, list | tuple) and isinstance(given, list | tuple | np.ndarray):
        return any(map(_is_boolean_coerced, given, validated, strict=False))
    return type(validated) in (int, float) and isinstance(given, bool | np.bool)


def _normalize_text(text: str, annotation: Any) -> str | float:
    """Convert the text given for a field: lowercase a ``Literal`` choice, and parse ``1e5`` for an integer."""
    member_types = (annotation, *get_args(annotation))
    if any(get_origin(member) is Literal for member in member_types):
        return text.strip().lower()
    is_integer = any(int in (member, *get_args(member)) for member in member_types)
    if is_integer and str not in member_types and _EXPONENT.fullmatch(text):
        return float(text)  # pydantic accepts 1e5 for an integer, but not "1e5"
    return text


class Settings(BaseModel):
    """Immutable settings. Numbers may arrive as text, which is how YAML reads ``1e-3``, but not as booleans."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, ser_json_inf_nan="constants"
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_boolean_numbers(cls, given: Any, validate: Any) -> Any:
        validated = validate(given)
        if _is_boolean_coerced(given, validated):
            raise ValueError(f"Expected a number, not a boolean (true, false, yes, no, on, off); got {given!r:.200}.")
        return validated

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, data: Any) -> Any:
        """Match keys to field names, ignoring letter case."""
        if not isinstance(data, dict):
            return data
        matched = {match_name(cls.__name__, "setting", key, cls.model_fields): value for key, value in data.items()}
        if len(matched) < len(data):
            raise ValueError(f"A setting is given twice, in different letter case, among: {', '.join(data)}.")
        for name, value in matched.items():
            if isinstance(value, str):
                matched[name] = _normalize_text(value, cls.model_fields[name].annotation)
        return matched

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Validate ``data``, and raise a ``ValueError`` with one line per validation error."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise ValueError("\n".join(map(_format_error, error.errors()))) from None


def _format_error(details: Any) -> str:
    location = ".".join(str(part) for part in details["loc"])
    if details["type"] == "value_error":
        message = str(details["ctx"]["error"])
    else:
        message = f"{details['msg']}; got {str(details['input'])[:60]!r}."
    return f"{location}: {message}" if location else message
