"""Kernels for flows that have a known device's MAC address, but a source address that is not the device's.

Such a flow is a *claim* to the address. A confirmed claim moves the device, as after a new DHCP lease.
Any other claim leaves the inventory unchanged, and may count as a forgery by the device.
"""

import numpy as np

from edgeward.detection.baseline.inventory import (
    append_notice,
    find_device_by_address,
    find_device_by_mac,
    is_ipv4,
    is_leased_address,
    record_activity,
)
from edgeward.detection.baseline.matching import match_profile_entry
from edgeward.detection.baseline.profile_entries import find_or_insert_entry
from edgeward.detection.baseline.tables import (
    HOUR,
    MINUTE,
    BaselineTable,
    BaselineTables,
    NoticeKind,
    PeerKind,
    Row,
    clear_row,
    copy_address,
)
from edgeward.jit.compiler import kernel
from edgeward.jit.hashing import hash_pair
from edgeward.jit.probing_table import find_key, find_or_insert_key
from edgeward.jit.slot_table import NEW_KEY_GAP
from edgeward.records.address_roles import HOME, MULTICAST, REMOTE
from edgeward.records.handshakes import is_source_verified
from edgeward.records.protocols import SYN, TCP

_MIN_CLAIM_SECONDS = MINUTE  # an address that recurs after this long is not one of a stream of random ones
_MIN_VACANCY_SECONDS = HOUR  # without any reply, a device moves once its own address is unused for this long
_MIN_FORGED_FLOW_COUNT, _FORGERY_TIMEOUT_SECONDS = 3, HOUR  # this many, with no longer gap, are reported
_SECONDARY_ADDRESS_WEIGHT = 0.5  # a host that joins a network starts to use several IPv6 addresses at once
_FORGERY_COUNTER_ID = np.uint64(0)  # the peer id of the aggregate candidate entry that counts forged flows


@kernel
def check_source_address(
    site: Row,
    tables: BaselineTables,
    flow: Row,
    roles: np.ndarray,
    address_keys: np.ndarray,
    index: int,
    domain_key: np.uint64,
    is_attack: bool,
    scratch: Row,
    notices: np.ndarray,
) -> tuple[bool, int]:
    """Check `flow`, whose home source address is not bound to its source MAC address.

    Return whether the address can be bound. If not, also return the slot of the device to whose profile the
    flow belongs, or -1 if it must be neither assessed nor learned. The assessment `scratch` is overwritten.
    """
    aliases, devices, entries, candidates = tables
    slot = find_device_by_mac(aliases, devices, flow.src_mac)
    if slot < 0 or is_source_verified(flow):
        return True, -1
    device, now, is_leased = devices.rows[slot], site.observed_seconds, is_leased_address(flow.src_ip)
    if device.address_key == address_keys[0, index] or (is_leased and not is_leased_address(device.address)):
        return True, -1
    is_answered, is_unicast = flow.dst_pkts > 0, roles[1, index] < MULTICAST
    if not is_leased:  # a host has many such addresses, and binding another one does not move it
        if is_answered or not is_unicast or _is_learning(site, device):
            return True, -1
        return not _count_forgery(site, candidates, device, flow, _SECONDARY_ADDRESS_WEIGHT, notices), -1

    claim_key = hash_pair(address_keys[0, index], np.uint64(flow.src_mac)) | np.uint64(1)
    claim_slot, gap_seconds = find_or_insert_key(aliases.slots, claim_key, now)
    clear_row(aliases.rows, claim_slot)
    is_recurring = now - aliases.slots.access_times[claim_slot, 0] >= _MIN_CLAIM_SECONDS and not is_attack
    if _is_learning(site, device):  # it may yet turn out to be a router, with other hosts behind it
        return is_recurring, -1

    peer_slot = find_device_by_address(aliases, devices, address_keys[1, index])
    _, entry_slot = match_profile_entry(
        devices, entries, flow, roles, address_keys, index, slot, peer_slot, domain_key, scratch
    )
    is_answered = is_answered and flow.proto != TCP  # a real TCP source would have completed its handshake
    is_plausible = (entry_slot >= 0 or is_answered or not is_unicast) and not is_attack
    if is_recurring and (is_answered or (is_plausible and _is_address_vacant(aliases, device, now))):
        return True, -1
    is_suspicious = not is_plausible or (is_unicast and gap_seconds == NEW_KEY_GAP)
    if is_suspicious and (is_attack or not _is_stray_segment(flow)):
        is_plausible &= not _count_forgery(site, candidates, device, flow, 1.0, notices)
    if not is_plausible:
        return False, -1
    devices.slots.access_times[slot, 1] = now
    record_activity(site, device, flow, notices)
    return False, slot


