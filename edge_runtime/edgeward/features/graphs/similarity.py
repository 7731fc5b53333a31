"""DIMK-GCN's graph, whose nodes are flows and whose edges connect flows with similar features."""

from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from edgeward.config.loader import ConfigSection
from edgeward.config.settings import LimitSettings
from edgeward.features.extractor import FeatureBatch
from edgeward.features.graphs.device_history import SUMMARY_WIDTH, DeviceHistory
from edgeward.features.graphs.layout import IndexInput, InputLayout, NamedArrays, OffsetInput, ValueInput
from edgeward.jit.compiler import kernel_simd


class SimilarityGraph(ConfigSection, frozen=True, tag="similarity"):
    """Each flow has edges to its `neighbours` most similar candidates with a cosine over `threshold`.

    Its candidates are the `reach` flows on each side of it, in its own window or the previous one.
    """

    neighbours: Annotated[int, Meta(ge=0, le=64)] = 8
    reach: Annotated[int, Meta(ge=1, le=256)] = 16
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.9
    steps: Annotated[int, Meta(ge=2, le=32)] = 4

    def get_layout(self, feature_count: int) -> InputLayout:
        return {
            "x": ValueInput("flows", (feature_count,)),
            "x_past": ValueInput("past", (feature_count,)),  # the previous window's flows: only edge sources
            "rowptr": OffsetInput("flows", "edges"),
            "cols": IndexInput("edges", ("flows", "past")),
            "weight": ValueInput("edges"),  # D^-1/2 (A + I) D^-1/2
            "history": ValueInput("devices", (self.steps - 1, SUMMARY_WIDTH)),  # a source's earlier windows
            "device": IndexInput("flows", ("devices",)),
            "pool_rowptr": OffsetInput("devices", "members"),
            "pool_cols": IndexInput("members", ("flows",)),
            "pool_weight": ValueInput("members"),
        }

    def create_builder(self, limits: LimitSettings) -> "SimilarityGraphBuilder":
        return SimilarityGraphBuilder(self, limits)


class SimilarityGraphBuilder:
    """Builds a `SimilarityGraph` for each window, keeping the end of the last window between batches."""

    STATE_FIELDS: ClassVar = {"steps": "history", "tail": "tail"}

    def __init__(self, graph: SimilarityGraph, limits: LimitSettings) -> None:
        self.graph = graph
        self.history = DeviceHistory(graph.steps, limits.devices)
        self.tail: np.ndarray | None = None  # the features of the last window's last `reach` flows

    def build_inputs(self, batch: FeatureBatch, x: np.ndarray) -> NamedArrays:
        graph = self.graph
        x_with_tail = x if self.tail is None else np.concatenate([self.tail, x])
        bounds = batch.bounds + len(x_with_tail) - len(x)
        rowptr, cols, weight, past_rows = _build_edges(
            x_with_tail, bounds, graph.reach, graph.neighbours, graph.threshold
        )
        self.tail = x[max(batch.bounds[-2], len(x) - graph.reach) :].copy()

        nodes = self.history.add_batch(batch)
        sources, flow_devices, pool_rowptr, pool_cols, pool_weight = _build_source_pooling(
            nodes.flow_nodes[0], len(nodes.keys)
        )
        return {
            "x": x,
            "x_past": x_with_tail[past_rows],
            "rowptr": rowptr,
            "cols": cols,
            "weight": weight,
            "history": nodes.history[sources, :-1],
            "device": flow_devices,
            "pool_rowptr": pool_rowptr,
            "pool_cols": pool_cols,
            "pool_weight": pool_weight,
        }


