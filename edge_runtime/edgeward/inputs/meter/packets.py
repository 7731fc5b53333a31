"""Decodes the IP and transport headers of captured frames."""

import numpy as np

from edgeward.inputs.meter.binary import Struct, read_u8, read_u16, read_u32, read_u64, to_int64
from edgeward.inputs.meter.link_layer import NOT_IP, SUPPORTED_LINK_TYPES, parse_link_header
from edgeward.jit.compiler import kernel
from edgeward.records.flow_record import MAX_FIELD_VALUES
from edgeward.records.protocols import ICMP, ICMP6, TCP, UDP

# `ip`, `mac` and `port` are indexed by side: 0 is the sender and 1 is the receiver.
PACKET = np.dtype(
    [
        ("timestamp", "f8"),
        ("ip", "i8", (2, 2)),  # the high and low 64 bits of each address
        ("mac", "i8", 2),
        ("size", "i8"),  # in bytes, at the IP layer
        ("payload_size", "i8"),
        ("tcp_sequence", "u4"),
        ("datagram_id", "u4"),  # shared by the fragments of a datagram
        ("ip_offset", "i4"),  # offsets are into the block's data
        ("transport_offset", "i4"),
        ("payload_offset", "i4"),
        ("end", "i4"),  # of the captured bytes, excluding link-layer padding
        ("port", "u2", 2),
        ("protocol", "u1"),
        ("flags", "u1"),
        ("fragment_type", "u1"),
    ],
    align=True,
)
UNFRAGMENTED, FIRST_FRAGMENT, LATER_FRAGMENT = range(3)
IPV4_MAPPED_PREFIX = 0xFFFF << 32

DISCARD_REASONS = (  # why a frame is not part of any flow
    "packets that are not IP",
    "a packet's IP header is damaged or cut short",
    "a packet has no usable time",
    "a packet's link type is not Ethernet, Linux cooked, loopback or raw IP",
)
NON_IP_PROTOCOL, INVALID_HEADER, INVALID_TIMESTAMP, UNSUPPORTED_LINK_TYPE = range(len(DISCARD_REASONS))

_MAX_TIMESTAMP = MAX_FIELD_VALUES["ts"]
_FRAGMENT_HEADER, _AUTHENTICATION_HEADER = 44, 51
_IPV6_EXTENSION_HEADERS = (0, 43, _FRAGMENT_HEADER, _AUTHENTICATION_HEADER, 60)
_PROTOCOLS_WITH_PORTS = (TCP, UDP, 33, 132, 136)  # the last three are DCCP, SCTP and UDP-Lite
_ICMP_EXCHANGES = (  # (protocol, request type, reply type)
    *((ICMP, request, reply) for request, reply in ((8, 0), (10, 9), (13, 14), (15, 16), (17, 18))),
    *((ICMP6, request, request + 1) for request in (128, 130, 133, 135, 139, 144)),
)


@kernel
def decode_frames(
    data: np.ndarray, frames: np.ndarray, packets: np.ndarray, discard_counts: np.ndarray
) -> int:
    """Decode `frames` into the start of `packets`, and return the packet count.

    Each frame that cannot be decoded increments `discard_counts`, which is indexed like DISCARD_REASONS.
    """
    packet_count = 0
    for i in range(len(frames)):
        frame, packet = frames[i], packets[packet_count]
        if not 0 <= frame.time <= _MAX_TIMESTAMP:
            discard_counts[INVALID_TIMESTAMP] += 1
            continue
        offset, packet.mac[0], packet.mac[1] = parse_link_header(
            data, to_int64(frame.start), frame.end, frame.link_type
        )
        if offset == NOT_IP:
            reason = NON_IP_PROTOCOL if frame.link_type in SUPPORTED_LINK_TYPES else UNSUPPORTED_LINK_TYPE
            discard_counts[reason] += 1
            continue
        packet.timestamp, packet.ip_offset, packet.end = frame.time, offset, frame.end
        # This size applies only if segmentation offload left the IP header's length field at 0.
        packet.size = max(frame.start + frame.wire_length, frame.end) - offset
        version = read_u8(data, offset) >> 4 if offset < frame.end else 0
        if (version == 4 and _parse_ipv4(data, packet)) or (version == 6 and _parse_ipv6(data, packet)):
            _parse_transport_header(data, packet)
            packet_count += 1
        else:
            discard_counts[INVALID_HEADER] += 1
    return packet_count


@kernel
def is_icmp_reply(protocol: int, icmp_type: int) -> bool:
    for exchange in _ICMP_EXCHANGES:  # noqa: SIM110, because Numba has no generator expressions
        if exchange[0] == protocol and exchange[2] == icmp_type:
            return True
    return False


