"""Parses link-layer headers to locate the IP header and the MAC addresses."""

import numpy as np

from edgeward.inputs.meter.binary import read_u8, read_u16, read_u48
from edgeward.jit.compiler import kernel

# Link types, by tcpdump.org's LINKTYPE numbers.
ETHERNET, RAW_IP = 1, 101
_LINUX_COOKED, _LINUX_COOKED_V2 = 113, 276
_BSD_LOOPBACK_TYPES = (0, 108)
_RAW_IP_TYPES = (RAW_IP, 12, 14, 228, 229)
SUPPORTED_LINK_TYPES = (ETHERNET, _LINUX_COOKED, _LINUX_COOKED_V2, *_BSD_LOOPBACK_TYPES, *_RAW_IP_TYPES)

# EtherTypes.
_IPV4, _IPV6, _PPPOE = 0x0800, 0x86DD, 0x8864
_VLAN_TYPES = (0x8100, 0x88A8, 0x9100)
_MPLS_TYPES = (0x8847, 0x8848)
_MAX_802_3_LENGTH = 1500  # up to this value, the EtherType field is a length

_PPP_IP_PROTOCOLS = (0x0021, 0x0057)
_SNAP_HEADER = 0xAAAA03000000  # an 802.2 header that is followed by an EtherType

NOT_IP = -1


@kernel
def parse_link_header(data: np.ndarray, offset: int, end: int, link_type: int) -> tuple[int, int, int]:
    """Return the IP header's offset (or NOT_IP), the source MAC and the destination MAC (0 if unknown)."""
    if link_type == ETHERNET and offset + 14 <= end:
        ip_offset = _skip_encapsulation(data, offset + 14, end, read_u16(data, offset + 12))
        return ip_offset, read_u48(data, offset + 6), read_u48(data, offset)
    if link_type == _LINUX_COOKED and offset + 16 <= end:
        source_mac = read_u48(data, offset + 6) if read_u16(data, offset + 4) == 6 else 0
        return _skip_encapsulation(data, offset + 16, end, read_u16(data, offset + 14)), source_mac, 0
    if link_type == _LINUX_COOKED_V2 and offset + 20 <= end:
        source_mac = read_u48(data, offset + 12) if read_u8(data, offset + 11) == 6 else 0
        return _skip_encapsulation(data, offset + 20, end, read_u16(data, offset)), source_mac, 0
    if link_type in _BSD_LOOPBACK_TYPES:
        return _detect_ip_header(data, offset + 4, end), 0, 0
    return _detect_ip_header(data, offset, end) if link_type in _RAW_IP_TYPES else NOT_IP, 0, 0


@kernel
def _skip_encapsulation(data: np.ndarray, offset: int, end: int, ethertype: int) -> int:
    """Skip VLAN, SNAP, PPPoE and MPLS headers. Return the IP header's offset, or NOT_IP."""
    while ethertype != _IPV4 and ethertype != _IPV6:
        if ethertype in _VLAN_TYPES and offset + 4 <= end:
            ethertype, offset = read_u16(data, offset + 2), offset + 4
        elif ethertype <= _MAX_802_3_LENGTH and offset + 8 <= end and read_u48(data, offset) == _SNAP_HEADER:
            ethertype, offset = read_u16(data, offset + 6), offset + 8
        elif ethertype == _PPPOE and offset + 8 <= end and read_u16(data, offset + 6) in _PPP_IP_PROTOCOLS:
            return offset + 8
        elif ethertype in _MPLS_TYPES and offset + 4 <= end:
            offset += 4
            if read_u8(data, offset - 2) & 1:  # the bottom label, which does not identify its payload
                return _detect_ip_header(data, offset, end)
        else:
            return NOT_IP
    return offset


@kernel
def _detect_ip_header(data: np.ndarray, offset: int, end: int) -> int:
    """Return `offset` if the byte there has IP version 4 or 6, else NOT_IP."""
    return offset if offset < end and read_u8(data, offset) >> 4 in (4, 6) else NOT_IP
