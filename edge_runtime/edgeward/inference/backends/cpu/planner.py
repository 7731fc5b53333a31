"""Compiles a fused stage's steps to tile instructions, and allocates the memory of each value."""

from collections import Counter
from itertools import permutations
from typing import NamedTuple

import numpy as np

from edgeward.features.graphs.layout import NamedArrays
from edgeward.inference.backends.cpu import elementwise, tiles
from edgeward.inference.backends.cpu.matmul import pack_weights
from edgeward.inference.backends.cpu.simd import LANES
from edgeward.inference.bundle import Stage

ELEMENTWISE_OPCODES = {  # by a step's `operation`, which is also the ONNX op type
    name: getattr(elementwise, name.upper())
    for name in ("Add", "Sub", "Mul", "Div", "Max", "Sqrt", "Sigmoid", "Tanh", "Sin")
}
_MUL_ADD = "MulAdd"
_WORKSPACE_BUFFER = (
    0  # holds constants and scratch space; the stage's inputs and outputs are buffers 1 and up
)
_TILE_ROWS = 48
_CONVOLUTION_TILE_ROWS = 12  # its rows are long


class _Operand(NamedTuple):
    """The location of a value: the fields of `tiles.OPERAND`, and the width of a row in floats."""

    buffer: int
    offset: int
    stride: int
    tile_stride: int
    width: int

    def slice_columns(self, start: int, width: int) -> "_Operand":
        """Return the location of `width` columns from `start` on. Raise ValueError if out of bounds."""
        if not 0 <= start <= start + width <= self.width:
            raise ValueError(f"columns {start} to {start + width} are out of bounds for width {self.width}")
        return self._replace(offset=self.offset + 4 * start, width=width)


