"""Copy functions together with every global, closure cell and attribute that they read, and hash the result.

Numba compiles the values of globals into its machine code. A frozen copy captures them in the same way, so its digest
changes exactly when the compiled code must be invalidated.
"""

import builtins
import hashlib
import inspect
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from dis import opmap
from enum import Enum
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

# Functions from these packages are hashed by name, and not copied.
_LIBRARIES = {"numpy", "numba", "llvmlite", "scipy", "torch", *sys.stdlib_module_names}
# Modules and objects from these aren't traversed. Gymnasium's functions are copied, but its registry grows on import.
_OPAQUE_PACKAGES = _LIBRARIES | {"gymnasium"}
_NAMESPACE_CLASSES = ("SimpleNamespace", "Namespace")  # library classes whose attributes are the user's
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE: the class was defined in Python
_MAX_DEPTH = 12  # of attribute chains, since a property may return a new object on every access


@dataclass
class _Namespace:
    """A module that replaces ``source`` in the copies. It receives only the attributes that the code mentions."""

    source: Any
    module: ModuleType
    depth: int
    visited_names: set[str] = field(default_factory=set)


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _list_global_names(code: CodeType) -> list[str]:
    """Exclude attribute names, so that ``p.mass`` doesn't depend on a global called ``mass``."""
    names = []
    for part in _iter_code_objects(code):
        extension = 0
        for operation, argument in zip(part.co_code[::2], part.co_code[1::2], strict=True):  # ``dis`` is much slower
            if operation == opmap["LOAD_GLOBAL"]:
                names.append(part.co_names[(extension | argument) >> 1])
            extension = (extension | argument) << 8 if operation == opmap["EXTENDED_ARG"] else 0
    return list(dict.fromkeys(names))


def _is_in_library(module: str | None, libraries: set[str] = _LIBRARIES) -> bool:
    return (module or "").partition(".")[0] in libraries


def _is_user_class(cls: type) -> bool:
    if cls.__module__ == "builtins":  # also the module of a class that ``exec`` defines without a __name__
        return bool(cls.__flags__ & _HEAP_TYPE_FLAG)
    return (
        not _is_in_library(cls.__module__, _OPAQUE_PACKAGES) or cls.__name__ in _NAMESPACE_CLASSES or is_dataclass(cls)
    )


def _is_user_function(function: Any) -> bool:
    # Unwrap a bound method or a Numba dispatcher.
    function = getattr(function, "__func__", getattr(function, "py_func", function))
    return isinstance(function, FunctionType) and not _is_in_library(function.__module__)


def _to_plain_function(bound: partial | MethodType) -> FunctionType:
    """Convert a bound method or a partial, which Numba can't call, to a function of its unbound arguments."""
    if isinstance(bound, MethodType):
        bound = partial(bound.__func__, bound.__self__)
    unbound_names = [name for name in inspect.signature(bound).parameters if name not in bound.keywords]
    scope = {f"_{key}": value for key, value in [*enumerate(bound.args), *bound.keywords.items()]}
    scope["__call"] = bound.func
    arguments = [f"_{i}" for i in range(len(bound.args))]
    arguments += [f"{name}={name}" for name in unbound_names]
    arguments += [f"{name}=_{name}" for name in bound.keywords]
    return eval(f"lambda {', '.join(unbound_names)}: __call({', '.join(arguments)})", scope)


