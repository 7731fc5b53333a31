"""Validates the shapes of a bundle's stages, because the kernels do not check bounds.

The model is run once on a probe input whose axes have lengths that cannot be mistaken for one another.
Stages that are consistent on the probe are therefore consistent on any window.
"""

import numpy as np

from edgeward.features.graphs.layout import IndexInput, InputLayout, NamedArrays, OffsetInput
from edgeward.inference.backends.cpu.row_stage import ROW_STAGE
from edgeward.inference.bundle import Stage

Shape = tuple[int, ...]


def get_probe_sizes(layout: InputLayout) -> dict[str, int]:
    """Return a length for each axis. Each is over twice the previous one, so all their sums differ."""
    axes = dict.fromkeys(input_spec.axis for input_spec in layout.values())
    return {axis: 6 * 2**index - 1 for index, axis in enumerate(axes)}


class StageValidator:
    """Validates the stages of one model, which must be given in running order."""

    def __init__(self, layout: InputLayout, constants: NamedArrays) -> None:
        self._layout, self._axis_sizes, self._constants = layout, get_probe_sizes(layout), constants
        self._defined_names = {*layout, *constants}

    def validate_stage(self, stage: Stage, arrays: list[np.ndarray]) -> None:
        """Raise ValueError unless `stage` can safely run on `arrays`, its inputs for the probe."""
        for name in stage.outputs:
            if name in self._defined_names:
                raise ValueError(f"value {name!r} is defined twice")
            self._defined_names.add(name)
        if stage.operation == "FeatureAttention":
            x, query, _, _ = arrays
            feature_count, depth = x.shape[-1], query.shape[-1]
            shapes = [(len(x), feature_count), *[(2, feature_count, depth)] * 2, (2, feature_count)]
            _validate_shapes(stage, arrays, shapes)
        elif stage.is_onnx_file:
            return  # ONNX Runtime validates its own inputs
        elif not self._constants.keys().isdisjoint(stage.inputs):
            raise ValueError(f"{stage.operation} has a constant among its inputs {stage.inputs}")
        elif stage.operation == "Stack":
            self._validate_stack(arrays)
        elif stage.operation == ROW_STAGE:
            self._validate_row_stage(stage, arrays)
        else:
            self._validate_sparse_stage(stage, arrays)

    def _validate_stack(self, arrays: list[np.ndarray]) -> None:
        """Require the stacked arrays to be the target axes of an index input, in order."""
        valid_row_counts = [
            [self._axis_sizes[axis] for axis in input_spec.target_axes]
            for input_spec in self._layout.values()
            if isinstance(input_spec, IndexInput)
        ]
        if (row_counts := list(map(len, arrays))) not in valid_row_counts:
            raise ValueError(f"Stack has inputs of {row_counts} rows, which no index input refers to")

    def _validate_row_stage(self, stage: Stage, arrays: list[np.ndarray]) -> None:
        """Require each input to have the stage's rows, and a gather's table to match its index."""
        inputs, stage_row_count = dict(zip(stage.inputs, arrays, strict=True)), len(arrays[0])
        widths = dict(zip(stage.inputs, stage.widths, strict=False))
        for step in stage.steps:
            expected_row_counts = [(name, stage_row_count) for name in step.inputs if name in inputs]
            if step.operation == "Gather":
                index, table = step.inputs
                expected_row_counts = [(index, stage_row_count), (table, self._count_target_rows(index))]
            for name, row_count in expected_row_counts:
                if (len(inputs[name]), inputs[name].nbytes) != (row_count, 4 * row_count * widths[name]):
                    raise _create_shape_error(step, name, inputs[name], (row_count, widths[name]))

    def _validate_sparse_stage(self, stage: Stage, arrays: list[np.ndarray]) -> None:
        dense_count = 1 if stage.operation == "NeighbourSum" else 3  # the inputs before `rowptr`
        rowptr, cols = stage.inputs[dense_count : dense_count + 2]
        offsets = self._layout[rowptr]
        if not isinstance(offsets, OffsetInput):
            raise ValueError(f"{rowptr!r} is not an offset input")
        source_count = self._count_target_rows(cols)
        row_count, edge_count = self._axis_sizes[offsets.axis], self._axis_sizes[offsets.target_axis]
        width, head_count = arrays[0].shape[-1], 1 if dense_count == 1 else arrays[1].shape[-1]
        if not head_count or width % head_count:
            raise ValueError(f"width {width} is not a multiple of the head count {head_count}")
        dense_shapes = [(source_count, width), (source_count, head_count), (row_count, head_count)]
        sparse_shapes = [(row_count + 1,), (edge_count,), (edge_count,)]
        _validate_shapes(stage, arrays, [*dense_shapes[:dense_count], *sparse_shapes])

    def _count_target_rows(self, name: str) -> int:
        """Return the number of rows that the index input `name` can refer to."""
        input_spec = self._layout[name]
        if not isinstance(input_spec, IndexInput):
            raise ValueError(f"{name!r} is not an index input")
        return sum(self._axis_sizes[axis] for axis in input_spec.target_axes)


def _validate_shapes(stage: Stage, arrays: list[np.ndarray], shapes: list[Shape]) -> None:
    for name, array, shape in zip(stage.inputs, arrays, shapes, strict=False):
        if array.shape != shape or array.itemsize != 4:
            raise _create_shape_error(stage, name, array, shape)


def _create_shape_error(stage: Stage, name: str, array: np.ndarray, expected_shape: Shape) -> ValueError:
    return ValueError(
        f"input {name!r} of {stage.operation} has dtype={array.dtype}, shape={array.shape}, "
        f"expected 4-byte elements with shape={expected_shape}"
    )
