"""A stable external merge sort of flows: sorted runs are spilled to temporary files, and then merged."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import msgspec
import numpy as np

from edgeward.records.flow_batch import FlowBatch
from edgeward.records.packed_batch import PackedFlowBatch

RUN_BYTES = 32_000_000
FAN_IN = 16  # runs that are merged at once, each with one chunk in memory

SortKey = Callable[[FlowBatch], np.ndarray]
SortedRun = Iterator[FlowBatch]


def sort_batches(batches: Iterable[FlowBatch], key: SortKey) -> Iterator[FlowBatch]:
    """Yield the flows of `batches` in stable order of `key`, which returns one value per flow."""
    levels: list[list[SortedRun]] = [[]]  # each level's runs are FAN_IN times as long as the previous level's
    buffered: list[FlowBatch] = []
    buffered_bytes = 0
    for flows in batches:
        buffered.append(flows)
        buffered_bytes += _estimate_bytes(flows)
        if buffered_bytes >= RUN_BYTES:
            levels[0].append(_spill_run([_sort_in_memory(buffered, key)]))
            buffered, buffered_bytes = [], 0
            _merge_full_levels(levels, key)
    runs = [*chain.from_iterable(reversed(levels)), _split_into_chunks(_sort_in_memory(buffered, key))]
    del buffered
    yield from _merge_runs(runs, key)


def _merge_full_levels(levels: list[list[SortedRun]], key: SortKey) -> None:
    for level_index, runs in enumerate(levels):
        if len(runs) == FAN_IN:
            if level_index + 1 == len(levels):
                levels.append([])
            levels[level_index + 1].append(_spill_run(_merge_runs(runs, key)))
            levels[level_index] = []


def _estimate_bytes(flows: FlowBatch) -> int:
    head_bytes = sum(map(len, filter(None, flows.extra.get("head", ()))))
    return flows.rows.nbytes + sum(column.nbytes for column in flows.extra.values()) + head_bytes


def _sort_in_memory(batches: list[FlowBatch], key: SortKey) -> FlowBatch:
    flows = FlowBatch.concatenate_batches(batches)
    return flows[np.argsort(key(flows), kind="stable")]


def _split_into_chunks(flows: FlowBatch) -> Iterator[FlowBatch]:
    """Split `flows` so that FAN_IN chunks take half of RUN_BYTES."""
    chunk_size = max(1, len(flows) * (RUN_BYTES // FAN_IN // 2) // max(_estimate_bytes(flows), 1))
    return (flows[start : start + chunk_size] for start in range(0, len(flows), chunk_size))


def _merge_runs(runs: list[SortedRun], key: SortKey) -> SortedRun:
    """Merge `runs`. Of flows with equal keys, those of an earlier run come first."""
    chunks = {run: chunk for run in runs if (chunk := next(run, None)) is not None}
    while len(chunks) > 1:
        keys = {run: key(chunk) for run, chunk in chunks.items()}
        # The chunk with the lowest last key is consumed entirely, and that key bounds the other chunks.
        bounding_run = min(keys, key=lambda run: keys[run][-1])
        consumed, includes_ties = [], True
        for run, chunk in list(chunks.items()):
            split_index = np.searchsorted(
                keys[run], keys[bounding_run][-1], "right" if includes_ties else "left"
            )
            includes_ties &= run is not bounding_run
            if split_index:
                consumed.append(chunk[:split_index])
                chunks[run] = chunk[split_index:]
        for run in [run for run, remainder in chunks.items() if not len(remainder)]:
            if (next_chunk := next(run, None)) is None:
                del chunks[run]
            else:
                chunks[run] = next_chunk
        yield _sort_in_memory(consumed, key)
    for run, chunk in chunks.items():
        yield chunk
        yield from run


def _spill_run(batches: Iterable[FlowBatch]) -> SortedRun:
    """Write `batches` to a temporary file immediately, and return an iterator that reads them in chunks."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    packed_chunks = (
        PackedFlowBatch.from_batch(chunk) for flows in batches for chunk in _split_into_chunks(flows)
    )
    byte_counts = [file.write(msgspec.msgpack.encode(chunk)) for chunk in packed_chunks]

    def read_chunks() -> SortedRun:
        with file:
            file.seek(0)
            for byte_count in byte_counts:
                yield msgspec.msgpack.decode(file.read(byte_count), type=PackedFlowBatch).to_batch()

    return read_chunks()
