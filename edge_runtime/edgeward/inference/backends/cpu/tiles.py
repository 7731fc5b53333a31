"""Executes instructions on one tile of rows at a time, so that the values between layers stay in cache."""

from typing import Any

import numpy as np

from edgeward.inference.backends.cpu.elementwise import QUANTISE, apply_elementwise, get_element_address
from edgeward.inference.backends.cpu.matmul import MatrixView, multiply_matrices
from edgeward.inference.backends.cpu.simd import LANES, load_vector, load_word, store, store_word
from edgeward.jit.compiler import kernel

GATHER, PICK, PRODUCT, BYTE_PRODUCT = range(
    QUANTISE + 1, QUANTISE + 5
)  # these follow the elementwise opcodes

# `depth` is the length of a product's input row, in 4-byte words. With `positions`, each row is itself
# treated as that many rows, which are `hop` bytes apart in the inputs.
INSTRUCTION_FIELDS = "opcode", "width", "depth", "positions", "hop", "relu"
INSTRUCTION = np.dtype([(name, np.int64) for name in INSTRUCTION_FIELDS])

# In the tile that starts at `first_row`, an operand's row r is at the byte address
# addresses[buffer] + offset + first_row * tile_stride + r * stride.
OPERAND = np.dtype([(name, np.int64) for name in ("buffer", "offset", "stride", "tile_stride")])


@kernel
def get_address(array: np.ndarray) -> int:
    """Return the address of the first element of `array`."""
    return array.ctypes.data


@kernel
def run_tiles(
    instructions: np.ndarray, operands: np.ndarray, addresses: np.ndarray, row_count: int, tile_rows: int
) -> None:
    """Execute all `instructions` on each tile of `tile_rows` rows in turn.

    `operands` [instructions, 4] holds each one's result, its two inputs, and an addend to the result.
    `addresses` holds the base address of each buffer.
    """
    for first_row in range(0, row_count, tile_rows):
        count = min(tile_rows, row_count - first_row)
        for i in range(len(instructions)):
            instruction = instructions[i]
            out = _resolve_operand(operands[i, 0], addresses, first_row)
            a = _resolve_operand(operands[i, 1], addresses, first_row)
            b = _resolve_operand(operands[i, 2], addresses, first_row)
            addend = _resolve_operand(operands[i, 3], addresses, first_row)
            if not instruction.positions:
                _execute_instruction(instruction, out, a, b, addend, count)
                continue
            for row in range(count):
                row_a = (get_element_address(a, row, 0), instruction.hop)
                row_out = (get_element_address(out, row, 0), 4 * instruction.width)
                row_b = (
                    b if instruction.opcode >= PRODUCT else (get_element_address(b, row, 0), instruction.hop)
                )
                _execute_instruction(instruction, row_out, row_a, row_b, addend, instruction.positions)


@kernel
def _execute_instruction(
    instruction: Any, out: MatrixView, a: MatrixView, b: MatrixView, addend: MatrixView, row_count: int
) -> None:
    opcode, width = instruction.opcode, instruction.width
    if opcode >= PRODUCT:
        floor = 0.0 if instruction.relu else -np.inf
        multiply_matrices(
            (out, a, b, addend), row_count, width, instruction.depth, floor, opcode == BYTE_PRODUCT
        )
    elif opcode == PICK:
        _pick_columns(out, a, b, row_count, width)
    elif opcode == GATHER:
        _gather_rows(out, a, b, row_count, width)
    else:
        apply_elementwise(opcode, (out, a, b, addend), row_count, width)


@kernel
def _resolve_operand(operand: Any, addresses: np.ndarray, first_row: int) -> MatrixView:
    return addresses[operand.buffer] + operand.offset + first_row * operand.tile_stride, operand.stride


@kernel
def _gather_rows(out: MatrixView, table: MatrixView, indices: MatrixView, row_count: int, width: int) -> None:
    """Compute out[row] = table[indices[row]]."""
    for row in range(row_count):
        source_row = load_word(get_element_address(indices, row, 0))
        for column in range(0, width, LANES):
            vector = load_vector(get_element_address(table, source_row, column), width - column)
            store(get_element_address(out, row, column), vector, width - column)


@kernel
def _pick_columns(out: MatrixView, a: MatrixView, indices: MatrixView, row_count: int, width: int) -> None:
    """Compute out[row, column] = a[row, indices[column]], or 0 where that index is negative."""
    for row in range(row_count):
        for column in range(width):
            source_column = load_word(get_element_address(indices, 0, column))
            word = load_word(get_element_address(a, row, source_column)) if source_column >= 0 else 0
            store_word(get_element_address(out, row, column), word)
