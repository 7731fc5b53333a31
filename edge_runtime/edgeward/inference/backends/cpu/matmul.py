"""Matrix multiplication in float32 and int8, with a block of accumulators held in registers.

Both precisions use the same inner loop: broadcast one 4-byte word of a row of x across a vector, multiply it
by 64 bytes of weights, and accumulate. The word is one float, or four quantised values.
"""

import platform
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from edgeward.inference.backends.cpu.simd import (
    CPU_FEATURES,
    FLOAT_VECTOR,
    INT_VECTOR,
    LANES,
    define_intrinsic,
    emit_load,
    emit_splat,
    emit_store,
)
from edgeward.jit.compiler import kernel
from edgeward.jit.llvm_ir import emit_call, emit_loop, emit_stack_variable, unpack_tuple

# LLVM does not select ARM's dot product by itself, so it is written in assembly, which needs LLVM 20.
_HAS_ARM_DOT = (
    platform.machine() == "aarch64"
    and binding.llvm_version_info >= (20,)
    and "asimddp" in Path("/proc/cpuinfo").read_text()
)
# The lane count of the processor's instruction that sums four byte products, or 0 if it has none.
_DOT_LANES = (
    16 if "+avx512vnni" in CPU_FEATURES else 8 if "+avxvnni" in CPU_FEATURES else 4 if _HAS_ARM_DOT else 0
)
HAS_BYTE_DOT = _DOT_LANES > 0
ZERO_POINT = 0 if _HAS_ARM_DOT else 128  # the offset of a quantised input: x86 takes x as unsigned bytes
_HAS_AVX512 = "+avx512f" in CPU_FEATURES  # without it, 6 rows by 1 vector of accumulators fill the registers
_INT64 = ir.IntType(64)

MatrixView = tuple[int, int]  # the address of the first row, and the row stride in bytes
OperandViews = tuple[MatrixView, MatrixView, MatrixView, MatrixView]  # the result, two inputs, an addend


def pack_weights(weight: np.ndarray, bias: np.ndarray, scale: np.ndarray | None = None) -> np.ndarray:
    """Return a layer's parameters as 4-byte words, [2 + depth, outputs padded to whole vectors].

    The rows are `bias`, `scale`, and then `weight` [inputs, outputs]. With `scale`, the weights are int8,
    four inputs to a word, and the bias also cancels ZERO_POINT.
    """
    weight = np.pad(weight, [(0, 0), (0, -len(bias) % LANES)])
    header = np.zeros((2, weight.shape[1]), np.float32)
    if scale is None:
        header[0, : len(bias)] = bias
        return np.concatenate([header, weight.astype(np.float32)])
    header[:, : len(bias)] = bias - ZERO_POINT * weight.sum(axis=0)[: len(bias)] * scale.astype(float), scale
    words = np.pad(weight.astype(np.int8), [(0, -len(weight) % 4), (0, 0)]).reshape(-1, 4, weight.shape[1])
    return np.concatenate([header, np.ascontiguousarray(words.transpose(0, 2, 1)).view(np.float32)[..., 0]])


