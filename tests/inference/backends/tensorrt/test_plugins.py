"""Tests the plugins in real TensorRT libraries, which need no GPU to register and create them."""

import importlib
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from edgeward.inference.backends.tensorrt.kernels import ATTENTION, SUM
from support import cuda_cases
from support.commands import require_module, require_tool
from support.operator_cases import SLOPE

STREAM_HANDLE = 7
recorded_launches = []


@pytest.fixture(scope="module", params=["tensorrt_lean_bindings", "tensorrt_rtx_bindings"])
def trt(request):
    require_module(request.param)
    library = importlib.import_module(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", library)
        plugins = importlib.import_module("edgeward.inference.backends.tensorrt.plugins")
        del sys.modules[plugins.__name__]
    plugins.register_plugins(lambda launches, stream: recorded_launches.append((list(launches), stream)))
    return library


def create_plugin(trt, operator, fields=None):
    if fields is None:
        slope = trt.PluginField("slope", np.array([SLOPE], np.float32), trt.PluginFieldType.FLOAT32)
        fields = trt.PluginFieldCollection([slope] if operator == ATTENTION else [])
    creator = trt.get_plugin_registry().get_creator(operator, "1", "")
    return creator.create_plugin("layer", fields, trt.TensorRTPhase.BUILD)


def create_descriptor(trt, array):
    tensor = trt.DynamicPluginTensorDesc()
    tensor.desc.type = {"float32": trt.float32, "float16": trt.float16, "int32": trt.int32}[array.dtype.name]
    tensor.desc.dims = tensor.max = trt.Dims(array.shape)
    return tensor


@pytest.mark.parametrize(("operator", "fields"), [(SUM, {}), (ATTENTION, {"slope": pytest.approx(SLOPE)})])
def test_fields_survive_cloning_and_serialization(trt, operator, fields):
    assert [field.name for field in trt.get_plugin_registry().get_creator(operator, "1", "").field_names] == [
        *fields
    ]
    stored = create_plugin(trt, operator).clone().attach_to_context(None).get_fields_to_serialize()
    plugin = create_plugin(trt, operator, stored)
    assert isinstance(plugin, trt.IPluginV3)
    assert (plugin.plugin_name, plugin.plugin_version, plugin.num_outputs) == (operator, "1", 1)
    assert {field.name: field.data[0] for field in plugin.get_fields_to_serialize()} == fields


def test_only_kernel_types_and_linear_format_are_supported(trt):
    for kernel_case in list(cuda_cases.generate_kernel_cases())[:6]:
        plugin, input_count = create_plugin(trt, kernel_case.operator), len(kernel_case.inputs)
        for index in range(input_count + 1):
            tensors = [
                create_descriptor(trt, array)
                for array in (*kernel_case.inputs, kernel_case.allocate_outputs()[0])
            ]
            types, tensor = [tensor.desc.type for tensor in tensors], tensors[index].desc
            assert plugin.get_output_data_types(types[:-1]) == types[-1:]
            supported_types = {types[index]} if index else {trt.float32, trt.float16}
            for tensor.type in {trt.float32, trt.float16, trt.int8, trt.int32, trt.int64} - supported_types:
                assert not plugin.supports_format_combination(index, tensors, input_count)
            if hasattr(trt, "TensorFormat"):  # the lean library has no names for layouts
                for tensor.type in supported_types:
                    for tensor.format in trt.TensorFormat.LINEAR, trt.TensorFormat.CHW4:
                        is_supported = plugin.supports_format_combination(index, tensors, input_count)
                        assert is_supported == (tensor.format == trt.TensorFormat.LINEAR)


@pytest.mark.parametrize(("operator", "rowptr_index"), [(SUM, 1), (ATTENTION, 3)])
def test_output_has_one_row_per_target(trt, operator, rowptr_index, monkeypatch):
    """Neither library can create dimension expressions, so None and then strings replace them."""
    builder = Mock(operation=Mock(return_value=None), constant=lambda value: value)
    inputs = [["sources", None]] * rowptr_index + [["offsets"], ["edges"]]
    (shape,) = create_plugin(trt, operator).get_output_shapes(inputs, [], builder)
    assert isinstance(shape, trt.DimsExprs) and len(shape) == 2

    monkeypatch.setattr(trt, "DimsExprs", lambda axes: [None] * axes)
    builder.operation, inputs[0] = lambda *terms: terms, ["sources", "width"]
    shapes = create_plugin(trt, operator).get_output_shapes(inputs, [], builder)
    assert shapes == [[(trt.DimensionOperation.SUB, "offsets", 1), "width"]]


def test_enqueued_launches_compute_expected_output_on_cpu(trt, tmp_path):
    library = cuda_cases.compile_for_cpu(require_tool("g++"), tmp_path / "kernels.so")
    for kernel_case in cuda_cases.generate_kernel_cases():
        plugin, (output, workspace) = create_plugin(trt, kernel_case.operator), kernel_case.allocate_outputs()
        tensors, result = (
            [create_descriptor(trt, array) for array in kernel_case.inputs],
            create_descriptor(trt, output),
        )
        assert plugin.get_workspace_size(tensors, [result]) == workspace.nbytes
        addresses = [array.ctypes.data for array in kernel_case.inputs]
        descriptors = [tensor.desc for tensor in tensors]
        plugin.enqueue(
            descriptors, [result.desc], addresses, [output.ctypes.data], workspace.ctypes.data, STREAM_HANDLE
        )
        launches, stream = recorded_launches.pop()
        assert stream == STREAM_HANDLE
        cuda_cases.launch_on_cpu(library, launches)
        kernel_case.assert_output_matches(output)
