"""Runs and bundles from an earlier release load without loss. If a test fails, fix the code, not the archive.

`make_runs.py` describes the archive's contents.
"""

import json
import shutil
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from edgeward.base.errors import InputError
from edgeward.inference.bundle import Bundle
from edgeward_train.evaluation.prediction import compute_logits
from edgeward_train.models.weights import get_stored_keys
from edgeward_train.runs import TrainingRun
from edgeward_train.training.checkpoints import SafetensorsCheckpointIO
from edgeward_train.training.fitting import TrainingModule
from support.commands import invoke_cli, invoke_cli_error, invoke_cli_json

ARCHIVE = Path(__file__).with_name("runs-format-1.zip")
with zipfile.ZipFile(ARCHIVE) as _archive:
    _NAMES = _archive.namelist()
RUN_NAMES = [name.removesuffix("/run/run.json") for name in _NAMES if name.endswith("/run/run.json")]
BUNDLE_NAMES = [name for name in _NAMES if name.endswith(".zip")]
MODEL_NAMES = ["dimk-gcn", "edge-sage", "aglcnet", "mhpn"]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """The directory of the extracted archive. Tests copy what they modify."""
    directory = tmp_path_factory.mktemp("runs-format-1")
    with zipfile.ZipFile(ARCHIVE) as file:
        file.extractall(directory)
    return directory


def read_json(path):
    return json.loads(path.read_text())


def assert_same_tensors(actual_path, expected_path):
    actual, expected = map(safetensors.numpy.load_file, (actual_path, expected_path))
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_array_equal(actual[key], expected[key], err_msg=key, strict=True)


def assert_same_scores(bundle_path, expected_path, archive):
    """Allow two predictions to differ, as int8 rounding depends on the processor."""
    (actual,), expected = (
        invoke_cli_json("eval", bundle_path, archive / "traffic.jsonl"),
        read_json(expected_path),
    )
    assert list(actual["classes"]) == list(expected["classes"])
    np.testing.assert_allclose(actual["confusion"], expected["confusion"], atol=2)


def build_train_command(archive, model, output_directory):
    options = ["--model", model, "--config", archive / model / "config.yaml", "--out", output_directory]
    return ["train", archive / "traffic.jsonl", *options]


