"""The paths that a kit's install script creates on a board, and access to them under a root directory."""

import os
from dataclasses import dataclass
from pathlib import Path

from edgeward.base.atomic_files import write_file_atomically

SETTINGS_PATH = "/etc/edgeward/gateway.yaml"
REFERENCED_FILES_DIRECTORY = "/etc/edgeward/files"  # the files that the settings refer to
IDENTITY_DIRECTORY = "/etc/edgeward/board"  # the board's name, keys and passwords
RELEASE_DIRECTORY = "/opt/edgeward/current"
_BROKER_MARKER_PATH = "/usr/lib/systemd/system/mosquitto.service.d/edgeward.conf"


@dataclass(frozen=True)
class BoardFilesystem:
    """A board's file system, mounted at `root`. Each `board_path` is absolute as seen from the board."""

    root: Path

    @property
    def has_managed_broker(self) -> bool:
        """Whether a kit configured Mosquitto. Any other broker must not be modified."""
        return self.resolve_path(_BROKER_MARKER_PATH).exists()

    def resolve_path(self, board_path: str) -> Path:
        return self.root / board_path.lstrip("/")

    def resolve_identity_path(self, file_name: str) -> Path:
        return self.resolve_path(IDENTITY_DIRECTORY) / file_name

    def read_text(self, board_path: str) -> str:
        """Return the file's text without surrounding whitespace and NULs, or "" if it does not exist."""
        path = self.resolve_path(board_path)
        return path.read_text().strip("\0 \r\n") if path.exists() else ""

    def write_file(self, board_path: str, content: bytes, mode: int = 0o644, group: str = "root") -> None:
        """Write `content` atomically if it differs, and set the file's `mode` and `group`.

        A secret never has wider permissions than `mode`, even while it is being written.
        """
        path, previous_umask = self.resolve_path(board_path), os.umask(0o077 if mode != 0o644 else 0o022)
        try:
            if not path.exists() or path.read_bytes() != content:
                write_file_atomically(path, content)
        finally:
            os.umask(previous_umask)
        if os.geteuid() == 0:
            os.chown(path, 0, self._find_group_id(group))
        path.chmod(mode)

    def _find_group_id(self, group: str) -> int:
        """Return the id of `group` in the board's /etc/group, or 0 if it is not there."""
        entries = (line.split(":") for line in self.read_text("/etc/group").splitlines())
        return next((int(entry[2]) for entry in entries if entry[0] == group), 0)
