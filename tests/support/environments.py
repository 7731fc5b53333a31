"""Creates virtual environments outside the checkout, to test Edgeward as a user installs it."""

import os
import subprocess
from pathlib import Path

import uv

REPOSITORY_ROOT = Path(__file__).parents[2]


def run_command(*command, **options):
    """Run `command`, assert that it succeeds, and return its standard output."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def create_environment(directory, python_version):
    """Create a virtual environment with pip in `directory`, and return its `bin` directory."""
    # uv searches the PATH, where pyenv's shims run only the selected version.
    pyenv_root = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    search_path = [os.environ["PATH"], *map(str, pyenv_root.glob(f"versions/{python_version}.*/bin"))]
    command = uv.find_uv_bin(), "venv", "--seed", "--python", python_version, directory
    run_command(*command, env=os.environ | {"PATH": os.pathsep.join(search_path)})
    return directory / "bin"
