import pytest

from edgeward.base.bounded_dict import insert_bounded


@pytest.mark.parametrize(
    ("refresh", "expected_evicted_key", "expected_items"),
    [(True, "b", [("a", 3), ("c", 4)]), (False, "a", [("b", 2), ("c", 4)])],
)
def test_oldest_entry_is_evicted_above_capacity(refresh, expected_evicted_key, expected_items):
    entries = {"a": 1, "b": 2}
    assert insert_bounded(entries, "a", 3, capacity=2, refresh=refresh) is None
    assert insert_bounded(entries, "c", 4, capacity=2, refresh=refresh) == expected_evicted_key
    assert list(entries.items()) == expected_items
