"""The fixed-size tables that hold the baseline, and the row types that its kernels share.

Unless a comment says otherwise, a time is in observed seconds (`SITE_DTYPE.observed_seconds`), not a date.
That clock never runs backwards, and a gateway that was off for a month has not learned for that month.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from edgeward.config.settings import LimitSettings
from edgeward.jit.compiler import kernel
from edgeward.jit.hashing import hash_pair
from edgeward.jit.memory import allocate_aligned
from edgeward.jit.probing_table import ProbingTable, create_probing_table
from edgeward.records.stored_dtype import define_stored_dtype

Row = Any  # one element of a structured array. In a kernel, its fields are attributes

MINUTE, HOUR, DAY = 60.0, 3600.0, 86_400.0
RATE_DECAY_SECONDS = 5 * MINUTE  # a rate is a connection count that decays with this time constant
INBOUND_FLAG = 1 << 24  # set in a service key if the peer opened the connection
EPHEMERAL_PORT = 65535  # represents all ephemeral ports in a service key

SITE_DTYPE = define_stored_dtype(
    {
        "clock": ("site_time", "f8"),  # of the latest flow
        "listened": ("observed_seconds", "f8"),
        "awake": ("active_seconds", "f8"),  # the same, without the periods in which the whole site was idle
        "swept": ("last_sweep_time", "f8"),
        "learned_for": ("learned_seconds", "f8"),
        "probation": ("device_learning_seconds", "f8"),  # the learning period of a device that joins
        "router": ("router_mac", "i8"),  # the last MAC address that forwarded outbound traffic
        "notices": ("notice_count", "i8"),  # in the current batch
        "learning": ("is_learning", "?"),
        "has_names": ("has_dns_names", "?"),  # whether the flow meter reports DNS names at all
    }
)
ALIAS_DTYPE = define_stored_dtype(  # maps an IP or MAC address to its device
    {
        "device": ("device_id", "u8"),
        "mac": ("mac", "i8"),
        "former_mac": ("previous_mac", "i8"),
        "since": ("bound_timestamp", "f8"),  # the `ts` of the first flow with this MAC address
        "shared": ("is_shared", "?"),  # a MAC address that many hosts appear under, such as a router's
    }
)
DEVICE_DTYPE = define_stored_dtype(
    {
        "id": ("id", "u8"),
        "address_key": ("address_key", "u8"),
        "former_key": ("previous_address_key", "u8"),
        "address": ("address", "u1", 16),
        "mac": ("mac", "i8"),
        "flows": ("flow_count", "i8"),
        "first_seen": ("first_seen", "f8"),  # in site time, for display
        "last_seen": ("last_seen", "f8"),  # in site time, for display
        "moved": ("moved_timestamp", "f8"),  # the `ts` of its first flow from `address`
        "heard": ("last_active_time", "f8"),  # in the site's `active_seconds`
        "counted": ("last_decay_time", "f8"),  # when its decaying counters were last updated
        "learn_from": ("learning_start", "f8"),
        "learn_until": ("learning_end", "f8"),
        "suspect_until": ("quarantine_end", "f8"),  # learning is restricted until then, after a detection
        "learned_for": ("learned_seconds", "f4"),
        "longest_gap": ("max_gap_seconds", "f4"),
        "rate": ("rate", "f4"),
        "peak_rate": ("peak_rate", "f4"),
        "sent": ("volume", "f4"),  # bytes sent, decaying with a time constant of one hour
        "peak_sent": ("peak_volume", "f4"),
        "oddities": ("unfamiliar_rate", "f4"),  # of the connections that its profile does not explain
        "habits": ("entry_count", "i4"),
        "moves": ("move_count", "u1"),  # address changes in quick succession
        "trusted": ("is_trusted", "?"),  # while it learns, it is not compared with the site's other profiles
        "announced": ("is_announced", "?"),  # no arrival notice is outstanding
        "silent": ("is_silent", "?"),
    }
)
ENTRY_DTYPE = define_stored_dtype(  # a profile entry or candidate entry: a device, a peer and a service
    {
        "device": ("device_id", "u8"),  # 0 for the site as a whole
        "peer": ("peer_id", "u8"),
        "address": ("peer_address", "u1", 16),  # one of the peer's addresses
        "service": ("service", "u4"),  # a service key, optionally with INBOUND_FLAG
        "flows": ("flow_count", "f4"),  # for PeerKind.AGGREGATE, the number of learned peers
        "sent": ("sent_bytes", "f4"),
        "rate": ("rate", "f4"),
        "peak_rate": ("peak_rate", "f4"),
        # The flows that the model classified as attacks while the device was learning:
        "doubts": ("detection_count", "f4"),
        "doubted_rate": ("peak_detection_rate", "f4"),
        "doubted_from": ("first_detection_age", "f4"),  # in seconds since the entry was first seen
        "doubted_to": ("last_detection_age", "f4"),
        "doubted_hours": ("detection_hour_count", "u1"),
        "spells": ("active_interval_count", "u1"),  # distinct ten-minute intervals with a flow
        "kind": ("peer_kind", "u1"),
        "state": ("state", "u1"),
    }
)
ASSESSMENT_DTYPE = np.dtype(  # the anomaly detector's result for one flow
    [
        ("entry_key", "u8"),  # 0 if neither endpoint is a device
        ("device_id", "u8"),
        ("peer_id", "u8"),
        ("mac", "i8"),
        # Of a flagged flow: the known device that owns its source MAC address, whatever its source address.
        ("sender_mac", "i8"),
        ("sender_address", "u1", 16),
        ("service", "u4"),
        ("score", "f4"),
        ("rate", "f4"),  # the device's, like the next three
        ("peak_rate", "f4"),  # NaN while the device is learning
        ("volume", "f4"),
        ("peak_volume", "f4"),
        ("peer_kind", "u1"),
        ("reason", "u1"),  # an AnomalyReason
        ("device_side", "u1"),  # 0 if the device is the source, 1 if it is the destination
        ("overrides_model", "?"),  # the flow is normal for the device, whatever the model predicts
    ],
    align=True,
)
NOTICE_DTYPE = np.dtype(
    [
        ("flow_index", "i8"),  # in its batch, of the flow that triggered the notice
        ("address", "u1", 16),
        ("mac", "i8"),
        ("other_mac", "i8"),
        ("other_address", "u1", 16),  # a source address that the device forged
        ("silence_seconds", "f4"),
        ("usual_silence_seconds", "f4"),
        ("kind", "u1"),  # a NoticeKind
    ],
    align=True,
)


class PeerKind(IntEnum):
    """How an entry identifies its peer. The values are stored."""

    LOCAL = 1  # by its device id
    NAMED = 2  # by its domain
    UNNAMED = 3  # by its /16 network, or its /32 in IPv6
    SUBNET_ALIAS = 4  # maps a /24 or /48 to the named peer in it, for when the meter missed the DNS lookup
    MULTICAST = 5  # multicast or broadcast
    AGGREGATE = 6  # counts the peers of one kind on a service, or marks a domain as used on any service


class EntryState(IntEnum):
    """The status of an entry. The values are stored."""

    NORMAL = 0
    REPORTED = 1  # a profile entry in this state is reported once its device has finished learning
    ACCEPTED = 2  # by an operator
    COUNTED = 3  # a reported candidate entry whose further flows add no evidence


class AnomalyReason(IntEnum):
    """Why a flow is anomalous, in increasing order of significance.

    The values are stored, and the names are published as an alert's `evidence.reason`.
    """

    NONE = 0
    PERSISTENT = 1
    NEWCOMER = 2
    BURST = 3
    VOLUME = 4
    NEW_SERVICE = 5
    UNEXPLAINED = 6
    DOUBTED = 7


class ModelVerdict(IntEnum):
    """The model's prediction for a flow, reduced to what the anomaly detector needs."""

    BENIGN = 0
    VOLUMETRIC_ATTACK = 1  # normal behaviour at an excessive rate, such as a scan or a flood
    OTHER_ATTACK = 2


