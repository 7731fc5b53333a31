"""Kernels that read integers from a byte array. The caller must check the bounds."""

from typing import Any, TypeAlias

import numpy as np

from edgeward.jit.compiler import kernel

Struct: TypeAlias = Any  # one element of a structured array; a kernel reads its fields as attributes


@kernel
def to_int64(number: Any) -> int:
    """Convert `number` to int64. Numba's own `int` preserves a narrow or unsigned type."""
    return int(np.int64(number))


@kernel
def read_u8(data: np.ndarray, offset: int) -> int:
    return to_int64(data[np.uint64(offset)])  # an unsigned index skips Numba's negative-index check


@kernel
def read_u16(data: np.ndarray, offset: int) -> int:
    return read_u8(data, offset) << 8 | read_u8(data, offset + 1)


@kernel
def read_u32(data: np.ndarray, offset: int) -> int:
    return read_u16(data, offset) << 16 | read_u16(data, offset + 2)


@kernel
def read_u48(data: np.ndarray, offset: int) -> int:
    return read_u16(data, offset) << 32 | read_u32(data, offset + 2)


@kernel
def read_u64(data: np.ndarray, offset: int) -> int:
    """Read eight big-endian bytes, and return their bits as a signed integer."""
    return read_u32(data, offset) << 32 | read_u32(data, offset + 4)


@kernel
def read_host_u32(data: np.ndarray, offset: int, big_endian: bool) -> int:
    """Read four bytes of capture metadata, which uses the byte order of the capturing host."""
    if big_endian:
        return read_u32(data, offset)
    return (
        read_u8(data, offset)
        | read_u8(data, offset + 1) << 8
        | read_u8(data, offset + 2) << 16
        | read_u8(data, offset + 3) << 24
    )


@kernel
def read_host_u16(data: np.ndarray, offset: int, big_endian: bool) -> int:
    """Read two bytes of capture metadata, which uses the byte order of the capturing host."""
    return read_u16(data, offset) if big_endian else read_u8(data, offset) | read_u8(data, offset + 1) << 8
