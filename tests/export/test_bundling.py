"""Exports every model for each target and precision. Traces and bundles are cached, as they are slow."""

import pickle
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import support
from edgeward.config.settings import Settings
from edgeward.features.graphs.layout import get_axis_sizes
from edgeward.features.pipeline import FeaturePipeline
from edgeward.features.windows import BATCH_FLOW_COUNT
from edgeward.inference import backend_registry
from edgeward.inference.backends.cpu import operators, planner
from edgeward.inference.backends.cpu.backend import CpuBackend
from edgeward.inference.backends.cpu.row_stage import ROW_STAGE
from edgeward.inference.backends.tensorrt.kernels import ATTENTION, SUM
from edgeward.inference.backends.tensorrt.profiles import compute_max_row_counts, create_job
from edgeward.inference.bundle import ONNX_MODEL_FILE, TRT_MODEL_FILE, Bundle, pack_arrays
from edgeward.inference.model import InputEncoder
from edgeward.inference.predictions import classify_logits
from edgeward.inference.self_test import REAL_CHECK_FILE, VARIANT_OUTPUT_NAME, compute_relative_error
from edgeward.records.flow_batch import FlowBatch
from edgeward.simulator.simulation import simulate_traffic
from edgeward_export import bundling
from edgeward_export.onnx_graph import tracing
from edgeward_export.variants import quantization, selection
from edgeward_export.variants.accuracy import LogitDeviation
from edgeward_export.variants.synthetic_cases import generate_extreme_inputs, generate_hard_cases
from edgeward_export.variants.tensorrt_graph import create_tensorrt_simulator
from edgeward_train.data.samples import concatenate_samples
from edgeward_train.evaluation.prediction import compute_logits
from edgeward_train.runs import TrainingRun
from support.commands import invoke_cli, invoke_cli_error, invoke_cli_json, require_module
from support.heads import add_packet_heads

TOLERANCES = {"fp32": 1e-4, "fp16": 0.03, "int8": 0.3}  # the maximum error against PyTorch
_traces, _bundles = {}, {}


@pytest.fixture(autouse=True)
def cached_tracing(monkeypatch):
    def trace_network(network, layout):
        name = type(network).__name__
        return (
            _traces[name]
            if name in _traces
            else _traces.setdefault(name, tracing.trace_network(network, layout))
        )

    monkeypatch.setattr(bundling, "trace_network", trace_network)


def get_exported_bundle(run_directory, target, precision):
    if (run_directory, target, precision) not in _bundles:
        _bundles[run_directory, target, precision] = bundling.build_bundle(
            TrainingRun.read_directory(run_directory), target, precision
        )[0]
    return _bundles[run_directory, target, precision]


def load_validation_case(run_directory):
    run = TrainingRun.read_directory(run_directory)
    inputs = concatenate_samples(run.samples[:40], run.record.model.layout).inputs
    return inputs, compute_logits(run.network, inputs)


def run_in_tensorrt_rtx(action, jobs):
    require_module("tensorrt_rtx_bindings")
    command = [sys.executable, Path(support.__file__).with_name("rtx.py"), action]
    result = subprocess.run(command, input=pickle.dumps(jobs), capture_output=True)
    return (result.stdout + result.stderr).decode()


def test_bundle_contains_standard_onnx_and_no_workstation_paths(each_run_directory, tmp_path):
    (result,) = invoke_cli_json("export", each_run_directory, "--target", "onnx", "--out", tmp_path / "b.zip")
    assert result["checked"]["real_flows"] > 50
    bundle = Bundle.read_file(tmp_path / "b.zip")
    assert bundle.version == result["version"]
    model = onnx.load_from_string(bundle.files[ONNX_MODEL_FILE])
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    opsets = [(opset.domain, opset.version) for opset in model.opset_import]
    assert (model.ir_version, opsets) == (9, [("", 18)])
    assert not any(sys.prefix.encode() in content for content in bundle.files.values())
    assert ROW_STAGE in {stage.operation for stage in bundle.manifest.stages}


@pytest.mark.parametrize("fault", ["hub", "no-edges"])
def test_export_fails_when_kernel_is_wrong_on_one_hard_case(run_directory, tmp_path, monkeypatch, fault):
    def compute_faulty_attention(value, src_score, dst_score, rowptr, cols, *bias, slope):
        out = operators.compute_neighbour_attention(
            value, src_score, dst_score, rowptr, cols, *bias, slope=slope
        )
        return out + 5 * (len(cols) == {"hub": 2000, "no-edges": 0}[fault])

    monkeypatch.setitem(operators.OPERATORS, ATTENTION, compute_faulty_attention)
    result = invoke_cli(
        "export", run_directory, "--target", "onnx", "--out", tmp_path / "b.zip", expected_exit_code=1
    )
    assert f"on the case '{fault}'" in result.stderr
    assert not (tmp_path / "b.zip").exists()