@kernel
def check_remote_source(
    site: Row, tables: BaselineTables, flow: Row, is_attack: bool, notices: np.ndarray
) -> None:
    """Count `flow`, whose addresses are both remote, as a forgery if a learned device sent it."""
    aliases, devices, _, candidates = tables
    slot = _find_sender(site, aliases, devices, flow, REMOTE, REMOTE)
    if slot < 0 or flow.dst_pkts or is_source_verified(flow) or _is_learning(site, devices.rows[slot]):
        return
    if is_attack or not _is_stray_segment(flow):
        _count_forgery(site, candidates, devices.rows[slot], flow, 1.0, notices)


@kernel
def record_sender(
    site: Row,
    aliases: BaselineTable,
    devices: BaselineTable,
    flow: Row,
    src_role: int,
    dst_role: int,
    assessment: Row,
) -> None:
    """Write the addresses of the device that owns the source MAC address of `flow` to `assessment`."""
    slot = _find_sender(site, aliases, devices, flow, src_role, dst_role)
    if slot >= 0:
        assessment.sender_mac = flow.src_mac
        copy_address(assessment.sender_address, devices.rows[slot].address)


@kernel
def _find_sender(
    site: Row, aliases: BaselineTable, devices: BaselineTable, flow: Row, src_role: int, dst_role: int
) -> int:
    """Return the slot of the device that sent `flow`, or -1 if a router may have done so."""
    if src_role != HOME and dst_role == HOME:  # a site can have several routers, as with VRRP or a VPN
        return -1
    if src_role != HOME and not is_ipv4(flow.src_ip) and not site.router_mac:
        return -1
    return find_device_by_mac(aliases, devices, flow.src_mac)


@kernel
def _count_forgery(
    site: Row, candidates: BaselineTable, device: Row, flow: Row, weight: float, notices: np.ndarray
) -> bool:
    """Add `weight` to the forged flows of `device`. Return whether there are enough to report.

    A notice is then appended to `notices`, at most once a minute.
    """
    now = site.observed_seconds
    slot = find_or_insert_entry(
        candidates, now, device.id, PeerKind.AGGREGATE.value, _FORGERY_COUNTER_ID, 0, flow.src_ip
    )
    counter, last_use = candidates.rows[slot], candidates.slots.access_times[slot, 1]
    previous_count = counter.flow_count if now - last_use <= _FORGERY_TIMEOUT_SECONDS else 0.0
    counter.flow_count, candidates.slots.access_times[slot, 1] = previous_count + weight, now
    if counter.flow_count < _MIN_FORGED_FLOW_COUNT:
        return False
    if previous_count < _MIN_FORGED_FLOW_COUNT or now // MINUTE > last_use // MINUTE:
        notice = append_notice(site, notices, NoticeKind.FORGED, device.address, device.mac)
        copy_address(notice.other_address, flow.src_ip)
    return True


@kernel
def _is_learning(site: Row, device: Row) -> bool:
    return site.is_learning or site.observed_seconds < device.learning_end


@kernel
def _is_address_vacant(aliases: BaselineTable, device: Row, now: float) -> bool:
    slot = find_key(aliases.slots, device.address_key)
    return slot < 0 or now - aliases.slots.access_times[slot, 1] >= _MIN_VACANCY_SECONDS


@kernel
def _is_stray_segment(flow: Row) -> bool:
    """Return whether `flow` is TCP without a SYN, such as a late FIN that a host's NAT missed."""
    return flow.proto == TCP and flow.src_flags >= 0 and not flow.src_flags & SYN
