"""Runs a fused stage: dense steps that each work row by row."""

import numpy as np

from edgeward.features.graphs.layout import NamedArrays
from edgeward.inference.backends.cpu import tiles
from edgeward.inference.backends.cpu.planner import TilePlan
from edgeward.inference.backends.cpu.simd import LANES
from edgeward.inference.bundle import Stage

ROW_STAGE = "Rows"  # the `operation` of such a stage


class RowStage:
    """A callable from a stage's inputs to its outputs. Each output has as many rows as the first input.

    It owns its scratch memory, so it is not thread-safe.
    """

    def __init__(self, stage: Stage, constants: NamedArrays) -> None:
        plan = TilePlan(stage, constants)
        self._tile_rows = plan.tile_rows
        self._output_widths = stage.widths[len(stage.inputs) :]
        self._instructions = np.array(plan.instructions, tiles.INSTRUCTION)
        self._operands = np.array(plan.operands, tiles.OPERAND)
        self._workspace = _allocate_rows(1, sum(map(len, plan.workspace_blocks)))
        self._workspace[0] = np.concatenate(plan.workspace_blocks)
        self._addresses = np.full(1 + len(stage.widths), tiles.get_address(self._workspace), np.int64)

    def __call__(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        row_count = len(inputs[0])
        outputs = [_allocate_rows(row_count, width) for width in self._output_widths]
        self._addresses[1:] = list(map(tiles.get_address, inputs + outputs))
        tiles.run_tiles(self._instructions, self._operands, self._addresses, row_count, self._tile_rows)
        return outputs


def _allocate_rows(row_count: int, width: int) -> np.ndarray:
    """Return an uninitialised float32 array that starts on a cache line, so that no vector straddles two."""
    buffer = np.empty(row_count * width + LANES, np.float32)
    return np.ndarray((row_count, width), np.float32, buffer, -tiles.get_address(buffer) % (4 * LANES))
