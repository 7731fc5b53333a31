"""Tests each operator's PyTorch, Numba and standard ONNX implementations on the same cases."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper

from edgeward.inference.backends.cpu.operators import OPERATORS
from edgeward_export.onnx_graph.standard_operators import expand_fused_operators
from edgeward_export.onnx_graph.tracing import IR_VERSION, OPSET
from edgeward_train.layers import operators
from support.operator_cases import OPERATOR_CASES, SLOPE


def run_in_pytorch(name, *arrays, **attributes):
    return getattr(operators, OPERATORS[name].__name__)(*map(torch.from_numpy, arrays), **attributes).numpy()


def run_in_numba(name, *arrays, **attributes):
    return OPERATORS[name](*arrays, **attributes)


def run_in_onnx(name, *arrays, **attributes):
    feeds = {f"input{i}": array for i, array in enumerate(arrays)}
    inputs = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for key, array in feeds.items()
    ]
    node = helper.make_node(name, feeds, ["result"], domain=operators.ONNX_DOMAIN, **attributes)
    graph = helper.make_graph([node], name, inputs, [helper.make_empty_tensor_value_info("result")])
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(operators.ONNX_DOMAIN, 1)]
    model = expand_fused_operators(helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION))
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


each_implementation = pytest.mark.parametrize("run_operator", [run_in_pytorch, run_in_numba, run_in_onnx])
each_case = pytest.mark.parametrize("case", OPERATOR_CASES.values(), ids=list(OPERATOR_CASES))


@each_implementation
@each_case
def test_neighbour_sum_matches_reference(run_operator, case):
    np.testing.assert_allclose(
        run_operator("NeighbourSum", case.x, case.rowptr, case.cols, case.weight),
        case.compute_expected_sum(),
        atol=1e-4,
    )


@each_implementation
@each_case
@pytest.mark.parametrize("biased", [False, True])
def test_neighbour_attention_matches_reference(run_operator, case, biased):
    actual = run_operator("NeighbourAttention", *case[: 5 + biased], slope=SLOPE)
    np.testing.assert_allclose(actual, case.compute_expected_attention(biased), atol=1e-4)


@pytest.mark.parametrize("run_operator", [run_in_numba, run_in_onnx])
@pytest.mark.parametrize("flow_count", [0, 1, 64, 131])
def test_feature_attention_matches_pytorch(run_operator, flow_count):
    rng = np.random.default_rng(0)
    arrays = [
        rng.normal(size=shape).astype(np.float32) for shape in [(flow_count, 7), (2, 7, 4), (2, 7, 4), (2, 7)]
    ]
    np.testing.assert_allclose(
        run_operator("FeatureAttention", *arrays), run_in_pytorch("FeatureAttention", *arrays), atol=1e-4
    )
