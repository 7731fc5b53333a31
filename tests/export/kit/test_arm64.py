"""The JetPack 6 kit in an arm64 root under qemu, on a six-core Orin Nano with two cores offline.

Numba's compiler takes minutes under emulation, so there is one gateway, started once.
"""

import subprocess
import sys

import pytest

from support.commands import invoke_cli, invoke_cli_json, require_tool, wait_until
from support.images import (
    add_base_system,
    create_image_broker,
    read_role_environment,
    read_unit_values,
    run_install_script,
    write_file,
)
from support.mqtt import LoggedProcess, SubscriberProcess

CORE_COUNT, ONLINE_CORE_COUNT = 6, 4
CPUINFO_TEMPLATE = """processor\t: {}
BogoMIPS\t: 62.50
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd42
CPU revision\t: 1

"""


def create_arm64_root(root):
    packages = ["python=3.10", "sysroot_linux-aarch64=2.34"]
    command = [require_tool("micromamba"), "create", "--yes", "--quiet", "--always-copy"]
    command += ["--prefix", root / "usr", "--platform", "linux-aarch64", "-c", "conda-forge"]
    subprocess.run([*command, *packages], check=True)
    for name in ("lib", "lib64"):
        (root / name).symlink_to("usr/aarch64-conda-linux-gnu/sysroot/lib64")
    write_file(root, "proc/cpuinfo", "".join(map(CPUINFO_TEMPLATE.format, range(ONLINE_CORE_COUNT))))
    core_counts = {"possible": CORE_COUNT, "present": CORE_COUNT, "online": ONLINE_CORE_COUNT}
    for name, core_count in core_counts.items():
        write_file(root, f"sys/devices/system/cpu/{name}", f"0-{core_count - 1}\n")
    return add_base_system(root)


def install_qemu_wrapper(root):
    """Run the root's Python under qemu, as binfmt_misc would, so that it sees the root's /proc and /sys."""
    python = root / "usr/bin/python3.10"
    binary = python.rename(python.with_name("python3.10-arm64"))
    qemu = (
        f"{require_tool('qemu-aarch64-static')} -cpu cortex-a76 -L {root} -E LD_LIBRARY_PATH={root}/usr/lib"
    )
    write_file(root, python, f'#!/bin/sh\nexec {qemu} -0 "$0" {binary} "$@"\n', 0o755)


def build_unit_command(root, unit, variables):
    program, *arguments = read_unit_values(root, unit, "ExecStart")
    return [
        "env",
        "-i",
        *(f"{name}={value}" for name, value in variables.items()),
        f"{root}{program}",
        *arguments,
    ]


@pytest.fixture
def board(tmp_path):
    root, kit = create_arm64_root(tmp_path / "root"), tmp_path / "kit"
    invoke_cli("provision", "--jetpack", 6, "--site", "plant-a", "--out", kit)
    assert "The gateway will use the CPU" in run_install_script(kit, root)
    install_qemu_wrapper(root)
    (root / "opt/edgeward/current/compiled").touch()  # bytecode for every module would take minutes here
    subprocess.run(
        [*build_unit_command(root, "edgeward-setup.service", {"HOME": tmp_path})[:-1], root], check=True
    )
    return root


def assert_newer_onnxruntime_aborts(root, directory):
    """Verify that the emulation reproduces the abort that the kit's version constraint avoids."""
    install_command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    install_command += ["--target", directory]
    target = ["--platform", "manylinux_2_28_aarch64", "--python-version", "3.10"]
    subprocess.run([*install_command, *target, "onnxruntime==1.23.2"], check=True)
    command = [root / "opt/edgeward/current/bin/python", "-c", "import onnxruntime"]
    result = subprocess.run(
        command, env={"PYTHONPATH": directory}, cwd=directory, capture_output=True, text=True
    )
    assert result.returncode < 0, result.stderr


def test_jetpack_6_kit_matches_x86_incidents_with_cores_offline(board, data_directory, tmp_path, monkeypatch):
    assert_newer_onnxruntime_aborts(board, tmp_path / "later")
    log_path = data_directory / "iot23/CTU-IoT-Malware-Capture-34-1.conn.log.labeled.gz"
    expected = invoke_cli_json("detect", log_path, "--site", "plant-a")
    assert expected

    with create_image_broker(board, tmp_path) as broker:
        directory_variables = {
            "EDGEWARD_CACHE_DIR": tmp_path / "cache",
            "STATE_DIRECTORY": tmp_path / "state",
        }
        variables = (
            read_role_environment(board, "gateway") | directory_variables | {"EDGEWARD_BROKER": broker.url}
        )
        variables["EDGEWARD_PAGE__LISTEN"] = "off"
        variables["EDGEWARD_CONFIG"] = f"{board}{variables['EDGEWARD_CONFIG']}"
        gateway = LoggedProcess(
            build_unit_command(board, "edgeward.service", variables), tmp_path / "gateway.log"
        )
        subscriber = SubscriberProcess(broker, "plant-a")
        password = read_role_environment(board, "subscriber")["EDGEWARD_MQTT__PASSWORD"]
        subscriber.command += ["-u", "subscriber", "-P", password]
        with subscriber, gateway:
            wait_until(lambda: subscriber.read_messages("status") or gateway.process.poll() is not None, 1800)
            assert gateway.process.poll() is None, gateway.log.read_text()
            subscriber.wait_for_status("online")
            for name in ("EDGEWARD_SITE", "EDGEWARD_MQTT__USERNAME", "EDGEWARD_MQTT__PASSWORD"):
                monkeypatch.setenv(name, read_role_environment(board, "sensor")[name])
            (sent,) = invoke_cli_json("send", log_path, "--broker", broker.url, "--patience", 600)
            assert gateway.stop_process() == 0, gateway.log.read_text()
            subscriber.wait_for_stats(
                flows_scored=sent["flows"], flows_rejected=0, flows_shed=0, backend="cpu"
            )
            subscriber.wait_for_status("offline")
            alerts = subscriber.read_alerts()

    assert sent["flows"] > 20_000
    assert [alert.pop("score") for alert in alerts] == pytest.approx(
        [alert.pop("score") for alert in expected], abs=2e-3
    )
    assert alerts == expected
