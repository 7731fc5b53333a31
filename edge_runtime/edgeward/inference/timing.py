"""Times backends by the wall clock."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from edgeward.features.graphs.layout import NamedArrays

_ROUND_COUNT = 15


def time_call(backend: Callable[[NamedArrays], object], inputs: NamedArrays) -> float:
    """Return the duration of `backend(inputs)` in seconds."""
    start_time = time.perf_counter()
    backend(inputs)
    return time.perf_counter() - start_time


def measure_best_times(
    backends: Sequence[Callable[[NamedArrays], object]], inputs: NamedArrays
) -> list[float]:
    """Return each backend's minimum duration in seconds, over interleaved calls.

    The minimum is the measurement that other load on the machine affected least.
    """
    rounds = [[time_call(backend, inputs) for backend in backends] for _ in range(_ROUND_COUNT)]
    return np.min(rounds, axis=0).tolist()
