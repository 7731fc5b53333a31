"""Builds Edgeward's wheel from the installed copy, whether that came from a wheel, git or a checkout."""

import base64
import hashlib
import zipfile
from collections.abc import Iterator
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("edgeward", "edgeward_train", "edgeward_export")
_WHEEL_METADATA = b"Wheel-Version: 1.0\nGenerator: edgeward\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build_project_wheel(output_directory: Path) -> Path:
    """Write the wheel to `output_directory`, and return its path. The same code gives the same bytes."""
    installed = distribution("edgeward")
    stem = f"edgeward-{installed.version}"
    files = dict(_read_package_files()) | {f"{stem}.dist-info/WHEEL": _WHEEL_METADATA}
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    record_name = f"{stem}.dist-info/RECORD"
    record_lines = [
        f"{name},sha256={_compute_record_digest(content)},{len(content)}\n" for name, content in files.items()
    ]
    files[record_name] = "".join([*record_lines, f"{record_name},,\n"]).encode()
    wheel_path = output_directory / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel_path, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return wheel_path


def _read_package_files() -> Iterator[tuple[str, bytes]]:
    """Yield the archive name and content of each file in PACKAGES, except hidden files and bytecode."""
    for package in PACKAGES:
        spec = find_spec(package)
        assert spec and spec.origin
        package_directory = Path(spec.origin).parent
        for path in sorted(package_directory.rglob("*")):
            name = path.relative_to(package_directory.parent)
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
                yield name.as_posix(), path.read_bytes()


def _compute_record_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
