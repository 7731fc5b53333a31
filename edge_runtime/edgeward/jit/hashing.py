"""The 64-bit hash function from which kernels derive hash table keys."""

import numpy as np

from edgeward.jit.compiler import kernel


@kernel
def hash_pair(first: np.uint64, second: np.uint64) -> np.uint64:
    """Hash two words into one that is never zero and has its lowest bit clear."""
    word = first * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(32))) + second
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((word ^ (word >> np.uint64(31))) | np.uint64(1 << 63)) & ~np.uint64(1)
