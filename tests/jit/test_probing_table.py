"""Tests of the probing table's capacity, eviction order and restoration."""

import numpy as np
import pytest

from edgeward.jit.probing_table import create_probing_table, find_key, get_positions, restore_keys


def make_keys(count, seed=0):
    return np.random.default_rng(seed).integers(2**63, 2**64, count, np.uint64)


def insert_keys(table, keys, first_use=0.0, last_use=0.0):
    access_times = np.tile([first_use, last_use], (len(keys), 1))
    restore_keys(table, keys, np.zeros(len(keys), np.uint8), access_times)


@pytest.mark.parametrize("seed", range(5))
def test_half_full_table_evicts_nothing(seed):
    table, keys = create_probing_table(8192), make_keys(8192, seed)
    insert_keys(table, keys)
    assert np.isin(keys, table.keys).all()
    assert table.eviction_counts.tolist() == [0, 0]


def test_keys_used_once_evict_only_each_other_and_are_counted():
    table, established_keys = create_probing_table(512), make_keys(512)
    insert_keys(table, established_keys, 0, 1000)
    insert_keys(table, make_keys(10_240, seed=1), 1001, 1001)
    assert np.isin(established_keys, table.keys).all()
    assert table.eviction_counts.tolist() == [512 + 10_240 - 1024, 0]


def test_deletion_does_not_hide_displaced_keys():
    table, keys = create_probing_table(512), make_keys(700)
    insert_keys(table, keys)
    table.keys[np.isin(table.keys, keys[:350])] = 0
    assert [find_key(table, key) >= 0 for key in keys] == [False] * 350 + [True] * 350


def test_restored_table_has_same_layout():
    table, restored = create_probing_table(512), create_probing_table(512)
    insert_keys(table, make_keys(2000))
    slots = np.flatnonzero(table.keys)
    restore_keys(restored, table.keys[slots], get_positions(table, slots), table.access_times[slots])
    assert [find_key(restored, key) for key in table.keys[slots]] == slots.tolist()
