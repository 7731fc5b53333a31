"""Assigns ports to IP fragments. Only the first fragment of a datagram has the transport header."""

from typing import NamedTuple

import numpy as np

from edgeward.inputs.meter.binary import Struct
from edgeward.inputs.meter.hash_keys import combine_hashes, compute_slot_key, hash_address
from edgeward.inputs.meter.packets import FIRST_FRAGMENT, LATER_FRAGMENT
from edgeward.jit.compiler import kernel
from edgeward.jit.slot_table import SlotTable, create_slot_table, find_key, find_or_insert_key

FRAGMENT_TIMEOUT_SECONDS = 30.0  # Linux's reassembly timeout
LOOKAHEAD_PACKETS = 64  # how far a later fragment may precede the first fragment


class FragmentTable(NamedTuple):
    """The ports of recently fragmented datagrams."""

    slots: SlotTable
    ports: np.ndarray  # [slots, 3] source port, destination port, protocol


def create_fragment_table() -> FragmentTable:
    slots = create_slot_table(4096)
    return FragmentTable(slots, np.zeros((len(slots.keys), 3), np.uint16))


@kernel
def assign_fragment_ports(fragments: FragmentTable, packets: np.ndarray, seed: int) -> None:
    """Copy each first fragment's ports and protocol to the later fragments in `packets`, in place.

    A later fragment whose first fragment was not seen keeps ports 0.
    """
    slots, ports = fragments
    lookahead_index = 0
    for i in range(len(packets)):
        while lookahead_index < min(i + LOOKAHEAD_PACKETS, len(packets)):
            upcoming, lookahead_index = packets[lookahead_index], lookahead_index + 1
            if upcoming.fragment_type == FIRST_FRAGMENT:
                slot, _ = find_or_insert_key(slots, _compute_datagram_key(upcoming, seed), upcoming.timestamp)
                ports[slot, 0], ports[slot, 1] = upcoming.port[0], upcoming.port[1]
                ports[slot, 2] = upcoming.protocol
        packet = packets[i]
        if packet.fragment_type == LATER_FRAGMENT:
            slot = find_key(slots, _compute_datagram_key(packet, seed))
            if slot >= 0 and packet.timestamp - slots.access_times[slot, 1] < FRAGMENT_TIMEOUT_SECONDS:
                packet.port[0], packet.port[1] = ports[slot, 0], ports[slot, 1]
                packet.protocol = ports[slot, 2]


@kernel
def _compute_datagram_key(packet: Struct, seed: int) -> np.uint64:
    sender_hash = hash_address(seed, packet.ip[0, 0], packet.ip[0, 1])
    receiver_hash = hash_address(seed, packet.ip[1, 0], packet.ip[1, 1])
    protocol = 0 if packet.ip[0, 0] else packet.protocol  # part of a datagram's identity only in IPv4
    return compute_slot_key(combine_hashes(sender_hash, receiver_hash), packet.datagram_id * 256 + protocol)
