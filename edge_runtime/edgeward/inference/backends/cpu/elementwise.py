"""The tile instructions that work on each element independently."""

from typing import Any

import numpy as np

from edgeward.inference.backends.cpu.matmul import ZERO_POINT, MatrixView, OperandViews
from edgeward.inference.backends.cpu.simd import (
    LANES,
    exp2,
    load_vector,
    maximum,
    minimum,
    rint,
    splat,
    sqrt,
    store,
    store_bytes,
)
from edgeward.jit.compiler import force_inline, kernel

COPY, ADD, SUB, MUL, MAX, DIV, SQRT, SIGMOID, TANH, SIN, MUL_ADD, QUANTISE = range(12)
_ROUNDING_BIAS = 3 * 2**22  # adding a small float32 to this rounds it into the lowest bits of the sum

ConstantInt = int | np.int64  # passed as np.int64, or Numba would compile a kernel for each literal value


@kernel
def get_element_address(view: MatrixView, row: int, column: int) -> int:
    """Return the byte address of a 4-byte element of `view`."""
    return view[0] + row * view[1] + 4 * column


@kernel
def apply_elementwise(opcode: int, views: OperandViews, row_count: int, width: int) -> None:
    """Apply `opcode` to `row_count` rows of `width` floats.

    Each frequent opcode is passed on as a constant, so that it gets its own loops with no branch inside.
    """
    if opcode == QUANTISE:
        _apply_to_tile(np.int64(QUANTISE), views, row_count, width)
    elif opcode == COPY:
        _apply_to_tile(np.int64(COPY), views, row_count, width)
    elif opcode == ADD:
        _apply_to_tile(np.int64(ADD), views, row_count, width)
    elif opcode == MUL:
        _apply_to_tile(np.int64(MUL), views, row_count, width)
    elif opcode == MAX:
        _apply_to_tile(np.int64(MAX), views, row_count, width)
    elif opcode == MUL_ADD:
        _apply_to_tile(np.int64(MUL_ADD), views, row_count, width)
    elif opcode == SIGMOID:
        _apply_to_tile(np.int64(SIGMOID), views, row_count, width)
    elif opcode == TANH:
        _apply_to_tile(np.int64(TANH), views, row_count, width)
    elif opcode == SIN:
        _apply_to_tile(np.int64(SIN), views, row_count, width)
    else:
        _apply_to_tile(opcode, views, row_count, width)


@force_inline
@kernel
def _apply_to_tile(opcode: ConstantInt, views: OperandViews, row_count: int, width: int) -> None:
    full_width = width - width % LANES
    for column in range(0, full_width, LANES):
        _apply_to_columns(opcode, views, row_count, column, np.int64(LANES))
    if full_width < width:
        _apply_to_columns(opcode, views, row_count, full_width, width & (LANES - 1))


@force_inline
@kernel
def _apply_to_columns(
    opcode: ConstantInt, views: OperandViews, row_count: int, column: int, lane_count: ConstantInt
) -> None:
    """Apply `opcode` to the `lane_count` columns from `column` on, in each row."""
    out, a, b, addend = views
    for row in range(row_count):
        x = load_vector(get_element_address(a, row, column), lane_count)
        y = load_vector(get_element_address(b, row, column), lane_count)
        if opcode == QUANTISE:
            level = x * y + splat(_ROUNDING_BIAS + ZERO_POINT)
            level = maximum(level, splat(_ROUNDING_BIAS + ZERO_POINT - 128))
            level = minimum(level, splat(_ROUNDING_BIAS + ZERO_POINT + 127))
            store_bytes(get_element_address(out, row, 0) + column, level)
        elif opcode == MUL_ADD:
            result = x * y + load_vector(get_element_address(addend, row, column), lane_count)
            store(get_element_address(out, row, column), result, lane_count)
        else:
            store(get_element_address(out, row, column), _compute_result(opcode, x, y), lane_count)


@force_inline
@kernel
def _compute_result(opcode: ConstantInt, x: Any, y: Any) -> Any:
    if opcode == ADD:
        return x + y
    if opcode == MAX:
        return maximum(y, x)
    if opcode == MUL:
        return x * y
    if opcode == SUB:
        return x - y
    if opcode == DIV:
        return x / y
    if opcode == SQRT:
        return sqrt(x)
    if opcode == SIN:
        return _compute_sine(x)
    if opcode == COPY:
        return x
    return _compute_scaled_sigmoid(x, 2 if opcode == TANH else 1)


@force_inline
@kernel
def _compute_scaled_sigmoid(x: Any, gain: int) -> Any:
    """Return gain * sigmoid(gain * x) - (gain - 1): the sigmoid for a `gain` of 1, and tanh for 2."""
    exponent = minimum(splat(80), x * splat(-gain * np.log2(np.e)))
    return splat(gain) / (splat(1) + exp2(exponent)) - splat(gain - 1)


@force_inline
@kernel
def _compute_sine(x: Any) -> Any:
    """Return sin(x), by range reduction and a Taylor polynomial of degree 11."""
    periods = rint(x * splat(1 / (2 * np.pi)))
    x = x - periods * splat(6.28125) - periods * splat(2 * np.pi - 6.28125)  # the first product is exact
    x = maximum(minimum(x, splat(np.pi) - x), splat(-np.pi) - x)  # reflected into [-pi/2, pi/2]
    square = x * x
    high_terms = splat(-1 / 5040) + square * (splat(1 / 362880) + square * splat(-1 / 39916800))
    return x * (splat(1) + square * (splat(-1 / 6) + square * (splat(1 / 120) + square * high_terms)))
