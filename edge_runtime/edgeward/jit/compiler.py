"""Compiles hot loops to kernels with Numba, and caches the machine code between runs."""

import atexit
import functools
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
import platformdirs
from llvmlite import binding, ir
from numba.extending import intrinsic

from edgeward.jit.llvm_ir import emit_call
from edgeward.jit.memory import CACHE_LINE_BYTES
from edgeward.jit.numba_internals import create_cached_dispatcher

PREFETCH_DISTANCE = 8  # in flows

Function = TypeVar("Function", bound=Callable[..., Any])


def find_kernel_sources() -> list[Path]:
    """Return the path of each module that defines a kernel, anywhere in the `edgeward` package."""
    package_directory = Path(sys.modules["edgeward"].__path__[0])
    return sorted(path for path in package_directory.rglob("*.py") if b"@kernel" in path.read_bytes())


def _create_cache_directory() -> Path:
    """Return a writable directory whose name depends on every kernel source.

    Numba's own invalidation misses a change to a kernel that is called from another file.
    """
    source_times = [(str(path), path.stat().st_mtime_ns) for path in find_kernel_sources()]
    name = hashlib.sha256(repr([numba.__version__, *source_times]).encode()).hexdigest()[:16]
    directory = Path(os.environ.get("EDGEWARD_CACHE_DIR") or platformdirs.user_cache_dir("edgeward"), name)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:  # such as for a service account with no home directory: compile on each start
        os.environ["EDGEWARD_CACHE_DIR"] = temporary_directory = tempfile.mkdtemp(prefix="edgeward-")
        atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
        return _create_cache_directory()
    return directory


CACHE_DIRECTORY = _create_cache_directory()


@functools.cache
def _print_compile_notice() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("compiling for this machine, which is only needed once", file=sys.stderr)


def kernel(function: Function, *, fastmath: bool = False, **options: bool) -> Function:
    """Compile `function` on first use. It runs without the GIL and without bounds checks.

    `fastmath` and `options` are passed to `numba.njit`.
    """
    return create_cached_dispatcher(
        function,
        CACHE_DIRECTORY,
        _print_compile_notice,
        nogil=True,
        error_model="numpy",
        fastmath=fastmath,
        **options,
    )


def kernel_simd(function: Function) -> Function:
    """Compile a kernel whose sums may be reordered into vector instructions. Its inputs must be finite."""
    return kernel(function, fastmath=True)


def force_inline(compiled: Function) -> Function:
    """Inline a `kernel` into each caller, which removes its branches on constant arguments."""
    return kernel(compiled.py_func, forceinline=True)  # type: ignore[attr-defined]


def get_target_cpu_features() -> list[str]:
    """Return the CPU features that kernels are compiled for, in LLVM's notation, such as `+avx2`."""
    if numba.config.CPU_FEATURES is not None:
        return numba.config.CPU_FEATURES.split(",")
    try:
        features = binding.get_host_cpu_features().flatten().split(",")
    except RuntimeError:  # LLVM cannot detect this processor's features
        return []
    return [feature for feature in features if numba.config.ENABLE_AVX or not feature.startswith("+avx")]


@intrinsic
def count_trailing_zeros(typing_context: Any, value: Any) -> Any:
    """Return the index of the lowest set bit of the integer `value`. Only kernels can call it."""

    def generate_code(context: Any, builder: ir.IRBuilder, _: Any, arguments: list[ir.Value]) -> ir.Value:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return value(value), generate_code


@intrinsic
def _prefetch_line(typing_context: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: ir.IRBuilder, _: Any, arguments: list[ir.Value]) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        flags = map(ir.IntType(32), (0, 3, 1))  # for reading, into every cache level, as data
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *flags)
        return context.get_dummy_value()

    return numba.void(numba.int64), generate_code


@kernel
def prefetch_rows(table: np.ndarray, first_row: int, row_count: int) -> None:
    """Start to load rows of `table` into the cache.

    A loop that prefetches PREFETCH_DISTANCE iterations ahead overlaps its cache misses.
    """
    start = np.int64(table.ctypes.data) + first_row * table.strides[0]
    for address in range(start & -CACHE_LINE_BYTES, start + row_count * table.strides[0], CACHE_LINE_BYTES):
        _prefetch_line(address)
