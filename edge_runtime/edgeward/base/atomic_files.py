"""Write a file so that a reader, or a restart after a power cut, sees all of it or none."""

import os
from pathlib import Path


def write_file_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, and sync both the file and its directory before returning."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)
