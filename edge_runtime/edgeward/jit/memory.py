"""Controls the process's memory: array alignment, reuse of freed memory, and release of the compiler."""

import ctypes
import mmap
import re
import sys
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

CACHE_LINE_BYTES = 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def allocate_aligned(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return a zeroed array that starts on a cache line, so that each row spans as few lines as possible."""
    buffer = np.zeros(int(np.prod(shape)) * np.dtype(dtype).itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)


def retain_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns a batch's arrays to the system, and the next batch takes page faults to get them.
    """
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4_000_000)
        mallopt(_M_TRIM_THRESHOLD, 16_000_000)


def release_compiler_memory() -> None:
    """Release LLVM's resident pages, a third of a gateway's memory. Call it after the kernels are loaded.

    Only unmodified pages of the library's file are released. They are read again if LLVM is needed again.
    """
    if sys.platform != "linux":
        return
    mapping_pattern = r"^(\w+)-(\w+) r-.p .*libllvmlite\.so\n(?:.*\n)*?Anonymous: +(\d+) kB"
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    mappings = re.findall(mapping_pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE)
    for start, end, modified_kilobytes in mappings:
        if modified_kilobytes == "0":
            madvise(int(start, 16), int(end, 16) - int(start, 16), mmap.MADV_DONTNEED)
