"""Learns the site's global IPv6 prefixes from the MAC addresses of its devices.

A router forwards outside addresses under its own MAC address, so only a MAC address with positive evidence of
being a host's, and none of being a router's, can show that an address is on the link.
"""

from typing import Any, NamedTuple

import numpy as np

from edgeward.jit.compiler import force_inline, kernel
from edgeward.jit.hashing import hash_pair
from edgeward.jit.slot_table import NEW_KEY_GAP, SlotTable, create_slot_table, find_key, find_or_insert_key
from edgeward.records.address_roles import HOME, MULTICAST, REMOTE
from edgeward.records.handshakes import is_source_verified
from edgeward.records.stored_dtype import define_stored_dtype

# The flags of a MAC address. They are stored.
IS_LOCAL = 1  # it has sent from a home address
IS_CLIENT = 2  # it has sent from a home address to a remote one, which a router does on its other interface
IS_ROUTER = 4
MAX_PREFIX_COUNT = 1024
PREFIX_TIMEOUT_SECONDS = 30 * 86_400.0  # a prefix that nothing uses for this long has been reassigned
# A MAC address can add at most this many prefixes, each within an hour of the previous one.
_MAX_PREFIXES_PER_MAC, _PREFIX_BURST_SECONDS = 4, 3600.0
_MAC_SLOT_COUNT = 16_384

_MAC_DTYPE = define_stored_dtype(
    {
        "last_prefix_time": ("last_prefix_time", "f8"),
        "prefix_count": ("prefix_count", "u1"),
        "flags": ("flags", "u1"),
    }
)
_PREFIX_DTYPE = define_stored_dtype(
    {
        "prefix": ("prefix", "u1", 8),
        "mac": ("mac", "i8"),
    }  # a /64, and the MAC address that it was learned from
)


class PrefixTables(NamedTuple):
    """What is known of each MAC address, and the learned prefixes."""

    mac_slots: SlotTable
    macs: np.ndarray
    prefix_slots: SlotTable
    prefixes: np.ndarray

    def get_stored_items(self) -> dict[str, SlotTable | np.ndarray]:
        """Return each table by its stored key."""
        return {
            "mac_slots": self.mac_slots,
            "macs": self.macs,
            "prefix_slots": self.prefix_slots,
            "prefixes": self.prefixes,
        }


