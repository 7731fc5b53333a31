"""Time each model's forward pass on the CPU backend, in eager PyTorch and as a stock ONNX export."""

import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import msgspec
import onnxruntime
import torch
from torch_geometric.index import ptr2index

from edgeward.config.settings import Settings
from edgeward.features.graphs.layout import NamedArrays
from edgeward.features.pipeline import FeaturePipeline
from edgeward.features.windows import WindowSettings
from edgeward.inference.backend_registry import open_backend
from edgeward.inference.model import InputEncoder
from edgeward.inference.self_test import compute_relative_error
from edgeward.simulator.simulation import simulate_traffic
from edgeward_export.bundling import build_bundle
from edgeward_train.config import OptimiserSettings, TrainConfig
from edgeward_train.evaluation.prediction import compute_logits
from edgeward_train.layers import operators
from edgeward_train.models.registry import MODELS
from edgeward_train.runs import TrainingRun
from edgeward_train.training.workflow import train_model
from support.heads import add_packet_heads

ForwardPass = Callable[[NamedArrays], object]

WINDOW_FLOW_COUNTS = (64, 512, 4096)  # the stock export is timed only on the last
ROUND_COUNT = 15
CALLS_PER_ROUND = 5


def benchmark_model_steps() -> Iterator[dict[str, object]]:
    """Train each model briefly on simulated traffic, in its default shape. Yield a row per window size."""
    config = TrainConfig(baselines=False, optimiser=OptimiserSettings(epochs=5))
    for model_name in MODELS:
        flows = add_packet_heads(simulate_traffic(1)) if model_name == "mhpn" else simulate_traffic(1)
        with tempfile.TemporaryDirectory() as directory:
            yield from _benchmark_run(train_model([flows], model_name, config, Path(directory)))


def _benchmark_run(run: TrainingRun) -> Iterator[dict[str, object]]:
    """Yield the rows for one model. "default" is what `export --target onnx` selects with no --precision."""
    torch.set_num_threads(1)
    fp32_backend, default_backend = (
        open_backend(build_bundle(run, "onnx", precision)[0], "cpu") for precision in ("fp32", None)
    )
    for flow_count in WINDOW_FLOW_COUNTS:
        inputs = _build_window_inputs(run, flow_count)
        passes: list[ForwardPass] = [partial(compute_logits, run.network), fp32_backend, default_backend]
        with _precompute_edge_targets(inputs):
            if flow_count == WINDOW_FLOW_COUNTS[-1]:
                passes.append(_export_stock_onnx(run, inputs))
            eager_seconds, fp32_seconds, default_seconds, *stock_seconds = _time_interleaved(
                *(partial(forward, inputs) for forward in passes)
            )
        yield {
            "model": run.record.model.name,
            "flows": flow_count,
            "eager ms": round(eager_seconds * 1e3, 3),
            "fp32 ms": round(fp32_seconds * 1e3, 3),
            "default": default_backend.precision,
            "default ms": round(default_seconds * 1e3, 3),
            "eager / fp32": round(eager_seconds / fp32_seconds, 1),
            "eager / default": round(eager_seconds / default_seconds, 1),
            "stock ONNX / default": round(stock_seconds[0] / default_seconds, 1) if stock_seconds else "",
        }


def _precompute_edge_targets(inputs: NamedArrays) -> AbstractContextManager:
    """Return a patch that serves each edge's target index from a cache.

    PyTorch Geometric normally receives these indices as an input, so computing them must not be timed.
    """
    rowptrs = [torch.from_numpy(array).long() for name, array in inputs.items() if name.endswith("rowptr")]
    targets = {(len(rowptr), int(rowptr[-1])): ptr2index(rowptr) for rowptr in rowptrs}
    return patch.object(operators, "_get_edge_targets", lambda rowptr, cols: targets[len(rowptr), len(cols)])


def _export_stock_onnx(run: TrainingRun, inputs: NamedArrays) -> ForwardPass:
    """Export the unmodified network for the static shapes of `inputs`, and load it in ONNX Runtime."""
    example_inputs = {name: torch.from_numpy(array) for name, array in inputs.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(run.network, kwargs=example_inputs, verbose=False)
        assert program is not None
        model = program.model_proto
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # errors only
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert compute_relative_error(session.run(None, inputs)[0], compute_logits(run.network, inputs)) < 1e-3
    return partial(session.run, None)


def _build_window_inputs(run: TrainingRun, flow_count: int) -> NamedArrays:
    """Return the model inputs for a full window of a simulated plant that no model was trained on.

    It is the last of several windows, so that its features and its graph have a history.
    """
    settings = Settings()
    window = WindowSettings(seconds=3600, max_flows=flow_count)
    spec = msgspec.structs.replace(run.record.model, window=window)
    encoder = InputEncoder(spec, settings.limits)
    flows = simulate_traffic(99, device_count=2000, duration_seconds=300)[: 8 * 4096]
    flows = add_packet_heads(flows) if "head" in spec.layout else flows
    *_, inputs = map(encoder, FeaturePipeline(settings, spec.window, flow_count).replay_recording([flows]))
    return inputs


def _time_interleaved(*functions: Callable[[], object]) -> list[float]:
    """Return the median CPU seconds per call of each of `functions`, which alternate in every round."""
    samples_by_function: list[list[float]] = [[] for _ in functions]
    for _ in range(ROUND_COUNT):
        for function, samples in zip(functions, samples_by_function, strict=True):
            function()  # an untimed warm-up
            start_time = time.process_time()
            for _ in range(CALLS_PER_ROUND):
                function()
            samples.append((time.process_time() - start_time) / CALLS_PER_ROUND)
    return [statistics.median(samples) for samples in samples_by_function]
