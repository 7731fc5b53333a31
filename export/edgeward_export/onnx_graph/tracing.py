"""Traces a network to ONNX, with each fused operator left as one node."""

import contextlib
import io
import logging
import warnings
from typing import Any

import onnx
import onnxscript.optimizer
import torch
from onnxscript import ir
from torch import nn

from edgeward.features.graphs.layout import InputLayout, OffsetInput
from edgeward.inference.bundle import OUTPUT_NAME
from edgeward.inference.synthetic_inputs import generate_random_inputs
from edgeward_export.onnx_graph.recurrent import unroll_recurrent_layers
from edgeward_train.layers.operators import trace_as_onnx_nodes
from edgeward_train.models.weights import get_stored_keys

OPSET, IR_VERSION = 18, 9  # what JetPack 6's TensorRT and ONNX Runtime 1.18 can read
_MAX_FOLDED_ELEMENTS = 2**24  # so that every weight is folded, and a backend sees plain constants


def trace_network(network: nn.Module, layout: InputLayout) -> onnx.ModelProto:
    """Return `network` as an ONNX model, whose dynamic axes are named as in `layout`."""
    example_inputs = {
        name: torch.from_numpy(array) for name, array in generate_random_inputs(layout, {}).items()
    }
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in layout}
    with trace_as_onnx_nodes(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        program = torch.onnx.export(
            unroll_recurrent_layers(network).eval(),
            kwargs=example_inputs,
            dynamic_shapes=shapes,
            output_names=[OUTPUT_NAME],
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    _apply_stored_names(program.model, network)
    onnxscript.optimizer.optimize(
        program.model, input_size_limit=_MAX_FOLDED_ELEMENTS, output_size_limit=_MAX_FOLDED_ELEMENTS
    )
    _simplify_gather_indices(program.model)
    model = program.model_proto
    model.ir_version = IR_VERSION
    _rename_axes(model, layout)
    _strip_metadata(model)
    return model


def _apply_stored_names(model: ir.Model, network: nn.Module) -> None:
    """Rename the initializers to their stored keys, so that a bundle does not depend on Python names."""
    stored_keys = get_stored_keys(network)
    initializers = dict(model.graph.initializers)
    model.graph.initializers.clear()
    for name, value in initializers.items():  # all are registered again, which keeps their order
        # By prefix, as the exporter derives names: folding a batch normalisation adds `KEY_bias`.
        if key := max(filter(name.startswith, stored_keys), key=len, default=None):
            value.name = stored_keys[key] + name.removeprefix(key)
        model.graph.register_initializer(value)


def _simplify_gather_indices(model: ir.Model) -> None:
    """Remove the Reshape and Cast that `index_select` adds, where Gather can read a graph input directly."""
    for node in model.graph:
        if node.op_type == "Gather":
            index = node.inputs[1]
            while index and (producer := index.producer()) and producer.op_type in ("Cast", "Reshape"):
                index = producer.inputs[0]
            if index and index.is_graph_input():
                node.replace_input_with(1, index)
    onnxscript.optimizer.remove_unused_nodes(model)


def _rename_axes(model: onnx.ModelProto, layout: InputLayout) -> None:
    """Replace the exporter's symbolic dimensions by the axis names of `layout`."""
    axis_names = {}
    for value in model.graph.input:
        input_spec = layout[value.name]
        traced_name = value.type.tensor_type.shape.dim[0].dim_param
        axis_names[traced_name] = (
            f"{input_spec.axis}_plus_1" if isinstance(input_spec, OffsetInput) else input_spec.axis
        )
    for value in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in axis_names:
                dim.dim_param = axis_names[dim.dim_param]


def _strip_metadata(model: onnx.ModelProto) -> None:
    """Remove the stack traces that the exporter adds to each node, which contain the workstation's paths."""
    graph = model.graph
    items: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info]
    for item in [*items, *graph.initializer]:
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
