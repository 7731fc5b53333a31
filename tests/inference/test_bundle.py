"""Tests that a corrupt, unsafe or missing bundle is refused with a clear message."""

import zipfile

import msgspec
import pytest

from edgeward.inference.bundle import (
    MANIFEST_FILE,
    ONNX_MODEL_FILE,
    OUTPUT_NAME,
    STARTER_PATH,
    Bundle,
    pack_arrays,
)
from support.commands import invoke_cli_error


def write_modified_starter(path, name, transform):
    """Copy the starter to `path`, applying `transform` to the content of its file `name`."""
    with zipfile.ZipFile(STARTER_PATH) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.namelist():
            target.writestr(entry, transform(source.read(entry)) if entry == name else source.read(entry))
    return path


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        (ONNX_MODEL_FILE, lambda content: content + b"\0", "does not match its hash"),
        (MANIFEST_FILE, lambda content: content[:-9], "damaged"),
        (MANIFEST_FILE, lambda content: content.replace(b'"format": 1', b'"format": 99'), "format 99"),
        (MANIFEST_FILE, lambda content: content.replace(b'"scan"', b'"a/#"'), "damaged"),
        (
            MANIFEST_FILE,
            lambda content: content.replace(b'"alone": false,', b""),
            "missing key 'model.alone'",
        ),
    ],
)
def test_modified_bundle_is_refused(tmp_path, simulated_flows_file, name, transform, message):
    assert message in invoke_cli_error(
        "detect",
        simulated_flows_file,
        "--bundle",
        write_modified_starter(tmp_path / "b.zip", name, transform),
    )


@pytest.mark.parametrize(
    ("names", "message"),
    [(["../x"], "leads out"), (["/x"], "leads out"), (["a\\b"], "leads out"), (range(1000), "1,000 files")],
)
def test_unsafe_archive_entries_are_refused(tmp_path, names, message):
    with zipfile.ZipFile(write_modified_starter(tmp_path / "b.zip", None, None), "a") as archive:
        for name in names:
            archive.writestr(str(name), b"")
    assert message in invoke_cli_error("bench", tmp_path / "b.zip")


def test_invalid_bundle_path_is_refused(broker, tmp_path, simulated_flows_file):
    assert "not a bundle" in invoke_cli_error(
        "detect", simulated_flows_file, "--bundle", simulated_flows_file
    )
    assert "a directory" in invoke_cli_error("eval", tmp_path, simulated_flows_file)
    assert "no such bundle" in invoke_cli_error(
        "run", "--bundle", tmp_path / "missing.zip", "--broker", broker.url, "--state-dir", tmp_path
    )


@pytest.mark.parametrize("backend", ["cpu", "onnx"])
def test_backend_that_fails_self_test_is_refused(tmp_path, simulated_flows_file, backend):
    bundle = Bundle.read_file()
    arrays = bundle.load_arrays("checks/hub.npz")
    arrays[OUTPUT_NAME] *= 1.5
    Bundle.from_files(bundle.manifest, bundle.files | {"checks/hub.npz": pack_arrays(arrays)}, "").write_file(
        tmp_path / "b.zip"
    )
    assert "known case 'hub'" in invoke_cli_error(
        "detect", simulated_flows_file, "--bundle", tmp_path / "b.zip", "--backend", backend
    )


def test_save_preserves_manifest(tmp_path):
    Bundle.read_file().write_file(tmp_path / "b.zip")
    assert msgspec.json.encode(Bundle.read_file(tmp_path / "b.zip").manifest) == msgspec.json.encode(
        Bundle.read_file().manifest
    )
