"""Vectors of 16 floats for Numba kernels. LLVM maps one to an AVX-512 register, two of AVX2 or four of NEON.

Kernels call `load`, `store`, `splat` and the other operations, which take their names from the usual SIMD
intrinsics and address memory in bytes. The `emit_*` functions generate LLVM IR for such operations.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from edgeward.jit.compiler import get_target_cpu_features, kernel_simd
from edgeward.jit.llvm_ir import emit_call, emit_stack_variable

LANES = 16
INT32 = ir.IntType(32)
FLOAT_VECTOR, INT_VECTOR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT32, LANES)
CPU_FEATURES = get_target_cpu_features()


class _VectorType(types.Type):
    """The Numba type of a vector."""


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, data_models: Any, numba_type: _VectorType) -> None:
        super().__init__(data_models, numba_type, FLOAT_VECTOR)


VECTOR = _VectorType("vector")


def define_intrinsic(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes `emit(builder, *arguments)` callable from kernels, with `signature`."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: ir.IRBuilder, _: Any, arguments: list[ir.Value]) -> ir.Value:
            return emit(builder, *arguments) or context.get_dummy_value()

        typers = {  # Numba reads the argument count from the typing function's own signature
            1: lambda context, a: (signature, generate_code),
            2: lambda context, a, b: (signature, generate_code),
            3: lambda context, a, b, c: (signature, generate_code),
        }
        return intrinsic(typers[len(signature.args)])

    return decorate


def emit_load(builder: ir.IRBuilder, address: ir.Value, value_type: ir.Type) -> ir.Value:
    """Load a `value_type` from an integer `address`, with no alignment."""
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=1)


def emit_splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Broadcast a scalar `value` to every lane."""
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(vector, vector, INT_VECTOR([0] * LANES))


def _emit_lane_mask(builder: ir.IRBuilder, lane_count: ir.Value) -> ir.Value:
    lane_indices = INT_VECTOR(list(range(LANES)))
    return builder.icmp_signed("<", lane_indices, emit_splat(builder, builder.trunc(lane_count, INT32)))


def emit_store(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value, lane_count: ir.Value) -> None:
    """Store the first min(`lane_count`, 16) lanes of `vector`."""
    pointer = builder.inttoptr(address, FLOAT_VECTOR.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", lane_count, lane_count.type(LANES))) as (full, partial):
        with full:
            builder.store(vector, pointer, align=4)
        with partial:
            mask = _emit_lane_mask(builder, lane_count)
            emit_call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), vector, pointer, INT32(4), mask)


@define_intrinsic(VECTOR(types.int64, types.int64))
def load_vector(builder: ir.IRBuilder, address: ir.Value, lane_count: ir.Value) -> ir.Value:
    """Load min(`lane_count`, 16) floats, and set the other lanes to zero."""
    result = emit_stack_variable(builder, FLOAT_VECTOR(None))
    pointer = builder.inttoptr(address, FLOAT_VECTOR.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", lane_count, lane_count.type(LANES))) as (full, partial):
        with full:
            builder.store(builder.load(pointer, align=4), result)
        with partial:
            arguments = pointer, INT32(4), _emit_lane_mask(builder, lane_count), FLOAT_VECTOR(None)
            builder.store(emit_call(builder, "llvm.masked.load.v16f32.p0", FLOAT_VECTOR, *arguments), result)
    return builder.load(result)


@define_intrinsic(types.void(types.int64, VECTOR))
def store_bytes(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
    """Store the lowest byte of each lane's bit pattern: 16 bytes in all."""
    low_bytes = builder.trunc(builder.bitcast(vector, INT_VECTOR), ir.VectorType(ir.IntType(8), LANES))
    builder.store(low_bytes, builder.inttoptr(address, low_bytes.type.as_pointer()), align=4)


@define_intrinsic(types.int32(types.int64))
def load_word(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return emit_load(builder, address, INT32)


@define_intrinsic(types.void(types.int64, types.int32))
def store_word(builder: ir.IRBuilder, address: ir.Value, word: ir.Value) -> None:
    builder.store(word, builder.inttoptr(address, INT32.as_pointer()), align=4)


@define_intrinsic(VECTOR(VECTOR))
def _compute_integer_exp2(builder: ir.IRBuilder, exponent: ir.Value) -> ir.Value:
    """Return 2 ** `exponent` for whole numbers, by writing the float's exponent bits."""
    biased = builder.add(builder.fptosi(exponent, INT_VECTOR), INT_VECTOR([127] * LANES))
    return builder.bitcast(builder.shl(biased, INT_VECTOR([23] * LANES)), FLOAT_VECTOR)


def _define_unary(llvm_name: str) -> Any:
    return define_intrinsic(VECTOR(VECTOR))(lambda builder, a: emit_call(builder, llvm_name, FLOAT_VECTOR, a))


def _define_selection(comparison: str) -> Any:
    return define_intrinsic(VECTOR(VECTOR, VECTOR))(
        lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)
    )


def _overload_operator(python_operator: Callable[..., Any], llvm_name: str) -> None:
    operation = define_intrinsic(VECTOR(VECTOR, VECTOR))(
        lambda builder, a, b: getattr(builder, llvm_name)(a, b, flags=["contract"])
    )
    overload(python_operator)(lambda a, b: (lambda a, b: operation(a, b)) if a == b == VECTOR else None)


store = define_intrinsic(types.void(types.int64, VECTOR, types.int64))(emit_store)
splat = define_intrinsic(VECTOR(types.float32))(emit_splat)
rint, sqrt = _define_unary("llvm.rint.v16f32"), _define_unary("llvm.sqrt.v16f32")
maximum, minimum = _define_selection(">"), _define_selection("<")
_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


@kernel_simd
def exp2(x: Any) -> Any:
    """Return 2 ** `x`, with a relative error of 2e-7. `x` is clamped at -80, and must not exceed 127."""
    x = maximum(x, splat(-80))
    integer_part = rint(x)
    r = x - integer_part
    high_terms = splat(0.055503571) + r * (splat(0.009675541) + r * splat(0.001339086))
    polynomial = splat(1) + r * (splat(0.693147188) + r * (splat(0.240221197) + r * high_terms))
    return _compute_integer_exp2(integer_part) * polynomial
