"""Compares fused stages with their ONNX graph, for layer sizes that are not multiples of a vector."""

import pytest

from edgeward.inference.backends.cpu.backend import FLOAT_DIRECTORY, CpuBackend
from edgeward.inference.backends.cpu.row_stage import ROW_STAGE
from edgeward.inference.bundle import Bundle, BundleManifest
from edgeward.inference.synthetic_inputs import generate_random_inputs
from edgeward_export.cpu.stages import build_stages
from edgeward_export.onnx_graph.tracing import trace_network
from edgeward_export.variants.quantization import convert_to_int8, find_weighted_nodes
from edgeward_export.variants.tensorrt_graph import build_tensorrt_graph, create_tensorrt_simulator
from edgeward_train.models.registry import build_network, get_section_name
from support.heads import add_packet_heads
from support.training import make_mixed_flows, prepare_flows

UNALIGNED_SIZES = {
    "dimk-gcn": {"width": 21, "heads": 3, "memory": 5, "blocks": 1, "waves": 1},
    "mhpn": {"width": 37, "channels": 3, "memory": 7, "fcn": False, "waves": 3},
}


@pytest.mark.parametrize("model", UNALIGNED_SIZES)
def test_fused_stages_match_graph_at_unaligned_sizes(model):
    data = prepare_flows(
        add_packet_heads(make_mixed_flows(400)), model, **{get_section_name(model): UNALIGNED_SIZES[model]}
    )
    traced = trace_network(build_network(data.spec, data.config).eval(), data.spec.layout)
    ranges = {node.input[0]: 4.0 for node in find_weighted_nodes(traced)}
    quantised = convert_to_int8(traced, [node.input[1] for node in find_weighted_nodes(traced)], ranges)
    inputs = generate_random_inputs(data.spec.layout, {"flows": 131})
    # A value on the boundary of two quantisation levels may round either way.
    for graph, min_matching_fraction in (traced, 1), (quantised, 0.8):
        stages, files = build_stages(graph, FLOAT_DIRECTORY)
        assert stages[-1].operation == ROW_STAGE
        backend = CpuBackend(Bundle(BundleManifest(model=data.spec, fields=(), stages=stages), files, ""))
        expected = create_tensorrt_simulator(build_tensorrt_graph(graph))(inputs)
        assert (abs(backend(inputs) - expected) < 1e-4).mean() >= min_matching_fraction