@pytest.mark.parametrize("precision", TOLERANCES)
def test_each_variant_matches_pytorch(each_run_directory, precision):
    inputs, expected = load_validation_case(each_run_directory)
    graph = onnx.load_from_string(
        get_exported_bundle(each_run_directory, "trt", precision).get_file(TRT_MODEL_FILE)
    )
    assert not graph.functions
    cpu_backend = CpuBackend(
        get_exported_bundle(each_run_directory, "onnx", precision), reduced=precision != "fp32"
    )
    for forward in create_tensorrt_simulator(graph), cpu_backend:
        error = compute_relative_error(forward(inputs), expected)
        assert error < TOLERANCES[precision]
        assert precision == "fp32" or error > 1e-6, "nothing was reduced"


@pytest.mark.parametrize("precision", TOLERANCES)
def test_unsupported_node_falls_back_to_onnx_stages(get_trained_run, monkeypatch, precision):
    monkeypatch.delitem(planner.ELEMENTWISE_OPCODES, "Tanh")
    bundle, _ = bundling.build_bundle(
        TrainingRun.read_directory(get_trained_run("aglcnet")), "onnx", precision
    )
    assert bundle.manifest.stages[0].operation == "cpu/stage-0.onnx"
    inputs, expected = load_validation_case(get_trained_run("aglcnet"))
    assert (
        compute_relative_error(backend_registry.open_backend(bundle)(inputs), expected)
        < TOLERANCES[precision]
    )


def test_fused_int8_steps_match_quantised_graph(each_run_directory):
    inputs, _ = load_validation_case(each_run_directory)
    graph = onnx.load_from_string(
        get_exported_bundle(each_run_directory, "trt", "int8").get_file(TRT_MODEL_FILE)
    )
    actual = CpuBackend(get_exported_bundle(each_run_directory, "onnx", "int8"), reduced=True)(inputs)
    assert np.median(abs(actual - create_tensorrt_simulator(graph)(inputs))) < 1e-4


def test_int8_is_static_and_symmetric(each_run_directory):
    graph = onnx.load_from_string(
        get_exported_bundle(each_run_directory, "trt", "int8").get_file(TRT_MODEL_FILE)
    ).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type.endswith(("QuantizeLinear", "DequantizeLinear"))]
    assert nodes
    for _, scale, zero_point in (node.input for node in nodes):
        assert (
            (constants[scale] > 0).all()
            and constants[zero_point].dtype == np.int8
            and not constants[zero_point].any()
        )


def test_int8_logits_do_not_depend_on_batching(each_run_directory):
    run = TrainingRun.read_directory(each_run_directory)
    backend = CpuBackend(get_exported_bundle(each_run_directory, "onnx", "int8"), reduced=True)
    samples = run.samples[:12]
    batched_logits = backend(concatenate_samples(samples, run.record.model.layout).inputs)
    np.testing.assert_allclose(
        np.concatenate([backend(sample.inputs) for sample in samples]), batched_logits, atol=1e-5
    )


def test_cpu_backend_falls_back_to_fp32_when_int8_is_unusable(get_trained_run, monkeypatch):
    bundle = get_exported_bundle(get_trained_run("aglcnet"), "onnx", "int8")
    monkeypatch.setattr(backend_registry, "HAS_BYTE_DOT", True)
    assert backend_registry.open_backend(bundle).precision == "int8"
    arrays = bundle.load_arrays(REAL_CHECK_FILE)
    files = bundle.files | {
        REAL_CHECK_FILE: pack_arrays(arrays | {VARIANT_OUTPUT_NAME: -arrays[VARIANT_OUTPUT_NAME]})
    }
    assert backend_registry.open_backend(Bundle.from_files(bundle.manifest, files, "")).precision == "fp32"
    monkeypatch.setattr(backend_registry, "HAS_BYTE_DOT", False)
    assert backend_registry.open_backend(bundle).precision == "fp32"


