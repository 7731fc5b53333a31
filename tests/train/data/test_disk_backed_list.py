"""The list that keeps flows and samples out of memory."""

import tracemalloc

import numpy as np

from edgeward_train.data.disk_backed_list import DiskBackedList


def test_large_list_moves_to_disk_and_keeps_order():
    arrays = DiskBackedList()
    tracemalloc.start()
    arrays.extend(np.full(1_000_000, value, np.uint8) for value in range(100))
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes < 5_000_000
    assert [array[0] for array in arrays] == list(range(100))
