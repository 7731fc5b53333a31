"""Installs the workstation extra as the README says, and takes a model from training to live alerts."""

import json
import re
import shlex
import shutil

import pytest

from support.environments import REPOSITORY_ROOT, create_environment, run_command
from support.mqtt import GatewayProcess, SubscriberProcess


@pytest.fixture
def bin_directory(user_directory):
    readme = (REPOSITORY_ROOT / "README.md").read_text()
    (python_version,) = re.findall(r"^uv venv --seed --python (\S+)", readme, re.MULTILINE)
    (pip_arguments,) = re.findall(r"^pip (install .*\[export\].*)$", readme, re.MULTILINE)
    directory = create_environment(user_directory / "venv", python_version)
    run_command(directory / "pip", *shlex.split(pip_arguments, comments=True), cwd=REPOSITORY_ROOT)
    yield directory
    shutil.rmtree(directory.parent)  # pytest would keep these 5 GB


def test_model_trained_in_new_install_is_deployed_and_alerts(bin_directory, broker, data_directory):
    def run_edgeward(*arguments):
        output = run_command(bin_directory / "edgeward", *arguments, "--json")
        return [json.loads(line) for line in output.splitlines()]

    traffic_path = data_directory / "unsw_nb15/raw_contiguous_10k.csv.gz"
    run_edgeward("train", traffic_path, "--model", "aglcnet", "--epochs", 10, "--out", "run")
    (bundle,) = run_edgeward("export", "run", "--target", "trt", "--out", "bundle.zip")
    (keys,) = run_edgeward("keygen", "deploy.key")

    gateway = GatewayProcess(broker, "--trust", keys["public"])
    gateway.command[0] = bin_directory / "python"
    with SubscriberProcess(broker) as subscriber, gateway:
        subscriber.wait_for_status("online")
        run_edgeward("deploy", "bundle.zip", "--key", keys["private"], "--broker", broker.url)
        (summary,) = run_edgeward("send", traffic_path, "--broker", broker.url)
        subscriber.wait_for_stats(flows_scored=summary["flows"], backend="cpu")
        assert {alert["model"]["version"] for alert in subscriber.read_alerts()} == {bundle["version"]}
