"""All four models: their invariants, their ablations, and their path from a file to an alert."""

from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from edgeward.config.loader import load_config
from edgeward.config.settings import Settings
from edgeward.features.pipeline import FeaturePipeline
from edgeward.inference.model import InputEncoder
from edgeward_export.bundling import build_bundle
from edgeward_train.config import TrainConfig
from edgeward_train.data.samples import GraphSample, concatenate_samples
from edgeward_train.evaluation.prediction import compute_logits
from edgeward_train.models.registry import MODELS, build_network, get_section_name
from edgeward_train.runs import RunRecord, TrainingRun
from edgeward_train.training.context_noise import swap_context
from edgeward_train.training.precision import use_supported_kernels
from support.commands import invoke_cli, invoke_cli_json
from support.heads import add_packet_heads
from support.parity import assert_gateway_matches_detect
from support.training import make_mixed_flows, prepare_flows

FLOWS = add_packet_heads(make_mixed_flows(400))
CONFIG_DIRECTORY = Path(__file__).parents[3] / "configs"
PROTOCOL_CONFIGS = [
    path for name in ("field", "paper") for path in sorted((CONFIG_DIRECTORY / name).iterdir())
]
ABLATIONS = {
    "dimk-gcn": [{"attention_depth": 0}, {"gat": False}, {"channels": 0}, {"channels": 1}, {"gru": False}],
    "edge-sage": [{"own_features": False}, {"layers": 2}, {"waves": 0}],
    "aglcnet": [{"layers": 0}, {"lstm": False}, {"cnn": False}],
    "mhpn": [{"reads": "bytes"}, {"reads": "statistics"}, {"fcn": False}],
}


def make_untrained_run(model, network_settings=None, **settings):
    data = prepare_flows(FLOWS, model, **{get_section_name(model): network_settings or {}}, **settings)
    torch.manual_seed(0)
    network = build_network(data.spec, data.config).eval()
    return TrainingRun(RunRecord(model=data.spec, config=data.config), network, list(data.validation))


def encode_flows(spec, flows, batch_size):
    """Return `flows` as samples of about `batch_size` flows, with timestamps as placeholder labels."""
    encoder = InputEncoder(spec, Settings().limits)
    pipeline = FeaturePipeline(Settings(), spec.window, batch_size)
    return [GraphSample(encoder(batch), batch.times) for batch in pipeline.replay_recording([flows])]


def compute_flow_logits(run, flows, batch_size):
    samples = encode_flows(run.record.model, flows, batch_size)
    return np.concatenate([compute_logits(run.network, sample.inputs) for sample in samples])


def export_bundle(run_directory, bundle_path):
    invoke_cli("export", run_directory, "--target", "onnx", "--precision", "fp32", "--out", bundle_path)
    return bundle_path


