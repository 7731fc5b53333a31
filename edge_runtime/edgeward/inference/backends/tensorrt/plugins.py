"""The two sparse operators as TensorRT plugins, for TensorRT 10.3 to 11. TensorRT fixes the method names."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorrt as trt

from edgeward.inference.backends.tensorrt.kernels import (
    ATTENTION,
    SUM,
    DeviceTensor,
    KernelLaunch,
    compute_workspace_bytes,
    plan_launches,
)

Launcher = Callable[[Iterable[KernelLaunch], int], None]  # the integer is a stream's handle
_CSR_INPUT_INDICES = {SUM: (1, 2), ATTENTION: (3, 4)}  # of rowptr and cols
_creators: list["AggregationPluginCreator"] = []  # the registry does not keep them alive


def register_plugins(launcher: Launcher) -> None:
    """Register both plugins. Call this once per process, before parsing a model or loading an engine."""
    for operator in SUM, ATTENTION:
        _creators.append(AggregationPluginCreator(operator, launcher))
        if not trt.get_plugin_registry().register_creator(_creators[-1], ""):
            raise RuntimeError(f"TensorRT already has a plugin named {operator}")


def _create_fields(operator: str, slope: float) -> list[Any]:
    """Return the plugin's fields. Keep them alive: a field collection holds only raw pointers to them."""
    field = trt.PluginField("slope", np.array([slope], np.float32), trt.PluginFieldType.FLOAT32)
    return [field] if operator == ATTENTION else []


class AggregationPluginCreator(trt.IPluginCreatorV3One):
    """Creates the plugin of one operator, for TensorRT's parser and runtime."""

    def __init__(self, operator: str, launcher: Launcher) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = operator, "1", ""
        self._fields = _create_fields(operator, 0)
        self.field_names = self._collection = trt.PluginFieldCollection(self._fields)
        self._launcher = launcher

    def create_plugin(self, name: str, fields: Any, phase: Any) -> "AggregationPlugin":
        slopes = [float(field.data[0]) for field in fields or () if field.name == "slope"]
        return AggregationPlugin(self.name, slopes[0] if self.name == ATTENTION else 0.0, self._launcher)


class AggregationPlugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    """Runs one operator. Values and output are float or half, scores and weights float, and indices int32."""

    def __init__(self, operator: str, slope: float, launcher: Launcher) -> None:
        for base in AggregationPlugin.__bases__:
            base.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = operator, "1", ""
        self.num_outputs = 1
        self._operator, self._slope, self._launcher = operator, slope, launcher
        self._fields = _create_fields(operator, slope)
        self._collection = trt.PluginFieldCollection(self._fields)  # 10.3 does not copy what it serialises

    def get_capability_interface(self, capability_type: Any) -> "AggregationPlugin":
        return self

    def clone(self) -> "AggregationPlugin":
        return AggregationPlugin(self._operator, self._slope, self._launcher)

    def attach_to_context(self, context: Any) -> "AggregationPlugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self._collection

    def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
        return [input_types[0]]

    def get_output_shapes(self, inputs: list[Any], shape_inputs: list[Any], builder: Any) -> list[Any]:
        shape = trt.DimsExprs(2)
        rowptr_length = inputs[_CSR_INPUT_INDICES[self._operator][0]][0]
        shape[0] = builder.operation(trt.DimensionOperation.SUB, rowptr_length, builder.constant(1))
        shape[1] = inputs[0][1]
        return [shape]

    def supports_format_combination(self, index: int, tensors: list[Any], input_count: int) -> bool:
        if index == 0:
            allowed_types = [trt.float32, trt.float16]
        elif index == input_count:  # the output
            allowed_types = [tensors[0].desc.type]
        else:
            allowed_types = [trt.int32 if index in _CSR_INPUT_INDICES[self._operator] else trt.float32]
        descriptor = tensors[index].desc
        return descriptor.type in allowed_types and descriptor.format == trt.TensorFormat.LINEAR

    def get_workspace_size(self, inputs: list[Any], outputs: list[Any]) -> int:
        return compute_workspace_bytes(self._operator, [tuple(tensor.max) for tensor in inputs])

    def enqueue(
        self,
        input_descriptors: list[Any],
        output_descriptors: list[Any],
        input_addresses: list[int],
        output_addresses: list[int],
        workspace_address: int,
        stream_handle: int,
    ) -> None:
        inputs = [
            DeviceTensor(address, tuple(descriptor.dims))
            for address, descriptor in zip(input_addresses, input_descriptors, strict=True)
        ]
        half = input_descriptors[0].type == trt.float16
        launches = plan_launches(
            self._operator, inputs, output_addresses[0], workspace_address, half=half, slope=self._slope
        )
        self._launcher(launches, stream_handle)

    def _ignore_call(self, *_: Any) -> None:
        """Do nothing. TensorRT requires these methods, but there is one tactic and `enqueue` reads shapes."""

    configure_plugin = on_shape_change = set_tactic = _ignore_call
