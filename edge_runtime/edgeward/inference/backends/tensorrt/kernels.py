"""Plans the launches of the CUDA kernels in aggregation.cu. It needs no GPU library."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

SOURCE_PATH = Path(__file__).with_name("aggregation.cu")
SEGMENT_EDGES = 256  # the maximum that one thread reads
BLOCK_THREADS = 128
SIGNATURE = "PPPPPPPPiiiiif"  # every kernel's parameters, as a `struct` format
SUM, ATTENTION = "NeighbourSum", "NeighbourAttention"


class DeviceTensor(NamedTuple):
    address: int
    shape: tuple[int, ...]


class KernelLaunch(NamedTuple):
    kernel_name: str
    block_count: int
    arguments: tuple[float, ...]


_ABSENT_TENSOR = DeviceTensor(0, (0, 1))


def compute_workspace_bytes(operator: str, input_shapes: Sequence[tuple[int, ...]]) -> int:
    """Return the size of the buffer for the partial sums of `operator`."""
    head_count, (edge_count,) = (
        (1, input_shapes[2]) if operator == SUM else (input_shapes[2][1], input_shapes[4])
    )
    return 4 * _divide_rounding_up(edge_count, SEGMENT_EDGES) * (input_shapes[0][1] + 2 * head_count)


def plan_launches(
    operator: str,
    inputs: Sequence[DeviceTensor],
    output_address: int,
    workspace_address: int,
    *,
    half: bool,
    slope: float,
) -> Iterator[KernelLaunch]:
    """Yield the launches that compute `operator`, to run in order on one stream.

    `inputs` are in the order of the operator's PyTorch function. `half` says that the values and the output
    are float16. `slope` is that of the attention's LeakyReLU.
    """
    if operator == SUM:
        inputs = [inputs[0], _ABSENT_TENSOR, _ABSENT_TENSOR, *inputs[1:]]
    values, _, dst_score, rowptr, cols, _ = tensors = [*inputs, _ABSENT_TENSOR][:6]
    (source_count, width), row_count, head_count = values.shape, rowptr.shape[0] - 1, dst_score.shape[1]
    edge_count = cols.shape[0] if source_count else 0
    is_aligned = values.address % 16 == output_address % 16 == 0
    vector_width = 4 if width // head_count % 4 == 0 and is_aligned else 1
    addresses = (*(tensor.address for tensor in tensors), workspace_address, output_address)
    arguments = (*addresses, source_count, row_count, edge_count, width, head_count, slope)
    has_long_rows = edge_count > SEGMENT_EDGES and row_count
    segment_count = _divide_rounding_up(edge_count, SEGMENT_EDGES) if has_long_rows else 0
    prefix, suffix = "sum" if operator == SUM else "attention", f"{'half' if half else 'float'}{vector_width}"
    for pass_name, item_count in ("segments", segment_count), ("rows", row_count):
        if item_count:
            block_count = _divide_rounding_up(item_count * (width // vector_width), BLOCK_THREADS)
            yield KernelLaunch(f"{prefix}_{pass_name}_{suffix}", block_count, arguments)


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