def _emit_multiply_add(builder: ir.IRBuilder, x: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
    if sums.type == FLOAT_VECTOR:
        return emit_call(builder, "llvm.fmuladd.v16f32", FLOAT_VECTOR, x, weights, sums)
    if HAS_BYTE_DOT:
        return _emit_byte_dot(builder, [sums, x, weights])
    for bits in (0, 8, 16, 24):  # the same sums on any processor, so that any workstation can export int8
        left_shift, right_shift = INT_VECTOR([bits] * LANES), INT_VECTOR([24] * LANES)
        x_byte = builder.lshr(builder.shl(x, left_shift), right_shift)
        weight_byte = builder.ashr(builder.shl(weights, left_shift), right_shift)
        sums = builder.add(sums, builder.mul(x_byte, weight_byte))
    return sums


def _emit_byte_dot(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Emit the dot product instruction on `vectors` (sums, x, weights), halving them until they fit it."""

    def select_lanes(first: ir.Value, second: ir.Value, indices: range) -> ir.Value:
        mask = ir.VectorType(INT_VECTOR.element, len(indices))(list(indices))
        return builder.shuffle_vector(first, second, mask)

    vector_type, lane_count = vectors[0].type, vectors[0].type.count
    if lane_count > _DOT_LANES:
        halves = range(lane_count // 2), range(lane_count // 2, lane_count)
        low, high = (
            _emit_byte_dot(builder, [select_lanes(vector, vector, half) for vector in vectors])
            for half in halves
        )
        return select_lanes(low, high, range(lane_count))
    if not _HAS_ARM_DOT:
        return emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * lane_count}", vector_type, *vectors)
    binding.initialize_native_asmparser()
    assembly = ".arch armv8.4-a\nsdot $0.4s, $2.16b, $3.16b"
    function_type = ir.FunctionType(vector_type, [vector_type] * 3)
    return builder.asm(function_type, assembly, "=w,0,w,w", vectors, side_effect=False)


def _emit_block(
    builder: ir.IRBuilder, shape: tuple[int, int], sum_type: ir.Type, views: Any, parameters: Any
) -> None:
    """Emit the code for one block of the result, whose `shape` is in rows and vectors."""
    row_count, vector_count = shape
    out, x, packed, addend = views
    last_row, column_count, depth, floor = parameters

    def emit_address(view: Any, row: ir.Value, offset: ir.Value) -> ir.Value:
        return builder.add(builder.add(view[0], builder.mul(view[1], row)), offset)

    rows = [emit_call(builder, "llvm.smin.i64", _INT64, _INT64(row), last_row) for row in range(row_count)]
    offsets = [_INT64(4 * LANES * index) for index in range(vector_count)]
    accumulators = [[emit_stack_variable(builder, sum_type(None)) for _ in offsets] for _ in rows]
    with emit_loop(builder, depth) as word_index:
        weight_row = builder.add(word_index, _INT64(2))  # after the bias and the scale
        weights = [
            emit_load(builder, emit_address(packed, weight_row, offset), sum_type) for offset in offsets
        ]
        for row, row_accumulators in zip(rows, accumulators, strict=True):
            word_address = emit_address(x, row, builder.mul(word_index, _INT64(4)))
            word = emit_splat(builder, emit_load(builder, word_address, sum_type.element))
            for accumulator, weight in zip(row_accumulators, weights, strict=True):
                builder.store(
                    _emit_multiply_add(builder, word, weight, builder.load(accumulator)), accumulator
                )

    floor = emit_splat(builder, floor)
    lane_count = column_count if vector_count == 1 else _INT64(LANES)
    for index, offset in enumerate(offsets):
        bias, scale = (
            emit_load(builder, emit_address(packed, _INT64(row), offset), FLOAT_VECTOR) for row in (0, 1)
        )
        for row, row_accumulators in zip(rows, accumulators, strict=True):
            result = builder.load(row_accumulators[index])
            row_bias = builder.fadd(bias, emit_load(builder, emit_address(addend, row, offset), FLOAT_VECTOR))
            if sum_type == INT_VECTOR:
                result = _emit_multiply_add(builder, builder.sitofp(result, FLOAT_VECTOR), scale, row_bias)
            else:
                result = builder.fadd(result, row_bias)
            result = builder.select(builder.fcmp_ordered(">", floor, result), floor, result)
            emit_store(builder, emit_address(out, row, offset), result, lane_count)


def _define_block_intrinsic(row_count: int, vector_count: int) -> Any:
    """Return an intrinsic that computes a block of the result. Rows past the last one repeat that row."""
    views_type = types.UniTuple(types.UniTuple(types.int64, 2), 4)
    parameters_type = types.Tuple([*[types.int64] * 3, types.float32])

    @define_intrinsic(types.void(views_type, parameters_type, types.boolean))
    def multiply_block(
        builder: ir.IRBuilder, views: ir.Value, parameters: ir.Value, is_int8: ir.Value
    ) -> None:
        views = [unpack_tuple(builder, view) for view in unpack_tuple(builder, views)]
        parameters = unpack_tuple(builder, parameters)
        with builder.if_else(is_int8) as branches:
            for branch, sum_type in zip(branches, (INT_VECTOR, FLOAT_VECTOR), strict=True):
                with branch:
                    _emit_block(builder, (row_count, vector_count), sum_type, views, parameters)

    return multiply_block


_BLOCK_ROWS = 6
_ONE_VECTOR_BLOCK_ROWS = 12 if _HAS_AVX512 else 6
_multiply_one_vector = _define_block_intrinsic(_ONE_VECTOR_BLOCK_ROWS, 1)
_multiply_two_vectors = _define_block_intrinsic(_BLOCK_ROWS, 2) if _HAS_AVX512 else _multiply_one_vector
_multiply_four_vectors = _define_block_intrinsic(_BLOCK_ROWS, 4) if _HAS_AVX512 else _multiply_one_vector


@kernel
def multiply_matrices(
    views: OperandViews, row_count: int, width: int, depth: int, floor: float, is_int8: bool
) -> None:
    """Compute out = max(x @ weight + bias + addend, floor), with `depth` words in each row of x.

    The addend is read in whole vectors. A row's sums are accumulated in the same order wherever the row is
    in a batch.
    """
    (out, x, packed, addend), column = views, 0
    while column < width:
        remaining = width - column
        vector_count = 1 if not _HAS_AVX512 or remaining < 2 * LANES else 2 if remaining < 4 * LANES else 4
        for row in range(0, row_count, _ONE_VECTOR_BLOCK_ROWS if vector_count == 1 else _BLOCK_ROWS):
            block_views = (
                _offset_view(out, row, column),
                _offset_view(x, row, 0),
                _offset_view(packed, 0, column),
                _offset_view(addend, row, column),
            )
            parameters = row_count - 1 - row, remaining, depth, np.float32(floor)
            if vector_count == 1:
                _multiply_one_vector(block_views, parameters, is_int8)
            elif vector_count == 2:
                _multiply_two_vectors(block_views, parameters, is_int8)
            else:
                _multiply_four_vectors(block_views, parameters, is_int8)
        column += vector_count * LANES


@kernel
def _offset_view(view: MatrixView, row: int, column: int) -> MatrixView:
    return view[0] + row * view[1] + 4 * column, view[1]
