"""Accumulates a connection's packets for one report, and converts the totals to a flow record.

A connection's endpoints are numbered 0 and 1 in the order of their hashes. The `client` field says which of
them is the client, so the roles can change without moving any totals.
"""

import math

import numpy as np

from edgeward.inputs.meter.binary import Struct, to_int64
from edgeward.jit.compiler import kernel
from edgeward.records.flow_batch import UNKNOWN_FLAGS
from edgeward.records.protocols import TCP

BOTH_ENDPOINTS = 2  # the index of the combined totals, after endpoints 0 and 1
_FLAG_NAMES = ("fin", "syn", "rst", "psh", "ack", "urg")  # in bit order
_FLAG_COUNT = len(_FLAG_NAMES)
_SUM, _SUM_OF_SQUARES, _MIN, _MAX = range(4)

# The first axis of each array field is the endpoint.
ACCUMULATOR = np.dtype(
    [
        ("first_timestamp", "f8"),
        ("connection_start", "f8"),  # NaN in the connection's first report
        ("name_key", "u8"),
        ("connection_slot", "i4"),
        ("port", "u2", 2),
        ("ip", "i8", (2, 2)),
        ("mac", "i8", 2),
        ("client", "u1"),
        ("protocol", "u1"),
        ("flags", "u1", 2),
        ("packet_counts", "i8", 3),
        ("last_timestamps", "f8", 3),
        ("size_totals", "f8", (3, 4)),  # the second axis is _SUM to _MAX
        ("gap_totals", "f8", (3, 4)),
        ("payload_totals", "i8", (2, 2)),  # packets with a payload, and payload bytes
        ("flag_counts", "u4", (2, _FLAG_COUNT)),
    ],
    align=True,
)

_SUMMARY_NAMES = [
    f"{quantity}_{statistic}" for quantity in ("size", "gap") for statistic in ("min", "mean", "std", "max")
]
_ENDPOINT_STAT_NAMES = (
    *_SUMMARY_NAMES,
    "payload_pkts",
    "payload_bytes",
    *(f"{flag}_pkts" for flag in _FLAG_NAMES),
)
_ENDPOINT_STAT_COUNT = len(_ENDPOINT_STAT_NAMES)
STAT_NAMES = (
    *(f"{role}_{name}" for role in ("src", "dst") for name in _ENDPOINT_STAT_NAMES),
    *_SUMMARY_NAMES,
)


@kernel
def reset_accumulator(accumulator: Struct, packet: Struct, sender: int) -> None:
    """Zero the counts, and copy the addresses and ports of `packet`, which endpoint `sender` sent."""
    accumulator.first_timestamp, accumulator.protocol = packet.timestamp, packet.protocol
    accumulator.packet_counts[BOTH_ENDPOINTS] = 0
    for side in range(2):
        endpoint = side ^ sender
        accumulator.ip[endpoint, 0], accumulator.ip[endpoint, 1] = packet.ip[side, 0], packet.ip[side, 1]
        accumulator.port[endpoint], accumulator.mac[endpoint] = packet.port[side], packet.mac[side]
        accumulator.packet_counts[endpoint] = accumulator.flags[endpoint] = 0
        accumulator.payload_totals[endpoint, 0] = accumulator.payload_totals[endpoint, 1] = 0
        for bit in range(_FLAG_COUNT):
            accumulator.flag_counts[endpoint, bit] = 0


@kernel
def accumulate_packet(accumulator: Struct, packet: Struct, sender: int) -> None:
    """Add `packet` to the totals of endpoint `sender` and to the combined totals."""
    timestamp = packet.timestamp
    accumulator.first_timestamp = min(accumulator.first_timestamp, timestamp)
    accumulator.mac[sender] = accumulator.mac[sender] or packet.mac[0]  # cooked captures omit the receiver's
    accumulator.flags[sender] |= packet.flags
    accumulator.payload_totals[sender, 0] += packet.payload_size > 0
    accumulator.payload_totals[sender, 1] += packet.payload_size
    for bit in range(_FLAG_COUNT):
        accumulator.flag_counts[sender, bit] += packet.flags >> bit & 1
    for endpoint in (sender, BOTH_ENDPOINTS):
        previous_count = accumulator.packet_counts[endpoint]
        last_timestamp = accumulator.last_timestamps[endpoint]  # stale if previous_count is 0
        gap_seconds = max(timestamp - last_timestamp, 0.0) if previous_count else 0.0
        _add_sample(accumulator.size_totals, endpoint, float(packet.size), previous_count == 0)
        _add_sample(accumulator.gap_totals, endpoint, gap_seconds, previous_count <= 1)
        accumulator.last_timestamps[endpoint] = (
            max(timestamp, last_timestamp) if previous_count else timestamp
        )
        accumulator.packet_counts[endpoint] += 1


