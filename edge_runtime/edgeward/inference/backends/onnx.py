"""The `onnx` backend, which runs a bundle's `model.onnx` in ONNX Runtime. It is slow but portable."""

import sys
from importlib.util import find_spec
from typing import Any

import numpy as np

from edgeward.base.errors import InputError
from edgeward.features.graphs.layout import NamedArrays
from edgeward.inference.backend_protocol import BackendUnavailableError
from edgeward.inference.bundle import ONNX_MODEL_FILE, OUTPUT_NAME, Bundle


def explain_missing_onnx_runtime() -> str | None:
    """Return a sentence with the fix if `onnxruntime` is not installed, or None if it is."""
    if find_spec("onnxruntime"):
        return None
    if sys.version_info >= (3, 15):
        return "onnxruntime is not installed: it has no Python 3.15 build. Install Edgeward on Python 3.14."
    return "onnxruntime is not installed. Run: pip install onnxruntime"


def open_session(bundle: Bundle, file_name: str) -> Any:
    """Return a single-threaded ONNX Runtime session for the model `file_name` in `bundle`."""
    import onnxruntime  # most bundles have no stage that needs it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False  # an arena for each stage would keep the largest window's memory
    options.enable_mem_pattern = False  # a pattern is cached for each shape, and the shapes never repeat
    options.log_severity_level = 4  # fatal errors only
    content = bundle.get_file(file_name)
    try:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise InputError(f"{bundle.origin}: ONNX Runtime cannot load {file_name}: {error}") from None


class OnnxBackend:
    """Runs the whole model in ONNX Runtime. Raises BackendUnavailableError if that is not installed."""

    name = "onnx"

    def __init__(self, bundle: Bundle) -> None:
        if reason := explain_missing_onnx_runtime():
            raise BackendUnavailableError(f"the onnx backend cannot start: {reason}")
        self._session = open_session(bundle, ONNX_MODEL_FILE)

    def __call__(self, inputs: NamedArrays) -> np.ndarray:
        return self._session.run([OUTPUT_NAME], inputs)[0]
