"""The edge-feature GraphSAGE's graph: a window's address:port endpoints, with its flows as edges."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from edgeward.config.loader import ConfigSection
from edgeward.config.settings import LimitSettings
from edgeward.features.extractor import FeatureBatch
from edgeward.features.graphs.layout import IndexInput, InputLayout, NamedArrays, OffsetInput, ValueInput
from edgeward.jit.compiler import kernel
from edgeward.jit.hashing import hash_pair
from edgeward.records.protocols import TCP, UDP

# A node's columns are a one-hot address role, followed by these three.
_ROLE_COUNT = 4
_LOG_PORT, _IS_WELL_KNOWN, _IS_EPHEMERAL = range(_ROLE_COUNT, _ROLE_COUNT + 3)
_NODE_WIDTHS = {"role": _ROLE_COUNT + 3, "address": _ROLE_COUNT + 7, "ones": 1}
_LOG_PORT_COUNT = np.float32(np.log(65536))


class EndpointGraph(ConfigSection, frozen=True, tag="endpoints"):
    """Each endpoint aggregates the first `neighbours` of its flows in the window.

    `nodes` selects its features: `role` is its role and port, `address` adds its address as in the paper, and
    `ones` is a constant as in E-GraphSAGE.
    """

    neighbours: Annotated[int, Meta(ge=1, le=256)] = 16
    nodes: Literal["role", "address", "ones"] = "role"

    @property
    def node_width(self) -> int:
        return _NODE_WIDTHS[self.nodes]

    def get_layout(self, feature_count: int) -> InputLayout:
        return {
            "x": ValueInput("flows", (feature_count,)),
            "src": IndexInput("flows", ("endpoints",)),
            "dst": IndexInput("flows", ("endpoints",)),
            "nodes": ValueInput("endpoints", (self.node_width,)),
            "rowptr": OffsetInput("endpoints", "edges"),
            "cols": IndexInput("edges", ("endpoints",)),  # the flow's other endpoint
            "flow": IndexInput("edges", ("flows",)),
            "weight": ValueInput("edges"),  # 1 / the row's degree
        }

    def create_builder(self, limits: LimitSettings) -> "EndpointGraphBuilder":
        return EndpointGraphBuilder(self)


class EndpointGraphBuilder:
    """Builds an `EndpointGraph` for each window."""

    STATE_FIELDS: ClassVar[dict[str, str]] = {}  # stateless

    def __init__(self, graph: EndpointGraph) -> None:
        self.graph = graph

    def build_inputs(self, batch: FeatureBatch, x: np.ndarray) -> NamedArrays:
        rows = batch.flows.rows
        flow_nodes, nodes = _assign_nodes(rows, batch.keys, batch.roles, batch.bounds)
        if self.graph.nodes == "ones":
            nodes = np.ones((len(nodes), 1), np.float32)
        elif self.graph.nodes == "address":
            octets = np.empty((len(nodes), 4), np.float32)
            octets[flow_nodes[0]], octets[flow_nodes[1]] = rows["src_ip"][:, 12:], rows["dst_ip"][:, 12:]
            nodes = np.hstack([nodes, octets / 255])
        rowptr, cols, edge_flows, weight = _sample_edges(flow_nodes, len(nodes), self.graph.neighbours)
        edges = {"rowptr": rowptr, "cols": cols, "flow": edge_flows, "weight": weight}
        return {"x": x, "src": flow_nodes[0], "dst": flow_nodes[1], "nodes": nodes, **edges}


@kernel
def _assign_nodes(
    rows: np.ndarray, keys: np.ndarray, roles: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each flow's two nodes, [2, flows], and each node's role and port. Windows share no node."""
    flow_nodes = np.empty((2, len(rows)), np.int32)
    nodes = np.zeros((2 * len(rows), _IS_EPHEMERAL + 1), np.float32)
    node_keys = np.empty(2 * len(rows), np.uint64)
    buckets = np.full(4 * len(rows), -1, np.int32)  # open addressing, at most half full
    node_count = 0
    for window in range(len(bounds) - 1):
        for i in range(bounds[window], bounds[window + 1]):
            flow = rows[i]
            has_ports = flow.proto == TCP or flow.proto == UDP
            for side in range(2):
                port = (flow.dst_port if side else flow.src_port) if has_ports else 0
                key = hash_pair(keys[side, i], np.uint64(window * 65536 + port))
                index = np.int64(key >> np.uint64(8)) % len(buckets)
                while buckets[index] >= 0 and node_keys[buckets[index]] != key:
                    index = (index + 1) % len(buckets)
                if buckets[index] < 0:
                    buckets[index], node_keys[node_count] = node_count, key
                    nodes[node_count, roles[side, i]] = 1
                    nodes[node_count, _LOG_PORT] = np.log1p(np.float32(port)) / _LOG_PORT_COUNT
                    nodes[node_count, _IS_WELL_KNOWN] = 0 < port < 1024
                    nodes[node_count, _IS_EPHEMERAL] = port >= 32768
                    node_count += 1
                flow_nodes[side, i] = buckets[index]
    return flow_nodes, nodes[:node_count]


@kernel
def _sample_edges(
    flow_nodes: np.ndarray, node_count: int, max_degree: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return rowptr, cols, and each edge's flow and weight, for the first `max_degree` flows of each node."""
    rowptr = np.zeros(node_count + 1, np.int32)
    for endpoint in flow_nodes.ravel():
        rowptr[endpoint + 1] = min(rowptr[endpoint + 1] + 1, max_degree)
    for node in range(node_count):
        rowptr[node + 1] += rowptr[node]
    cols, edge_flows = np.empty(rowptr[-1], np.int32), np.empty(rowptr[-1], np.int32)
    weight = np.empty(rowptr[-1], np.float32)
    next_edges = rowptr.copy()
    for i in range(flow_nodes.shape[1]):
        for side in range(2):
            node = flow_nodes[side, i]
            edge = next_edges[node]
            if edge < rowptr[node + 1]:
                cols[edge], edge_flows[edge] = flow_nodes[1 - side, i], i
                weight[edge] = 1 / (rowptr[node + 1] - rowptr[node])
                next_edges[node] += 1
    return rowptr, cols, edge_flows, weight
