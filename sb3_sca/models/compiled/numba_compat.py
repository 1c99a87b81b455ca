"""Rewrite Python constructs that Numba doesn't support, and summarize the compilation errors that remain."""

import linecache
import math
import re
from collections.abc import Callable
from numbers import Real
from types import FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import overload, register_jitable

from sb3_sca.utils.closure_capture import ClosureCopier

_MAX_TUPLE_LENGTH = 100
_HINT = (
    "Equations can use arithmetic, `math`, most of NumPy (np.interp for a table), and helpers and constants made of "
    "those. Compute anything else outside them."
)


@overload(np.clip, strict=False)
def _clip_scalar(a: Any, a_min: Any, a_max: Any) -> Callable[..., Any] | None:
    if not isinstance(a, numba.types.Number):
        return None
    if isinstance(a_max, numba.types.NoneType):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    if isinstance(a_min, numba.types.NoneType):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


_SCIPY_ELEMENTWISE = {
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "logit": lambda x: np.log(x / (1 - x)),
    "erf": lambda x: math.erf(x),
    "erfc": lambda x: math.erfc(x),
    "ndtr": lambda x: math.erfc(-x / math.sqrt(2)) / 2,
    "gamma": lambda x: math.gamma(x),
    "gammaln": lambda x: math.lgamma(x),
}
_SCIPY_LINALG = ("solve", "inv", "det", "norm")


def _is_numeric(values: Any) -> bool:
    """Whether ``values`` is a number, or a rectangular table of numbers."""
    try:
        return np.asarray(values).dtype.kind in "biuf"
    except ValueError:
        return False


def _to_floats(values: Any) -> Any:
    if isinstance(values, tuple) and not hasattr(values, "_fields"):
        return tuple(map(_to_floats, values))
    return float(values) if isinstance(values, Real) else values


def _to_record(mapping: dict) -> Any:
    """Convert the numeric entries of ``mapping`` to a NumPy record, which compiled code can index like a dict."""
    entries = {
        key: value
        for key, value in mapping.items()
        if key and isinstance(key, str) and (isinstance(value, np.void) or _is_numeric(value))
    }
    if not entries:
        return mapping
    fields = [(key, np.asarray(value).dtype, np.shape(value)) for key, value in entries.items()]
    return np.array([tuple(entries.values())], dtype=fields)[0]


class NumbaClosureCopier(ClosureCopier):
    """Freezes equations into forms that Numba compiles."""

    def opens(self, module: ModuleType) -> bool:
        return super().opens(module) or module.__name__.partition(".")[0] == "scipy"

    def substitute(self, value: Any) -> Any:
        name = getattr(value, "__name__", None)
        if isinstance(value, np.ufunc) and name in _SCIPY_ELEMENTWISE:
            return self.vectorize(self._copy(_SCIPY_ELEMENTWISE[name]))
        if name in _SCIPY_LINALG and value.__module__.startswith("scipy.linalg"):
            return getattr(np.linalg, name)
        return value

    def adapt(self, container: list | dict) -> Any:
        if isinstance(container, dict):
            return _to_record(container)
        if not _is_numeric(container):
            return tuple(container)
        if len(container) > _MAX_TUPLE_LENGTH:
            return np.array(container)
        # Only a homogeneous tuple can be indexed in a loop.
        return _to_floats(tuple(container)) if np.asarray(container).dtype.kind == "f" else tuple(container)

    def vectorize(self, function: FunctionType) -> Any:
        return numba.vectorize(function)

    def register_functions(self) -> None:
        """Make the copies callable from compiled code, with symbol names that are unique to this digest."""
        digest = self.digest
        for function in self.functions:
            function.__qualname__ = f"{function.__name__.strip('<>')}_{digest}"
            register_jitable(error_model="numpy", forceinline=True)(function)

    def summarize_error(self, error: Exception) -> str:
        """Reduce Numba's report to the innermost line of the user's code and the innermost reason."""
        report = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # remove ANSI colors
        entry_file, *other_files = (function.__code__.co_filename for function in self.functions)
        location = _find_location(report, set(other_files) - {entry_file})
        return f"{location}. {_find_reason(report)}. {_HINT}"


def _find_location(report: str, user_files: set[str]) -> str:
    for groups in re.findall(r'File "(.+?)", line (\d+)| at (\S.*?) \((\d+)\)', report):
        relative_path, line_number = filter(None, groups)
        for file in user_files:
            if file.endswith(relative_path.lstrip("./\\")):
                source = linecache.getline(file, int(line_number)).strip()
                return f" at {file}, line {line_number}" + (f" (`{source}`)" if source else "")
    return ""


def _find_reason(report: str) -> str:
    """Return the most specific reason in Numba's ``report``."""
    reasons = re.findall(r"Untyped global name '\w+'|Unknown attribute '\w+'|Use of unsupported.*|NameError.*", report)
    reasons += re.findall(r"Failed in nopython.*\n+\s*(?!No implementation)(\S.*)", report)
    reasons += [f"It has no {call}" for call in reversed(re.findall(r">>> (.*)", report))]
    reason = reasons[0] if reasons else report.strip().partition("\n")[0]
    return reason.replace("Untyped global name", "It can't use")[:200].rstrip(".:")