def test_archive_has_every_model_ablation_and_target():
    assert set(MODEL_NAMES) < set(RUN_NAMES)
    assert (len(RUN_NAMES), len(BUNDLE_NAMES)) == (18, 8)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_run_round_trips_every_field_and_tensor(archive, name, tmp_path):
    stored = archive / name / "run"
    TrainingRun.read_directory(stored).write_directory(tmp_path)
    assert read_json(tmp_path / "run.json") == read_json(stored / "run.json")
    for file_name in ("weights.safetensors", "samples.safetensors"):
        assert_same_tensors(tmp_path / file_name, stored / file_name)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_network_reproduces_recorded_logits(archive, name):
    run = TrainingRun.read_directory(archive / name / "run")
    actual = np.concatenate([compute_logits(run.network, sample.inputs) for sample in run.samples])
    expected = safetensors.numpy.load_file(archive / name / "logits.safetensors")["logits"]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)  # rounding depends on the processor


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_bundle_round_trips_its_manifest_and_reproduces_recorded_scores(archive, name):
    with zipfile.ZipFile(archive / name) as file:
        stored_manifest = json.loads(file.read("manifest.json"))
    assert json.loads(msgspec.json.encode(Bundle.read_file(archive / name).manifest)) == stored_manifest
    assert_same_scores(archive / name, (archive / name).with_suffix(".json"), archive)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_export_reproduces_scores_and_names_layers_by_stored_keys(archive, model, tmp_path):
    stored, path = archive / model, tmp_path / "bundle.zip"
    invoke_cli("export", stored / "run", "--target", "onnx", "--precision", "int8", "--out", path)
    assert_same_scores(path, stored / "onnx.json", archive)
    graph = Bundle.read_file(path).files["model.onnx"]
    for key, stored_key in get_stored_keys(TrainingRun.read_directory(stored / "run").network).items():
        assert key == stored_key or key.encode() not in graph


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_resume_restores_whole_checkpoint_and_reproduces_next_epoch(archive, model, tmp_path, monkeypatch):
    run_directory = shutil.copytree(archive / model / "run", tmp_path / "run")
    on_train_start = TrainingModule.on_train_start

    def save_restored_state(module):
        module.trainer.save_checkpoint(tmp_path / "restored.ckpt")
        on_train_start(module)

    monkeypatch.setattr(TrainingModule, "on_train_start", save_restored_state)
    invoke_cli(*build_train_command(archive, model, run_directory), "--resume", "--epochs", 3)

    stored = SafetensorsCheckpointIO().load_checkpoint(archive / model / "run/resume.ckpt")
    restored = SafetensorsCheckpointIO().load_checkpoint(tmp_path / "restored.ckpt")
    for key in ("state_dict", "best", "random", "history", "global_step"):
        torch.testing.assert_close(restored[key], stored[key], rtol=0, atol=0)
    adam_states = [checkpoint["optimizer_states"][0]["state"] for checkpoint in (restored, stored)]
    torch.testing.assert_close(*adam_states, rtol=0, atol=0)
    assert restored["lr_schedulers"][0]["best"] == stored["lr_schedulers"][0]["best"]
    # Adam's state is stored by parameter index, so this also fails if the parameters are reordered.
    history = read_json(run_directory / "run.json")["history"]
    torch.testing.assert_close(history, read_json(archive / model / "resumed.json"), rtol=5e-3, atol=0)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_fine_tuning_starts_from_stored_weights(archive, model, tmp_path):
    (tmp_path / "frozen.yaml").write_text("baselines: false\noptimiser: {learning_rate: 1e-9, epochs: 1}")
    options = ["--model", model, "--config", tmp_path / "frozen.yaml", "--from", archive / model / "run"]
    invoke_cli("train", archive / "traffic.jsonl", *options, "--out", tmp_path / "run")
    actual, expected = (
        dict(TrainingRun.read_directory(directory / "run").network.named_parameters())
        for directory in (tmp_path, archive / model)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("file_name", "key", "value", "message"),
    [
        ("weights", "mix.1.bias", None, "missing key 'mix.1.bias'"),
        ("weights", "extra.weight", np.ones(1), "unknown key 'extra.weight'"),
        ("weights", "mix.1.bias", np.ones(9), r"'mix.1.bias' has shape \[9\], expected \[4\]"),
        ("samples", "1/labels", None, "missing key '1/labels'"),
        ("samples", "0/extra", np.ones(1), "unknown key '0/extra'"),
    ],
)
def test_tensor_file_that_violates_schema_is_refused(archive, tmp_path, file_name, key, value, message):
    path = shutil.copytree(archive / "aglcnet/run", tmp_path / "run") / f"{file_name}.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes()) | {key: value}
    safetensors.numpy.save_file({name: array for name, array in tensors.items() if array is not None}, path)
    with pytest.raises(InputError, match=message):
        TrainingRun.read_directory(path.parent)


@pytest.mark.parametrize("key", ["notes", "model.calibration", "model.scaling.log", "config.aglcnet.heads"])
def test_record_with_missing_or_unknown_key_is_refused(archive, tmp_path, key):
    path = shutil.copytree(archive / "aglcnet/run", tmp_path / "run") / "run.json"
    section = document = read_json(path)
    *parents, name = key.split(".")
    for parent in parents:
        section = section[parent]
    value = section.pop(name)
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"missing key '{key}'"):
        TrainingRun.read_directory(path.parent)
    section |= {name: value, "extra": 1}
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=r"unknown.*extra"):
        TrainingRun.read_directory(path.parent)


@pytest.mark.parametrize(("section", "key"), [("state_dict", "average.mix.1.bias"), ("best", "mix.1.bias")])
def test_checkpoint_with_missing_or_unknown_key_is_refused(archive, tmp_path, section, key):
    path = shutil.copytree(archive / "aglcnet/run", tmp_path / "run") / "resume.ckpt"
    checkpoint = SafetensorsCheckpointIO().load_checkpoint(path)
    checkpoint[section]["extra"] = checkpoint[section].pop(key)
    SafetensorsCheckpointIO().save_checkpoint(checkpoint, path)
    message = invoke_cli_error(*build_train_command(archive, "aglcnet", path.parent), "--resume")
    assert f"missing key '{key}', unknown key 'extra'" in message


def test_attribute_without_stored_name_is_an_error(archive):
    network = TrainingRun.read_directory(archive / "aglcnet/run").network
    network.extra_layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="no entry for the attribute 'extra_layer'"):
        get_stored_keys(network)