class NoticeKind(IntEnum):
    """What happened to a device."""

    ARRIVED = 0
    CONFLICT = 1
    SILENT = 2
    RETURNED = 3
    FORGED = 4


class BaselineTable(NamedTuple):
    """A hash table: `slots` maps each key to an index into `rows`."""

    slots: ProbingTable
    rows: np.ndarray


class BaselineTables(NamedTuple):
    """All the tables of a baseline."""

    aliases: BaselineTable
    devices: BaselineTable
    entries: BaselineTable
    candidates: BaselineTable  # separate from `entries`, so that a scan cannot evict learned entries

    def get_stored_items(self) -> dict[str, BaselineTable]:
        """Return each table by its stored key."""
        return {
            "aliases": self.aliases,
            "devices": self.devices,
            "habits": self.entries,
            "trials": self.candidates,
        }


def create_tables(limits: LimitSettings) -> BaselineTables:
    """Return empty tables, sized by `limits.devices` and `limits.pairs`.

    Each table has two halves of the given capacity. Devices use both, and so fill half of theirs.
    """
    return BaselineTables(
        aliases=_create_table(4 * limits.devices, ALIAS_DTYPE),  # a dual-stack device has several addresses
        devices=_create_table(limits.devices, DEVICE_DTYPE),
        entries=_create_table(2 * limits.pairs, ENTRY_DTYPE),  # a pair also has aggregates and a subnet alias
        candidates=_create_table(max(limits.pairs // 8, 64), ENTRY_DTYPE),
    )


def _create_table(capacity: int, row_dtype: np.dtype) -> BaselineTable:
    slots = create_probing_table(capacity)
    return BaselineTable(slots, allocate_aligned(len(slots.keys), row_dtype))


@kernel
def compute_device_id(address_key: np.uint64, salt: np.uint64) -> np.uint64:
    """Return a key whose lowest bit is pseudo-random, so that devices use both halves of a slot table."""
    key = hash_pair(address_key, salt)
    return key | (key >> np.uint64(40)) & np.uint64(1)


@kernel
def clear_row(rows: np.ndarray, slot: int) -> None:
    """Set every field of `rows[slot]` to zero."""
    rows[slot : slot + 1].view(np.uint8)[:] = 0


@kernel
def copy_address(destination: np.ndarray, address: np.ndarray) -> None:
    """Copy the 16 bytes of `address` to `destination`."""
    for octet in range(16):
        destination[octet] = address[octet]
