"""Find the function that a task's ``setter`` names, as ``module.function``."""

import inspect
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

Setter = Callable[[Any, Mapping[str, float]], None]
SETTER_PATTERN = r"^\w+(\.\w+)*[.:]\w+$"

SCRIPT_GLOBALS: dict[str, dict[str, Any]] = {}
"""The globals of each file that ``--import`` has run, by its stem. Those files aren't in ``sys.modules``."""


def _split_path(path: str) -> tuple[str, str]:
    module_name, _, function_name = path.replace(":", ".").rpartition(".")
    return module_name, function_name


def require_imported_setter(path: str) -> None:
    """Refuse a critic file's setter, unless the user has imported its module."""
    module_name, _ = _split_path(path)
    if module_name not in sys.modules and module_name not in SCRIPT_GLOBALS:
        raise ValueError(
            f"Its setter {path!r} names a module, and a critic file may import none. "
            f"If you trust {module_name}, import it first (on the command line, with --import {module_name})."
        )


def load_setter(path: str) -> Setter:
    """Import the setter's module, and return the setter. It must be a user's function of two arguments."""
    module_name, function_name = _split_path(path)
    try:
        # vars, because a module's __getattr__ could import another module.
        namespace = SCRIPT_GLOBALS.get(module_name) or vars(import_module(module_name))
    except ModuleNotFoundError as error:
        raise ValueError(
            f"setter={path!r} can't be imported: {error}. Add its directory to sys.path (on the command line, give "
            "its file with --import)."
        ) from None
    function = namespace.get(function_name)
    if not inspect.isfunction(function) or function.__module__.partition(".")[0] in sys.stdlib_module_names:
        raise ValueError(f"setter={path!r} is invalid: {module_name} defines no function {function_name!r} of yours.")
    signature = inspect.signature(function)
    try:
        signature.bind("env", "eta")
    except TypeError:
        raise ValueError(f"setter={path!r} must take the arguments (env, eta), not {signature}.") from None
    return function
