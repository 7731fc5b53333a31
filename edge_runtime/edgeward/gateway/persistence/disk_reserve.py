"""Reserve disk space, so that the gateway can still store what it acknowledges when the disk fills."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

RESERVE_BYTES = 32_000_000
_MIN_FREE_BYTES = 4 * RESERVE_BYTES  # the reserve is allocated only if this much is free


class DiskReserve:
    """A placeholder file in the state directory. `error_message` is set while its space is in use."""

    def __init__(self, state_directory: Path) -> None:
        self.error_message = ""
        self._path = state_directory / "reserve"

    def allocate_space(self) -> None:
        """Create the file if there is enough free space. No block is written, so flash does not wear."""
        with suppress(OSError):
            if not self._path.exists() and shutil.disk_usage(self._path.parent).free >= _MIN_FREE_BYTES:
                with self._path.open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
                self.error_message = ""

    def release_space(self) -> bool:
        """Delete the file, and return whether that freed any space."""
        try:
            self._path.unlink()
        except OSError:
            return False
        self.error_message = "the disk is full, and the gateway is using up its reserve"
        log.error("%s: %s. Free some space.", self._path.parent, self.error_message)
        return True
