"""Assembles a kit in a temporary directory and renames it, so that a partial kit is never visible."""

import re
import shutil
import tempfile
from pathlib import Path

from edgeward.base.errors import InputError
from edgeward.board.broker_access import uses_local_broker
from edgeward.config.settings import Settings
from edgeward.inference.bundle import Bundle
from edgeward_export.kit.configuration import BoardConfiguration
from edgeward_export.kit.manifest import CHECKSUMS_FILE, KitManifest, is_kit, write_manifest
from edgeward_export.kit.targets import KitTarget
from edgeward_export.kit.wheels import collect_wheels

_TEMPLATE_DIRECTORY = Path(__file__).with_name("files")
_CHECKSUM_PREFIX_LENGTH = 66  # 64 hex digits and two spaces precede each file name


def build_kit(
    output_directory: Path, target: KitTarget, settings: Settings, interface: str, allow_local_broker: bool
) -> KitManifest:
    """Write a kit for `target` to `output_directory`, replacing an earlier kit, and return its manifest.

    If `allow_local_broker` is true, the kit configures Mosquitto unless `settings` specify another broker.
    """
    _check_output_directory(output_directory)
    if not re.fullmatch(r"\w[\w.-]{0,14}", interface, re.ASCII):
        raise InputError(f"{interface!r} is not an interface name. Give one such as eth0, or auto or none.")
    bundle, configuration = Bundle.read_file(settings.bundle), BoardConfiguration.from_settings(settings)
    local_broker = allow_local_broker and uses_local_broker(settings)
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".kit-") as temporary_directory:
        kit_directory = Path(temporary_directory, "kit")
        _write_installer_files(kit_directory, target, local_broker)
        configuration.write_files(kit_directory / "config")
        (kit_directory / "config/interface").write_text(f"{interface}\n")
        manifest = KitManifest(
            target=target,
            bundle=bundle.version,
            site=configuration.overrides.get("site"),
            local_broker=local_broker,
            interface=interface,
            trusted_keys=tuple(Path(key).name for key in settings.trusted_keys),
            packages=collect_wheels(target, kit_directory),
        )
        write_manifest(kit_directory, manifest)
        if output_directory.exists():
            output_directory.rename(Path(temporary_directory, "replaced"))
        kit_directory.rename(output_directory)
    return manifest


def _check_output_directory(directory: Path) -> None:
    """Raise InputError unless `directory` is absent, empty, or an earlier kit with no added files."""
    if not directory.exists():
        return
    kit_names: set[str] = set()
    if is_kit(directory):
        checksum_lines = (directory / CHECKSUMS_FILE).read_text().splitlines()
        kit_names = {line[_CHECKSUM_PREFIX_LENGTH:] for line in checksum_lines} | {CHECKSUMS_FILE}
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if not path.is_dir())
    if not directory.is_dir() or any(name not in kit_names for name in names):
        raise InputError(
            f"{directory}: contains files that are not part of a kit. Give --out a new directory."
        )


def _write_installer_files(kit_directory: Path, target: KitTarget, local_broker: bool) -> None:
    """Copy the scripts and units that apply, and write `target` and `needs`, which install.sh reads."""
    excluded_names = [*([] if local_broker else ["broker"]), *([] if target.jetpack else ["gpu"])]
    shutil.copytree(
        _TEMPLATE_DIRECTORY,
        kit_directory,
        ignore=shutil.ignore_patterns(*excluded_names),
        copy_function=shutil.copyfile,
    )
    (kit_directory / "install.sh").chmod(0o755)
    if local_broker:
        _adapt_broker_examples(kit_directory / "broker/edgeward.conf", kit_directory / "broker/edgeward.acl")
    platform_tags = " ".join(target.platform_tags)
    (kit_directory / "target").write_text(
        f"{target.architecture} {target.python} {target.glibc} {platform_tags}\n"
    )
    requirements = target.get_system_requirements(local_broker)
    (kit_directory / "needs").write_text(
        "".join(" ".join(requirement) + "\n" for requirement in requirements)
    )


def _adapt_broker_examples(config_path: Path, acl_path: Path) -> None:
    """Edit the copies of the examples in configs/ for one board whose site is not known yet.

    Remove each file's header comment, and the site from user names and topics.
    """
    replacements = {config_path: ("certs/broker.", "certs/edgeward."), acl_path: ("/default/", "/+/")}
    for path, (old, new) in replacements.items():
        path.write_text(path.read_text().partition("\n\n")[2].replace("-default\n", "\n").replace(old, new))
