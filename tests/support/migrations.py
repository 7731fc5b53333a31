"""Compare a migrated state database with its format 1 original, allowing only the declared differences."""

from typing import Any

import numpy as np

from edgeward.gateway.persistence.migrations import ADDED_KEYS, MIGRATIONS, REMOVED_KEYS, matches_key
from support.archives import assert_values_retained


def assert_database_retained(
    actual: dict[str, Any], expected: dict[str, Any], tolerance: float = 0.0
) -> None:
    """Assert that `actual` has every value of the format 1 `expected`. Both come from `read_database`."""
    for group in expected["journal"]:  # unused: the translator's state names each unpaired flow's sensor
        group["marks"].pop("translated_for", None)
    assert_snapshot_retained(actual["snapshot"], expected["snapshot"], tolerance)
    for table in ("journal", "outbox"):
        assert_values_retained(actual[table], expected[table], tolerance)


def assert_snapshot_retained(
    actual: dict[str, Any], expected: dict[str, Any], tolerance: float = 0.0
) -> None:
    """Assert that every added key is declared, and that every key of `expected` has its value.

    A key in MIGRATIONS needs a test of its own, unless only its dtype's fields have changed.
    """
    declared_keys = ("format", *ADDED_KEYS, *MIGRATIONS)
    assert [key for key in actual if key not in expected and not matches_key(key, declared_keys)] == []
    comparable_values = {
        key: value
        for key, value in expected.items()
        if not matches_key(key, REMOVED_KEYS)
        and (key not in MIGRATIONS or _has_only_added_fields(actual[key], value))
    }
    actual, comparable_values = (
        snapshot | {"baseline.kept": sort_baseline_rows(snapshot["baseline.kept"])}
        for snapshot in (actual, comparable_values)
    )
    assert_values_retained(actual, comparable_values, tolerance)


def sort_baseline_rows(baseline: dict[str, Any]) -> dict[str, Any]:
    """Return the decoded `baseline` with its rows in key order, and without their slots' positions.

    Both depend on the size of a table, which is not part of the format.
    """
    tables = {}
    for name, (slots, rows) in baseline["tables"].items():
        order = np.argsort(np.frombuffer(slots["columns"]["key"][1], np.uint64))
        tables[name] = {
            column: np.frombuffer(content, dtype).reshape(len(order), -1)[order] if len(order) else content
            for column, (dtype, content) in (slots["columns"] | rows["columns"]).items()
            if column != "way"
        }
    return baseline | {"tables": tables}


def _has_only_added_fields(actual: Any, expected: Any) -> bool:
    return (
        isinstance(actual, np.ndarray)
        and isinstance(expected, np.ndarray)
        and actual.shape == expected.shape
        and set() < set(expected.dtype.names or ()) < set(actual.dtype.names or ())
    )
