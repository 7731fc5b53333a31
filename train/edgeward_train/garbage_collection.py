"""Keeps Python's garbage collector from slowing down training and export."""

import atexit
import gc


def reduce_gc_frequency() -> None:
    """Raise the collector's threshold, and skip its final pass at exit.

    PyTorch and its exporter create about a million long-lived objects, which each full collection traverses.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
