"""Converts a traced model to int8 or fp16. The precision is in the graph's types, as TensorRT 11 requires.

A layer is the set of nodes that share a weight, which is their second input. It has the name of that weight.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeward.inference.backends.tensorrt.kernels import ATTENTION, SUM

_FLOAT, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16
# These run in their input's type. Any other operator, such as a softmax, a norm or a sine, stays in float32.
_TYPE_PRESERVING_OPS = {
    *("Add", "Sub", "Mul", "Max", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "MaxPool", "Concat"),
    *("Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze", SUM, ATTENTION),
}


def find_weighted_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the matrix products and convolutions whose weight is a constant."""
    weight_names = {tensor.name for tensor in model.graph.initializer}
    return (
        node
        for node in model.graph.node
        if node.op_type in ("Gemm", "Conv") and node.input[1] in weight_names
    )


class _GraphRewriter:
    """Rebuilds a copy of a model, starting with no nodes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = onnx.ModelProto()
        self._model.CopyFrom(model)
        self.graph = self._model.graph
        self.graph.ClearField("node")
        self.weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.graph.initializer}
        self._added_outputs: set[str] = set()

    def add_constant(self, name: str, array: np.ndarray) -> str:
        self.weights[name] = array
        return name

    def add_node(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        """Append a node unless one with this `output` was already added. Return `output`."""
        if output not in self._added_outputs:
            self._added_outputs.add(output)
            self.graph.node.append(helper.make_node(op_type, inputs, [output], name=output, **attributes))
        return output

    def copy_node(self, node: onnx.NodeProto, inputs: list[str]) -> onnx.NodeProto:
        """Append and return a copy of `node` that reads `inputs`."""
        self.graph.node.append(node)
        self.graph.node[-1].input[:] = inputs
        return self.graph.node[-1]

    def build_model(self) -> onnx.ModelProto:
        """Return the new model, with only the weights that its nodes read."""
        used_names = dict.fromkeys(
            name for node in self.graph.node for name in node.input if name in self.weights
        )
        self.graph.ClearField("initializer")
        self.graph.initializer.extend(
            numpy_helper.from_array(self.weights[name], name) for name in used_names
        )
        return self._model


def convert_to_int8(
    model: onnx.ModelProto, layers: Collection[str], input_ranges: Mapping[str, float]
) -> onnx.ModelProto:
    """Return a copy of `model` with symmetric quantise/dequantise nodes on the inputs of `layers`.

    A layer's input has one scale, from its largest magnitude in `input_ranges`. Its weight has one scale for
    each output channel.
    """
    rewriter = _GraphRewriter(model)
    quantised_nodes = [node for node in find_weighted_nodes(model) if node.input[1] in layers]
    for node in model.graph.node:
        inputs = list(node.input)
        if node in quantised_nodes:
            x, layer = inputs[:2]
            scale = rewriter.add_constant(
                f"{x}.scale", np.array(max(input_ranges[x], 1e-6) / 127, np.float32)
            )
            zero_point = rewriter.add_constant("zero_point", np.zeros((), np.int8))
            quantised_x = rewriter.add_node("QuantizeLinear", [x, scale, zero_point], f"{x}.int8")
            inputs[0] = rewriter.add_node(
                "DequantizeLinear", [quantised_x, scale, zero_point], f"{x}.rounded"
            )

            weight = rewriter.weights[layer]
            channel_maxima = abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True)
            channel_scales = np.maximum(channel_maxima, 1e-8) / 127
            weight_inputs = [
                rewriter.add_constant(f"{layer}.int8", np.rint(weight / channel_scales).astype(np.int8)),
                rewriter.add_constant(f"{layer}.scale", channel_scales.ravel().astype(np.float32)),
                rewriter.add_constant(f"{layer}.zero_point", np.zeros(len(weight), np.int8)),
            ]
            inputs[1] = rewriter.add_node("DequantizeLinear", weight_inputs, f"{layer}.rounded", axis=0)
        rewriter.copy_node(node, inputs)
    return rewriter.build_model()


def convert_weights_to_fp16(model: onnx.ModelProto, layers: Collection[str]) -> onnx.ModelProto:
    """Return a copy of `model` that stores the weights of `layers` in fp16, and computes in float32."""
    rewriter = _GraphRewriter(model)
    for node in model.graph.node:
        inputs = list(node.input)
        for index, name in enumerate(inputs):
            if name in layers:
                half_weight = rewriter.add_constant(f"{name}.half", rewriter.weights[name].astype(np.float16))
                inputs[index] = rewriter.add_node("Cast", [half_weight], f"{name}.rounded", to=_FLOAT)
        rewriter.copy_node(node, inputs)
    return rewriter.build_model()


def convert_to_fp16(model: onnx.ModelProto, layers: Collection[str]) -> onnx.ModelProto:
    """Return a copy of `model` in which `layers`, and the type-preserving nodes after them, compute in fp16.

    The model's inputs and outputs stay in float32.
    """
    graph = onnx.shape_inference.infer_shapes(model).graph
    element_types = {
        value.name: value.type.tensor_type.elem_type
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    element_types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    rewriter, output_names = _GraphRewriter(model), {value.name for value in graph.output}
    rewriter.graph.ClearField("value_info")

    def cast_tensor(name: str, target_type: int) -> str:
        if element_types.get(name) not in (_FLOAT, _HALF) or element_types[name] == target_type:
            return name
        if name in rewriter.weights:
            return rewriter.add_constant(f"{name}.half", rewriter.weights[name].astype(np.float16))
        suffix = "half" if target_type == _HALF else "float"
        return rewriter.add_node("Cast", [name], f"{name}.{suffix}", to=target_type)

    for node in model.graph.node:
        # A sparse operator's scores and edge weights are always float32.
        value_inputs = node.input[:1] if node.op_type in (SUM, ATTENTION) else node.input
        is_half = any(name in layers for name in value_inputs) or (
            node.op_type in _TYPE_PRESERVING_OPS
            and any(element_types.get(name) == _HALF for name in value_inputs)
        )
        inputs = [
            cast_tensor(name, _HALF if is_half and name in value_inputs else _FLOAT) for name in node.input
        ]
        new_node = rewriter.copy_node(node, inputs)
        if is_half and (name := new_node.output[0]) in output_names:
            new_node.output[0] = f"{name}.half"
            rewriter.add_node("Cast", [new_node.output[0]], name, to=_FLOAT)
        elif is_half:
            element_types |= dict.fromkeys(node.output, _HALF)
    return rewriter.build_model()
