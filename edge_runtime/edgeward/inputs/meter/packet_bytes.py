"""Copies the first bytes of a report's first packets into the `head` column, which MHPN reads.

The bytes start at the IP header, so they do not depend on the link type. Only the header fields listed here
are copied. The others identify a host, a route or a time, so a model would overfit to the capture.
"""

import numpy as np

from edgeward.inputs.meter.binary import Struct, read_u8, to_int64
from edgeward.inputs.meter.dns_cache import DNS_PORT
from edgeward.inputs.meter.packets import LATER_FRAGMENT
from edgeward.jit.compiler import kernel
from edgeward.records.protocols import ICMP, ICMP6, TCP, UDP

HEAD_PACKETS, HEAD_BYTES = 5, 96

_IPV4_COPIED_OFFSETS = (0, 2, 3, 6, 7, 9)  # version, lengths, fragment fields and protocol
_IPV6_COPIED_OFFSETS = (4, 5, 6)  # payload length and next header
_TCP_COPIED_OFFSETS = (12, 13, 14, 15, 18, 19)  # header length, flags, window and urgent pointer
_TCP_COPIED_OPTIONS = (2, 3)  # segment size and window scale; other options keep only kind and length
_ICMP_ECHO_TYPES = ((ICMP, 0), (ICMP, 8), (ICMP6, 128), (ICMP6, 129))
_DHCP_SERVER_PORT, _DHCP_OPTIONS_OFFSET = 67, 240


@kernel
def copy_masked_packet(data: np.ndarray, packet: Struct, output: np.ndarray) -> None:
    """Write the start of `packet` to `output` [HEAD_BYTES], with identifying fields set to zero."""
    source = data[packet.ip_offset : min(packet.end, packet.ip_offset + HEAD_BYTES)]
    transport_offset = packet.transport_offset - packet.ip_offset
    payload_offset = packet.payload_offset - packet.ip_offset
    output[:] = 0
    if read_u8(source, 0) >> 4 == 4:
        for offset in _IPV4_COPIED_OFFSETS:
            _copy_bytes(source, offset, 1, output)
    else:
        output[0] = 0x60
        for offset in _IPV6_COPIED_OFFSETS:
            _copy_bytes(source, offset, 1, output)
    if packet.fragment_type == LATER_FRAGMENT:
        return
    if packet.protocol == TCP:
        for offset in _TCP_COPIED_OFFSETS:
            _copy_bytes(source, transport_offset + offset, 1, output)
        _copy_tcp_options(source, transport_offset + 20, min(payload_offset, len(source)), output)
        _copy_bytes(source, payload_offset, HEAD_BYTES, output)
    elif packet.protocol == UDP:
        _copy_bytes(source, transport_offset + 4, 2, output)
        _copy_bytes(source, payload_offset + _get_masked_prefix_size(packet), HEAD_BYTES, output)
    elif packet.protocol in (ICMP, ICMP6):
        _copy_bytes(source, transport_offset, 2, output)
        # The payloads of other ICMP types quote addresses.
        if (to_int64(packet.protocol), to_int64(packet.port[0])) in _ICMP_ECHO_TYPES:
            _copy_bytes(source, payload_offset, HEAD_BYTES, output)


@kernel
def _copy_bytes(source: np.ndarray, start: int, size: int, output: np.ndarray) -> None:
    for offset in range(start, min(start + size, len(source))):
        output[offset] = source[offset]


@kernel
def _copy_tcp_options(source: np.ndarray, offset: int, end: int, output: np.ndarray) -> None:
    while offset < end:
        option_kind = read_u8(source, offset)
        option_size = max(read_u8(source, offset + 1), 2) if option_kind > 1 and offset + 1 < end else 1
        copied_size = option_size if option_kind in _TCP_COPIED_OPTIONS else min(option_size, 2)
        _copy_bytes(source, offset, min(copied_size, end - offset), output)
        offset += option_size


@kernel
def _get_masked_prefix_size(packet: Struct) -> int:
    """Return how many leading bytes of a UDP payload to mask: the DNS id, or DHCP's address fields."""
    if _DHCP_SERVER_PORT in (packet.port[0], packet.port[1]):
        return _DHCP_OPTIONS_OFFSET
    return 2 if DNS_PORT in (packet.port[0], packet.port[1]) else 0
