"""Tests the edges and node features that each graph builder produces."""

import math

import numpy as np
import pytest

from edgeward.config.settings import LimitSettings, Settings
from edgeward.features.graphs import device_history
from edgeward.features.graphs.devices import DeviceGraph
from edgeward.features.graphs.endpoints import EndpointGraph
from edgeward.features.graphs.packet_heads import extract_packet_heads
from edgeward.features.graphs.similarity import SimilarityGraph
from edgeward.features.pipeline import FeaturePipeline
from edgeward.features.windows import WindowSettings
from support import loads
from support.flows import make_feature_batch, make_flows


def get_neighbours(inputs):
    return [cols.tolist() for cols in np.split(inputs["cols"], inputs["rowptr"][1:-1])]


def test_similarity_edges_span_current_and_previous_window():
    batch = make_feature_batch(make_flows({"ts": 0}, {"ts": 0}, {"ts": 0}, {"ts": 1}, {"ts": 2}))
    x = np.array([[1, 0], [0, 1], [1, 0.1], [0, 2], [1, 0]], np.float32)
    inputs = SimilarityGraph().create_builder(LimitSettings()).build_inputs(batch, x)
    assert get_neighbours(inputs) == [[0, 2], [1], [2, 0], [3, 5], [4]]  # 5 is the first row of `x_past`
    assert inputs["x_past"].tolist() == [[0, 1]]


def test_similarity_graph_keeps_most_similar_candidates():
    x = np.random.default_rng(0).random((40, 6), np.float32)
    graph = SimilarityGraph(neighbours=3, reach=5, threshold=0.7)
    adjacency = get_neighbours(
        graph.create_builder(LimitSettings()).build_inputs(make_feature_batch(make_flows(*[{}] * 40)), x)
    )
    unit_rows = x / np.linalg.norm(x, axis=1, keepdims=True)
    for i, cosine in enumerate(unit_rows @ unit_rows.T):
        candidates = [j for j in np.argsort(-cosine) if 0 < abs(i - j) <= 5 and cosine[j] > 0.7]
        assert sorted(adjacency[i]) == sorted([i, *candidates[:3]])


def test_edge_count_is_linear_for_identical_flows():
    inputs = (
        SimilarityGraph()
        .create_builder(LimitSettings())
        .build_inputs(make_feature_batch(make_flows(*[{}] * 2000)), np.ones((2000, 4), np.float32))
    )
    assert len(inputs["cols"]) == 2000 * 9


def test_device_history_holds_last_active_windows():
    batch = make_feature_batch(make_flows({"ts": 0}, {"ts": 0}, {"ts": 5, "src_ip": "10.0.0.1"}, {"ts": 9}))
    nodes = device_history.DeviceHistory(3, 64).add_batch(batch)
    history = np.expm1(nodes.history[nodes.flow_nodes[0, -1]] * 8)
    assert history[:, device_history.FLOWS] == pytest.approx([0, 2, 1])
    assert history[-1, device_history.GAP] == pytest.approx(9)


def test_device_graph_links_decay_and_expire():
    changes = (
        {"ts": 0, "dst_ip": "10.0.0.1"},
        {"ts": 300, "dst_ip": "10.0.0.2"},
        {"ts": 9000, "dst_ip": "10.0.0.3"},
    )
    inputs = (
        DeviceGraph()
        .create_builder(LimitSettings())
        .build_inputs(make_feature_batch(make_flows(*changes)), np.zeros((3, 1), np.float32))
    )
    # Node 6 is 10.0.0.1, which is idle in the second window.
    assert get_neighbours(inputs) == [[0, 1], [1, 0], [2, 6, 3], [3, 2], [4, 5], [5, 4]]
    assert inputs["idle"].tolist() == inputs["history"][[1], -1].tolist()
    decayed_weight = 0.5 * math.log1p(1 / math.e) + 0.1 * math.log1p(180 / math.e) + 0.5
    assert inputs["bias"][4:6] == pytest.approx([0, math.log(decayed_weight)], abs=1e-5)


def test_endpoint_nodes_are_per_window_with_bounded_degree():
    flows = make_flows({"src_port": 1}, {"src_port": 2}, {"src_port": 3}, {"src_port": 1, "ts": 1700000005})
    inputs = (
        EndpointGraph(neighbours=2)
        .create_builder(LimitSettings())
        .build_inputs(make_feature_batch(flows), np.zeros((4, 1), np.float32))
    )
    assert (inputs["src"].tolist(), inputs["dst"].tolist()) == ([0, 2, 3, 4], [1, 1, 1, 5])
    assert get_neighbours(inputs) == [[1], [0, 2], [1], [1], [5], [4]]
    assert inputs["flow"].tolist() == [0, 0, 1, 1, 2, 3, 3]
    assert inputs["weight"].tolist() == [1, 0.5, 0.5, 1, 1, 1, 1]


@pytest.mark.parametrize(("nodes", "expected_equal"), [("role", True), ("ones", True), ("address", False)])
def test_endpoint_features_include_address_only_when_configured(nodes, expected_equal):
    batch = make_feature_batch(make_flows({}, {"src_ip": "192.168.1.99"}))
    inputs = (
        EndpointGraph(nodes=nodes)
        .create_builder(LimitSettings())
        .build_inputs(batch, np.zeros((2, 1), np.float32))
    )
    assert np.array_equal(*inputs["nodes"][inputs["src"]]) == expected_equal


def test_packet_head_is_padded_or_truncated():
    flows = make_flows({}, {}).with_column("head", np.array([b"\x01\x00\xff", b"\x07" * 999], object))
    short, long = extract_packet_heads(flows).reshape(2, -1).tolist()
    assert (short, long) == ([1, 0, 255] + [0] * 477, [7] * 480)


def test_device_history_is_independent_of_batching_under_eviction():
    addresses = np.random.default_rng(0).integers(0, 100, (2, 20_000)) + 0x0A000000
    flows = loads.make_syn_flows(0, 400, 20_000, src_ip=addresses[0], dst_ip=addresses[1])

    def compute_histories(max_batch_flows):
        pipeline, devices = (
            FeaturePipeline(Settings(), WindowSettings(), max_batch_flows),
            device_history.DeviceHistory(2, 64),
        )
        nodes = map(devices.add_batch, pipeline.replay_recording([flows]))
        return np.concatenate([batch_nodes.history[batch_nodes.flow_nodes] for batch_nodes in nodes], axis=1)

    assert np.allclose(compute_histories(1), compute_histories(4096))
