"""NVIDIA's board support package (BSP): the Linux_for_Tegra directory and its root file system."""

import re
from dataclasses import dataclass
from pathlib import Path

from edgeward.base.errors import InputError
from edgeward.board.filesystem import IDENTITY_DIRECTORY
from edgeward_export.flashing.boards import THOR_CHIP, JetsonBoard, JetsonLinuxRelease, check_release
from edgeward_export.kit.manifest import KitManifest
from edgeward_export.kit.targets import SystemRequirement

_VERSION_FILE = "nv_tegra/bsp_version"


@dataclass(frozen=True)
class BoardSupportPackage:
    """An unpacked BSP. Its methods only read it."""

    directory: Path
    release: JetsonLinuxRelease

    @classmethod
    def from_directory(cls, path: Path) -> BoardSupportPackage:
        """Open the BSP at `path`, which is Linux_for_Tegra or its parent."""
        directory = path / "Linux_for_Tegra" if (path / "Linux_for_Tegra").is_dir() else path
        version_path = directory / _VERSION_FILE
        text = version_path.read_text(errors="replace") if version_path.is_file() else ""
        fields = dict(re.findall(r"(?m)^BSP_(BRANCH|MAJOR|MINOR)=(\d+)", text))
        if len(fields) < 3:
            raise InputError(
                f"{path}: no release in {_VERSION_FILE}. Give the unpacked Linux_for_Tegra directory."
            )
        return cls(directory.resolve(), (int(fields["BRANCH"]), int(fields["MAJOR"]), int(fields["MINOR"])))

    def __str__(self) -> str:
        return f"Jetson Linux {'.'.join(map(str, self.release))}"

    @property
    def root(self) -> Path:
        return self.directory / "rootfs"

    def check_compatibility(self, board: JetsonBoard, manifest: KitManifest) -> None:
        """Raise InputError unless this BSP supports `board` and the kit, and its rootfs is prepared."""
        jetpack = 6 if (36, 4) <= self.release < (37,) else 7 if (38,) <= self.release < (40,) else None
        if jetpack is None:
            raise InputError(f"{self.directory}: {self} is not supported. Use 36.4, 36.5, 38 or 39.")
        check_release(board, self.release)
        if manifest.target.jetpack != jetpack:
            raise InputError(
                f"the kit is for {manifest.target}, and {self} needs one built with --jetpack {jetpack}"
            )
        if not (self.directory / f"{board.config_name}.conf").exists():
            raise InputError(
                f"{self} has no {board.config_name}.conf. Use a later release, or another --board."
            )
        if not (self.root / "etc/passwd").is_file():
            raise InputError(f"{self.root}: empty. Unpack NVIDIA's sample root file system there, as root.")
        if not (self.root / "etc/nv_tegra_release").is_file():
            command = "./apply_binaries.sh" + (" --openrm" if board.chip == THOR_CHIP else "")
            raise InputError(
                f"{self.root}: has no NVIDIA drivers yet. In {self.directory} run: sudo {command}"
            )

    def find_missing_packages(self, requirements: list[SystemRequirement]) -> list[str]:
        """Return the sorted package names of the `requirements` that the image does not satisfy."""
        return sorted(
            {
                requirement.package
                for requirement in requirements
                if not any(self.root.glob(requirement.path_pattern))
            }
        )

    def has_user(self, name: str) -> bool:
        return any(account[0] == name for account in self._read_accounts("passwd"))

    def find_shared_secrets(self, login_user: str | None) -> list[str]:
        """Return an error message for each secret in the image, which all flashed boards would share.

        The password of `login_user` is ignored, because it is removed before flashing.
        """
        errors = []
        if (self.root / IDENTITY_DIRECTORY.lstrip("/")).exists():
            errors.append(f"the image has one board's keys. Delete {self.root}{IDENTITY_DIRECTORY}.")
        try:
            accounts = self._read_accounts("shadow")
        except PermissionError:  # a dry run without sudo
            return errors
        for name, password, *_ in accounts:
            if name != login_user and not password.startswith(("!", "*")):
                errors.append(
                    f"the image's user {name} has {'a' if password else 'an empty'} password, which every "
                    f"board would share. Give --user {name} --ssh-key KEY.pub to replace it with a key."
                )
        return errors

    def _read_accounts(self, file_name: str) -> list[list[str]]:
        """Return the fields of each entry in the image's /etc/passwd or /etc/shadow."""
        path = self.root / "etc" / file_name
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        return [line.split(":") for line in lines if ":" in line]
