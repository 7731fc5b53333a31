"""Training from end to end: resuming, fine-tuning, several processes, the report and invalid input."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from edgeward.base.errors import EdgewardError, InputError
from edgeward_train.data.dataset import DatasetOrigin
from edgeward_train.runs import CHECKPOINT_FILE, REPORT_FILE, WEIGHTS_FILE, RunRecord, TrainingRun
from edgeward_train.training.checkpoints import SafetensorsCheckpointIO
from edgeward_train.training.fitting import TrainingModule
from edgeward_train.training.workflow import train_model
from support.commands import invoke_cli, invoke_cli_error, invoke_cli_json
from support.training import make_mixed_flows, make_train_config, write_flows


@pytest.fixture(scope="module")
def flows_file(tmp_path_factory):
    """A file of labelled flows, whose name the report must escape."""
    return write_flows(make_mixed_flows(), tmp_path_factory.mktemp("flows") / "<b>flows.jsonl")


@pytest.fixture(scope="module")
def aglcnet_run(flows_file):
    """The directory of a four-epoch run of AGLCNet on `flows_file`."""
    directory = flows_file.parent / "run"
    invoke_cli("train", flows_file, "--model", "aglcnet", "--epochs", 4, "--out", directory)
    return directory


def test_resumed_run_equals_uninterrupted_run(aglcnet_run, flows_file, tmp_path):
    command = ["train", flows_file, "--model", "aglcnet", "--out", tmp_path / "run"]
    invoke_cli(*command, "--epochs", 2)
    assert "other data, settings or model" in invoke_cli_error(*command, "--seed", 1, "--resume")
    assert "2 epochs already" in invoke_cli_error(*command, "--epochs", 1, "--resume")
    invoke_cli(*command, "--epochs", 4, "--resume")
    assert RunRecord.read_json(tmp_path / "run") == RunRecord.read_json(aglcnet_run)
    assert (tmp_path / "run" / WEIGHTS_FILE).read_bytes() == (aglcnet_run / WEIGHTS_FILE).read_bytes()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_stops_training_with_error_and_run_resumes(tmp_path, monkeypatch, request, signal_number):
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning leaves it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, original_handler))

    def signal_after_first_epoch(module):
        if module.history:
            signal.raise_signal(signal_number)

    with monkeypatch.context() as patch, pytest.raises(EdgewardError, match="stopped"):
        patch.setattr(TrainingModule, "on_train_epoch_start", signal_after_first_epoch)
        train_model([make_mixed_flows()], "edge-sage", make_train_config(), tmp_path)
    run = train_model([make_mixed_flows()], "edge-sage", make_train_config(), tmp_path, resume=True)
    assert len(run.record.history) == 3


def test_training_stops_early_when_validation_loss_stalls(tmp_path):
    mislabelled_flows = make_mixed_flows().with_column("label", make_mixed_flows(seed=1).extra["label"])
    run = train_model(
        [mislabelled_flows], "edge-sage", make_train_config(optimiser={"patience": 1}), tmp_path
    )
    assert len(run.record.history) < 10


def test_report_is_self_contained_and_shows_recorded_metrics(aglcnet_run):
    html, record = (aglcnet_run / REPORT_FILE).read_text("utf-8"), RunRecord.read_json(aglcnet_run)
    assert not re.search(r"<script|<link|<img|<b>|https?:|\bnan\b", html)
    assert "&lt;b&gt;flows.jsonl" in html
    assert html.count("<svg") == 4
    assert [metrics.flows for metrics in record.baselines.values()] == [record.scores["test"].flows] * 2
    for name, metrics in record.baselines.items():
        assert metrics.macro_f1 > 0.9
        row = html.partition(f"LightGBM on {name}".replace("'", "&#39;"))[2].partition("</tr>")[0]
        assert f"{metrics.macro_f1:.4f}" in row


def test_fine_tuning_learns_new_class_and_retains_parent_classes(aglcnet_run, flows_file, tmp_path):
    site_flows = make_mixed_flows(classes=("benign", "benign", "c2"), seed=2)
    command = ["train", write_flows(site_flows, tmp_path / "site.jsonl"), "--from", aglcnet_run]
    tuned_run, bundle_path = tmp_path / "tuned", tmp_path / "bundle.zip"
    (result,) = invoke_cli_json(*command, "--model", "aglcnet", "--epochs", 10, "--out", tuned_run)
    assert RunRecord.read_json(tuned_run).model.scaling == RunRecord.read_json(aglcnet_run).model.scaling
    assert result["test"]["classes"]["c2"]["f1"] > 0.9
    invoke_cli("export", tuned_run, "--target", "onnx", "--precision", "fp32", "--out", bundle_path)
    assert invoke_cli_json("eval", bundle_path, flows_file)[0]["classes"]["scan"]["recall"] > 0.8


def test_fine_tuning_refuses_parent_of_another_model(aglcnet_run, flows_file, tmp_path):
    options = ["--model", "mhpn", "--from", aglcnet_run, "--out", tmp_path / "run"]
    assert "--model is mhpn, but the run given to --from is of aglcnet" in invoke_cli_error(
        "train", flows_file, *options
    )


def test_fine_tuning_starts_from_parent_weights_and_accepts_benign_only_data(aglcnet_run, tmp_path):
    config_path, tuned_run = tmp_path / "frozen.yaml", tmp_path / "tuned"
    config_path.write_text("optimiser: {learning_rate: 1e-9, epochs: 1}")
    site_file = write_flows(make_mixed_flows(classes=("benign",)), tmp_path / "site.jsonl")
    options = ["--model", "aglcnet", "--from", aglcnet_run, "--config", config_path, "--out", tuned_run]
    invoke_cli("train", site_file, *options)
    expected = safetensors.numpy.load_file(aglcnet_run / WEIGHTS_FILE)
    actual = safetensors.numpy.load_file(tuned_run / WEIGHTS_FILE)
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], atol=1e-6)


def test_fine_tuning_context_model_refuses_data_without_timestamps(aglcnet_run, tmp_path):
    origin, parent = (
        DatasetOrigin(missing_fields=frozenset({"times"})),
        TrainingRun.read_directory(aglcnet_run),
    )
    with pytest.raises(InputError, match="has no times"):
        train_model(
            [make_mixed_flows()], "aglcnet", make_train_config(), tmp_path, origin=origin, parent=parent
        )


def test_two_processes_share_each_epoch_in_mixed_precision(flows_file, tmp_path):
    config_path, distributed_run, single_run = tmp_path / "train.yaml", tmp_path / "two", tmp_path / "one"
    config_path.write_text("baselines: false\noptimiser: {precision: bf16-mixed, epochs: 5}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    options = ["--model", "edge-sage", "--config", config_path, "--out", distributed_run, "--json"]
    process = subprocess.run(
        [*torchrun, "-m", "--", "edgeward", "train", flows_file, *options],
        capture_output=True,
        timeout=600,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert process.returncode == 0, process.stderr.decode()
    assert json.loads(process.stdout)["test"]["attack_f1"] > 0.9

    train_model([make_mixed_flows()], "edge-sage", make_train_config(optimiser={"epochs": 1}), single_run)
    distributed_steps, single_steps = (
        SafetensorsCheckpointIO().load_checkpoint(directory / CHECKPOINT_FILE)["global_step"]
        for directory in (distributed_run, single_run)
    )
    assert distributed_steps / 5 == np.ceil(single_steps / 2)


def test_run_directory_contains_no_pickle(aglcnet_run):
    for path in aglcnet_run.iterdir():
        assert path.suffix in (".json", ".html") or safetensors.numpy.load(path.read_bytes())


@pytest.mark.parametrize(
    ("label_suffix", "model", "message"),
    [
        ("=benign", "aglcnet", "needs two classes"),
        ("=unknown", "mhpn", "no flow has a label"),
        ("", "gcn", "no model 'gcn'"),
    ],
)
def test_invalid_input_is_refused_without_creating_run(flows_file, tmp_path, label_suffix, model, message):
    options = ["--model", model, "--out", tmp_path / "run"]
    assert message in invoke_cli_error("train", f"{flows_file}{label_suffix}", *options)
    assert not (tmp_path / "run").exists()


def test_glob_pattern_labels_every_matching_file(tmp_path):
    for name, flow_count in {"a-1": 1, "a-2": 2, "b": 4, "[b]": 8}.items():
        write_flows(make_mixed_flows(flow_count), tmp_path / name)
    for pattern, flow_count in {"a-*": 3, "[b]": 8}.items():
        flows = invoke_cli_json("convert", tmp_path / f"{pattern}=c2")
        assert [flow["label"] for flow in flows] == ["c2"] * flow_count
    assert "c-*: No such file" in invoke_cli_error("convert", tmp_path / "c-*=c2")


def test_invalid_input_is_refused_without_importing_pytorch(flows_file, tmp_path):
    script = (
        "import sys\nfrom edgeward.cli import main\n"
        "try: main()\nfinally: print(*{'torch', 'lightning'} & set(sys.modules))"
    )
    for message, arguments in {
        "two classes": ["train", f"{flows_file}=benign", "--model", "Edge_SAGE"],
        "not a run": ["export", tmp_path, "--target", "onnx"],
    }.items():
        command = [sys.executable, "-c", script, *arguments, "--out", tmp_path / "out"]
        process = subprocess.run(command, capture_output=True, text=True)
        assert message in process.stderr
        assert (process.returncode, process.stdout.strip()) == (2, "")


def test_existing_run_is_not_overwritten(aglcnet_run, flows_file):
    assert "not empty" in invoke_cli_error("train", flows_file, "--model", "aglcnet", "--out", aglcnet_run)


def test_export_refuses_corrupt_weights(aglcnet_run, tmp_path):
    directory = shutil.copytree(aglcnet_run, tmp_path / "run")
    (directory / WEIGHTS_FILE).write_bytes(b"junk")
    assert "damaged" in invoke_cli_error("export", directory, "--target", "onnx", "--out", tmp_path / "b.zip")
