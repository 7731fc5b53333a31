"""Lowers a traced model to row-wise steps, which the CPU backend fuses.

A tensor with one dynamic axis is a matrix with a row for each index of that axis. It is represented by an
array of its own shape, with that axis set to 1, that holds each element's column ID. A node that only
rearranges elements is applied to that array, and so costs nothing when the model runs.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from edgeward.features.graphs.layout import NamedArrays
from edgeward.inference.backends.cpu.planner import ELEMENTWISE_OPCODES, get_quantized_width
from edgeward.inference.bundle import OUTPUT_NAME, Stage
from edgeward_export.cpu.step_builder import ZERO_COLUMN_ID, StepBuilder
from edgeward_train.layers.operators import ONNX_DOMAIN

_REARRANGING_OPS = {"Concat", "Gather", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


class UnsupportedNodeError(Exception):
    """The model has a node that no row-wise step implements."""


def lower_model(model: onnx.ModelProto) -> StepBuilder:
    """Return the steps that compute `model`. Raise UnsupportedNodeError if a node cannot be lowered."""
    lowering = _GraphLowering(model.graph)
    for node in model.graph.node:
        try:
            lowering.add_node(node, {item.name: helper.get_attribute_value(item) for item in node.attribute})
        except KeyError:  # a constant where a dynamic tensor was expected, or the reverse
            raise UnsupportedNodeError(node.op_type) from None
    builder = lowering.builder
    result = builder.materialise_columns(lowering.column_ids[OUTPUT_NAME])
    builder.steps.append(Stage("Join", (result,), (OUTPUT_NAME,)))
    builder.define_value(OUTPUT_NAME, builder.widths[result], builder.axes[result])
    builder.fuse_into_products()
    return builder


def _get_storage_order(column_ids: np.ndarray) -> np.ndarray:
    """Return the permutation that sorts `column_ids`, with repeated IDs following as further sorted runs.

    A run of consecutive columns can be copied as vectors.
    """
    order = np.argsort(column_ids, kind="stable")
    repeat_indices = np.arange(len(order)) - np.searchsorted(column_ids[order], column_ids[order])
    return order[np.argsort(repeat_indices, kind="stable")]


class _GraphLowering:
    """Adds the steps for each node of a graph to `builder`. Nodes must be given in topological order."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.builder = StepBuilder()
        self.column_ids: NamedArrays = {}  # by tensor name
        self._weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._dims = {
            value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        self._quantised: dict[str, tuple[str, np.ndarray]] = {}  # each Q/DQ output's source tensor and scale
        for name in (value.name for value in graph.input):
            self.builder.define_value(name, self._get_width(name), self._get_axis(name))
            self._bind_tensor(name, name)

    def add_node(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> None:
        op_type, inputs, output = node.op_type, list(node.input), node.output[0]
        if node.domain == ONNX_DOMAIN:
            self._add_operator(op_type, inputs, output, **attributes)
        elif op_type in ("QuantizeLinear", "DequantizeLinear"):
            self._quantised[output] = self._get_source(inputs[0]), self._weights[inputs[1]]
        elif op_type == "Cast" and inputs[0] in self._weights:
            self._weights[output] = self._weights[inputs[0]]
        elif op_type == "Gemm" and attributes.get("transB"):
            self._add_dense_layer(inputs, output)
        elif op_type in ("Conv", "MaxPool"):
            self._add_sliding_window(op_type, inputs, output, attributes)
        elif op_type == "ReduceSum" and self._get_shape(output) == [1, 1]:
            self._weights[f"{output}.ones"] = np.ones((1, self._get_width(inputs[0])), np.float32)
            self._add_dense_layer([inputs[0], f"{output}.ones"], output)
        elif op_type == "Gather" and inputs[1] in self.column_ids and not attributes.get("axis"):
            self._add_operator("Gather", inputs[::-1], output)
        elif op_type == "Concat" and isinstance(self._dims[output][attributes["axis"]], str):
            self._add_operator("Stack", inputs, output)
        elif op_type == "Reshape" and self._get_axis(output) == self._get_axis(inputs[0]):
            self.column_ids[output] = self.column_ids[inputs[0]].reshape(self._get_shape(output))
        elif op_type in _REARRANGING_OPS and self._get_axis(output) == self._get_axis(inputs[0]):
            feeds = {name: self.column_ids.get(name, self._weights.get(name)) for name in inputs}
            results: Any = ReferenceEvaluator(node).run(None, feeds)
            self.column_ids.update(zip(node.output, results, strict=True))
        else:
            self._add_elementwise(op_type, inputs, output, attributes)

    def _add_operator(self, operation: str, inputs: list[str], output: str, **attributes: float) -> None:
        """Add a step that needs the columns of its inputs in their logical order."""
        builder = self.builder
        operands = [
            builder.add_constant(self._weights[name])
            if name in self._weights
            else builder.materialise_columns(self.column_ids[name])
            for name in inputs
        ]
        value = builder.add_step(
            operation, operands, self._get_width(output), self._get_axis(output), **attributes
        )
        self._bind_tensor(output, value)

    def _add_elementwise(
        self, op_type: str, inputs: list[str], output: str, attributes: dict[str, Any]
    ) -> None:
        """Add an elementwise node. Its result keeps the storage order of its first same-shaped input."""
        builder, shape = self.builder, self._get_shape(output)
        full_inputs = [name for name in inputs if name in self.column_ids and self._get_shape(name) == shape]
        if full_inputs:
            order = _get_storage_order(self.column_ids[full_inputs[0]].ravel())
        else:
            order = np.arange(self._get_width(output))

        def add_constant(values: np.ndarray | float) -> str:
            return builder.add_constant(np.broadcast_to(np.float32(values), shape).ravel()[order])

        def add_operand(name: str) -> str:
            if name in self._weights:
                return add_constant(self._weights[name])
            return builder.materialise_columns(np.broadcast_to(self.column_ids[name], shape).ravel()[order])

        def add_step(operation: str, *operands: str) -> str:
            return builder.add_step(operation, operands, len(order), self._get_axis(output))

        if op_type in ELEMENTWISE_OPCODES and len(inputs) <= 2:
            value = add_step(op_type, *map(add_operand, inputs))
        elif op_type == "Relu":
            value = add_step("Max", add_operand(inputs[0]), add_constant(0))
        elif op_type == "LeakyRelu":
            x = add_operand(inputs[0])
            value = add_step("Max", x, add_step("Mul", x, add_constant(attributes["alpha"])))
        elif op_type == "BatchNormalization":
            gain, bias, mean, variance = (
                self._weights[name].reshape(-1, *[1] * len(shape[2:])) for name in inputs[1:]
            )
            gain = gain / np.sqrt(variance + attributes.get("epsilon", 1e-5))
            scaled = add_step("Mul", add_operand(inputs[0]), add_constant(gain))
            value = add_step("Add", scaled, add_constant(bias - mean * gain))
        else:
            raise UnsupportedNodeError(op_type)
        self.column_ids[output] = builder.get_column_ids(value)[np.argsort(order)].reshape(shape)

    def _add_dense_layer(self, inputs: list[str], output: str) -> None:
        """Add a matrix product, with its weights permuted to the storage order of its input."""
        column_ids, weight = self.column_ids[self._get_source(inputs[0])][0], self._get_weight(inputs[1])
        order = np.argsort(column_ids, kind="stable")
        self._bind_tensor(output, self._add_product(inputs, output, column_ids[order], weight.T[order]))

    def _add_sliding_window(
        self, op_type: str, inputs: list[str], output: str, attributes: dict[str, Any]
    ) -> None:
        """Add a 1-D convolution or max pooling. With channels last, each window is a run of columns."""
        column_ids = self.column_ids[self._get_source(inputs[0])]
        if column_ids.ndim != 4 or column_ids.shape[2] != 1 or set(attributes.get("dilations", [1])) != {1}:
            raise UnsupportedNodeError(op_type)
        _, left_padding, _, right_padding = attributes.get("pads", [0] * 4)
        _, channel_count, _, position_count = shape = self._get_shape(output)
        padding = [(left_padding, right_padding), (0, 0)]
        padded_ids = np.pad(column_ids[0, :, 0].T, padding, constant_values=ZERO_COLUMN_ID)
        window = {"positions": position_count, "hop": attributes["strides"][1] * padded_ids.shape[1]}
        if op_type == "Conv" and attributes.get("group", 1) == 1:
            weight = self._get_weight(inputs[1])[:, :, 0].T.reshape(-1, channel_count)
            value = self._add_product(inputs, output, padded_ids, weight, **window)
        elif (
            op_type == "MaxPool"
            and attributes["kernel_shape"] == attributes["strides"] == [1, 2]
            and not left_padding + right_padding
        ):
            x = self.builder.materialise_columns(padded_ids)
            value = self.builder.add_step(
                "Pool", [x], self._get_width(output), self._get_axis(output), **window
            )
        else:
            raise UnsupportedNodeError(op_type)
        result_ids = self.builder.get_column_ids(value).reshape(position_count, channel_count)
        self.column_ids[output] = result_ids.T.reshape(shape)

    def _add_product(
        self, inputs: list[str], output: str, column_ids: np.ndarray, weight: np.ndarray, **window: int
    ) -> str:
        """Add a Product of `column_ids` and `weight`, quantised if the layer is int8. Return its name."""
        builder, axis = self.builder, self._get_axis(output)
        bias = self._weights[inputs[2]] if inputs[2:] else np.zeros(weight.shape[1], np.float32)
        x, parameters = builder.materialise_columns(column_ids), [weight, bias]
        if inputs[1] in self._quantised:
            x_scale, weight_scale = (self._quantised[name][1] for name in inputs[:2])
            inverse_scale = builder.add_constant(np.full(column_ids.size, 1 / x_scale, np.float32))
            x = builder.add_step("Quantise", [x, inverse_scale], get_quantized_width(column_ids.size), axis)
            parameters.append(x_scale * weight_scale)
        operands = [x, *map(builder.add_constant, parameters)]
        return builder.add_step("Product", operands, self._get_width(output), axis, **window)

    def _bind_tensor(self, tensor: str, value: str) -> None:
        """Record that `value` holds the elements of `tensor` in their logical order."""
        self.column_ids[tensor] = self.builder.get_column_ids(value).reshape(self._get_shape(tensor))

    def _get_source(self, tensor: str) -> str:
        """Return the name of `tensor` before any Q/DQ nodes."""
        return self._quantised[tensor][0] if tensor in self._quantised else tensor

    def _get_weight(self, tensor: str) -> np.ndarray:
        return self._weights[self._get_source(tensor)]

    def _get_shape(self, tensor: str) -> list[int]:
        return [1 if isinstance(dim, str) else dim for dim in self._dims[tensor]]

    def _get_width(self, tensor: str) -> int:
        return int(np.prod(self._get_shape(tensor)))

    def _get_axis(self, tensor: str) -> str:
        axes = [dim for dim in self._dims[tensor] if isinstance(dim, str)]
        if len(axes) != 1:
            raise UnsupportedNodeError(f"{tensor} has {len(axes)} dynamic axes")
        return axes[0]
