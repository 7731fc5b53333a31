"""The self-test that a backend must pass before it is used: reproducing the bundle's known outputs."""

from pathlib import PurePosixPath

import numpy as np

from edgeward.base.errors import InputError
from edgeward.features.graphs.layout import InputLayout, NamedArrays, OffsetInput, ValueInput, get_axis_sizes
from edgeward.inference.backend_protocol import Backend
from edgeward.inference.bundle import OUTPUT_NAME, Bundle, ModelVariant

CHECKS_DIRECTORY = "checks/"  # each file in it holds a model's inputs, and the logits that PyTorch gave
REAL_CHECK_FILE = f"{CHECKS_DIRECTORY}real-windows.npz"
VARIANT_OUTPUT_NAME = "form_logits"  # in the same files: the logits that the variant gave at export
# At a reduced precision, a rounding difference between machines can move a value by a whole level.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.05, "int8": 0.1}


def run_self_test(backend: Backend, bundle: Bundle, variant: ModelVariant | None = None) -> None:
    """Raise InputError unless `backend` reproduces the known outputs of `bundle`.

    `variant` is the one that the backend runs, or None if it runs the float32 model.
    """
    check_files = [file for file in bundle.files if file.startswith(CHECKS_DIRECTORY)]
    if not check_files:
        raise InputError(f"{bundle.origin}: has no known outputs to test a backend with. Export it again.")
    layout, tolerance = bundle.spec.layout, TOLERANCES[variant.precision if variant else "fp32"]
    for file in check_files:
        arrays = bundle.load_arrays(file)
        with bundle.report_corruption(f"the model or {file}"):
            validate_inputs(layout, arrays)
            expected = arrays[VARIANT_OUTPUT_NAME if variant else OUTPUT_NAME]
            expected = expected.reshape(-1, len(bundle.spec.classes))
            error = compute_relative_error(backend({name: arrays[name] for name in layout}), expected)
        if error > tolerance:
            raise InputError(
                f"{bundle.origin}: the {backend.name} backend has a relative error of {error:.2g} on the "
                f"known case {PurePosixPath(file).stem!r}, over the tolerance of {tolerance:g}. "
                "Export the bundle again."
            )


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest error in the logits `actual`, relative to max(1, its flow's largest `expected`).

    The error is infinite if the shapes differ or a value is not finite.
    """
    if actual.shape != expected.shape or not np.isfinite(actual - expected).all():
        return np.inf
    return float((abs(actual - expected) / np.maximum(abs(expected).max(axis=1, keepdims=True), 1)).max())


def validate_inputs(layout: InputLayout, arrays: NamedArrays) -> None:
    """Raise ValueError unless the types, shapes and indices of `arrays` match `layout`.

    Kernels do not check bounds, so call this on any arrays that do not come from a graph builder.
    """
    sizes = get_axis_sizes(layout, arrays)
    for name, input_spec in layout.items():
        array, row_count = arrays[name], sizes[input_spec.axis]
        if isinstance(input_spec, ValueInput):
            is_valid = array.dtype == np.float32 and array.shape == (row_count, *input_spec.shape)
        elif array.dtype != np.int32 or array.shape != (row_count + isinstance(input_spec, OffsetInput),):
            is_valid = False
        elif isinstance(input_spec, OffsetInput):
            is_sorted = bool((array[:-1] <= array[1:]).all())
            is_valid = array[0] == 0 and array[-1] == sizes[input_spec.target_axis] and is_sorted
        else:
            target_count = sum(sizes[axis] for axis in input_spec.target_axes)
            is_valid = bool(((array >= 0) & (array < target_count)).all())
        if not is_valid:
            raise ValueError(
                f"input {name!r} does not match {input_spec}: dtype={array.dtype}, shape={array.shape}"
            )
