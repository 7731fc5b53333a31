"""Fake root file systems to install kits into. No test installs into the host's root."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.commands import require_condition, require_tool
from support.mqtt import Mosquitto, find_free_port

ELF_MACHINES = {"aarch64": 0xB7, "x86_64": 0x3E}
JETPACK_FILES = (
    "usr/local/cuda-12.6/bin/nvcc",
    "usr/local/cuda-12.6/targets/aarch64-linux/include/curand.h",
    "usr/local/cuda-12.6/targets/aarch64-linux/lib/libnvrtc.so.12",
    "usr/lib/python3.10/dist-packages/tensorrt/__init__.py",
    "usr/lib/aarch64-linux-gnu/nvidia/libnvdla_compiler.so",
    "usr/include/python3.10/Python.h",
    "usr/include/python3.12/Python.h",
    "usr/bin/g++",
)


def write_file(root, name, content="", mode=0o644):
    """Write text or bytes to `root / name`, creating its parent directories, and return the path."""
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    path.chmod(mode)
    return path


def add_base_system(root):
    """Add the accounts and Mosquitto files of a fresh Ubuntu installation to `root`."""
    require_condition(os.geteuid() == 0, "installing creates users, which needs root")
    write_file(root, "etc/passwd", "root:x:0:0::/root:/bin/bash\nmosquitto:x:120:130::/:/usr/sbin/nologin\n")
    write_file(root, "etc/group", "root:x:0:\nvideo:x:44:\nrender:x:104:\nmosquitto:x:130:\n")
    write_file(root, "etc/shadow", "root:*:19000::::::\nmosquitto:!:19000::::::\n", 0o640)
    write_file(root, "etc/hostname", "localhost.localdomain\n")
    write_file(root, "etc/hosts", "127.0.0.1 localhost\n")
    write_file(root, "usr/sbin/mosquitto", mode=0o755)
    write_file(root, "etc/init.d/mosquitto", mode=0o755)
    unit = "[Service]\nExecStart=/usr/sbin/mosquitto\n[Install]\nWantedBy=multi-user.target\n"
    write_file(root, "usr/lib/systemd/system/mosquitto.service", unit)
    return root


def create_fake_root(root, python="3.10", architecture="aarch64"):
    """Create a root whose Python interpreter is only the start of an ELF header."""
    write_file(
        root,
        f"usr/bin/python{python}",
        b"\x7fELF".ljust(18, b"\0") + bytes([ELF_MACHINES[architecture]]),
        0o755,
    )
    return add_base_system(root)


def run_install_script(kit, root, *flags, expected_exit_code=0):
    """Run the kit's install.sh on `root` with no network, and return its stderr."""
    assert root.resolve() != Path("/")
    command = [require_tool("unshare"), "--net", "bash", kit / "install.sh", "--root", root, *flags]
    result = subprocess.run(
        command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True
    )
    assert result.returncode == expected_exit_code, result.stderr
    return result.stderr


def read_unit_values(root, unit, key):
    """Return the words of every `key=` line in the systemd `unit`."""
    text = (root / "usr/lib/systemd/system" / unit).read_text()
    return [word for line in re.findall(rf"(?m)^{key}=(.*)", text) for word in shlex.split(line)]


def read_role_environment(root, role):
    """Return the variables in the environment file of `role`."""
    lines = shlex.split((root / f"etc/edgeward/board/{role}.env").read_text())
    return dict(line.split("=", 1) for line in lines)


def create_image_broker(root, directory):
    """Create a broker with the image's Mosquitto configuration, on free loopback ports."""
    config, tls_port = (root / "etc/mosquitto/conf.d/edgeward.conf").read_text(), find_free_port()
    config = config.replace("/etc/mosquitto", f"{root}/etc/mosquitto").replace("listener 1883 127.0.0.1", "")
    config = config.replace("listener 8883", f"listener {tls_port} 127.0.0.1")
    broker = Mosquitto(directory, f"user root\npersistence_location {directory}/\n{config}")
    broker.tls_port = tls_port
    return broker