def corrupt_calibration(monkeypatch, is_affected):
    """Give the layers that `is_affected` selects a huge input range, so that they lose accuracy in int8."""
    convert_to_int8 = quantization.convert_to_int8

    def convert_with_wrong_ranges(model, layers, ranges):
        inputs = [
            node.input[0] for node in quantization.find_weighted_nodes(model) if is_affected(node.input[1])
        ]
        return convert_to_int8(model, layers, ranges | dict.fromkeys(inputs, 1e9))

    monkeypatch.setattr(quantization, "convert_to_int8", convert_with_wrong_ranges)


def test_sensitive_layer_stays_in_float(get_trained_run, monkeypatch):
    corrupt_calibration(monkeypatch, "classify.weight".__eq__)
    bundle, report = bundling.build_bundle(
        TrainingRun.read_directory(get_trained_run("dimk-gcn")), "onnx", "int8"
    )
    assert "classify.weight" in bundle.manifest.variant.float_layers
    assert report.cost.is_acceptable()


def test_inaccurate_precision_is_refused_with_scores(get_trained_run, tmp_path, monkeypatch):
    corrupt_calibration(monkeypatch, lambda layer: True)
    monkeypatch.setattr(selection.VariantSelector, "_rank_by_sensitivity", lambda *_: ["classify.weight"])
    arguments = "export", get_trained_run("dimk-gcn"), "--target", "onnx", "--out", tmp_path / "b.zip"
    result = invoke_cli(*arguments, "--precision", "int8", expected_exit_code=1)
    assert "in int8, macro-F1 goes from" in result.stderr
    assert not (tmp_path / "b.zip").exists()
    output = invoke_cli(*arguments).stdout
    assert "in fp32 for onnx" in output and "int8 was rejected" in output


@pytest.mark.parametrize(("target", "reduced"), [("onnx", "int8"), ("trt", "fp16")])
@pytest.mark.parametrize("fault", [None, "negates extreme inputs", "shifts log-odds"])
def test_default_precision_is_reduced_only_when_log_odds_are_stable(
    get_trained_run, monkeypatch, target, reduced, fault
):
    """Neither fault changes a prediction on the validation windows."""
    run, build_candidate = (
        TrainingRun.read_directory(get_trained_run("aglcnet")),
        selection.VariantSelector._build_candidate,
    )
    max_calibrated_value = max(sample.inputs["history"].max() for sample in run.samples)

    def build_faulty_candidate(self, precision, layers):
        def forward(inputs):
            logits = self._reference(inputs)
            if fault == "shifts log-odds":
                logits[:, 0] += np.where(classify_logits(logits, run.record.model).classes, -0.5, 0.5)
            return (
                -logits
                if fault == "negates extreme inputs" and inputs["history"].max() > max_calibrated_value
                else logits
            )

        return build_candidate(self, precision, layers)._replace(
            forward=forward if precision == reduced else self._reference
        )

    monkeypatch.setattr(selection.VariantSelector, "_build_candidate", build_faulty_candidate)
    monkeypatch.setattr(selection.VariantSelector, "_rank_by_sensitivity", lambda self, _: self._layers[:2])
    monkeypatch.setattr(selection.VariantSelector, "_is_faster", lambda *_: True)
    monkeypatch.setattr(selection, "MIN_INT8_VALIDATION_FLOWS", 0)
    assert bundling.build_bundle(run, target)[0].manifest.variant.precision == ("fp32" if fault else reduced)


def test_model_without_graph_defaults_to_fp32(get_trained_run, monkeypatch):
    monkeypatch.setattr(selection, "MIN_INT8_VALIDATION_FLOWS", 0)
    bundle, report = bundling.build_bundle(TrainingRun.read_directory(get_trained_run("mhpn")))
    assert bundle.manifest.variant.precision == "fp32" and "no graph" in report.passed_over


def test_int8_does_not_clip_extreme_inputs(each_run_directory):
    bundle, (inputs, _) = (
        get_exported_bundle(each_run_directory, "onnx", "int8"),
        load_validation_case(each_run_directory),
    )
    real_shift, extreme_shift = (
        LogitDeviation([batch], CpuBackend(bundle)).measure_shift(CpuBackend(bundle, reduced=True))
        for batch in (inputs, generate_extreme_inputs(inputs, bundle.spec.scaling.clip, seed=99))
    )
    assert extreme_shift < 3 * real_shift


def test_directory_is_refused_as_output_path(get_trained_run, tmp_path):
    assert "is a directory" in invoke_cli_error(
        "export", get_trained_run("aglcnet"), "--target", "onnx", "--out", tmp_path
    )


