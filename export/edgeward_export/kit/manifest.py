"""A kit's manifest, and the checksums that verify its files."""

import hashlib
from pathlib import Path

import msgspec

from edgeward.base.errors import InputError
from edgeward.base.versioned_json import decode_versioned_json
from edgeward_export.kit.targets import KitTarget

FORMAT_VERSION = 1
MANIFEST_FILE, CHECKSUMS_FILE = "kit.json", "SHA256SUMS"


class KitManifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of kit.json. The field names are its keys, and those of `provision --json`."""

    format: int = FORMAT_VERSION
    target: KitTarget
    bundle: str  # the bundle's version
    site: str | None  # if None, each board uses its own name
    local_broker: bool
    interface: str
    trusted_keys: tuple[str, ...]  # file names
    packages: dict[str, str]  # name: version


def compute_sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write_manifest(kit_directory: Path, manifest: KitManifest) -> None:
    """Write `manifest`, then the checksums of all files in the format of `sha256sum --check`."""
    (kit_directory / MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    paths = sorted(
        path for path in kit_directory.rglob("*") if path.is_file() and path.name != CHECKSUMS_FILE
    )
    (kit_directory / CHECKSUMS_FILE).write_text(
        "".join(f"{compute_sha256(path)}  {path.relative_to(kit_directory).as_posix()}\n" for path in paths)
    )


def is_kit(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).is_file() and (directory / CHECKSUMS_FILE).is_file()


def verify_kit(kit_directory: Path) -> KitManifest:
    """Return the kit's manifest. Raise InputError if a file is missing or fails its checksum."""
    if not is_kit(kit_directory):
        raise InputError(
            f"{kit_directory}: not a kit. Give the directory that `edgeward provision --out` wrote."
        )
    manifest_path = kit_directory / MANIFEST_FILE
    manifest = decode_versioned_json(manifest_path.read_bytes(), KitManifest, FORMAT_VERSION, manifest_path)
    for line in (kit_directory / CHECKSUMS_FILE).read_text(errors="replace").splitlines():
        expected_digest, _, name = line.partition("  ")
        path = kit_directory / name
        if not path.is_file() or compute_sha256(path) != expected_digest:
            raise InputError(f"{path}: missing or changed. Copy the kit again, or build a new one.")
    return manifest
