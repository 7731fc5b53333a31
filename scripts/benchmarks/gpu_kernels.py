"""Times the CUDA kernels beside PyTorch Geometric's scatter and torch.sparse. scripts/test-hardware runs it.

Device time is the sum of the durations of a call's kernels, from the profiler, so it leaves out launch
overhead and the gaps between kernels. Each peer receives its indices and its sparse matrix ready-made.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile
from torch_geometric.index import ptr2index
from torch_geometric.utils import scatter, softmax

from edgeward.inference.backends.tensorrt import kernels
from support import cuda_driver
from support.operator_cases import SLOPE, create_operator_case

ROW_DEGREES = {
    "512 rows of 9": [9] * 512,
    "4,096 rows of 9": [9] * 4096,
    "65,536 rows of 9": [9] * 65_536,
    "a hub of 4,096": [4096] + [9] * 4095,
    "a hub of 100,000": [100_000] + [9] * 4095,
}
WIDTH, HEAD_COUNT = 64, 2
CALL_COUNT, ROUND_COUNT = 50, 3

Operation = Callable[[], Tensor]


def prepare_kernel_operation(operator: str, *inputs: Tensor) -> Operation:
    """Return a function that launches our kernels for `operator` on `inputs`."""
    values, shapes = inputs[0], [tuple(tensor.shape) for tensor in inputs]
    output = torch.empty_like(values)
    workspace = values.new_empty(kernels.compute_workspace_bytes(operator, shapes), dtype=torch.uint8)
    tensors = [kernels.DeviceTensor(tensor.data_ptr(), tuple(tensor.shape)) for tensor in inputs]

    def launch_operator() -> Tensor:
        addresses, half = (output.data_ptr(), workspace.data_ptr()), values.dtype == torch.float16
        cuda_driver.launch_kernels(
            kernels.plan_launches(operator, tensors, *addresses, half=half, slope=SLOPE)
        )
        return output

    return launch_operator


def prepare_comparisons(
    degrees: list[int], dtype: torch.dtype
) -> Iterator[tuple[str, np.ndarray, list[Operation]]]:
    """Yield each operator, its expected result, and its implementations: ours, scatter, torch.sparse."""
    row_count = len(degrees)
    case = create_operator_case(degrees, row_count, WIDTH, HEAD_COUNT)
    x, src_score, dst_score, rowptr, cols, weight = (torch.from_numpy(array).cuda() for array in case)
    x, typed_weight, rows, long_cols = x.to(dtype), weight.to(dtype), ptr2index(rowptr.long()), cols.long()
    x_by_head = x.unflatten(1, (HEAD_COUNT, -1)).transpose(0, 1).contiguous()

    def create_matrix(values: Tensor) -> Tensor:
        return torch.sparse_csr_tensor(rowptr, cols, values, (row_count, row_count), check_invariants=False)

    def compute_attention() -> Tensor:
        scores = functional.leaky_relu(src_score[long_cols] + dst_score[rows], SLOPE)
        return softmax(scores, rows, num_nodes=row_count).to(dtype)

    def sum_with_scatter() -> Tensor:
        return scatter(x[long_cols] * typed_weight.unsqueeze(1), rows, dim_size=row_count)

    def attend_with_scatter() -> Tensor:
        messages = x[long_cols].unflatten(1, (HEAD_COUNT, -1)) * compute_attention().unsqueeze(2)
        return scatter(messages, rows, dim_size=row_count).flatten(1)

    def attend_with_sparse() -> Tensor:
        heads = zip(compute_attention().T.contiguous(), x_by_head, strict=True)
        return torch.cat([create_matrix(attention) @ head_values for attention, head_values in heads], 1)

    adjacency = create_matrix(typed_weight)
    sum_with_kernels = prepare_kernel_operation(kernels.SUM, x, rowptr, cols, weight)
    yield "sum", case.compute_expected_sum(), [sum_with_kernels, sum_with_scatter, lambda: adjacency @ x]
    attend_with_kernels = prepare_kernel_operation(kernels.ATTENTION, x, src_score, dst_score, rowptr, cols)
    yield (
        "attention",
        case.compute_expected_attention(False),
        [attend_with_kernels, attend_with_scatter, attend_with_sparse],
    )


def measure_device_microseconds(operation: Operation, expected: np.ndarray) -> float:
    """Check the result of `operation`, and return the median device time of one call."""
    actual = operation().float().cpu().numpy()
    np.testing.assert_allclose(actual[1:], expected[1:], atol=0.05)  # a peer sums row 0, the hub, in fp16
    round_microseconds = []
    for _ in range(ROUND_COUNT):
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(CALL_COUNT):
                operation()
            torch.cuda.synchronize()
        round_microseconds.append(sum(event.self_device_time_total for event in profiler.key_averages()))
    return float(np.median(round_microseconds)) / CALL_COUNT


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, width {WIDTH}. The target is 2 times the faster peer.\n")
    print(f"| graph | type | operator | ours us | scatter us | torch.sparse us | ratio |\n|{'---|' * 7}")
    for graph_name, degrees in ROW_DEGREES.items():
        for dtype in torch.float32, torch.float16:
            for operator, expected, operations in prepare_comparisons(degrees, dtype):
                times = [measure_device_microseconds(operation, expected) for operation in operations]
                figures = " | ".join(f"{figure:.1f}" for figure in (*times, min(times[1:]) / times[0]))
                print(f"| {graph_name} | {dtype} | {operator} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
