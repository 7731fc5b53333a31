"""A size-limited file of alerts."""

import os
from pathlib import Path

from edgeward.base.errors import InputError


class RotatingAlertFile:
    """A file that is renamed to NAME.1 when it would exceed `max_bytes`.

    It is reopened for each write, so logrotate may also move it.
    """

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self._max_bytes = path, max_bytes
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file, so alerts cannot be written to it")
        self.append_lines(b"")  # fails at start-up if the path is not writable

    def append_lines(self, lines: bytes) -> None:
        """Append `lines` completely or not at all, rotating first if necessary. Raise OSError on failure."""
        if self._path.exists() and self._path.stat().st_size + len(lines) > self._max_bytes:
            self._path.replace(f"{self._path}.1")
        with open(self._path, "ab", buffering=0, opener=_open_group_readable) as file:
            original_size = file.tell()
            if file.write(lines) < len(lines):  # a partial line would corrupt the next line too
                file.truncate(original_size)
                raise OSError("the disk is full")


def _open_group_readable(path: str, flags: int) -> int:
    return os.open(path, flags, 0o640)
