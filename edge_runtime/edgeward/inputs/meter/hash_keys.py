"""Hash functions that produce the keys of the meter's slot tables."""

import numpy as np

from edgeward.inputs.meter.binary import to_int64
from edgeward.jit.compiler import kernel
from edgeward.jit.hashing import hash_pair


@kernel
def combine_hashes(first: int, second: int) -> int:
    """Hash two integers into one int64."""
    return to_int64(hash_pair(np.uint64(first), np.uint64(second)))


@kernel
def hash_address(seed: int, high: int, low: int) -> int:
    """Hash a 128-bit IP address, given as its `high` and `low` 64 bits."""
    return combine_hashes(seed ^ high, low)


@kernel
def compute_slot_key(first: int, second: int) -> np.uint64:
    """Hash two integers into a key whose lowest bit varies too, so that keys cover the whole table."""
    key = hash_pair(np.uint64(first), np.uint64(second))
    return key | key >> np.uint64(40) & np.uint64(1)
