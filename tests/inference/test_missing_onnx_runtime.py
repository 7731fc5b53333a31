"""Without onnxruntime, which has no Python 3.15 build, only the features that need it are refused."""

import json
import os
import sys

import pytest
from msgspec.structs import replace

from edgeward.gateway.updates.bundle_registry import BundleRegistry
from edgeward.inference.backends.onnx import explain_missing_onnx_runtime
from edgeward.inference.bundle import ONNX_MODEL_FILE, OUTPUT_NAME, Bundle, Stage
from support.bundles import create_modified_bundle
from support.commands import invoke_cli, invoke_cli_error, invoke_cli_json
from support.mqtt import GatewayProcess, SubscriberProcess


@pytest.fixture(autouse=True)
def without_onnx_runtime(monkeypatch, tmp_path):
    """Make `import onnxruntime` fail, in this process and in its children."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys\nsys.modules['onnxruntime'] = None\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


@pytest.fixture
def onnx_stage_bundle(tmp_path):
    """The path of a bundle whose only CPU stage is an ONNX file."""
    starter = Bundle.read_file()
    stages = (Stage(ONNX_MODEL_FILE, tuple(starter.spec.layout), (OUTPUT_NAME,)),)
    path = tmp_path / "onnx-stage.zip"
    Bundle.from_files(replace(starter.manifest, stages=stages), starter.files, "").write_file(path)
    return path


@pytest.mark.parametrize(("version", "fix"), [((3, 14), "pip install onnxruntime"), ((3, 15), "Python 3.14")])
def test_fix_depends_on_python_version(monkeypatch, version, fix):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", version)
        message = explain_missing_onnx_runtime()
    assert fix in message


def test_detect_runs_starter_model(simulated_flows_file):
    assert invoke_cli_json("detect", simulated_flows_file)


def test_onnx_backend_is_refused(simulated_flows_file):
    assert explain_missing_onnx_runtime() in invoke_cli_error(
        "detect", simulated_flows_file, "--backend", "onnx"
    )


def test_bundle_with_onnx_stage_is_refused(simulated_flows_file, onnx_stage_bundle):
    message = invoke_cli_error("detect", simulated_flows_file, "--bundle", onnx_stage_bundle)
    assert str(onnx_stage_bundle) in message and explain_missing_onnx_runtime() in message


def test_deployed_bundle_with_onnx_stage_is_not_withdrawn(broker, tmp_path, onnx_stage_bundle):
    state_directory, version = tmp_path / "state", Bundle.read_file(onnx_stage_bundle).version
    (state_directory / "bundles").mkdir(parents=True)
    BundleRegistry(state_directory, None).add_bundle(onnx_stage_bundle, version)
    flags = "--broker", broker.url, "--state-dir", state_directory, "--page", "off"
    assert explain_missing_onnx_runtime() in invoke_cli("run", *flags, expected_exit_code=2).stderr
    assert BundleRegistry(state_directory, None).deployed_versions == [version]


def test_export_is_refused(tmp_path):
    message = invoke_cli_error("export", tmp_path, "--target", "onnx", "--out", tmp_path / "b.zip")
    assert explain_missing_onnx_runtime() in message


def test_bench_reports_onnx_backend_as_unavailable():
    (result,) = invoke_cli_json("bench", "--seconds", 0)
    assert [entry["backend"] for entry in result["backends"]] == ["cpu"]
    assert result["unavailable"]["onnx"] == explain_missing_onnx_runtime()


def test_doctor_reports_onnx_backend_as_not_needed(broker, tmp_path):
    result = invoke_cli("doctor", "--broker", broker.url, "--state-dir", tmp_path, "--listen", 0.1, "--json")
    checks = [check for check in json.loads(result.stdout)["findings"] if check["check"] == "backend"]
    assert {check["level"] for check in checks} == {"ok"}
    assert any(explain_missing_onnx_runtime() in check["message"] for check in checks)


def test_gateway_deploys_only_bundles_without_onnx_stages(broker, tmp_path, onnx_stage_bundle):
    (keys,) = invoke_cli_json("keygen", tmp_path / "deploy.key")
    flags = "--broker", broker.url, "--key", keys["private"]
    deployed = create_modified_bundle(tmp_path / "fused.zip")
    with (
        SubscriberProcess(broker) as subscriber,
        GatewayProcess(broker, "--trust", keys["public"]) as gateway,
    ):
        subscriber.wait_for_stats()
        result = invoke_cli("deploy", onnx_stage_bundle, *flags, expected_exit_code=1)
        assert explain_missing_onnx_runtime() in result.output
        invoke_cli("deploy", deployed.origin, *flags)
        assert gateway.stop_process() == 0

    # An unavailable backend is no reason to roll the deployed bundle back.
    gateway_flags = "--broker", broker.url, "--state-dir", gateway.state_directory, "--page", "off"
    result = invoke_cli("run", *gateway_flags, "--backend", "onnx", expected_exit_code=2)
    assert explain_missing_onnx_runtime() in result.stderr
    result = invoke_cli("run", *gateway_flags, "--backend", "trt", expected_exit_code=2)
    assert "the trt backend cannot start" in result.stderr
    assert list(gateway.state_directory.rglob(f"{deployed.version}.zip"))