def test_tensorrt_export_reports_that_no_engine_was_built(get_trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "edgeward.inference.backends.tensorrt.backend.REQUIRED_MODULES", ("no_such_tensorrt",)
    )
    output = invoke_cli(
        "export", get_trained_run("aglcnet"), "--target", "trt", "--out", tmp_path / "b.zip"
    ).stdout
    assert "in fp16 for trt" in output and "no engine was built or run" in output


def replace_plugins_with_gathers(job):
    """Return `job` with each plugin replaced by gathers of its dense inputs, with the same type and shape."""
    model = onnx.load_from_string(job.model)
    nodes = [
        helper.make_node("Constant", [], ["rtx_one"], value_ints=[1]),
        helper.make_node("Constant", [], ["rtx_end"], value_ints=[2**62]),
    ]
    for node in model.graph.node:
        if node.op_type not in (SUM, ATTENTION):
            nodes.append(node)
            continue
        dense_inputs, (out,) = node.input[: 1 if node.op_type == SUM else 3], node.output
        nodes.append(
            helper.make_node("Slice", [node.input[len(dense_inputs)], "rtx_one", "rtx_end"], [f"{out}/rows"])
        )
        for i, name in enumerate(dense_inputs):
            nodes.append(helper.make_node("Gather", [name, f"{out}/rows"], [f"{out}/{i}"]))
            nodes.append(helper.make_node("ReduceSum", [f"{out}/{i}", "rtx_one"], [f"{out}/{i}/sum"]))
            nodes.append(
                helper.make_node("CastLike", [f"{out}/{i}/sum", dense_inputs[0]], [f"{out}/{i}/cast"])
            )
        nodes.append(
            helper.make_node(
                "Sum", [f"{out}/0", *(f"{out}/{i}/cast" for i in range(len(dense_inputs)))], [out]
            )
        )
    graph = helper.make_graph(nodes, "dense", model.graph.input, model.graph.output, model.graph.initializer)
    return job._replace(
        model=helper.make_model(graph, opset_imports=model.opset_import, ir_version=9).SerializeToString()
    )


def test_tensorrt_rtx_builds_every_dense_stage(each_run_directory):
    log = run_in_tensorrt_rtx(
        "build",
        [
            replace_plugins_with_gathers(
                create_job(get_exported_bundle(each_run_directory, "trt", precision))
            )
            for precision in TOLERANCES
        ],
    )
    assert log.count("built ") == len(TOLERANCES), log


@pytest.mark.parametrize(("model", "operator"), [("aglcnet", ATTENTION), ("edge-sage", SUM)])
def test_tensorrt_parser_resolves_plugin_nodes(get_trained_run, model, operator):
    assert f"Successfully created plugin: {operator}" in run_in_tensorrt_rtx(
        "parse", [create_job(get_exported_bundle(get_trained_run(model), "trt", "fp16"))]
    )


@pytest.mark.parametrize("max_flows", [1, 8, 1024])
@pytest.mark.parametrize("host_count", [1, 40, 2**20])
def test_tensorrt_profile_covers_full_batches(each_run_directory, host_count, max_flows):
    spec, settings = TrainingRun.read_directory(each_run_directory).record.model, Settings()
    spec = msgspec.structs.replace(spec, window=msgspec.structs.replace(spec.window, max_flows=max_flows))
    flow_count = 2 * BATCH_FLOW_COUNT
    rows = np.repeat(simulate_traffic(0, device_count=2, duration_seconds=60).rows[:1], flow_count)
    rng = np.random.default_rng(0)
    for side in "src", "dst":
        rows[f"{side}_ip"][:, -4:] = (
            (rng.integers(0, host_count, flow_count) + (10 << 24)).astype(">u4").view("u1").reshape(-1, 4)
        )
        rows[f"{side}_port"] = rng.integers(0, min(host_count, 2**16), flow_count)
    max_row_counts, encode = (
        compute_max_row_counts(spec, BATCH_FLOW_COUNT),
        InputEncoder(spec, settings.limits),
    )
    sizes = [
        get_axis_sizes(spec.layout, encode(batch))
        for batch in FeaturePipeline(settings, spec.window).replay_recording(
            [add_packet_heads(FlowBatch(rows, {}))]
        )
    ]
    assert [size["flows"] for size in sizes] == [BATCH_FLOW_COUNT] * 2
    sizes += [get_axis_sizes(spec.layout, inputs) for _, inputs in generate_hard_cases(spec.layout)]
    assert all(size[axis] <= max_row_counts[axis] for size in sizes for axis in size)
