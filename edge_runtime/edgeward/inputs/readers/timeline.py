"""Puts recorded flows in the order in which a pipeline receives them."""

from collections.abc import Iterable, Iterator

import numpy as np

from edgeward.inputs.readers.external_sort import sort_batches
from edgeward.records.flow_batch import FlowBatch

BATCH_SIZE = 16_384  # flows
SYNTHETIC_FLOW_RATE = 100  # flows per second, for rows without timestamps
_SYNTHETIC_START_TIME = 1e9
_SHUFFLE_KEY_COLUMN = "shuffle_key"


def build_timeline(
    timestamped: Iterable[FlowBatch], untimestamped: Iterable[FlowBatch]
) -> Iterator[FlowBatch]:
    """Yield `timestamped` in order of end time, then `untimestamped` shuffled, with synthetic timestamps."""
    last_end_time = _SYNTHETIC_START_TIME
    for flows in _rebatch_flows(sort_batches(timestamped, lambda flows: flows.end_times)):
        last_end_time = flows.end_times[-1]
        yield flows
    for flows in _rebatch_flows(_shuffle_flows(untimestamped)):
        end_times = last_end_time + np.arange(1, len(flows) + 1) / SYNTHETIC_FLOW_RATE
        flows.rows["ts"], last_end_time = np.maximum(end_times - flows.rows["duration"], 0), end_times[-1]
        yield flows


def _shuffle_flows(batches: Iterable[FlowBatch]) -> Iterator[FlowBatch]:
    """Shuffle with a fixed seed. File order would leak the labels, as data sets are often sorted by them."""
    rng = np.random.default_rng(0)
    keyed_batches = (flows.with_column(_SHUFFLE_KEY_COLUMN, rng.random(len(flows))) for flows in batches)
    for flows in sort_batches(keyed_batches, lambda flows: flows.get_column(_SHUFFLE_KEY_COLUMN)):
        yield flows.select_columns(flows.extra.keys() - {_SHUFFLE_KEY_COLUMN})


def _rebatch_flows(batches: Iterable[FlowBatch]) -> Iterator[FlowBatch]:
    """Yield the flows of `batches` in batches of BATCH_SIZE. The last may be smaller."""
    buffered: list[FlowBatch] = []
    for flows in batches:
        buffered.append(flows)
        if sum(map(len, buffered)) >= BATCH_SIZE:
            remainder = FlowBatch.concatenate_batches(buffered)
            while len(remainder) >= BATCH_SIZE:
                yield remainder[:BATCH_SIZE]
                remainder = remainder[BATCH_SIZE:]
            buffered = [remainder]
    if len(remainder := FlowBatch.concatenate_batches(buffered)):
        yield remainder
