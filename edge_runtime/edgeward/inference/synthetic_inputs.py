"""Generates random inputs in a model's layout, for tracing, validation and timing."""

import numpy as np

from edgeward.features.graphs.layout import (
    IndexInput,
    InputLayout,
    NamedArrays,
    OffsetInput,
    ValueInput,
    get_axis_sizes,
)
from edgeward.inference.bundle import Bundle
from edgeward.inference.self_test import REAL_CHECK_FILE


def generate_random_inputs(
    layout: InputLayout, sizes: dict[str, int], seed: int = 0, *, connected_row_count: int | None = None
) -> NamedArrays:
    """Return valid random inputs whose axes have the lengths `sizes`. Other axes get distinct lengths.

    With `connected_row_count`, only that many of a graph's last rows have edges.
    """
    rng = np.random.default_rng(seed)
    axes = dict.fromkeys(input_spec.axis for input_spec in layout.values())
    sizes = {axis: 11 + 6 * index for index, axis in enumerate(axes)} | sizes
    arrays: NamedArrays = {}
    for name, input_spec in layout.items():
        row_count = sizes[input_spec.axis]
        if isinstance(input_spec, OffsetInput):
            first_row = max(row_count - (connected_row_count or row_count), 0)
            edge_rows = rng.integers(first_row, row_count, sizes[input_spec.target_axis])
            arrays[name] = np.cumsum([0, *np.bincount(edge_rows, minlength=row_count)], dtype=np.int32)
        elif isinstance(input_spec, IndexInput):
            target_count = sum(sizes[axis] for axis in input_spec.target_axes)
            arrays[name] = rng.integers(0, target_count, row_count, np.int32)
        else:
            arrays[name] = rng.random((row_count, *input_spec.shape), np.float32)
    for name, input_spec in layout.items():  # a row's edge weights sum to at most 1, roughly as real ones do
        if isinstance(input_spec, OffsetInput):
            degrees = np.diff(arrays[name])
            for weight_name in layout:
                if layout[weight_name] == ValueInput(input_spec.target_axis):
                    arrays[weight_name] /= degrees.repeat(degrees)
    return arrays


def generate_synthetic_batch(bundle: Bundle, flow_count: int) -> NamedArrays:
    """Return random inputs with as many nodes and edges per flow as the bundle's real windows have."""
    layout = bundle.spec.layout
    real_sizes = get_axis_sizes(layout, bundle.load_arrays(REAL_CHECK_FILE))
    sizes = {axis: -(-size * flow_count // real_sizes["flows"]) for axis, size in real_sizes.items()}
    return generate_random_inputs(
        layout, sizes | {"past": min(sizes.get("past", 0), real_sizes.get("past", 0))}
    )
