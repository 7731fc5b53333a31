"""Pairs unidirectional records, as NetFlow exporters report them, into bidirectional flows."""

from collections import OrderedDict

import msgspec
from msgspec.structs import replace

from edgeward.records.flow_record import MAX_FIELD_VALUES, FlowRecord
from edgeward.records.protocols import ACK, SYN
from edgeward.records.translators.timestamps import compute_duration

PAIRING_TIMEOUT_SECONDS = 10.0  # by the collector's clock
MAX_PENDING_COUNT = 8192  # for one collector
_EVICTED_FRACTION = 1 / 8  # of a full table at once, so that one sort serves many insertions


class HalfFlow(msgspec.Struct, array_like=True, gc=False, forbid_unknown_fields=True):
    """One direction of a flow, as a record whose `dst_*` counts are 0. Its field order is stored."""

    record: FlowRecord
    received_time: float  # epoch seconds, by the collector's clock


FiveTuple = tuple[str, int, str, int, int]
PendingHalfFlows = OrderedDict[FiveTuple, HalfFlow]  # oldest first


def pair_half_flow(half_flow: HalfFlow, pending: PendingHalfFlows, completed: list[FlowRecord]) -> bool:
    """Merge `half_flow` with its reverse in `pending`, or else add it there. Return whether it was merged.

    Append to `completed` the merged flow, and each pending half flow that times out or is displaced.
    """
    while pending and (
        abs(half_flow.received_time - next(iter(pending.values())).received_time) > PAIRING_TIMEOUT_SECONDS
    ):
        completed.append(complete_unpaired_flow(pending.popitem(last=False)[1]))
    new = half_flow.record
    if reverse := pending.pop((new.dst_ip, new.dst_port, new.src_ip, new.src_port, new.proto), None):
        old = reverse.record
        is_client = _rank_as_server(new) < _rank_as_server(old)
        completed.append(_merge_directions(new, old) if is_client else _merge_directions(old, new))
        return True
    if displaced := pending.pop(key := get_five_tuple(new), None):
        completed.append(complete_unpaired_flow(displaced))
    pending[key] = half_flow
    return False


def evict_half_flows(pending: PendingHalfFlows, capacity: int, completed: list[FlowRecord]) -> int:
    """Move half flows from `pending` to `completed` if it is over `capacity`. Return their number.

    Those that are least likely to have a reverse go first, and the oldest of them. A scan or a flood then
    displaces its own records, and ordinary connections do not appear unanswered.
    """
    if len(pending) <= capacity:
        return 0
    evicted_count = len(pending) - capacity + int(capacity * _EVICTED_FRACTION)
    ranks = {key: _rank_as_answered(half_flow.record) for key, half_flow in pending.items()}
    for key in sorted(ranks, key=ranks.__getitem__)[:evicted_count]:
        completed.append(complete_unpaired_flow(pending.pop(key)))
    return evicted_count


def get_five_tuple(record: FlowRecord) -> FiveTuple:
    return record.src_ip, record.src_port, record.dst_ip, record.dst_port, record.proto


def complete_unpaired_flow(half_flow: HalfFlow) -> FlowRecord:
    """Return `half_flow` as a complete flow.

    The server's direction of an established TCP connection is reversed, or it would seem to scan its clients.
    """
    record = half_flow.record
    is_established = (record.src_flags or 0) & (SYN | ACK) == ACK
    if not is_established or _rank_port(record.src_port) <= _rank_port(record.dst_port):
        return record
    endpoints = record.dst_ip, record.dst_port, record.src_ip, record.src_port
    empty_client = FlowRecord(record.ts, 0.0, *endpoints, record.proto, 0, 0, 0, 0, src_mac=record.dst_mac)
    return _merge_directions(empty_client, record)


def _merge_directions(client: FlowRecord, server: FlowRecord) -> FlowRecord:
    start = min(client.ts, server.ts)
    end = max(client.ts + client.duration, server.ts + server.duration)
    return replace(
        client,
        ts=start,
        duration=compute_duration(start, min(end, start + MAX_FIELD_VALUES["duration"])),
        dst_pkts=server.src_pkts,
        dst_bytes=server.src_bytes,
        dst_flags=server.src_flags,
        dst_mac=server.src_mac or client.dst_mac,
    )


def _rank_as_answered(record: FlowRecord) -> int:
    """Return 0 for an unacknowledged SYN, 1 for any other single packet, and otherwise 2."""
    if (record.src_flags or 0) & (SYN | ACK) == SYN:
        return 0
    return 1 if record.src_pkts <= 1 else 2


def _rank_as_server(record: FlowRecord) -> tuple[bool, int, float, int]:
    """Return a sort key that is greater for the direction that is more likely to be the server's.

    The start time has low priority, because exporters round it and split long flows at any packet.
    """
    sent_initial_syn = (record.src_flags or 0) & (SYN | ACK) == SYN
    return not sent_initial_syn, _rank_port(record.src_port), record.ts, -record.src_port


def _rank_port(port: int) -> int:
    """Return 2 for a well-known port, 0 for an ephemeral port, and 1 for any other."""
    return (port < 1024) + (port < 32768)
