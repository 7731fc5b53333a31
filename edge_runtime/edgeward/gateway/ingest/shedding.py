"""Select the records to drop under overload, so that a flood cannot hide other traffic."""

from collections.abc import Sequence
from itertools import chain, compress
from operator import attrgetter

import numpy as np

from edgeward.records.flow_record import FlowRecord

MIN_KEPT_RECORDS = 128  # in each poll
_SERVICES_PER_TARGET = 8  # a target's share of the kept records, relative to that of one of its ports


def shed_records(batches: Sequence[list[FlowRecord]], keep_ratio: float) -> int:
    """Reduce `batches`, in place, to `keep_ratio` of their records. Return the number dropped.

    Each record is ranked among those with the same source, the same target and port, and the same target.
    The records whose highest rank is lowest are kept, so every device keeps one before any keeps a second.
    """
    records = list(chain.from_iterable(batches))
    keep_count = max(int(keep_ratio * len(records)), MIN_KEPT_RECORDS)
    if len(records) <= keep_count:
        return 0
    sources, targets, ports = (
        np.fromiter(map(hash, map(attrgetter(field), records)), np.int64, len(records))
        for field in ("src_ip", "dst_ip", "dst_port")
    )
    ranks = np.maximum.reduce(
        [
            _rank_within_key(sources),
            _rank_within_key(targets ^ ports),
            _rank_within_key(targets) // _SERVICES_PER_TARGET,
        ]
    )
    keep_mask = np.zeros(len(records), bool)
    keep_mask[np.argsort(ranks, kind="stable")[:keep_count]] = True
    selectors = iter(keep_mask.tolist())
    for batch in batches:
        batch[:] = compress(batch, selectors)
    return len(records) - keep_count


def _rank_within_key(keys: np.ndarray) -> np.ndarray:
    """Return the rank of each element, from 0, among the elements of `keys` that equal it."""
    order = np.argsort(keys)
    sorted_keys, ranks = keys[order], np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    return ranks
