import io
import shutil
import subprocess
import sys
import tarfile

import pytest

from edgeward_export.kit import wheels
from support.commands import invoke_cli
from support.images import create_fake_root

FAKE_PYCUDA_FILES = {  # its build fails unless the file $BUILD_FLAG exists
    "pycuda/__init__.py": "",
    "setup.py": "import os, setuptools\nassert os.path.exists(os.environ['BUILD_FLAG'])\n"
    "setuptools.setup(name='pycuda', version='1', packages=['pycuda'])\n",
}


@pytest.fixture(scope="session")
def minimal_packages(tmp_path_factory):
    """Return a directory with pip, setuptools and a fake pycuda source archive."""
    directory = tmp_path_factory.mktemp("libraries")
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--dest", directory, "pip", "setuptools"], check=True
    )
    with tarfile.open(directory / "pycuda-1.tar.gz", "w:gz") as archive:
        for name, text in FAKE_PYCUDA_FILES.items():
            entry = tarfile.TarInfo(f"pycuda-1/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return directory


@pytest.fixture
def provision(minimal_packages, tmp_path, monkeypatch):
    """Return a function that builds a real kit, except for the gateway's 150 MB of libraries."""

    def copy_packages(target, requirements, directory):
        for file in minimal_packages.glob("*" if target.jetpack else "pip-*"):
            shutil.copy(file, directory)

    monkeypatch.setattr(wheels, "resolve_requirements", lambda *_: "")
    monkeypatch.setattr(wheels, "_download_packages", copy_packages)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)

    def build_kit(*flags, name="kit"):
        target = () if {"--jetpack", "--linux"} & set(flags) else ("--jetpack", 6)
        invoke_cli("provision", *target, *flags, "--out", tmp_path / name)
        return tmp_path / name

    return build_kit


@pytest.fixture
def root(tmp_path):
    return create_fake_root(tmp_path / "the root")
