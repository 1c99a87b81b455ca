"""Symbolic scalars that record NumPy operations as ONNX nodes, with NumPy's results at the edge cases."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import NodeProto, TensorProto, helper, numpy_helper

from sb3_sca.utils.arrays import Array


class TracingError(TypeError):
    """An equation uses an operation that ONNX can't express."""


class NodeRecorder:
    """Collects the nodes of a graph, and eliminates common subexpressions. Tensors are identified by their names."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.resolve_branch: Callable[[Column], bool] | None = None  # called for ``if column:``
        self._output_names: dict[tuple[Any, ...], str] = {}

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        key = operator, inputs, repr(attributes)
        if key not in self._output_names:
            self._output_names[key] = f"n{len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, inputs, [self._output_names[key]], **attributes))
        return self._output_names[key]

    def add_constant(self, value: Any, dtype: type = np.float32) -> str:
        return self.add_node("Constant", value=numpy_helper.from_array(np.array(value, dtype=dtype)))

    def to_tensor(self, value: Any) -> str:
        return value.name if isinstance(value, Column) else self.add_constant(value)

    def split_columns(self, tensor: str, size: int) -> Array:
        """Split ``tensor``, (batch, size), into an object array of ``size`` columns."""
        indices = (self.add_constant([index], np.int64) for index in range(size))
        columns = [Column(self, self.add_node("Gather", tensor, index, axis=1)) for index in indices]
        return np.array(columns, dtype=object)

    def concatenate(self, values: Any, like: Array) -> str:
        """Join columns and constants into a tensor (batch, len(values)). The columns ``like`` give the batch size."""
        shape = self.add_node("Shape", like[0].name)
        expanded = [self.add_node("Expand", self.to_tensor(value), shape) for value in values]
        return self.add_node("Concat", *expanded, axis=1)


def _apply_operator(operator: str, *inputs: Any, **attributes: Any) -> Column:
    """Record one node. At least one of ``inputs`` must be a column."""
    recorder = next(value.recorder for value in inputs if isinstance(value, Column))
    return Column(recorder, recorder.add_node(operator, *map(recorder.to_tensor, inputs), **attributes))


def _apply_predicate(operator: str, *inputs: Any) -> Column:
    return _apply_operator("Cast", _apply_operator(operator, *inputs), to=TensorProto.FLOAT)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """``np.where`` for scalars and columns."""
    if not isinstance(condition, Column):
        return if_true if condition else if_false
    return _apply_operator("Where", _apply_operator("Cast", condition, to=TensorProto.BOOL), if_true, if_false)


def _signbit(x: Any) -> Any:
    return np.logical_or(x < 0, np.divide(1.0, x) < 0)  # the second term detects −0


def _copysign(magnitude: Any, sign: Any) -> Any:
    return abs(magnitude) * (1 - 2 * _signbit(sign))


def _arctan2(y: Any, x: Any) -> Any:
    acute_angle = where(y == 0, 0.0, np.arctan(np.divide(abs(y), abs(x))))
    return _copysign(where(_signbit(x), np.pi - acute_angle, acute_angle), y)


def _hypot(a: Any, b: Any) -> Any:
    """a² + b² could overflow float32, so the larger operand is factored out."""
    larger = np.maximum(abs(a), abs(b))
    smaller = np.minimum(abs(a), abs(b))
    return where(larger == 0, 0.0, larger * np.sqrt(1 + (smaller / larger) ** 2))


def _remainder(a: Any, b: Any) -> Any:
    """The result has the sign of ``b``, while that of fmod has the sign of ``a``."""
    fmod = _apply_operator("Mod", a, b, fmod=1)
    return where((fmod != 0) * ((fmod < 0) != (b < 0)), fmod + b, fmod)


# ufuncs that map to one ONNX operator, as "ufunc:Operator".
_OPERATORS = (
    "add:Add subtract:Sub multiply:Mul divide:Div power:Pow float_power:Pow negative:Neg positive:Identity "
    "conjugate:Identity absolute:Abs fabs:Abs sign:Sign sqrt:Sqrt exp:Exp log:Log sin:Sin cos:Cos tan:Tan arcsin:Asin "
    "arccos:Acos arctan:Atan sinh:Sinh cosh:Cosh tanh:Tanh arcsinh:Asinh arccosh:Acosh arctanh:Atanh floor:Floor "
    "ceil:Ceil rint:Round minimum:Min maximum:Max reciprocal:Reciprocal erf:Erf expit:Sigmoid"
)
_PREDICATES = "less:Less less_equal:LessOrEqual greater:Greater greater_equal:GreaterOrEqual equal:Equal isnan:IsNaN"
UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: partial(_apply_operator, operator) for name, operator in re.findall(r"(\w+):(\w+)", _OPERATORS)},
    **{name: partial(_apply_predicate, operator) for name, operator in re.findall(r"(\w+):(\w+)", _PREDICATES)},
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: (a != 0) * (b != 0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: np.maximum(a != 0, b != 0)),
    **dict.fromkeys(("logical_not", "invert"), lambda a: a == 0),
    **dict.fromkeys(("radians", "deg2rad"), lambda x: x * (np.pi / 180)),
    **dict.fromkeys(("degrees", "rad2deg"), lambda x: x * (180 / np.pi)),
    "not_equal": lambda a, b: 1 - (a == b),
    "square": lambda x: x * x,
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x: 2.0**x,
    "expm1": lambda x: where(abs(x) < 0.01, x * (1 + x / 2 * (1 + x / 3)), np.exp(x) - 1),
    "log1p": lambda x: where(abs(x) < 0.01, x * (1 - x * (1 / 2 - x / 3)), np.log(1 + x)),
    "log2": lambda x: np.log(x) / np.log(2),
    "log10": lambda x: np.log(x) / np.log(10),
    "logaddexp": lambda a, b: np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))),
    "trunc": lambda x: np.sign(x) * np.floor(abs(x)),
    "heaviside": lambda x, at_zero: where(x == 0, at_zero, x > 0),
    "floor_divide": lambda a, b: where(b == 0, np.divide(a, b), np.rint((a - _remainder(a, b)) / b)),
    "fmod": partial(_apply_operator, "Mod", fmod=1),
    "arctan2": _arctan2,
    "copysign": _copysign,
    "hypot": _hypot,
    "remainder": _remainder,
}


def vectorize(function: Callable[..., Any]) -> Callable[..., Any]:
    """Broadcast a scalar function over arrays whose elements may be columns."""

    def apply(*inputs: Any) -> Any:
        return np.frompyfunc(function, len(inputs), 1)(*(np.array(value, dtype=object) for value in inputs))

    return apply


class Column(NDArrayOperatorsMixin):
    """One scalar of an equation for a whole batch: the float32 tensor ``name``, (batch, 1). Booleans are 0 or 1."""

    def __init__(self, recorder: NodeRecorder, name: str) -> None:
        self.recorder = recorder
        self.name = name

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        if method != "__call__" or ufunc.__name__ not in UFUNCS:
            raise TracingError(f"ONNX has no {ufunc.__name__}")
        if not any(np.ndim(value) for value in inputs):  # `out` is ignored: like a float, a column is immutable
            with np.errstate(all="ignore"):
                return UFUNCS[ufunc.__name__](*inputs)
        result = vectorize(ufunc)(*inputs)
        if out and isinstance(out[0], np.ndarray):
            out[0][...] = result
            return out[0]
        return result

    def __bool__(self) -> bool:
        assert self.recorder.resolve_branch is not None
        return self.recorder.resolve_branch(self)

    def __float__(self) -> float:
        raise TracingError("it needs a value that depends on the state as a plain number")

    __index__ = __int__ = __float__

    def log(self) -> Any:
        """``np.log`` calls this method on each element of an object array."""
        return np.log(self)
