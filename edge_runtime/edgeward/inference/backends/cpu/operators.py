"""The fused graph operators. Values are float32, indices are int32, and a graph is CSR with a row per target.

Indices are cast to uint64 so that Numba omits its check for a negative index.
"""

from collections.abc import Callable

import numpy as np

from edgeward.inference.backends.cpu.feature_attention import compute_feature_attention
from edgeward.inference.backends.cpu.simd import LANES, exp2, load_vector, splat, store
from edgeward.jit.compiler import kernel_simd


@kernel_simd
def _aggregate_neighbours(
    x: np.ndarray, rowptr: np.ndarray, cols: np.ndarray, weights: np.ndarray, normalise: bool
) -> np.ndarray:
    """Return each row's weighted sum of its neighbours in `x`, or with `normalise` their weighted mean.

    `weights` is [edges, heads], and each head covers an equal part of the columns. Two vectors of sums are
    kept in registers at a time.
    """
    head_count, stride = weights.shape[1], 4 * x.shape[1]
    head_width = x.shape[1] // head_count
    out = np.empty((len(rowptr) - 1, x.shape[1]), np.float32)
    x_address, out_address, vector_bytes = np.int64(x.ctypes.data), np.int64(out.ctypes.data), 4 * LANES
    for row in range(len(out)):
        for head in range(head_count):
            for column in range(0, head_width, 2 * LANES):
                offset, remaining = 4 * (head * head_width + column), head_width - column
                low = high = weight_sum = splat(0)
                for edge in range(np.uint64(rowptr[row]), np.uint64(rowptr[row + 1])):
                    source = x_address + cols[edge] * stride + offset
                    weight = splat(weights[edge, np.uint64(head)])
                    low, weight_sum = low + weight * load_vector(source, remaining), weight_sum + weight
                    if remaining > LANES:
                        high = high + weight * load_vector(source + vector_bytes, remaining - LANES)
                if normalise:
                    reciprocal = splat(1) / (weight_sum + splat(1e-16))
                    low, high = low * reciprocal, high * reciprocal
                store(out_address + row * stride + offset, low, remaining)
                if remaining > LANES:
                    store(out_address + row * stride + offset + vector_bytes, high, remaining - LANES)
    return out


def compute_neighbour_sum(
    x: np.ndarray, rowptr: np.ndarray, cols: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Compute out[r] = the sum, over the edges e of row r, of weight[e] * x[cols[e]]."""
    return _aggregate_neighbours(x, rowptr, cols, weight.reshape(-1, 1), False)


@kernel_simd
def _compute_attention_weights(
    src_score: np.ndarray,
    dst_score: np.ndarray,
    rowptr: np.ndarray,
    cols: np.ndarray,
    bias: np.ndarray,
    slope: float,
) -> np.ndarray:
    """Return the numerators of each row's softmax, [edges, heads]. An empty `bias` means none."""
    head_count = dst_score.shape[1]
    scores = np.empty((len(cols), head_count), np.float32)
    for row in range(len(rowptr) - 1):
        start, stop = np.uint64(rowptr[row]), np.uint64(rowptr[row + 1])
        for head in range(head_count):
            max_score = np.float32(-1e30)
            for edge in range(start, stop):
                score = src_score[np.uint64(cols[edge]), head] + dst_score[row, head]
                score = max(score, np.float32(0)) + np.float32(slope) * min(score, np.float32(0))
                if len(bias):
                    score += bias[edge]
                scores[edge, head] = score
                max_score = max(max_score, score)
            for edge in range(start, stop):
                scores[edge, head] -= max_score
    for index in range(0, scores.size, LANES):
        address, remaining = np.int64(scores.ctypes.data) + 4 * index, scores.size - index
        store(address, exp2(load_vector(address, remaining) * splat(np.log2(np.e))), remaining)
    return scores


def compute_neighbour_attention(
    value: np.ndarray,
    src_score: np.ndarray,
    dst_score: np.ndarray,
    rowptr: np.ndarray,
    cols: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    slope: float,
) -> np.ndarray:
    """Compute graph attention. For each head, and over the edges e of row r, with c = cols[e]:

    out[r] = sum of softmax(LeakyReLU(src_score[c] + dst_score[r], slope) + bias[e]) * value[c]
    """
    weights = _compute_attention_weights(
        src_score, dst_score, rowptr, cols, np.empty(0, np.float32) if bias is None else bias, slope
    )
    return _aggregate_neighbours(value, rowptr, cols, weights, True)


OPERATORS: dict[str, Callable[..., np.ndarray]] = {  # by op type in an exported graph
    "NeighbourSum": compute_neighbour_sum,
    "NeighbourAttention": compute_neighbour_attention,
    "FeatureAttention": compute_feature_attention,
}
