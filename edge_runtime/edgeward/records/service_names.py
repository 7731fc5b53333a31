"""Formats service keys for alerts and the web page."""

from edgeward.base.service_key import decode_service_key
from edgeward.records.protocols import ICMP, ICMP6, TCP, UDP

_TEMPLATES = {TCP: "port {port}", UDP: "UDP port {port}", ICMP: "ICMP", ICMP6: "ICMP"}


def format_service(service_key: int) -> str:
    """Return `service_key` as text, such as "port 443" for TCP, "UDP port 53" or "ICMP"."""
    protocol, port = decode_service_key(service_key)
    return _TEMPLATES.get(protocol, "IP protocol {protocol}").format(protocol=protocol, port=port)