@kernel
def get_ip_byte_count(accumulator: Struct, endpoint: int) -> int:
    return int(accumulator.size_totals[endpoint, _SUM]) if accumulator.packet_counts[endpoint] else 0


@kernel
def write_flow_row(accumulator: Struct, row: Struct) -> None:
    """Fill in one `row` of a FlowBatch, with the client as the source."""
    src, dst = to_int64(accumulator.client), 1 - to_int64(accumulator.client)
    first_timestamp, connection_start = accumulator.first_timestamp, accumulator.connection_start
    row.ts = first_timestamp
    row.duration = _round_to_six_decimals(accumulator.last_timestamps[BOTH_ENDPOINTS] - first_timestamp)
    row.age = 0.0 if math.isnan(connection_start) else max(first_timestamp - connection_start, 1e-6)
    for i in range(16):
        row.src_ip[i] = accumulator.ip[src, i >> 3] >> (56 - 8 * (i & 7))
        row.dst_ip[i] = accumulator.ip[dst, i >> 3] >> (56 - 8 * (i & 7))
    row.src_port, row.dst_port, row.proto = accumulator.port[src], accumulator.port[dst], accumulator.protocol
    row.src_pkts, row.dst_pkts = accumulator.packet_counts[src], accumulator.packet_counts[dst]
    row.src_bytes, row.dst_bytes = get_ip_byte_count(accumulator, src), get_ip_byte_count(accumulator, dst)
    row.src_mac, row.dst_mac = accumulator.mac[src], accumulator.mac[dst]
    row.src_flags = accumulator.flags[src] if accumulator.protocol == TCP else UNKNOWN_FLAGS
    row.dst_flags = accumulator.flags[dst] if accumulator.protocol == TCP else UNKNOWN_FLAGS


@kernel
def write_flow_stats(accumulator: Struct, stats: np.ndarray) -> None:
    """Fill in one flow's `stats`, in the order of STAT_NAMES."""
    client = to_int64(accumulator.client)
    for group_index, endpoint in enumerate((client, 1 - client, BOTH_ENDPOINTS)):
        start, packet_count = group_index * _ENDPOINT_STAT_COUNT, accumulator.packet_counts[endpoint]
        size_summary = _summarize_samples(accumulator.size_totals, endpoint, packet_count)
        gap_summary = _summarize_samples(accumulator.gap_totals, endpoint, packet_count - 1)
        stats[start], stats[start + 1], stats[start + 2], stats[start + 3] = size_summary
        stats[start + 4], stats[start + 5], stats[start + 6], stats[start + 7] = gap_summary
        if endpoint != BOTH_ENDPOINTS:
            stats[start + 8] = accumulator.payload_totals[endpoint, 0]
            stats[start + 9] = accumulator.payload_totals[endpoint, 1]
            for bit in range(_FLAG_COUNT):
                stats[start + 10 + bit] = accumulator.flag_counts[endpoint, bit]


@kernel
def _add_sample(totals: np.ndarray, endpoint: int, value: float, is_first: bool) -> None:
    if is_first:
        totals[endpoint, _SUM] = totals[endpoint, _MIN] = totals[endpoint, _MAX] = value
        totals[endpoint, _SUM_OF_SQUARES] = value**2
    else:
        totals[endpoint, _SUM] += value
        totals[endpoint, _SUM_OF_SQUARES] += value**2
        totals[endpoint, _MIN] = min(totals[endpoint, _MIN], value)
        totals[endpoint, _MAX] = max(totals[endpoint, _MAX], value)


@kernel
def _summarize_samples(totals: np.ndarray, endpoint: int, count: int) -> tuple[float, float, float, float]:
    """Return the minimum, mean, standard deviation and maximum of `count` samples; all 0 for no samples."""
    if count <= 0:
        return 0.0, 0.0, 0.0, 0.0
    mean = totals[endpoint, _SUM] / count
    deviation = math.sqrt(max(totals[endpoint, _SUM_OF_SQUARES] / count - mean**2, 0.0))
    return (
        _round_to_six_decimals(totals[endpoint, _MIN]),
        _round_to_six_decimals(mean),
        _round_to_six_decimals(deviation),
        _round_to_six_decimals(totals[endpoint, _MAX]),
    )


@kernel
def _round_to_six_decimals(value: float) -> float:
    """Round `value`. A float64 epoch time resolves little below 1 µs, so further digits would be noise."""
    return np.floor(value * 1e6 + 0.5) / 1e6
