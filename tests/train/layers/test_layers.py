"""Compares each layer with a reference implementation, on graphs from the gateway's builders."""

import numpy as np
import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.utils import scatter

from edgeward.config.settings import LimitSettings
from edgeward.features.graphs.endpoints import EndpointGraph
from edgeward.features.graphs.similarity import SimilarityGraph
from edgeward_train.layers.cos_margin import CosMargin
from edgeward_train.layers.edge_sage import EdgeSageLayer
from edgeward_train.layers.feature_weighting import FeatureWeighting
from edgeward_train.layers.graph_attention import GraphAttention
from edgeward_train.layers.multi_channel_gcn import MultiChannelGCN
from edgeward_train.layers.operators import compute_neighbour_sum
from support.flows import make_feature_batch, make_flows

FLOW_COUNT, WIDTH = 12, 8


@pytest.fixture
def graph():
    """A similarity graph's inputs, plus its `nodes` and `edges` in the form that PyTorch Geometric takes."""
    torch.manual_seed(0)
    x = np.random.default_rng(0).random((FLOW_COUNT, WIDTH), np.float32)
    batch = make_feature_batch(make_flows(*({"ts": index // 4} for index in range(FLOW_COUNT))))
    inputs = (
        SimilarityGraph(neighbours=3, threshold=0.75).create_builder(LimitSettings()).build_inputs(batch, x)
    )
    graph = {name: torch.from_numpy(array) for name, array in inputs.items()}
    edges = torch.stack([graph["cols"].long(), torch.repeat_interleave(graph["rowptr"].long().diff())])
    assert len(graph["x_past"])
    return graph | {
        "nodes": torch.cat([graph["x"], graph["x_past"]]),
        "edges": edges[:, edges[0] != edges[1]],
    }


def test_graph_attention_matches_gatconv(graph):
    layer, reference = (
        GraphAttention(WIDTH, heads=2, negative_slope=0.01),
        GATConv(WIDTH, WIDTH // 2, 2, negative_slope=0.01),
    )
    torch.nn.init.normal_(layer.bias)
    reference.load_state_dict(
        {
            "lin.weight": layer.weight,
            "att_src": layer.src_attention[None],
            "att_dst": layer.dst_attention[None],
            "bias": layer.bias,
        }
    )
    actual = layer(graph["x"], graph["x_past"], graph["rowptr"], graph["cols"])
    torch.testing.assert_close(actual, reference(graph["nodes"], graph["edges"])[:FLOW_COUNT])


def test_multi_channel_gcn_matches_maximum_of_weighted_gcnconvs(graph):
    layer = MultiChannelGCN(WIDTH, channel_count=3)
    similarity = torch.cosine_similarity(*graph["nodes"][graph["edges"]])
    channels = []
    for channel in layer.channels:
        torch.nn.init.normal_(channel.bias)
        reference = GCNConv(WIDTH, WIDTH)
        reference.load_state_dict({"lin.weight": channel.weight, "bias": channel.bias})
        channels.append(reference(graph["nodes"], graph["edges"], similarity)[:FLOW_COUNT].relu())
    actual = layer(graph["x"], graph["x_past"], graph["rowptr"], graph["cols"], graph["weight"])
    torch.testing.assert_close(actual, torch.stack(channels).amax(0))


def test_feature_weighting_matches_scaled_dot_product_attention(graph):
    layer, x = FeatureWeighting(WIDTH, depth=4), graph["x"]
    q, k, v = (
        affine[0] * x[..., None] + affine[1] for affine in (layer.query, layer.key, layer.value[..., None])
    )
    torch.testing.assert_close(
        layer(x), x + torch.nn.functional.scaled_dot_product_attention(q, k, v)[..., 0]
    )


def test_edge_sage_layer_matches_sageconv_plus_edge_mean():
    torch.manual_seed(0)
    flows = make_flows(*({"src_port": index % 5, "dst_port": index % 3} for index in range(FLOW_COUNT)))
    x = np.random.default_rng(0).random((FLOW_COUNT, WIDTH), np.float32)
    inputs = EndpointGraph().create_builder(LimitSettings()).build_inputs(make_feature_batch(flows), x)
    x, src, dst, nodes, rowptr, cols, flow, weight = map(torch.from_numpy, inputs.values())
    layer, reference = EdgeSageLayer(nodes.shape[1], WIDTH, 4), SAGEConv(nodes.shape[1], 4)
    reference.load_state_dict(
        {
            "lin_l.weight": layer.neighbour_projection.weight,
            "lin_l.bias": layer.root_projection.bias,
            "lin_r.weight": layer.root_projection.weight,
        }
    )
    edges = torch.stack([torch.cat([src, dst]), torch.cat([dst, src])]).long()
    edge_mean = scatter(x.repeat(2, 1), edges[1], reduce="mean")
    actual = layer(nodes, compute_neighbour_sum(x, rowptr, flow, weight), rowptr, cols, weight)
    torch.testing.assert_close(actual, (reference(nodes, edges) + layer.edge_projection(edge_mean)).relu())


def test_cos_margin_matches_scaled_cosine_similarity(graph):
    layer = CosMargin(WIDTH, class_count=3, scale=10, margin=0.2)
    cosines = torch.cosine_similarity(graph["x"][:, None], layer.weight, dim=2)
    torch.testing.assert_close(layer(7 * graph["x"]), 10 * cosines, atol=1e-4, rtol=0)
    assert layer.logit_margin == 2