@kernel
def _parse_ipv4(data: np.ndarray, packet: Struct) -> bool:
    """Fill in `packet` from its IPv4 header. Return whether the header is valid."""
    offset = packet.ip_offset
    if offset + 20 > packet.end:
        return False
    header_size, fragment_field = (read_u8(data, offset) & 15) * 4, read_u16(data, offset + 6)
    packet.size = read_u16(data, offset + 2) or packet.size
    packet.end = min(packet.end, offset + packet.size)
    packet.protocol, packet.transport_offset = read_u8(data, offset + 9), offset + header_size
    packet.datagram_id = read_u16(data, offset + 4)
    packet.fragment_type = _classify_fragment(fragment_field & 0x1FFF, fragment_field & 0x2000)
    for side in range(2):
        packet.ip[side, 0] = 0
        packet.ip[side, 1] = IPV4_MAPPED_PREFIX | read_u32(data, offset + 12 + 4 * side)
    return 20 <= header_size <= packet.size


@kernel
def _parse_ipv6(data: np.ndarray, packet: Struct) -> bool:
    """Fill in `packet` from its IPv6 header and extension headers. Return whether the header is valid."""
    offset = packet.ip_offset
    if offset + 40 > packet.end:
        return False
    payload_length, protocol = read_u16(data, offset + 4), read_u8(data, offset + 6)
    if payload_length or protocol not in (0, TCP):  # only a jumbogram or an offloaded segment omits it
        packet.size = 40 + payload_length
    packet.end = min(packet.end, offset + packet.size)
    for side in range(2):
        packet.ip[side, 0] = read_u64(data, offset + 8 + 16 * side)
        packet.ip[side, 1] = read_u64(data, offset + 16 + 16 * side)
    packet.fragment_type, offset = UNFRAGMENTED, offset + 40
    while (
        protocol in _IPV6_EXTENSION_HEADERS
        and offset + 8 <= packet.end
        and packet.fragment_type != LATER_FRAGMENT
    ):
        length_field = read_u8(data, offset + 1)
        header_size = (length_field + 2) * 4 if protocol == _AUTHENTICATION_HEADER else (length_field + 1) * 8
        if protocol == _FRAGMENT_HEADER:
            header_size, packet.datagram_id = 8, read_u32(data, offset + 4)
            packet.fragment_type = _classify_fragment(
                read_u16(data, offset + 2) >> 3, read_u8(data, offset + 3) & 1
            )
        protocol, offset = read_u8(data, offset), offset + header_size
    packet.protocol, packet.transport_offset = protocol, offset
    return True


@kernel
def _classify_fragment(fragment_offset: int, more_fragments: int) -> int:
    return LATER_FRAGMENT if fragment_offset else FIRST_FRAGMENT if more_fragments else UNFRAGMENTED


@kernel
def _parse_transport_header(data: np.ndarray, packet: Struct) -> None:
    """Fill in the ports, TCP fields and payload of `packet`. A field that was not captured is 0."""
    offset, header_size = packet.transport_offset, 0
    packet.port[0] = packet.port[1] = packet.flags = packet.tcp_sequence = 0
    if packet.fragment_type != LATER_FRAGMENT:
        if packet.protocol in _PROTOCOLS_WITH_PORTS and offset + 4 <= packet.end:
            packet.port[0], packet.port[1] = read_u16(data, offset), read_u16(data, offset + 2)
        elif packet.protocol in (ICMP, ICMP6) and offset + 2 <= packet.end:
            icmp_type, icmp_code = read_u8(data, offset), read_u8(data, offset + 1)
            packet.port[0] = icmp_type
            packet.port[1] = _get_icmp_destination_port(packet.protocol, icmp_type, icmp_code)
        header_size = 20 if packet.protocol == TCP else 8 if packet.protocol in (UDP, ICMP, ICMP6) else 0
        if packet.protocol == TCP and offset + 14 <= packet.end:
            packet.tcp_sequence, packet.flags = read_u32(data, offset + 4), read_u8(data, offset + 13)
            header_size = max(header_size, (read_u8(data, offset + 12) >> 4) * 4)
    packet.payload_offset = offset + header_size
    packet.payload_size = max(packet.ip_offset + packet.size - packet.payload_offset, 0)


@kernel
def _get_icmp_destination_port(protocol: int, icmp_type: int, icmp_code: int) -> int:
    """Return the other type of the request-reply pair, or `icmp_code` if there is none, as Zeek does."""
    for exchange_protocol, request, reply in _ICMP_EXCHANGES:
        if exchange_protocol == protocol and icmp_type in (request, reply):
            return request + reply - icmp_type
    return icmp_code
