"""Fixtures that tests in several directories share."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from support.commands import require_condition
from support.mqtt import Mosquitto

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run in parallel processes
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of public data sets."""
    directory = os.environ.get("EDGEWARD_DATA")
    exists = directory and Path(directory).is_dir()
    require_condition(exists, "EDGEWARD_DATA does not name a directory of public data")
    return Path(directory).resolve()


@pytest.fixture
def broker(tmp_path):
    """A Mosquitto broker that runs for one test."""
    with Mosquitto(tmp_path) as mosquitto:
        yield mosquitto


@pytest.fixture(scope="session")
def simulated_flows_file(tmp_path_factory):
    """A JSON Lines file of 30 simulated minutes, with each class of attack."""
    from edgeward.records.conversion import encode_json_lines
    from edgeward.simulator.simulation import simulate_traffic

    path = tmp_path_factory.mktemp("site") / "site.jsonl"
    path.write_bytes(encode_json_lines(simulate_traffic(3, device_count=12, duration_seconds=1800)))
    return path


@pytest.fixture(scope="session")
def packet_bytes_file(tmp_path_factory):
    """A JSON Lines file of 15 simulated minutes, with synthetic packet bytes for MHPN."""
    from edgeward.records.conversion import encode_json_lines
    from edgeward.simulator.simulation import simulate_traffic
    from support.heads import add_packet_heads

    flows = add_packet_heads(simulate_traffic(5, device_count=6, duration_seconds=900))
    path = tmp_path_factory.mktemp("site") / "packet-bytes.jsonl"
    path.write_bytes(encode_json_lines(flows))
    return path


@pytest.fixture(scope="session")
def get_trained_run(simulated_flows_file, packet_bytes_file, tmp_path_factory):
    """A function that returns the directory of a three-epoch run of a model. Each model is trained once."""
    from support.commands import invoke_cli

    parent_directory = tmp_path_factory.mktemp("run")
    config_path = parent_directory / "train.yaml"
    config_path.write_text("baselines: false\noptimiser: {epochs: 3}\n")

    def get_run_directory(model_name):
        directory = parent_directory / model_name
        if not directory.exists():
            flows_file = packet_bytes_file if model_name == "mhpn" else simulated_flows_file
            invoke_cli(
                "train", flows_file, "--model", model_name, "--config", config_path, "--out", directory
            )
        return directory

    return get_run_directory


@pytest.fixture(scope="session", params=["dimk-gcn", "aglcnet"])
def run_directory(request, get_trained_run):
    """A trained run of each model that has graph attention and device history."""
    return get_trained_run(request.param)


@pytest.fixture(scope="session", params=["dimk-gcn", "edge-sage", "aglcnet", "mhpn"])
def each_run_directory(request, get_trained_run):
    """A trained run of each of the four models."""
    return get_trained_run(request.param)


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that the short ones fill the workers' remaining time."""
    slow_file_names = "test_arm64.py", "test_workstation_install.py", "test_gateway_install.py"
    items.sort(key=lambda item: item.path.name not in slow_file_names)
