"""Checks that stored data has exactly the keys of its schema."""

from collections.abc import Collection, Iterator
from typing import Any

import msgspec


class SchemaError(ValueError):
    """Stored data does not have exactly the keys and shapes of its schema."""


def check_keys(actual: Collection[str], expected: Collection[str]) -> None:
    """Raise SchemaError, naming the first missing and first unknown key, unless the keys are the same."""
    differences = {"missing": set(expected) - set(actual), "unknown": set(actual) - set(expected)}
    if errors := [f"{kind} key {min(keys)!r}" for kind, keys in differences.items() if keys]:
        raise SchemaError(", ".join(errors))


def check_document_keys(content: bytes, document: msgspec.Struct) -> None:
    """Raise SchemaError unless the JSON `content` has the keys of `document`, which was decoded from it.

    Decoding alone gives a missing key its default value.
    """
    stored_keys = set(_iterate_keys(msgspec.json.decode(content)))
    check_keys(stored_keys, set(_iterate_keys(msgspec.to_builtins(document))))


def _iterate_keys(document: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of every key in the nested dictionaries of `document`."""
    if isinstance(document, dict):
        for key, value in document.items():
            yield prefix + key
            yield from _iterate_keys(value, f"{prefix}{key}.")
