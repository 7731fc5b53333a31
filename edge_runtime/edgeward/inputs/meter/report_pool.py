"""A fixed-size pool of reports. Each is free, open (accumulating until its deadline), or completed."""

from typing import NamedTuple

import numpy as np

from edgeward.inputs.meter.accumulators import ACCUMULATOR, BOTH_ENDPOINTS, write_flow_row, write_flow_stats
from edgeward.inputs.meter.binary import Struct
from edgeward.inputs.meter.packet_bytes import HEAD_BYTES, HEAD_PACKETS
from edgeward.jit.compiler import kernel

DEADLINE_CHECK_INTERVAL_SECONDS = 0.25
CLOCK_RESET_SECONDS = 60.0  # a packet that is older than this means that the capture's clock was set back

_POOL_STATE = np.dtype(
    [
        ("now", "f8"),
        ("last_check", "f8"),
        ("free_count", "i8"),
        ("open_count", "i8"),
        ("completed_count", "i8"),
    ]
)


class ReportPool(NamedTuple):
    """Per-report arrays, and three lists of report indices whose lengths are in `state`."""

    state: np.ndarray  # [1] _POOL_STATE
    accumulators: np.ndarray  # [reports] ACCUMULATOR
    deadlines: np.ndarray  # [reports] timestamp; NaN unless the report is open
    heads: np.ndarray  # [reports or 0, HEAD_PACKETS, HEAD_BYTES]
    free_indices: np.ndarray
    open_indices: np.ndarray  # oldest first
    completed_indices: np.ndarray


def create_report_pool(capacity: int, packet_bytes: bool) -> ReportPool:
    """Create a pool of `capacity` free reports. Allocate `heads` only if `packet_bytes` is true."""
    return ReportPool(
        state=np.array([(0, 0, capacity, 0, 0)], _POOL_STATE),
        accumulators=np.empty(capacity, ACCUMULATOR),
        deadlines=np.full(capacity, np.nan),
        heads=np.empty((capacity if packet_bytes else 0, HEAD_PACKETS, HEAD_BYTES), np.uint8),
        free_indices=np.arange(capacity - 1, -1, -1, dtype=np.int32),
        open_indices=np.empty(capacity, np.int32),
        completed_indices=np.empty(capacity, np.int32),
    )


@kernel
def is_deadline_check_due(state: Struct, timestamp: float) -> bool:
    """Return whether `timestamp` is past the check interval, or shows a clock reset."""
    return (
        not state.now - CLOCK_RESET_SECONDS <= timestamp < state.last_check + DEADLINE_CHECK_INTERVAL_SECONDS
    )


@kernel
def complete_due_reports(pool: ReportPool, timestamp: float, min_count: int) -> None:
    """Advance the clock to `timestamp`, and complete the open reports whose deadline has passed.

    The `min_count` oldest are completed regardless of their deadlines, and all are after a clock reset.
    """
    state, open_count = pool.state[0], 0
    is_clock_reset = timestamp < state.now - CLOCK_RESET_SECONDS
    state.now = state.last_check = timestamp if is_clock_reset else max(timestamp, state.now)
    for i in range(state.open_count):
        report_index = pool.open_indices[i]
        if is_clock_reset or i < min_count or pool.deadlines[report_index] <= state.now:
            pool.completed_indices[state.completed_count], pool.deadlines[report_index] = report_index, np.nan
            state.completed_count += 1
        else:
            pool.open_indices[open_count] = report_index
            open_count += 1
    state.open_count = open_count


@kernel
def drain_completed_reports(
    pool: ReportPool, rows: np.ndarray, stats: np.ndarray, name_keys: np.ndarray, heads: np.ndarray
) -> None:
    """Write each completed report to one row of the output arrays, and free it. `heads` may be empty."""
    state = pool.state[0]
    for i in range(state.completed_count):
        report_index = pool.completed_indices[i]
        accumulator = pool.accumulators[report_index]
        write_flow_row(accumulator, rows[i])
        write_flow_stats(accumulator, stats[i])
        name_keys[i] = accumulator.name_key
        if len(heads):
            for packet_index in range(HEAD_PACKETS):
                # A report with fewer packets repeats its last one.
                source_index = min(packet_index, accumulator.packet_counts[BOTH_ENDPOINTS] - 1)
                for offset in range(HEAD_BYTES):
                    heads[i, packet_index, offset] = pool.heads[report_index, source_index, offset]
        pool.free_indices[state.free_count + i] = report_index
    state.free_count, state.completed_count = state.free_count + state.completed_count, 0