@pytest.mark.parametrize("model", MODELS)
def test_logits_are_independent_of_batching(model):
    run = make_untrained_run(model)
    spec, expected = run.record.model, compute_flow_logits(run, FLOWS, 1)
    np.testing.assert_allclose(compute_flow_logits(run, FLOWS, 10**6), expected, atol=1e-4)
    inputs = concatenate_samples(encode_flows(spec, FLOWS, 50), spec.layout).inputs
    np.testing.assert_allclose(compute_logits(run.network, inputs), expected, atol=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_training_step_runs_in_half_precision_and_on_another_device(model, monkeypatch):
    """The meta device substitutes for a GPU: it also rejects a tensor that was left on the CPU."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its 16-bit LSTM needs a recent CPU
    run = make_untrained_run(model)
    spec, network = run.record.model, run.network
    arrays = concatenate_samples(run.samples, spec.layout).inputs
    inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
    expected = compute_logits(network, arrays)
    for dtype in (torch.bfloat16, torch.float16):
        network.zero_grad()
        with torch.autocast("cpu", dtype):
            actual = network(**inputs).float()
        np.testing.assert_allclose(actual.detach(), expected, atol=0.1 * np.abs(expected).max())
        actual.mean().backward()
        # DDP requires a gradient for every parameter.
        assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    meta_inputs = swap_context({name: tensor.to("meta") for name, tensor in inputs.items()}, spec, 0.5)
    assert network.train().to("meta")(**meta_inputs).shape == expected.shape


@pytest.mark.parametrize("model", MODELS)
def test_isolated_flow_logits_are_independent_of_other_flows(model):
    run, indices = make_untrained_run(model, alone=True), np.arange(0, len(FLOWS), 7)
    expected = compute_flow_logits(run, FLOWS, 1024)[indices]
    np.testing.assert_allclose(compute_flow_logits(run, FLOWS[indices], 16), expected, atol=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_each_ablation_removes_parameters_and_trains_the_remainder(model):
    parameter_counts = []
    for network_settings in [{}, *ABLATIONS[model]]:
        run = make_untrained_run(model, network_settings)
        arrays = concatenate_samples(run.samples, run.record.model.layout).inputs
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
        with use_supported_kernels("bf16-mixed"):
            with torch.autocast("cpu", torch.bfloat16):
                logits = run.network.train()(**inputs)
            logits.float().square().sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in run.network.parameters())
        parameter_counts.append(sum(parameter.numel() for parameter in run.network.parameters()))
    assert max(parameter_counts[1:]) < parameter_counts[0]


@pytest.mark.parametrize(
    ("model", "network_settings"),
    [("mhpn", {"reads": "bytes"}), ("aglcnet", {"layers": 0}), ("dimk-gcn", {"gru": False, "channels": 0})],
)
def test_ablation_with_unused_input_exports(model, network_settings):
    _, report = build_bundle(make_untrained_run(model, network_settings), "onnx", "fp32")
    assert max(report.worst_error.values()) < 1e-4


@pytest.mark.parametrize("path", PROTOCOL_CONFIGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_shipped_configuration_builds_its_model(path):
    (model,) = (name for name in MODELS if path.stem.startswith(name))
    flows = add_packet_heads(make_mixed_flows(400, ("benign", "benign", "dos", "ddos")))
    data = prepare_flows(flows, model, **msgspec.to_builtins(load_config(TrainConfig, path)))
    assert data.config.split.by == {"field": "time", "paper": "random"}[path.parent.name]
    logits = compute_logits(build_network(data.spec, data.config).eval(), data.test[0].inputs)
    assert logits.shape[1] == len(data.spec.classes)


@pytest.mark.parametrize("model", ["edge-sage", "mhpn"])
def test_gateway_alerts_match_detect(get_trained_run, model, packet_bytes_file, broker, tmp_path):
    bundle_path = export_bundle(get_trained_run(model), tmp_path / "bundle.zip")
    assert_gateway_matches_detect(broker, packet_bytes_file, "--bundle", bundle_path)


def test_mhpn_learns_from_labelled_captures(data_directory, tmp_path):
    benign_capture = data_directory / "cicids2017/pcap/monday_192.168.10.5.pcap"
    scan_capture = data_directory / "lab_attacks/nmap_scan.pcapng"
    files = [f"{benign_capture}=benign", f"{scan_capture}=scan"]
    (result,) = invoke_cli_json("train", *files, "--model", "mhpn", "--epochs", 4, "--out", tmp_path / "run")
    assert result["split"] == "time-per-class"
    assert RunRecord.read_json(tmp_path / "run").model.required_fields[-1] == "head"
    bundle_path = export_bundle(tmp_path / "run", tmp_path / "bundle.zip")
    assert invoke_cli_json("eval", bundle_path, *files)[0]["macro_f1"] > 0.9
    alerts = invoke_cli_json("detect", scan_capture, "--bundle", bundle_path)
    assert "scan" in {alert["class"] for alert in alerts}
