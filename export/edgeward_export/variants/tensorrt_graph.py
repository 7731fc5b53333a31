"""Builds the graph for TensorRT, and computes its outputs without a GPU."""

import onnx
import onnxruntime
from onnx import TensorProto, helper

from edgeward.inference.backends.tensorrt.kernels import ATTENTION, SUM
from edgeward_export.onnx_graph.standard_operators import expand_fused_operators
from edgeward_export.variants.accuracy import ForwardFunction


def build_tensorrt_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` whose sparse operators are plugin nodes.

    No ONNX function remains, because TensorRT before 10.7 would use it in place of the plugin.
    """
    model = expand_fused_operators(model, kept_op_types=(SUM, ATTENTION))
    for node in model.graph.node:
        if node.op_type in (SUM, ATTENTION):
            node.attribute.append(helper.make_attribute("plugin_version", "1"))
            node.attribute.append(helper.make_attribute("plugin_namespace", ""))
    return model


def _replace_plugins(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `graph` with standard operators for each plugin. Like it, they sum in float32."""
    model = onnx.ModelProto()
    model.CopyFrom(graph)
    model.graph.ClearField("node")
    for node in graph.graph.node:
        if node.op_type not in (SUM, ATTENTION):
            model.graph.node.append(node)
            continue
        (value, *other_inputs), (output,) = node.input, node.output
        slope = {item.name: item.f for item in node.attribute if item.name == "slope"}
        model.graph.node.extend(
            [
                helper.make_node("Cast", [value], [f"{output}.values"], to=TensorProto.FLOAT),
                helper.make_node(
                    node.op_type,
                    [f"{output}.values", *other_inputs],
                    [f"{output}.sums"],
                    domain=node.domain,
                    **slope,
                ),
                helper.make_node("CastLike", [f"{output}.sums", value], [output]),
            ]
        )
    return expand_fused_operators(model)


def open_unoptimised_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """Return a session that rewrites no node, so that Q/DQ gives the same values on any processor."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def create_tensorrt_simulator(graph: onnx.ModelProto) -> ForwardFunction:
    """Return a function that runs the TensorRT `graph` in ONNX Runtime."""
    session = open_unoptimised_session(_replace_plugins(graph))
    return lambda inputs: session.run(None, inputs)[0]
