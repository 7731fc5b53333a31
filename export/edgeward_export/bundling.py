"""Builds a bundle from a training run, and refuses it unless every backend agrees with PyTorch."""

import msgspec
import numpy as np
import onnx

from edgeward.base.errors import EdgewardError
from edgeward.features.graphs.layout import NamedArrays
from edgeward.inference.backends.cpu.backend import FLOAT_DIRECTORY, CpuBackend
from edgeward.inference.backends.onnx import OnnxBackend
from edgeward.inference.backends.tensorrt.backend import TrtBackend, get_unavailable_reason
from edgeward.inference.backends.tensorrt.job import GpuUnavailableError
from edgeward.inference.bundle import (
    ONNX_MODEL_FILE,
    OUTPUT_NAME,
    Bundle,
    BundleManifest,
    ExportTarget,
    Precision,
    pack_arrays,
)
from edgeward.inference.self_test import (
    CHECKS_DIRECTORY,
    TOLERANCES,
    VARIANT_OUTPUT_NAME,
    compute_relative_error,
)
from edgeward_export.cpu.stages import build_stages
from edgeward_export.onnx_graph.standard_operators import expand_fused_operators
from edgeward_export.onnx_graph.tracing import trace_network
from edgeward_export.variants.accuracy import AccuracyLoss, AccuracyValidator, ForwardFunction
from edgeward_export.variants.selection import VariantCandidate, VariantSelector
from edgeward_export.variants.synthetic_cases import generate_hard_cases
from edgeward_export.variants.tensorrt_graph import build_tensorrt_graph, create_tensorrt_simulator
from edgeward_train.data.samples import GraphSample, concatenate_samples
from edgeward_train.evaluation.prediction import compute_logits
from edgeward_train.runs import TrainingRun

_MAX_BATCH_COUNT = 16
_MAX_VALIDATION_FLOWS = 65_536
_CHECK_FLOW_COUNT = 64  # the bundle stores the validation sample that is nearest to this size


class ExportReport(msgspec.Struct):
    """What an export verified. The field names are those of `edgeward export --json`."""

    real_flows: int
    hard_cases: list[str]
    worst_error: dict[str, float]  # against PyTorch, for each float32 implementation
    cost: AccuracyLoss  # of the variant's precision
    engine: str | None = None  # for TensorRT: the platform on which an engine ran, or why none did
    passed_over: str | None = None  # with the default precision: why a reduced one was not selected


def build_bundle(
    run: TrainingRun, target: ExportTarget = "onnx", precision: Precision | None = None
) -> tuple[Bundle, ExportReport]:
    """Export `run` for `target`, in `precision` or by default the fastest safe one.

    Raise EdgewardError if a backend disagrees with PyTorch, or if `precision` loses too much accuracy.
    """
    spec = run.record.model
    traced = trace_network(run.network, spec.layout)
    hard_cases = dict(generate_hard_cases(spec.layout))
    check_sample = min(run.samples, key=lambda sample: abs(len(sample.labels) - _CHECK_FLOW_COUNT))
    checks = {
        f"{CHECKS_DIRECTORY}{name}.npz": {**inputs, OUTPUT_NAME: compute_logits(run.network, inputs)}
        for name, inputs in {**hard_cases, "real-windows": check_sample.inputs}.items()
    }
    float_bundle = _build_float_bundle(run, traced, checks)

    batches = _build_validation_batches(run)
    forwards: dict[str, ForwardFunction] = {
        "onnx": OnnxBackend(float_bundle),
        "cpu": CpuBackend(float_bundle),
    }
    if target == "trt":
        forwards["trt graph"] = create_tensorrt_simulator(build_tensorrt_graph(traced))
    cases = [*hard_cases.items(), *(("real-windows", batch.inputs) for batch in batches)]
    max_errors = _compare_with_pytorch(forwards, run, cases)

    selector = VariantSelector(float_bundle, traced, batches, target)
    candidate, loss, fallback_reason = (
        selector.select_for_precision(precision) if precision else selector.select_default()
    )
    bundle = _add_variant(float_bundle, candidate, checks)
    engine_result = _verify_engine(bundle, run.samples) if target == "trt" else None
    return bundle, ExportReport(
        loss.flows, list(hard_cases), max_errors, loss, engine_result, fallback_reason
    )


