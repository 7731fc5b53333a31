"""Infers which endpoint is the client of a connection whose SYN was not captured."""

from edgeward.inputs.meter.binary import Struct
from edgeward.inputs.meter.packets import IPV4_MAPPED_PREFIX, is_icmp_reply
from edgeward.jit.compiler import kernel
from edgeward.records.protocols import ACK, ICMP, ICMP6, SYN, TCP

_SERVICE_PORTS = (1883, 1900, 3389, 3478, 4840, 5060, 5222, 5353, 5683, 5684, 8080, 8443, 8883, 20000, 47808)
_PRIVATE_NETWORKS = ((0x0A000000, 8), (0xAC100000, 12), (0xC0A80000, 16))  # (network, prefix length)
_DHCP_CLIENT_PORTS = (68, 546)


@kernel
def is_from_client(packet: Struct) -> bool:
    """Return whether the client sent `packet`, the first packet in a connection's reverse direction.

    Without evidence either way, return False: the endpoint that sent first remains the client.
    """
    if packet.protocol in (ICMP, ICMP6):
        return is_icmp_reply(packet.protocol, packet.port[1])
    if packet.flags & SYN:
        return not packet.flags & ACK
    if _is_service_port(packet.port[0]) != _is_service_port(packet.port[1]):
        return _is_service_port(packet.port[1])
    if packet.protocol != TCP:
        return False
    if _has_private_address(packet, 0) != _has_private_address(packet, 1):
        return _has_private_address(packet, 0)  # connections cross a NAT only outbound
    return packet.port[0] > packet.port[1]


@kernel
def _is_service_port(port: int) -> bool:
    return port not in _DHCP_CLIENT_PORTS if port < 1024 else port in _SERVICE_PORTS


@kernel
def _has_private_address(packet: Struct, side: int) -> bool:
    high, low = packet.ip[side, 0], packet.ip[side, 1]
    for network, prefix_length in _PRIVATE_NETWORKS:
        if high == 0 and (low ^ (IPV4_MAPPED_PREFIX | network)) >> (32 - prefix_length) == 0:
            return True
    return False
