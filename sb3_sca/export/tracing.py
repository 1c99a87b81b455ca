"""Trace a model's features and equilibrium action into ONNX, by running their source code on symbolic columns."""

import math
from collections.abc import Callable
from functools import reduce
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numba
import numpy as np
from scipy.special import erf

from sb3_sca.export.columns import Column, NodeRecorder, TracingError, vectorize, where
from sb3_sca.models.compiled import compiler, kernels, native
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.closure_capture import ClosureCopier

_MAX_BRANCH_PATHS = 256
_NUMPY_NAME_BY_MATH_NAME = {"pow": "power", "atan2": "arctan2"} | {
    f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
}


def _to_object_array(values: Any, dtype: Any = None) -> Array:
    return np.array(values, dtype=object)


def _flatten(values: Any) -> list[Any]:
    if isinstance(values, tuple | list) or np.ndim(values):
        return [scalar for value in values for scalar in _flatten(value)]
    return [values]


def _make_reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    """Return a replacement for the built-in ``min`` or ``max`` that doesn't branch."""
    return lambda *values: reduce(ufunc, values if len(values) > 1 else values[0])


def _make_allocator(fill_value: float) -> Callable[..., Array]:
    return lambda shape, dtype=None: np.full(shape, fill_value, dtype=object)


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    if a_min is not None:
        a = vectorize(np.maximum)(a, a_min)
    return a if a_max is None else vectorize(np.minimum)(a, a_max)


def _interp(x: Any, xp: Any, fp: Any) -> Any:
    def interpolate_scalar(point: Any) -> Any:
        value = fp[0]
        for left, right, low, high in zip(xp, xp[1:], fp, fp[1:], strict=False):
            segment_value = low + (high - low) * (point - left) / (right - left) if right != left else high
            value = where(point >= left, segment_value, value)
        return where(point >= xp[-1], fp[-1], value)

    return vectorize(interpolate_scalar)(x)


def _store(out: Array, values: Any) -> None:
    scalars = _flatten(values)
    out[: len(scalars)] = scalars


class _Record(SimpleNamespace):
    """Like a Numba record, it has both attribute and item access."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def _carray(values: Array, size: int, dtype: np.dtype | None = None) -> Any:
    if dtype is None:
        return values[:size]
    return [_Record(**dict(zip(dtype.names or (), values, strict=True)))]


# Functions that don't accept columns, and their replacements.
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    min: _make_reduction(np.minimum),
    max: _make_reduction(np.maximum),
    float: lambda value: value * 1.0,
    np.float64: lambda value: value * 1.0,
    math.erf: erf,
    math.erfc: lambda x: 1 - erf(x),
    np.array: _to_object_array,
    np.asarray: _to_object_array,
    np.empty: _make_allocator(0.0),
    np.zeros: _make_allocator(0.0),
    np.ones: _make_allocator(1.0),
    np.clip: _clip,
    np.interp: _interp,
    np.where: vectorize(where),
    np.linalg.norm: lambda values: np.sqrt(sum(scalar * scalar for scalar in _flatten(values))),
    numba.carray: _carray,
    native.as_void: lambda values: values,
    native.stack: _make_allocator(0.0),
    native.store: _store,
    native.call: lambda entry, *arguments: entry(*arguments),
}


class _SymbolicCopier(ClosureCopier):
    """Copies a compiled function, and those that it calls, as Python functions that accept columns."""

    def opens(self, module: ModuleType) -> bool:
        return super().opens(module) or module.__name__ in ("math", "numpy", "numpy.linalg")

    def substitute(self, value: Any) -> Any:
        if callable(value) and value in _REPLACEMENTS:
            return _REPLACEMENTS[value]
        if getattr(value, "__module__", None) == "math":
            value = getattr(np, _NUMPY_NAME_BY_MATH_NAME.get(value.__name__, value.__name__), value)
        return vectorize(value) if isinstance(value, np.ufunc) and value.signature is None else value

    def vectorize(self, function: FunctionType) -> Any:
        return vectorize(function)


def _trace_branches(recorder: NodeRecorder, function: Callable[[], Array]) -> Array:
    """Call ``function`` once for each path through its data-dependent branches, and merge the results with Where."""
    path_count = 0

    def explore(assumptions: dict[str, bool]) -> Array:
        """Trace depth-first: take each condition outside ``assumptions`` as true, then negate them from the last."""
        nonlocal path_count
        path_count += 1
        outcomes = dict(assumptions)
        new_conditions: list[Column] = []

        def resolve_branch(condition: Column) -> bool:
            if condition.name not in outcomes:
                new_conditions.append(condition)
            if path_count + len(new_conditions) > _MAX_BRANCH_PATHS:
                raise TracingError(
                    f"it branches on the state in more than {_MAX_BRANCH_PATHS} ways; use min, max or np.where"
                )
            return outcomes.setdefault(condition.name, True)

        recorder.resolve_branch = resolve_branch
        result = function()
        while new_conditions:
            condition = new_conditions.pop()
            prefix = {earlier.name: True for earlier in new_conditions}
            result = vectorize(where)(condition, result, explore(assumptions | prefix | {condition.name: False}))
        return result

    return explore({})


def _trace_kernel(model: PlantModel, state: Array, eta: Array, size: int, kernel: Callable[..., None]) -> Array:
    """Return the ``size`` values that ``kernel(plant, parameters, out)`` writes, with a symbolic copy of the plant."""
    fields = {name: model.kernel_handle[0][name] for name in kernels.HANDLE.names or ()}
    plant = SimpleNamespace(**fields | {"entry": _SymbolicCopier().freeze(model.compiled.source)})
    parameters = model.nominal | dict(zip(model.space.names, eta, strict=True))

    def run_kernel() -> Array:
        out = np.zeros(size, dtype=object)
        kernel(plant, _to_object_array(list(parameters.values())), out)
        return out

    return _trace_branches(state[0].recorder, run_kernel)


class _ColumnArray(np.ndarray):
    """An object array of columns that ignores the ``dtype`` argument of NumPy functions."""

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        kwargs = {name: value for name, value in kwargs.items() if name != "dtype"}
        return super().__array_function__(function, types, args, kwargs)


def trace_features(model: Model, state: Array, eta: Array) -> Array:
    """Return ``model.features`` as columns. ``state`` and ``eta`` are 1-D arrays of columns."""
    theta = model.space.encode(eta)
    if not isinstance(model, PlantModel):
        return model.features(state[None].view(_ColumnArray), theta[None].view(_ColumnArray))[0]
    write_features = _SymbolicCopier().freeze(kernels.write_features)
    size = model.n_errors + model.n_context + len(eta)

    def kernel(plant: Any, parameters: Array, out: Array) -> None:
        scratch = np.zeros(size + len(parameters), dtype=object)
        write_features(plant, state, theta, parameters, scratch, out)

    return _trace_kernel(model, state, eta, size, kernel)


def trace_equilibrium_action(model: Model, state: Array, eta: Array) -> Array:
    """Return ``model.get_equilibrium_action`` as columns, projected onto the action set."""
    if not isinstance(model, PlantModel):
        return model.get_equilibrium_action(state[None], eta[None])[0]
    project_action = _SymbolicCopier().freeze(kernels.project_action)
    n_x = model.n_state - model.n_reference

    def kernel(plant: Any, parameters: Array, out: Array) -> None:
        plant.entry(compiler.EQUILIBRIUM, state, state, parameters, out)  # writes the state, then the action
        project_action(plant, out[n_x:])

    return _trace_kernel(model, state, eta, n_x + model.n_action, kernel)[n_x:]
