"""Read JSON documents that carry a format version, and quarantine corrupt files."""

import logging
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec

from edgeward.base.errors import InputError

log = logging.getLogger(__name__)

DocumentT = TypeVar("DocumentT")
# Everything that msgspec can raise on malformed input.
DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)


class CorruptFileError(InputError):
    """Stored data does not match its format."""


class _VersionHeader(msgspec.Struct):
    format: int


def decode_versioned_json(
    content: bytes, document_type: type[DocumentT], max_version: int, path: Path | str
) -> DocumentT:
    """Decode `content` as `document_type`. `path` names the source in error messages.

    Raise InputError if its `format` exceeds `max_version`, and CorruptFileError if it is malformed.
    """
    try:
        check_format_version(msgspec.json.decode(content, type=_VersionHeader).format, max_version, path)
        return msgspec.json.decode(content, type=document_type)
    except DECODE_ERRORS as error:
        raise CorruptFileError(f"{path}: damaged: {error}") from None


def check_format_version(version: int, max_version: int, path: Path | str) -> None:
    """Raise InputError if `path` has a format `version` above `max_version`."""
    if version > max_version:
        raise InputError(
            f"{path}: written in format {version}, and this Edgeward reads up to {max_version}. Upgrade it."
        )


def read_optional_document(path: Path, document_type: type[DocumentT], max_version: int) -> DocumentT | None:
    """Return the document in `path`, or None if the file is missing or corrupt.

    A corrupt file is quarantined. A format version above `max_version` raises InputError.
    """
    try:
        return decode_versioned_json(path.read_bytes(), document_type, max_version, path)
    except FileNotFoundError:
        return None
    except CorruptFileError:
        quarantine_file(path, "invalid JSON for its format")
        return None


def quarantine_file(path: Path, reason: str) -> Path:
    """Rename `path` to the first unused `<name>.damaged-<n>`, log `reason`, and return the new path."""
    candidates = (path.with_name(f"{path.name}.damaged-{suffix}") for suffix in count(1))
    new_path = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
    log.error(
        "%s is damaged (%s). Renamed it to %s; continuing with valid data.", path, reason, new_path.name
    )
    return new_path
