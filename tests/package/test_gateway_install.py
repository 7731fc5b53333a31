"""Installs the gateway from a wheel and from a git URL, on the oldest and the newest Python versions."""

import json
import subprocess
import sys

import pytest

from support.commands import invoke_cli_json, require_tool
from support.environments import REPOSITORY_ROOT, create_environment, run_command
from support.mqtt import GatewayProcess, SubscriberProcess


@pytest.fixture(scope="module")
def wheel_url(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("wheel")
    run_command(sys.executable, "-m", "build", "--wheel", "--outdir", output_directory, REPOSITORY_ROOT)
    return next(output_directory.glob("*.whl")).as_uri()


def assert_refused(command, expected_text):
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert expected_text in result.stderr


@pytest.mark.parametrize("python_version", ["3.10", "3.14", "3.15"])
def test_installed_gateway_alerts_without_torch(
    broker, simulated_flows_file, user_directory, wheel_url, python_version
):
    bin_directory = create_environment(user_directory / "venv", python_version)
    pip, edgeward = bin_directory / "pip", bin_directory / "edgeward"

    require_tool("git")
    run_command(pip, "install", f"edgeward @ git+file://localhost{REPOSITORY_ROOT}")
    assert "edgeward" in run_command(edgeward, "--version")
    run_command(pip, "uninstall", "--yes", "edgeward")
    run_command(pip, "install", f"edgeward[demo] @ {wheel_url}")
    assert not list(user_directory.glob("venv/lib/*/site-packages/torch*"))

    alerts = [json.loads(line) for line in run_command(edgeward, "demo", "--json").splitlines()]
    assert {"scan", "dos"} <= {alert["class"] for alert in alerts}

    gateway = GatewayProcess(broker)
    gateway.command[0] = bin_directory / "python"
    with SubscriberProcess(broker) as subscriber, gateway:
        subscriber.wait_for_status("online")
        (summary,) = invoke_cli_json("send", simulated_flows_file, "--broker", broker.url)
        subscriber.wait_for_stats(flows_scored=summary["flows"], backend="cpu")
        assert subscriber.read_alerts()

    assert_refused([edgeward, "train", simulated_flows_file, "--model", "aglcnet", "--out", "run"], "[train]")
    if python_version == "3.15":
        assert_refused([edgeward, "detect", simulated_flows_file, "--backend", "onnx"], "3.14")