class ClosureCopier:
    """Makes frozen copies with ``freeze``. Subclasses override the four hooks to suit a compiler or a tracer."""

    def __init__(self) -> None:
        self.functions: list[FunctionType] = []  # the copies, outermost first
        self._hash_inputs: list[Any] = []
        # id(original) -> (index, original, copy). Holding the original prevents the reuse of its id.
        self._copies: dict[int, tuple[int, Any, Any]] = {}
        self._mentioned_names: set[str] = set()  # every global and attribute name in the copied code
        self._namespaces: list[_Namespace] = []
        self._depth = 0

    @property
    def digest(self) -> str:
        """A hash of everything that has been copied."""
        return hashlib.sha256(repr(self._hash_inputs).encode()).hexdigest()[:24]

    def opens(self, module: ModuleType) -> bool:
        """Hook: return whether to copy the attributes of ``module``, instead of referring to it."""
        return not _is_in_library(module.__name__, _OPAQUE_PACKAGES)

    def substitute(self, value: Any) -> Any:
        """Hook: return the replacement for a library's function or object."""
        return value

    def adapt(self, container: list | dict) -> Any:
        """Hook: return the replacement for a list or a dict of frozen values."""
        return container

    def vectorize(self, function: FunctionType) -> Any:
        """Hook: return the replacement for ``numba.vectorize(function)``."""
        return function

    def freeze(self, value: Any) -> Any:
        """Return a copy of ``value`` that later changes to globals, closures and attributes don't affect."""
        copy = self._copy(value)
        # Any function may receive any object, so try every name on every namespace. Copying a method adds names.
        while pending := [space for space in self._namespaces if self._mentioned_names - space.visited_names]:
            for namespace in pending:
                self._depth = namespace.depth
                for name in sorted(self._mentioned_names - namespace.visited_names):
                    namespace.visited_names.add(name)
                    self._copy_attribute(namespace, name)
        return copy

    def _copy_attribute(self, namespace: _Namespace, name: str) -> None:
        if name.startswith("__"):
            return
        source = namespace.source
        try:  # a module's __getattr__ may import or warn, so bypass it
            value = vars(source)[name] if isinstance(source, ModuleType) else getattr(source, name)
        except Exception:
            return
        self._hash_inputs.append((namespace.module.__name__, name))
        setattr(namespace.module, name, self._copy(value))

    def _copy(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | complex | str | bytes | range | slice | np.dtype):
            self._hash_inputs.append(repr(value))
            return value
        if isinstance(value, np.ndarray | np.generic):
            content = value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
            self._hash_inputs.append((value.dtype, value.shape, content))
            return value.copy()
        if isinstance(value, set | frozenset):
            self._hash_inputs.append(sorted(map(repr, value)))
            return frozenset(value)
        if isinstance(value, tuple):
            self._hash_inputs.append((len(value), getattr(value, "_fields", ())))
            return getattr(value, "_make", tuple)([self._copy(item) for item in value])
        if id(value) in self._copies:
            index, _, copy = self._copies[id(value)]
            self._hash_inputs.append(("reference", index))
            return copy
        self._memoize(value, value)  # it may contain itself
        return self._memoize(value, self._copy_object(value))

    def _memoize(self, value: Any, copy: Any) -> Any:
        index = self._copies[id(value)][0] if id(value) in self._copies else len(self._copies)
        self._copies[id(value)] = index, value, copy
        return copy

    def _copy_object(self, value: Any) -> Any:
        cls = type(value)
        if isinstance(value, list):
            return self.adapt(list(self._copy(tuple(value))))
        if isinstance(value, Mapping):
            return self.adapt({key: self._copy((key, item))[1] for key, item in value.items()})
        if isinstance(value, Enum):
            self._copy((value.name, value.value))
            return value
        if isinstance(value, type) and issubclass(value, Enum):
            self._copy(tuple(value))
            return value
        if isinstance(value, type) and issubclass(value, tuple):
            self._copy((getattr(value, "_fields", ()), getattr(value, "_field_defaults", {})))
            return value
        if isinstance(value, FunctionType) and not _is_in_library(value.__module__):
            return self._copy_function(value)
        if isinstance(value, partial | MethodType) and _is_user_function(getattr(value, "func", value)):
            return self._copy(_to_plain_function(value))
        if cls.__module__.startswith("numba.") and _is_user_function(inner := getattr(value, "__wrapped__", None)):
            copy = self._copy(inner)
            if cls.__name__ == "DUFunc":
                return self.vectorize(copy)
            return copy if hasattr(value, "py_func") else self.substitute(value)  # an intrinsic is only hashed
        if isinstance(value, ModuleType):
            is_traversed = self.opens(value)
        else:
            is_traversed = _is_user_class(value if isinstance(value, type) else cls)
            if is_traversed and not isinstance(value, type) and callable(value):
                return self._copy(value.__call__)
        if is_traversed and self._depth < _MAX_DEPTH:
            module = ModuleType(f"frozen_{len(self._namespaces)}")
            self._namespaces.append(_Namespace(value, module, self._depth + 1))
            return module
        self._hash_inputs.append([str(getattr(value, name, cls.__name__)) for name in ("__module__", "__name__")])
        return self.substitute(value)

    def _copy_function(self, function: FunctionType) -> FunctionType:
        code = function.__code__
        cells = function.__closure__ or ()
        # Numba imports the module of cached code, and the original's module may not be importable. Use this one.
        scope: dict[str, Any] = {"__name__": __name__}
        copy = FunctionType(code, scope, None, None, tuple(CellType() for _ in cells))
        self.functions.append(self._memoize(function, copy))
        for part in _iter_code_objects(code):
            self._hash_inputs.append((part.co_code, part.co_names, part.co_varnames, part.co_argcount))
            self._copy(tuple(constant for constant in part.co_consts if not isinstance(constant, CodeType)))
            self._mentioned_names.update(part.co_names)
        original_scope = ChainMap(function.__globals__, vars(builtins))
        for name in _list_global_names(code):
            if name in original_scope:
                scope[name] = self._copy(original_scope[name])
        for cell, copied_cell in zip(cells, copy.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                copied_cell.cell_contents = self._copy(cell.cell_contents)
        copy.__defaults__ = self._copy(function.__defaults__)
        copy.__kwdefaults__ = dict(self._copy(tuple((function.__kwdefaults__ or {}).items()))) or None
        return copy


def hash_code(value: Any) -> str:
    """Hash the functions and constants in ``value``, with the helpers and constants that they use."""
    copier = ClosureCopier()
    copier.freeze(value)
    return copier.digest