@kernel_simd
def _build_edges(
    x: np.ndarray, bounds: np.ndarray, reach: int, neighbour_count: int, threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return rowptr, cols, the normalised edge weights, and the rows of `x` that form the `past` axis.

    The rows of `x` before bounds[0] belong to the previous batch.
    """
    first_row, flow_count = bounds[0], bounds[-1] - bounds[0]
    similarity = _compute_banded_similarity(x, reach)
    rowptr = np.zeros(flow_count + 1, np.int32)
    cols = np.empty(flow_count * (neighbour_count + 1), np.int32)
    weight = np.empty(len(cols), np.float32)
    norm = np.ones(flow_count + len(x), np.float32)  # degree^-1/2; a past flow has only its self-loop
    past_rows = np.empty(len(x), np.int64)
    past_cols = np.full(len(x), -1, np.int32)
    candidates = np.empty(2 * reach, np.float32)
    edge_count = past_count = 0
    for window in range(len(bounds) - 1):
        start, stop = bounds[window], bounds[window + 1]
        previous_start = bounds[window - 1] if window else 0
        for i in range(start, stop):
            for d in range(reach):  # nearest first, so that a tie goes to the nearer flow
                candidates[2 * d] = similarity[d, i] if i - d - 1 >= previous_start else -1
                candidates[2 * d + 1] = similarity[d, i + d + 1] if i + d + 1 < stop else -1
            cols[edge_count], weight[edge_count] = i - first_row, 1
            edge_count += 1
            degree = np.float32(1)
            for c in range(2 * reach):
                if candidates[c] <= threshold or _compute_rank(candidates, c) >= neighbour_count:
                    continue
                j = i + c // 2 + 1 if c % 2 else i - c // 2 - 1
                if j < start and past_cols[j] < 0:
                    past_rows[past_count], past_cols[j] = j, flow_count + past_count
                    past_count += 1
                cols[edge_count] = j - first_row if j >= start else past_cols[j]
                weight[edge_count] = candidates[c]
                edge_count += 1
                degree += candidates[c]
            rowptr[i - first_row + 1] = edge_count
            norm[i - first_row] = 1 / np.sqrt(degree)
    for i in range(flow_count):
        for edge in range(rowptr[i], rowptr[i + 1]):
            weight[edge] *= norm[i] * norm[cols[edge]]
    return rowptr, cols[:edge_count], weight[:edge_count], past_rows[:past_count]


@kernel_simd
def _compute_banded_similarity(x: np.ndarray, reach: int) -> np.ndarray:
    """Return out [reach, rows], where out[d, i] is the cosine between rows i and i - d - 1 of `x`."""
    unit_rows = np.empty_like(x)
    for i in range(len(x)):
        squared_norm = np.float32(1e-12)
        for column in range(x.shape[1]):
            squared_norm += x[i, column] * x[i, column]
        inverse_norm = np.float32(1) / np.sqrt(squared_norm)
        for column in range(x.shape[1]):
            unit_rows[i, column] = x[i, column] * inverse_norm
    out = np.zeros((reach, len(x)), np.float32)
    for i in range(len(x)):
        for d in range(min(reach, i)):
            j, dot = np.uint64(i - d - 1), np.float32(0)
            for column in range(x.shape[1]):
                dot += unit_rows[i, column] * unit_rows[j, column]
            out[d, i] = dot
    return out


@kernel_simd
def _compute_rank(values: np.ndarray, index: int) -> np.int32:
    """Return the position of values[index] in a stable descending sort.

    Counting has no branches, so it is faster here than sorting.
    """
    rank, value = np.int32(0), values[index]
    for other in range(len(values)):
        rank = np.int32(rank + ((values[other] > value) | ((values[other] == value) & (other < index))))
    return rank


@kernel_simd
def _build_source_pooling(
    src_nodes: np.ndarray, node_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Number the nodes that are the source of a flow, as the `devices` axis.

    Return those nodes, each flow's device, and the rowptr, cols and weights that average a device's flows.
    """
    flow_counts = np.zeros(node_count, np.int32)
    for i in range(len(src_nodes)):
        flow_counts[src_nodes[i]] += 1
    sources, node_devices = np.empty(node_count, np.int64), np.empty(node_count, np.int32)
    rowptr = np.zeros(node_count + 1, np.int32)
    device_count = 0
    for node in range(node_count):
        if flow_counts[node]:
            sources[device_count], node_devices[node] = node, device_count
            rowptr[device_count + 1] = rowptr[device_count] + flow_counts[node]
            device_count += 1
    flow_devices, cols = np.empty(len(src_nodes), np.int32), np.empty(len(src_nodes), np.int32)
    weight = np.empty(len(src_nodes), np.float32)
    next_members = rowptr.copy()
    for i in range(len(src_nodes)):
        device = flow_devices[i] = node_devices[src_nodes[i]]
        cols[next_members[device]], weight[next_members[device]] = i, 1 / flow_counts[src_nodes[i]]
        next_members[device] += 1
    return sources[:device_count], flow_devices, rowptr[: device_count + 1], cols, weight
