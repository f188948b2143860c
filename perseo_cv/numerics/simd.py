"""Explicit SIMD operations on vectors of eight float64 lanes, for the solver's short loops.

An auto-vectorised loop first checks for aliasing and sets up its remainder loop, which for a hundred samples takes
longer than the arithmetic. Each operation here is one vector instruction, or a few on processors with narrower
registers, and the order of summation is fixed. `+` and `*` act lane by lane. No index is bounds-checked.
"""

import operator
from typing import Any

import numba.extending
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import intrinsic

LANES = 8
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_ZERO_VECTOR = _LLVM_VECTOR([0.0] * LANES)


class _VectorType(types.Type):
    """The Numba type of a vector of LANES floats."""


_vector_type = _VectorType("lanes")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _LLVM_VECTOR))


def allocate_aligned_zeros(size: int) -> Floats:
    """Return `size` zeros aligned to a cache line. A vector that spans two lines is slow to store and then load."""
    padded = np.zeros(size + LANES)
    return padded[-padded.ctypes.data // padded.itemsize % LANES :][:size]


def _build_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _LLVM_VECTOR.as_pointer())


def _build_shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), LANES)(order))


@intrinsic
def load_vector(typing_context: Any, array: Any, start: Any) -> Any:
    """Return the LANES values of a contiguous `array` that begin at the flat index `start`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_build_vector_pointer(context, builder, signature, arguments), align=8, typ=_LLVM_VECTOR)

    return _vector_type(array, types.intp), generate


@intrinsic
def store_vector(typing_context: Any, array: Any, start: Any, values: Any) -> Any:
    """Write the vector `values` to a contiguous `array`, beginning at the flat index `start`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _build_vector_pointer(context, builder, signature, arguments), align=8)
        return context.get_dummy_value()

    return types.void(array, types.intp, _vector_type), generate


def _build_lane_pointers(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Return a pointer for each lane, last lane first. Lanes from `count` on repeat the pointer of lane `count - 1`."""
    array, start, stride, count = arguments[:4]
    data = context.make_array(signature.args[0])(context, builder, array).data
    last_lane = builder.sub(count, count.type(1))
    lanes = (count.type(lane) for lane in reversed(range(LANES)))
    steps = (builder.select(builder.icmp_signed("<", lane, last_lane), lane, last_lane) for lane in lanes)
    return [builder.gep(data, [builder.add(start, builder.mul(step, stride))]) for step in steps]


@intrinsic
def gather_vector(typing_context: Any, array: Any, start: Any, stride: Any, count: Any) -> Any:
    """Return a vector of `count` values of a contiguous `array`, `stride` apart, from the flat index `start`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = _ZERO_VECTOR
        for k, pointer in enumerate(_build_lane_pointers(context, builder, signature, arguments)):
            values = builder.insert_element(values, builder.load(pointer), ir.IntType(32)(LANES - 1 - k))
        return values

    return _vector_type(array, types.intp, types.intp, types.intp), generate


@intrinsic
def scatter_vector(typing_context: Any, array: Any, start: Any, stride: Any, count: Any, values: Any) -> Any:
    """Write the first `count` lanes of `values` to `array`: the inverse of `gather_vector`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for k, pointer in enumerate(_build_lane_pointers(context, builder, signature, arguments)):
            builder.store(builder.extract_element(arguments[4], ir.IntType(32)(LANES - 1 - k)), pointer)
        return context.get_dummy_value()

    return types.void(array, types.intp, types.intp, types.intp, _vector_type), generate


@intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first_lane_only = builder.insert_element(_ZERO_VECTOR, arguments[0], ir.IntType(32)(0))
        return _build_shuffle(builder, first_lane_only, [0] * LANES)

    return _vector_type(types.float64), generate


@intrinsic
def sum_lanes(typing_context: Any, values: Any) -> Any:
    """Return the sum of all lanes, added pairwise in a fixed order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        for distance in (4, 2, 1):
            sums = builder.fadd(sums, _build_shuffle(builder, sums, [lane ^ distance for lane in range(LANES)]))
        return builder.extract_element(sums, ir.IntType(32)(0))

    return types.float64(_vector_type), generate


@intrinsic
def select_where_less(typing_context: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `left < right`, and `if_false` in the others."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return _vector_type(_vector_type, _vector_type, _vector_type, _vector_type), generate


def _register_operator(operation: Any, instruction: str) -> None:
    """Implement the binary `operation` on vectors by the LLVM `instruction`."""
    type_callable(operation)(
        lambda context: lambda left, right: _vector_type if left is right is _vector_type else None
    )
    lower_builtin(operation, _vector_type, _vector_type)(
        lambda context, builder, signature, arguments: getattr(builder, instruction)(*arguments, flags=("contract",))
    )


_register_operator(operator.add, "fadd")
_register_operator(operator.mul, "fmul")


def _allocate_stack_floats(typing_context: Any, size: Any) -> Any:
    """Return a pointer to `size` floats on the stack, valid until the calling function returns.

    `size` must be a compile-time constant. This is the scratch memory of a kernel, which receives none as an argument.
    The compiler can prove that nothing aliases it, which vectorisation requires.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(ir.DoubleType(), size=size.literal_value)

    return types.CPointer(types.float64)(size), generate


allocate_stack_floats: Any = numba.extending.intrinsic(prefer_literal=True)(_allocate_stack_floats)
