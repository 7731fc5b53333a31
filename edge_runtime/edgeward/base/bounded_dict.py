"""Bounds the size of a dictionary by evicting its oldest entry."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def insert_bounded(
    entries: dict[Key, Value], key: Key, value: Value, capacity: int, *, refresh: bool = True
) -> Key | None:
    """Set `entries[key]`, and evict the oldest entry if `entries` then exceeds `capacity`.

    Return the evicted key, or None. With `refresh`, an existing `key` becomes the newest entry; without it,
    the key keeps its position.

    This is a function and not a dictionary class so that snapshots can store `entries` as a plain mapping.
    Pass an OrderedDict if `capacity` is large: a plain dict scans its deleted entries to find the oldest.
    """
    if refresh:
        entries.pop(key, None)
    entries[key] = value
    if len(entries) <= capacity:
        return None
    oldest_key = next(iter(entries))
    del entries[oldest_key]
    return oldest_key
