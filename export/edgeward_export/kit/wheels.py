"""Resolves and downloads the Python packages for a kit's target.

uv does the resolution, because pip evaluates markers such as `python_version < "3.11"` for the workstation's
Python and not the target's.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.utils import parse_sdist_filename, parse_wheel_filename
from uv import find_uv_bin

from edgeward.base.console import print_note
from edgeward.base.errors import EdgewardError
from edgeward_export.kit.manifest import compute_sha256
from edgeward_export.kit.project_wheel import build_project_wheel
from edgeward_export.kit.targets import KitTarget

SOURCE_ONLY_PACKAGE = "pycuda"  # has no wheel, so the board builds it
BUILD_REQUIREMENTS = ("setuptools", "wheel")
# pyvis depends on these, but it is installed only for its JavaScript file and is never imported.
EXCLUDED_PACKAGES = ("ipython", "jinja2", "jsonpickle", "networkx")


def collect_wheels(target: KitTarget, kit_directory: Path) -> dict[str, str]:
    """Fill the kit's wheels/ directory and write its requirements files. Return each package's version."""
    wheel_directory = kit_directory / "wheels"
    wheel_directory.mkdir()
    print_note(f"fetching the libraries for {target}...")
    requirements = resolve_requirements(target, build_project_wheel(wheel_directory))
    _download_packages(target, requirements, wheel_directory)
    versions: dict[str, str] = {}
    for path in sorted(wheel_directory.iterdir()):
        is_wheel = path.suffix == ".whl"
        name, version, *_ = (parse_wheel_filename if is_wheel else parse_sdist_filename)(path.name)
        versions[name] = str(version)
        with (kit_directory / ("requirements.txt" if is_wheel else "requirements-gpu.txt")).open("a") as file:
            file.write(f"{name}=={version} --hash=sha256:{compute_sha256(path)}\n")
    return versions


def resolve_requirements(target: KitTarget, project_wheel: Path) -> str:
    """Return a requirements file that pins every package `target` needs, except Edgeward, with hashes."""
    extras, build_requirements = ("[page,trt]", BUILD_REQUIREMENTS) if target.jetpack else ("[page]", ())
    project = f"edgeward{extras} @ {project_wheel.resolve().as_uri()}"
    requirements = [project, "pip", *build_requirements, *target.version_constraints]
    command = [find_uv_bin(), "pip", "compile", "-", "--quiet", "--no-header", "--generate-hashes"]
    command += ["--python", sys.executable, "--python-version", target.python]
    command += ["--python-platform", f"{target.architecture}-manylinux_2_{target.glibc}"]
    command += ["--only-binary", ":all:", "--no-binary", SOURCE_ONLY_PACKAGE, "--no-emit-package", "edgeward"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        excludes_path = Path(temporary_directory, "excludes.txt")
        excludes_path.write_text("\n".join(EXCLUDED_PACKAGES))
        command += ["--excludes", excludes_path.as_uri()]  # uv would split a plain path at its spaces
        return _run_command(command, "\n".join(requirements), f"cannot resolve the libraries for {target}")


def _download_packages(target: KitTarget, requirements: str, output_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        requirements_path = Path(temporary_directory, "requirements.txt")
        requirements_path.write_text(requirements)
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--require-hashes"]
        command += ["--requirement", str(requirements_path), "--dest", str(output_directory)]
        command += ["--python-version", target.python, "--implementation", "cp"]
        command += [f"--platform={tag}" for tag in target.platform_tags]
        command += ["--only-binary", ":all:", "--no-binary", SOURCE_ONLY_PACKAGE]
        _run_command(command, "", f"cannot download the libraries for {target}")


def _run_command(command: list[str], stdin: str, error_prefix: str) -> str:
    """Run `command` and return its stdout. On failure, raise EdgewardError with the end of its stderr."""
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if result.returncode:
        raise EdgewardError(f"{error_prefix}: {' '.join(result.stderr.split())[-700:]}")
    return result.stdout
