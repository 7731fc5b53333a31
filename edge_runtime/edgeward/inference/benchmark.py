"""Measures each backend on this device, in a separate process so that its peak memory is its own.

The structs' field names are those of `edgeward bench --json`.
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec
import numpy as np

from edgeward.features.windows import BATCH_FLOW_COUNT
from edgeward.inference.backend_protocol import Backend
from edgeward.inference.backend_registry import BACKENDS, open_backend
from edgeward.inference.backends.onnx import explain_missing_onnx_runtime
from edgeward.inference.backends.tensorrt.backend import TrtBackend, get_unavailable_reason
from edgeward.inference.backends.tensorrt.job import GpuUnavailableError
from edgeward.inference.bundle import Bundle
from edgeward.inference.synthetic_inputs import generate_synthetic_batch
from edgeward.inference.timing import time_call

_FLOW_COUNTS = (64, 512, 4096)
_MIN_CALL_COUNT = 5


class BatchTiming(msgspec.Struct):
    """A backend's speed on batches of `flows` flows."""

    flows: int
    flows_per_second: int
    median_ms: float
    p99_ms: float


class BackendMeasurement(msgspec.Struct):
    """One backend's memory, and its speed at each batch size."""

    backend: str
    precision: str
    memory_mb: int  # peak resident memory, including TensorRT's worker process but not GPU memory
    steps: list[BatchTiming]


class BackendBenchmark(msgspec.Struct):
    """The measurements of all backends for one model."""

    model: str
    backends: list[BackendMeasurement] = []
    unavailable: dict[str, str] = {}  # the reason, by backend name


def benchmark_backends(bundle: Bundle, seconds: float) -> BackendBenchmark:
    """Run each available backend for `seconds` at each batch size."""
    open_backend(bundle, "cpu")  # compiles the kernels here, so that no backend's memory includes that
    result = BackendBenchmark(bundle.spec.name)
    unavailable_reasons = {"onnx": explain_missing_onnx_runtime(), "trt": get_unavailable_reason(bundle)}
    for name in BACKENDS:
        if reason := unavailable_reasons.get(name):
            result.unavailable[name] = reason
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            try:
                result.backends.append(
                    executor.submit(_measure_backend, bundle.origin, name, seconds).result()
                )
            except GpuUnavailableError as error:
                result.unavailable[name] = str(error)
    return result


def _measure_backend(bundle_path: str, name: str, seconds: float) -> BackendMeasurement:
    bundle = Bundle.read_file(bundle_path)
    backend = open_backend(bundle, name)
    max_flows = max(BATCH_FLOW_COUNT, bundle.spec.window.max_flows)
    timings = [_time_batch(backend, bundle, min(count, max_flows), seconds) for count in _FLOW_COUNTS]
    memory_mb = _read_peak_megabytes("self")
    if isinstance(backend, TrtBackend):
        memory_mb += _read_peak_megabytes(str(backend.worker.pid))
    return BackendMeasurement(name, getattr(backend, "precision", "fp32"), memory_mb, timings)


def _time_batch(backend: Backend, bundle: Bundle, flow_count: int, seconds: float) -> BatchTiming:
    inputs, durations = generate_synthetic_batch(bundle, flow_count), list[float]()
    backend(inputs)  # warm-up
    deadline = time.monotonic() + seconds
    while len(durations) < _MIN_CALL_COUNT or time.monotonic() < deadline:
        durations.append(time_call(backend, inputs))
    median_ms, p99_ms = (round(1e3 * float(duration), 3) for duration in np.percentile(durations, [50, 99]))
    return BatchTiming(flow_count, round(flow_count * len(durations) / sum(durations)), median_ms, p99_ms)


def _read_peak_megabytes(process_id: str) -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc", process_id, "status").read_text())
    return round(int(kilobytes) * 1024 / 1e6)
