"""Collects the row-wise steps of the CPU backend.

A value is a matrix with a fixed width, whose rows are one of the model's axes. Each column of each value has
a unique integer ID, so a rearrangement of columns is an array of IDs until a step needs it in memory.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, permutations

import numpy as np

from edgeward.features.graphs.layout import NamedArrays
from edgeward.inference.backends.cpu.simd import LANES
from edgeward.inference.bundle import Stage

ZERO_COLUMN_ID = -1  # a column of zeros
_IDS_PER_VALUE = 2**24  # any other ID is the value's index times this, plus the column's index
_MIN_RUN_LENGTH = 4  # if runs of columns are shorter on average, they are copied singly and not as vectors


class StepBuilder:
    """Accumulates `steps` and the `constants` that they read, without duplicates."""

    def __init__(self) -> None:
        self.steps: list[Stage] = []
        self.constants: NamedArrays = {}
        self.widths: dict[str, int] = {}  # by value name
        self.axes: dict[str, str] = {}  # by value name

    def define_value(self, name: str, width: int, axis: str) -> str:
        self.widths[name], self.axes[name] = width, axis
        return name

    def add_step(
        self, operation: str, inputs: Sequence[str], width: int, axis: str, /, **attributes: float
    ) -> str:
        """Append a step unless an identical one exists, and return the name of its result."""
        for step in self.steps:
            if (step.operation, step.inputs, step.attributes) == (operation, tuple(inputs), attributes):
                return step.outputs[0]
        self.steps.append(Stage(operation, tuple(inputs), (f"value_{len(self.widths)}",), attributes))
        return self.define_value(self.steps[-1].outputs[0], width, axis)

    def add_constant(self, array: np.ndarray) -> str:
        """Store `array` unless an identical one exists, and return its name."""
        for name, constant in self.constants.items():
            if constant.dtype == array.dtype and np.array_equal(constant, array):
                return name
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.ascontiguousarray(array)
        return name

    def get_column_ids(self, value: str) -> np.ndarray:
        return list(self.widths).index(value) * _IDS_PER_VALUE + np.arange(self.widths[value])

    def materialise_columns(self, column_ids: np.ndarray) -> str:
        """Return the name of a value with `column_ids` in order: an existing value, a slice or a copy."""
        column_ids = column_ids.ravel()
        axis = self.axes[self._get_value_name(column_ids.max())]
        is_zero = column_ids == ZERO_COLUMN_ID
        continues_run = np.where(is_zero[:-1], is_zero[1:], np.diff(column_ids) == 1)
        run_bounds = [0, *np.flatnonzero(~continues_run) + 1, len(column_ids)]
        if len(run_bounds) == 2:
            return self._slice_run(column_ids)
        if len(column_ids) >= _MIN_RUN_LENGTH * (len(run_bounds) - 1):
            runs = [self._slice_run(column_ids[start:stop]) for start, stop in pairwise(run_bounds)]
            return self.add_step("Join", runs, len(column_ids), axis)
        values = list(dict.fromkeys(map(self._get_value_name, np.unique(column_ids[~is_zero]))))
        source_ids = np.concatenate([self.get_column_ids(value) for value in values])
        source = self.add_step("Join", values, len(source_ids), axis) if len(values) > 1 else values[0]
        indices = np.where(is_zero, ZERO_COLUMN_ID, np.searchsorted(source_ids, column_ids)).astype(np.int32)
        return self.add_step("Pick", [source, self.add_constant(indices)], len(column_ids), axis)

    def fuse_into_products(self) -> None:
        """Fuse an Add or a ReLU into the product that it reads, if no other step reads that product."""
        reader_counts = Counter(name for step in self.steps for name in step.inputs)
        steps: dict[str, Stage] = {}
        for step in self.steps:
            for name, other_name in permutations(step.inputs, 2) if step.operation in ("Add", "Max") else ():
                is_sole_reader = reader_counts[name] == 1 and name in steps
                if is_sole_reader and (fused_step := self._fuse_steps(steps[name], step, other_name)):
                    step = fused_step
                    del steps[name]
                    break
            steps[step.outputs[0]] = step
        self.steps = list(steps.values())

    def _fuse_steps(self, producer: Stage, step: Stage, other_name: str) -> Stage | None:
        """Return one step for `producer` and `step`, whose other input is `other_name`, or else None."""
        is_zero = other_name in self.constants and not self.constants[other_name].any()
        if step.operation == "Max" and is_zero and producer.operation in ("Product", "AddProduct"):
            return Stage(producer.operation, producer.inputs, step.outputs, producer.attributes | {"relu": 1})
        is_plain_product = producer.operation == "Product" and not producer.attributes
        # A product reads its addend in whole vectors.
        if step.operation == "Add" and is_plain_product and self.widths[step.outputs[0]] % LANES == 0:
            return Stage("AddProduct", (producer.inputs[0], other_name, *producer.inputs[1:]), step.outputs)
        return None

    def _slice_run(self, column_ids: np.ndarray) -> str:
        """Return the name of a value for consecutive columns of one value, or for a run of zeros."""
        if column_ids[0] == ZERO_COLUMN_ID:
            return self.add_constant(np.zeros(len(column_ids), np.float32))
        value, width = self._get_value_name(column_ids[0]), len(column_ids)
        if width == self.widths[value]:
            return value
        start = int(column_ids[0] % _IDS_PER_VALUE)
        return self.add_step("Columns", [value], width, self.axes[value], start=start, width=width)

    def _get_value_name(self, column_id: int) -> str:
        return list(self.widths)[column_id // _IDS_PER_VALUE]