def _build_validation_batches(run: TrainingRun) -> list[GraphSample]:
    """Return batches that each span the whole validation split, which is subsampled if it is large."""
    stride = sum(len(sample.labels) for sample in run.samples) // _MAX_VALIDATION_FLOWS + 1
    samples = run.samples[::stride]
    batch_count = min(_MAX_BATCH_COUNT, len(samples))
    layout = run.record.model.layout
    return [concatenate_samples(samples[start::batch_count], layout) for start in range(batch_count)]


def _build_float_bundle(run: TrainingRun, traced: onnx.ModelProto, checks: dict[str, NamedArrays]) -> Bundle:
    spec, standard_model = run.record.model, expand_fused_operators(traced)
    onnx.checker.check_model(standard_model)
    stages, files = build_stages(traced, FLOAT_DIRECTORY)
    files[ONNX_MODEL_FILE] = standard_model.SerializeToString()
    files |= {name: pack_arrays(arrays) for name, arrays in checks.items()}
    scores = msgspec.to_builtins(run.record.scores)
    manifest = BundleManifest(model=spec, fields=spec.required_fields, stages=stages, scores=scores)
    return Bundle.from_files(manifest, files, "the new bundle")


def _add_variant(bundle: Bundle, candidate: VariantCandidate, checks: dict[str, NamedArrays]) -> Bundle:
    """Return `bundle` with the files of `candidate`, and with its logits added to each of `checks`."""
    files = bundle.files | candidate.files
    if candidate.files:
        for name, arrays in checks.items():
            logits = candidate.forward({key: arrays[key] for key in bundle.spec.layout})
            if not np.isfinite(logits).all():
                raise EdgewardError(
                    f"no bundle was written: in {candidate.variant.precision} the model overflows on {name}. "
                    "Choose --precision fp32."
                )
            files[name] = pack_arrays(arrays | {VARIANT_OUTPUT_NAME: logits})
    # The version is a hash of the manifest as a gateway decodes it, where an integer 1 has become 1.0.
    encoded_manifest = msgspec.json.encode(
        msgspec.structs.replace(bundle.manifest, variant=candidate.variant)
    )
    return Bundle.from_files(msgspec.json.decode(encoded_manifest, type=BundleManifest), files, bundle.origin)


def _compare_with_pytorch(
    forwards: dict[str, ForwardFunction], run: TrainingRun, cases: list[tuple[str, NamedArrays]]
) -> dict[str, float]:
    """Return the largest error of each of `forwards` on `cases`. Raise EdgewardError if one is too large."""
    max_errors, tolerance = dict.fromkeys(forwards, 0.0), TOLERANCES["fp32"]
    for case_name, inputs in cases:
        expected = compute_logits(run.network, inputs)
        for name, forward in forwards.items():
            error = compute_relative_error(forward(inputs), expected)
            if error > tolerance:
                raise EdgewardError(
                    f"no bundle was written: the {name} implementation differs from PyTorch by {error:.2g} "
                    f"on the case {case_name!r}, over the tolerance of {tolerance:g}"
                )
            max_errors[name] = max(max_errors[name], error)
    return max_errors


def _verify_engine(bundle: Bundle, samples: list[GraphSample]) -> str:
    """Build a TensorRT engine if this machine can, and return a sentence with the result.

    Raise EdgewardError if the engine fails its self-test or loses too much accuracy on `samples`.
    """
    if reason := get_unavailable_reason(bundle):
        return f"no engine was built or run: {reason}"
    try:
        backend = TrtBackend(bundle).wait_until_ready()
    except GpuUnavailableError as error:
        return f"no engine was built or run: {error}"
    loss = AccuracyValidator(bundle.spec, samples, CpuBackend(bundle)).measure_loss(backend)
    if not loss.is_acceptable():
        raise EdgewardError(
            f"no bundle was written: with {backend.platform}, {loss}. Choose a higher --precision."
        )
    return f"an engine was built with {backend.platform}, and reproduced the known outputs. With it, {loss}"