def create_prefix_tables() -> PrefixTables:
    """Return empty tables. Their sizes depend on no setting, so they survive a change of `limits`."""
    mac_slots, prefix_slots = (
        create_slot_table(_MAC_SLOT_COUNT // 2),
        create_slot_table(MAX_PREFIX_COUNT // 2),
    )
    return PrefixTables(
        mac_slots,
        np.zeros(_MAC_SLOT_COUNT, _MAC_DTYPE),
        prefix_slots,
        np.zeros(MAX_PREFIX_COUNT, _PREFIX_DTYPE),
    )


@force_inline
@kernel
def apply_prefixes(
    tables: PrefixTables,
    flows: np.ndarray,
    times: np.ndarray,
    roles: np.ndarray,
    keys: np.ndarray,
    index: int,
) -> None:
    """Learn from `flows[index]`. Mark its on-link addresses as HOME in `roles` and `keys` [2, flows]."""
    flow, time = flows[index], times[index]
    is_ipv4 = flow.src_ip[0] == 0 and flow.src_ip[10] == 255
    if not is_ipv4:
        for side in range(2):
            if roles[side, index] == REMOTE and _has_known_prefix(tables, flow, side, time):
                roles[side, index] = HOME
        for side in range(2):
            if roles[side, index] == REMOTE and _is_on_link(tables, flow, side, roles[1 - side, index], time):
                roles[side, index] = HOME
        for side in range(2):
            keys[side, index] |= np.uint64(roles[side, index] == HOME)
    src_role, dst_role = roles[0, index], roles[1, index]
    if src_role == HOME:
        if flow.src_mac:
            add_mac_flags(tables, flow.src_mac, IS_LOCAL | IS_CLIENT * (dst_role == REMOTE), time)
        # A remote IPv6 address at a client's MAC address probably has a prefix that is not learned yet.
        if (
            dst_role == REMOTE
            and flow.dst_mac
            and (is_ipv4 or not _get_flags(tables, flow.dst_mac) & IS_CLIENT)
        ):
            add_mac_flags(tables, flow.dst_mac, IS_ROUTER, time)
    elif is_ipv4 and src_role == REMOTE and dst_role == HOME and flow.src_mac and is_source_verified(flow):
        add_mac_flags(tables, flow.src_mac, IS_ROUTER, time)


@force_inline
@kernel
def add_mac_flags(tables: PrefixTables, mac: int, flags: int, time: float) -> int:
    """Set `flags` for `mac`, and return its slot. IS_ROUTER removes the prefixes learned from it."""
    slot, gap_seconds = find_or_insert_key(tables.mac_slots, _compute_key(np.uint64(mac)), time)
    row = tables.macs[slot]
    if gap_seconds == NEW_KEY_GAP:
        row.flags, row.prefix_count, row.last_prefix_time = 0, 0, 0.0
    if flags & IS_ROUTER and not row.flags & IS_ROUTER and row.prefix_count:
        for prefix_slot in range(len(tables.prefixes)):
            if tables.prefixes[prefix_slot].mac == mac:
                tables.prefix_slots.keys[prefix_slot] = 0
    row.flags |= flags
    return slot


@kernel
def _has_known_prefix(tables: PrefixTables, flow: Any, side: int, time: float) -> bool:
    slot = find_key(tables.prefix_slots, _compute_prefix_key(flow.dst_ip if side else flow.src_ip))
    if slot < 0 or time - tables.prefix_slots.access_times[slot, 1] > PREFIX_TIMEOUT_SECONDS:
        return False
    if side == 0:
        tables.prefix_slots.access_times[slot, 1] = max(tables.prefix_slots.access_times[slot, 1], time)
    return True


@kernel
def _is_on_link(tables: PrefixTables, flow: Any, side: int, peer_role: int, time: float) -> bool:
    """Return whether the endpoint `side` of `flow` is a local host. Learn its prefix if answered."""
    address, mac = (flow.dst_ip, flow.dst_mac) if side else (flow.src_ip, flow.src_mac)
    if address[0] & 0xE0 != 0x20 or not mac or (side and not flow.dst_pkts):  # global addresses are 2000::/3
        return False
    if peer_role == HOME:  # as in traffic from outside; or the source has just added the same prefix
        return _has_known_prefix(tables, flow, side, time)
    flags, peer_flags = _get_flags(tables, mac), _get_flags(tables, flow.src_mac if side else flow.dst_mac)
    if not flags & IS_LOCAL or flags & IS_ROUTER:
        return False
    if peer_flags & (IS_CLIENT | IS_ROUTER) == IS_CLIENT and not _has_one_prefix(flow):
        return False  # one of the two MAC addresses must be a router's
    is_client, is_peer_router = flags & IS_CLIENT != 0, peer_flags & IS_ROUTER != 0
    if not (is_client or is_peer_router):
        return False
    if peer_role != MULTICAST and (flow.dst_pkts or flow.dst_bytes):
        return _learn_prefix(tables, address, mac, is_client and is_peer_router, time)
    return True


@kernel
def _learn_prefix(tables: PrefixTables, address: np.ndarray, mac: int, is_host: bool, time: float) -> bool:
    """Add the /64 of `address`. Return False instead if `mac` has reached _MAX_PREFIXES_PER_MAC.

    Unless `is_host`, the excess prefix marks `mac` as a router's. Without the peer's MAC address, that is the
    only evidence that its earlier prefixes were forwarded.
    """
    row = tables.macs[add_mac_flags(tables, mac, 0, time)]
    prefix_count = row.prefix_count + 1 if time - row.last_prefix_time < _PREFIX_BURST_SECONDS else 1
    if prefix_count > _MAX_PREFIXES_PER_MAC:
        if not is_host:
            add_mac_flags(tables, mac, IS_ROUTER, time)
        return False
    row.prefix_count, row.last_prefix_time = prefix_count, time
    slot, _ = find_or_insert_key(tables.prefix_slots, _compute_prefix_key(address), time)
    tables.prefixes[slot].mac = mac
    for octet in range(8):
        tables.prefixes[slot].prefix[octet] = address[octet]
    return True


@kernel
def _has_one_prefix(flow: Any) -> bool:
    return _compute_prefix_key(flow.src_ip) == _compute_prefix_key(flow.dst_ip)


@kernel
def _get_flags(tables: PrefixTables, mac: int) -> int:
    slot = find_key(tables.mac_slots, _compute_key(np.uint64(mac)))
    return tables.macs[slot].flags if slot >= 0 else 0


@kernel
def _compute_prefix_key(address: np.ndarray) -> np.uint64:
    prefix = np.uint64(0)
    for octet in range(8):
        prefix = prefix << np.uint64(8) | np.uint64(address[octet])
    return _compute_key(prefix)


@kernel
def _compute_key(value: np.uint64) -> np.uint64:
    """Return a key whose lowest bit is pseudo-random, so that keys use both halves of a slot table."""
    key = hash_pair(value, np.uint64(0))
    return key | (key >> np.uint64(40)) & np.uint64(1)
