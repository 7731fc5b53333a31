"""The PyTorch implementations of the operators that the inference backends run as fused kernels.

Graphs are in CSR form, with a row for each target node: `cols[rowptr[r]:rowptr[r + 1]]` are the source nodes
of target r. The numbers of sources and targets may differ.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", ".*torch.jit.script")  # PyTorch Geometric calls it on import
    from torch_geometric.index import ptr2index
    from torch_geometric.utils import scatter, softmax

ONNX_DOMAIN = "edgeward"

_is_tracing = False


@contextmanager
def trace_as_onnx_nodes() -> Iterator[None]:
    """Within the context, trace each operator as one custom ONNX node, which a backend implements."""
    global _is_tracing
    _is_tracing = True
    try:
        yield
    finally:
        _is_tracing = False


def compute_neighbour_sum(x: Tensor, rowptr: Tensor, cols: Tensor, weight: Tensor) -> Tensor:
    """Return out[r] = the sum of weight[e] * x[cols[e]] over the edges e of row r, or zero if it has none.

    Shapes: x [sources, width], rowptr [targets + 1], cols and weight [edges] -> [targets, width]
    """
    target_count = rowptr.shape[0] - 1
    if _is_tracing:
        return _emit_onnx_node("NeighbourSum", [x, rowptr, cols, weight], (target_count, x.shape[1]))
    messages = x.index_select(0, cols) * weight.unsqueeze(1)
    return scatter(messages, _get_edge_targets(rowptr, cols), dim_size=target_count)


def compute_neighbour_attention(
    value: Tensor,
    src_score: Tensor,
    dst_score: Tensor,
    rowptr: Tensor,
    cols: Tensor,
    bias: Tensor | None = None,
    *,
    slope: float,
) -> Tensor:
    """Return, for each head, out[r] = the sum of alpha[e] * value[cols[e]] over the edges e of row r.

    alpha is the row's softmax of LeakyReLU(src_score[cols[e]] + dst_score[r]) + bias[e], and `slope` is the
    negative slope of the LeakyReLU.

    Shapes: value [sources, heads * width], src_score [sources, heads], dst_score [targets, heads],
    bias [edges] -> [targets, heads * width]
    """
    target_count, head_count = dst_score.shape
    if _is_tracing:
        inputs = [value, src_score, dst_score, rowptr, cols, *([] if bias is None else [bias])]
        return _emit_onnx_node("NeighbourAttention", inputs, (target_count, value.shape[1]), slope=slope)
    rows = _get_edge_targets(rowptr, cols)
    scores = functional.leaky_relu(src_score.index_select(0, cols) + dst_score.index_select(0, rows), slope)
    attention = softmax(scores if bias is None else scores + bias.unsqueeze(1), rows, num_nodes=target_count)
    messages = value.unflatten(1, (head_count, -1)).index_select(0, cols) * attention.unsqueeze(2)
    return scatter(messages, rows, dim_size=target_count).flatten(1)


def compute_feature_attention(x: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return out_i = the sum over features j of softmax_j(q_i . k_j) * v_j, for each flow.

    q_i = query[0, i] * x_i + query[1, i], and k and v follow from `key` and `value` in the same way.

    Shapes: x [flows, features], query and key [2, features, depth], value [2, features] -> [flows, features]
    """
    if _is_tracing:
        return _emit_onnx_node("FeatureAttention", [x, query, key, value], tuple(x.shape))
    q, k = (torch.addcmul(affine[1], affine[0], x.unsqueeze(2)) for affine in (query, key))
    v = torch.addcmul(value[1], value[0], x)
    return (torch.softmax(q @ k.transpose(1, 2), dim=2) * v.unsqueeze(1)).sum(2)


def _get_edge_targets(rowptr: Tensor, cols: Tensor) -> Tensor:
    """Return the row index of each edge, of shape [edges]."""
    return ptr2index(rowptr.long(), output_size=cols.shape[0])


def _emit_onnx_node(op_type: str, inputs: list[Tensor], shape: tuple[int, ...], **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{ONNX_DOMAIN}::{op_type}", inputs, attributes, dtype=inputs[0].dtype, shape=shape, version=1
    )
