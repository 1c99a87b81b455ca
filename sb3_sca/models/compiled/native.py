"""Numba intrinsics for calling a plant through a function pointer, so that kernels are compiled once for all plants."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_DOUBLE_POINTER = types.CPointer(types.float64)
# (equation, state, operand, parameters, out)
ENTRY_SIGNATURE = types.void(types.int64, _DOUBLE_POINTER, _DOUBLE_POINTER, _DOUBLE_POINTER, _DOUBLE_POINTER)


@intrinsic
def call(_: Any, address: Any, equation: Any, state: Any, operand: Any, p: Any, out: Any) -> Any:
    """Call the entry point at ``address`` on four contiguous float64 arrays."""
    if not all(isinstance(array, types.Array) and array.layout == "C" for array in (state, operand, p, out)):
        return None

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arrays = zip(signature.args[2:], args[2:], strict=True)
        pointers = [context.make_array(numba_type)(context, builder, value).data for numba_type, value in arrays]
        prototype = ir.FunctionType(ir.VoidType(), [args[1].type] + [pointer.type for pointer in pointers])
        builder.call(builder.inttoptr(args[0], prototype.as_pointer()), [args[1], *pointers])

    return types.void(types.int64, types.int64, state, operand, p, out), codegen


@intrinsic(prefer_literal=True)
def stack(_: Any, size: Any) -> Any:
    """Allocate a constant number of floats on the stack, which is much cheaper than allocating an array."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, ir.DoubleType(), size=size.literal_value)

    return _DOUBLE_POINTER(size), codegen


@intrinsic
def store(_: Any, out: Any, values: Any) -> Any:
    """Write a number, an array, or nested tuples of those to the pointer ``out``, contiguously."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def write_value(pointer: Any, numba_type: Any, value: Any) -> Any:
            if isinstance(numba_type, types.BaseTuple):
                for item_type, item in zip(
                    numba_type, cgutils.unpack_tuple(builder, value, len(numba_type)), strict=True
                ):
                    pointer = write_value(pointer, item_type, item)
                return pointer
            if isinstance(numba_type, types.Array | types.List):
                length = context.compile_internal(
                    builder, _copy_sequence, types.intp(_DOUBLE_POINTER, numba_type), [pointer, value]
                )
                return builder.gep(pointer, [length])
            builder.store(context.cast(builder, value, numba_type, types.float64), pointer)
            return cgutils.gep(builder, pointer, 1)

        write_value(args[0], signature.args[1], args[1])

    return types.void(out, values), codegen


def _copy_sequence(pointer: Any, values: Any) -> int:
    for i in range(len(values)):
        pointer[i] = values[i]
    return len(values)


@intrinsic
def as_void(_: Any, pointer: Any) -> Any:
    """Cast a pointer to ``void*``, so that it can be read as a record."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], cgutils.voidptr_t)

    return types.voidptr(pointer), codegen