def _round_up_to_vectors(width: int) -> int:
    return -(-width // LANES) * LANES


def get_quantized_width(width: int) -> int:
    """Return the number of 4-byte words that a row of `width` quantised values occupies."""
    return _round_up_to_vectors(width) // 4


def _fuse_multiply_adds(stage: Stage) -> list[Stage]:
    """Return the steps of `stage`, with each Mul that only an Add reads fused into that Add."""
    reader_counts = Counter([*stage.outputs, *(name for step in stage.steps for name in step.inputs)])
    steps: dict[str, Stage] = {}
    for step in stage.steps:
        for name, other_name in permutations(step.inputs, 2) if step.operation == "Add" else ():
            if reader_counts[name] == 1 and name in steps and steps[name].operation == "Mul":
                step = Stage(_MUL_ADD, (*steps.pop(name).inputs, other_name), step.outputs)
                break
        steps[step.outputs[0]] = step
    return list(steps.values())


class TilePlan:
    """The `instructions`, `operands` and initial workspace with which `tiles.run_tiles` runs a stage.

    Scratch space is reused as soon as no later step reads it. An inconsistent stage raises ValueError.
    """

    def __init__(self, stage: Stage, constants: NamedArrays) -> None:
        is_convolution = any("hop" in step.attributes for step in stage.steps)
        self.tile_rows = _CONVOLUTION_TILE_ROWS if is_convolution else _TILE_ROWS
        self.instructions: list[tuple[int, ...]] = []
        self.operands: list[list[tuple[int, ...]]] = []
        self.workspace_blocks = [np.zeros(LANES, np.float32)]
        self._constants = constants
        self._locations = {
            name: _Operand(buffer, 0, 4 * width, 4 * width, width)
            for buffer, (name, width) in enumerate(
                zip(stage.inputs + stage.outputs, stage.widths, strict=True), 1
            )
        }
        self._scratch_blocks: list[_Operand] = []
        self._packed_weights: dict[tuple[str, ...], _Operand] = {}  # a recurrent layer's steps share weights
        result_names = [step.outputs[0] for step in stage.steps]
        names = [*stage.inputs, *result_names, *constants]
        if len(set(names)) < len(names) or not set(stage.outputs) <= set(result_names):
            raise ValueError(f"the stage for {stage.outputs} defines a value twice, or omits an output")
        steps = _fuse_multiply_adds(stage)
        self._last_read_indices = {name: index for index, step in enumerate(steps) for name in step.inputs}
        for self._step_index, step in enumerate(steps):
            self._add_step(step, step.outputs[0])

    def _add_step(self, step: Stage, name: str) -> None:
        """Emit the instructions of `step`, whose result is the value `name`."""
        attributes = {key: int(value) for key, value in step.attributes.items()}
        if min(attributes.values(), default=0) < 0:
            raise ValueError(f"{step.operation} has a negative attribute: {attributes}")
        a = self._locate_value(step.inputs[0])
        if step.operation == "Product":
            self._add_product(name, a, None, step.inputs[1:], **attributes)
        elif step.operation == "AddProduct":
            self._add_product(name, a, self._locate_value(step.inputs[1]), step.inputs[2:], **attributes)
        elif step.operation == _MUL_ADD:
            b, addend = (self._locate_value(value).slice_columns(0, a.width) for value in step.inputs[1:])
            self._emit_instruction(elementwise.MUL_ADD, self._allocate_result(name, a.width), a, b, addend)
        elif step.operation == "Pool":
            self._add_max_pool(name, a, attributes["positions"], attributes["hop"])
        elif step.operation == "Columns":
            view = a.slice_columns(attributes["start"], attributes["width"])
            if name in self._locations:  # an output of the stage needs a copy, and any other value is a view
                self._add_join(name, [view])
            self._locations.setdefault(name, view)
        elif step.operation == "Join":
            self._add_join(name, [self._locate_value(part) for part in step.inputs])
        elif step.operation == "Pick":
            indices = self._constants[step.inputs[1]].astype(np.int32)
            a = a.slice_columns(0, int(indices.max()) + 1)
            out = self._allocate_result(name, len(indices))
            self._emit_instruction(tiles.PICK, out, a, self._store_in_workspace(indices.view(np.float32)))
        else:
            self._add_binary_step(step.operation, name, a, self._locate_value(step.inputs[-1]))

    def _add_binary_step(self, operation: str, name: str, a: _Operand, b: _Operand) -> None:
        """Emit a step with two inputs. A unary step passes its one input as both."""
        if operation == "Gather":  # `a` is the index, which comes first because it has the stage's rows
            self._emit_instruction(
                tiles.GATHER, self._allocate_result(name, b.width), b._replace(tile_stride=0), a
            )
        elif operation == "Quantise":
            out = self._allocate_result(name, get_quantized_width(a.width))._replace(width=a.width)
            self._emit_instruction(elementwise.QUANTISE, out, a, b.slice_columns(0, a.width))
        else:
            opcode, out = ELEMENTWISE_OPCODES[operation], self._allocate_result(name, a.width)
            self._emit_instruction(opcode, out, a, b.slice_columns(0, a.width))

    def _add_max_pool(self, name: str, a: _Operand, positions: int, hop: int) -> None:
        """Emit the maximum of the two halves of each `hop` columns."""
        out = self._allocate_result(name, positions * hop // 2).slice_columns(0, hop // 2)
        a = a.slice_columns(0, positions * hop)
        second_half = a.slice_columns(hop // 2, 0)
        self._emit_instruction(elementwise.MAX, out, a, second_half, positions=positions, hop=4 * hop)

    def _add_product(
        self, name: str, x: _Operand, addend: _Operand | None, parameter_names: tuple[str, ...], **fields: int
    ) -> None:
        """Emit a matrix product, or with the field `positions` a convolution.

        `parameter_names` are those of the weight, the bias and, only for an int8 product, the scale.
        """
        input_width, width = self._constants[parameter_names[0]].shape
        positions = fields.get("positions", 1)
        if (bias_shape := self._constants[parameter_names[1]].shape) != (width,):
            raise ValueError(f"the bias of {name!r} has shape {bias_shape}, expected {(width,)}")
        if addend and "positions" in fields:
            raise ValueError(f"the convolution {name!r} cannot have an addend")
        if parameter_names not in self._packed_weights:
            packed = pack_weights(*(self._constants[parameter] for parameter in parameter_names))
            location = self._store_in_workspace(packed)._replace(stride=packed.strides[0])
            self._packed_weights[parameter_names] = location
        opcode, item_bytes = (tiles.BYTE_PRODUCT, 1) if len(parameter_names) == 3 else (tiles.PRODUCT, 4)
        fields |= {"depth": -(-item_bytes * input_width // 4), "hop": item_bytes * fields.get("hop", 0)}
        x = x.slice_columns(0, -(-(item_bytes * input_width + fields["hop"] * (positions - 1)) // 4))
        padded_width = _round_up_to_vectors(width)
        addend = (addend or self._store_in_workspace(np.zeros(padded_width))).slice_columns(0, padded_width)
        out = self._allocate_result(name, width * positions).slice_columns(0, width)
        self._emit_instruction(opcode, out, x, self._packed_weights[parameter_names], addend, **fields)

    def _add_join(self, name: str, parts: list[_Operand]) -> None:
        out, start = self._allocate_result(name, sum(part.width for part in parts)), 0
        for part in parts:
            self._emit_instruction(elementwise.COPY, out.slice_columns(start, part.width), part, part)
            start += part.width

    def _emit_instruction(
        self,
        opcode: int,
        out: _Operand,
        a: _Operand,
        b: _Operand,
        addend: _Operand | None = None,
        **fields: int,
    ) -> None:
        fields |= {"opcode": opcode, "width": out.width}
        self.instructions.append(tuple(fields.get(field, 0) for field in tiles.INSTRUCTION_FIELDS))
        self.operands.append([operand[:4] for operand in (out, a, b, addend or b)])

    def _locate_value(self, name: str) -> _Operand:
        """Return the location of `name`. A constant is copied to the workspace on its first use."""
        if name not in self._locations:
            self._locations[name] = self._store_in_workspace(self._constants[name])
        return self._locations[name]

    def _store_in_workspace(self, array: np.ndarray) -> _Operand:
        """Append `array` to the workspace. Its location has stride 0, so every row reads the same values."""
        offset = 4 * sum(map(len, self.workspace_blocks))
        self.workspace_blocks.append(np.pad(array.astype(np.float32).ravel(), (0, -array.size % LANES)))
        return _Operand(_WORKSPACE_BUFFER, offset, 0, 0, array.size)

    def _allocate_result(self, name: str, width: int) -> _Operand:
        """Return where to write `name`: an output buffer of the stage, or else scratch space."""
        if name not in self._locations:
            self._locations[name] = self._allocate_scratch(_round_up_to_vectors(width))._replace(width=width)
        return self._locations[name].slice_columns(0, width)

    def _allocate_scratch(self, width: int) -> _Operand:
        """Return a tile of `width` columns that holds no live value, reusing one if possible."""
        live_offsets = [
            location.offset
            for name, location in self._locations.items()
            if location.buffer == _WORKSPACE_BUFFER
            and self._last_read_indices.get(name, -1) >= self._step_index
        ]
        for block in self._scratch_blocks:
            is_live = any(0 <= offset - block.offset < block.stride for offset in live_offsets)
            if block.width == width and not is_live:
                return block
        block = self._store_in_workspace(np.zeros((self.tile_rows, width)))._replace(
            stride=4 * width, width=width
        )
        self._scratch_blocks.append(block)
        return block
