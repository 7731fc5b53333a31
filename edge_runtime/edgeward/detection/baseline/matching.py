"""Matches a flow to its device, peer, service and profile entry."""

import numpy as np

from edgeward.detection.baseline.profile_entries import compute_entry_key, compute_network_id
from edgeward.detection.baseline.services import compute_entry_service, is_well_known_port
from edgeward.detection.baseline.tables import INBOUND_FLAG, BaselineTable, PeerKind, Row, compute_device_id
from edgeward.jit.compiler import force_inline, kernel
from edgeward.jit.probing_table import find_key
from edgeward.records.address_roles import HOME, MULTICAST


@kernel
def match_profile_entry(
    devices: BaselineTable,
    entries: BaselineTable,
    flow: Row,
    roles: np.ndarray,
    address_keys: np.ndarray,
    index: int,
    src_slot: int,
    dst_slot: int,
    domain_key: np.uint64,
    assessment: Row,
) -> tuple[int, int]:
    """Return the slots of the device and the profile entry of `flow`, each -1 if there is none.

    `index` is the flow's column in `roles` and `address_keys`. `src_slot` and `dst_slot` are its endpoints'
    slots in `devices`, or -1. The entry's identity is written to `assessment`.

    A flow meter that misses the start of a connection can swap client and server. A flow that matches no
    entry and could be a reply is therefore also tried in the reverse direction.
    """
    device_slot, entry_slot = _match_direction(
        devices, entries, flow, roles, address_keys, index, src_slot, dst_slot, domain_key, 0, assessment
    )
    if entry_slot >= 0 or roles[1, index] >= MULTICAST or is_well_known_port(flow.dst_port):
        return device_slot, entry_slot
    device_slot, entry_slot = _match_direction(
        devices, entries, flow, roles, address_keys, index, src_slot, dst_slot, domain_key, 1, assessment
    )
    if device_slot >= 0 and (entry_slot >= 0 or is_well_known_port(flow.src_port)):
        return device_slot, entry_slot
    return _match_direction(
        devices, entries, flow, roles, address_keys, index, src_slot, dst_slot, domain_key, 0, assessment
    )


@force_inline
@kernel
def _match_direction(
    devices: BaselineTable,
    entries: BaselineTable,
    flow: Row,
    roles: np.ndarray,
    address_keys: np.ndarray,
    index: int,
    src_slot: int,
    dst_slot: int,
    domain_key: np.uint64,
    client_side: int,
    assessment: Row,
) -> tuple[int, int]:
    """Match `flow` as if the endpoint `client_side` opened it. It belongs to the client if that is local."""
    device_side = client_side if roles[client_side, index] == HOME else 1 - client_side
    device_slot, peer_slot = (dst_slot, src_slot) if device_side else (src_slot, dst_slot)
    if device_slot < 0:
        assessment.entry_key = 0
        return -1, -1
    peer_address, peer_role = flow.src_ip if device_side else flow.dst_ip, roles[1 - device_side, index]
    if peer_role == HOME:
        peer_kind = PeerKind.LOCAL
        if peer_slot >= 0:
            peer_id = devices.rows[peer_slot].id
        else:
            peer_id = compute_device_id(address_keys[1 - device_side, index], np.uint64(0))
    elif peer_role >= MULTICAST:
        peer_kind, peer_id = PeerKind.MULTICAST, np.uint64(0)
    elif domain_key and device_side == 0:
        peer_kind, peer_id = PeerKind.NAMED, domain_key
    else:
        peer_kind, peer_id = PeerKind.UNNAMED, compute_network_id(peer_address, PeerKind.UNNAMED.value)

    service = INBOUND_FLAG * (device_side != client_side) + compute_entry_service(
        flow, client_side, peer_kind
    )
    device_id = devices.rows[device_slot].id
    assessment.device_side, assessment.service = device_side, service
    assessment.peer_kind, assessment.peer_id = peer_kind.value, peer_id
    assessment.entry_key = compute_entry_key(device_id, peer_kind.value, peer_id, service)
    entry_slot = find_key(entries.slots, assessment.entry_key)
    if entry_slot < 0 and peer_kind == PeerKind.NAMED:  # it may have been learned before its name was known
        network_id = compute_network_id(peer_address, PeerKind.UNNAMED.value)
        key = compute_entry_key(device_id, PeerKind.UNNAMED.value, network_id, service)
        entry_slot = find_key(entries.slots, key)
    elif entry_slot < 0 and peer_kind == PeerKind.UNNAMED:  # the meter may have missed this DNS lookup
        subnet_id = compute_network_id(peer_address, PeerKind.SUBNET_ALIAS.value)
        key = compute_entry_key(device_id, PeerKind.SUBNET_ALIAS.value, subnet_id, service)
        alias_slot = find_key(entries.slots, key)
        if alias_slot >= 0:
            key = compute_entry_key(
                device_id, PeerKind.NAMED.value, entries.rows[alias_slot].peer_id, service
            )
            entry_slot = find_key(entries.slots, key)
    return device_slot, entry_slot
