"""DIMK-GCN's self-attention across a flow's features, fused, with one flow in each vector lane."""

import numpy as np

from edgeward.inference.backends.cpu.simd import LANES, exp2, load_vector, maximum, splat, store
from edgeward.jit.compiler import kernel_simd


@kernel_simd
def _compute_score_coefficients(query: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Return c [features, 4, features], such that q_i . k_j = c0 x_i x_j + c1 x_i + c2 x_j + c3.

    The coefficients are multiplied by log2(e), so that the softmax can use `exp2`.
    """
    _, feature_count, depth = query.shape
    keys = np.ascontiguousarray(key.transpose(0, 2, 1))
    coefficients = np.zeros((feature_count, 4, feature_count), np.float32)
    for i in range(feature_count):
        for term in range(4):
            for d in range(depth):
                factor = query[term // 2, i, d] * np.float32(np.log2(np.e))
                for j in range(feature_count):
                    coefficients[i, term, j] += factor * keys[term % 2, d, j]
    return coefficients


@kernel_simd
def compute_feature_attention(
    x: np.ndarray, query: np.ndarray, key: np.ndarray, value: np.ndarray
) -> np.ndarray:
    """Compute out_i = sum_j softmax(q_i . k_j) * v_j for each row of `x` [flows, features].

    q_i = query[0, i] * x_i + query[1, i], and likewise for k and v. `query` and `key` have the shape
    [2, features, depth], and `value` has [2, features].
    """
    flow_count, feature_count = x.shape
    coefficients, out = _compute_score_coefficients(query, key), np.empty_like(x)
    scratch = np.zeros((feature_count, 4, LANES), np.float32)  # for each feature: x, v, a score, the result
    base, vector_bytes = np.int64(scratch.ctypes.data), 4 * LANES
    for start in range(0, flow_count, LANES):
        lane_count = min(LANES, flow_count - start)
        for lane in range(lane_count):
            for j in range(feature_count):
                scratch[j, 0, lane] = x[np.uint64(start + lane), j]
                scratch[j, 1, lane] = value[0, j] * scratch[j, 0, lane] + value[1, j]
        for i in range(feature_count):
            x_i, max_score = load_vector(base + 4 * i * vector_bytes, LANES), splat(-1e30)
            for j in range(feature_count):
                slope = splat(coefficients[i, 0, j]) * x_i + splat(coefficients[i, 2, j])
                intercept = splat(coefficients[i, 1, j]) * x_i + splat(coefficients[i, 3, j])
                score = slope * load_vector(base + 4 * j * vector_bytes, LANES) + intercept
                store(base + (4 * j + 2) * vector_bytes, score, LANES)
                max_score = maximum(max_score, score)
            weight_sum = weighted_sum = splat(0)
            for j in range(feature_count):
                weight = exp2(load_vector(base + (4 * j + 2) * vector_bytes, LANES) - max_score)
                weight_sum = weight_sum + weight
                weighted_sum = weighted_sum + weight * load_vector(base + (4 * j + 1) * vector_bytes, LANES)
            store(base + (4 * i + 3) * vector_bytes, weighted_sum / weight_sum, LANES)
        for lane in range(lane_count):
            for i in range(feature_count):
                out[np.uint64(start + lane), i] = scratch[i, 3, lane]
    return out
