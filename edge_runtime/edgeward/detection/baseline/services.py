"""Derives a flow's service from its ports, and classifies services."""

from edgeward.base.service_key import decode_service_key
from edgeward.detection.baseline.tables import EPHEMERAL_PORT, PeerKind, Row
from edgeward.features.per_flow import PORT_GROUP_INDICES, PORT_GROUPS
from edgeward.jit.compiler import kernel
from edgeward.records.protocols import TCP, UDP
from edgeward.records.services import compute_service_key

WEB_GROUP, CONTROL_GROUP, _INFRASTRUCTURE_GROUP, _DISCOVERY_GROUP = map(
    list(PORT_GROUPS).index, ("web", "control", "upkeep", "discovery")
)
_MIN_EPHEMERAL_PORT = 32768


@kernel
def get_port_group(service: int) -> int:
    """Return the index in PORT_GROUPS of the port of `service`, or a negative number if it has none."""
    _, port = decode_service_key(service)
    return PORT_GROUP_INDICES[port]


@kernel
def is_infrastructure_service(service: int) -> bool:
    """Return whether `service` is NTP, DNS, DHCP, discovery, ping or the like, whose peers change freely."""
    protocol, port = decode_service_key(service)
    return protocol != TCP and (
        protocol != UDP or PORT_GROUP_INDICES[port] in (_INFRASTRUCTURE_GROUP, _DISCOVERY_GROUP)
    )


@kernel
def is_well_known_port(port: int) -> bool:
    """Return whether `port` is a system port or belongs to one of PORT_GROUPS."""
    return port < 1024 or PORT_GROUP_INDICES[port] >= 0


@kernel
def compute_entry_service(flow: Row, client_side: int, peer_kind: PeerKind) -> int:
    """Return the service key of `flow`, if the endpoint `client_side` (0 is the source) opened it.

    Ports that are chosen for each connection, by a local host or for NAT traversal, become EPHEMERAL_PORT.
    """
    port = int(flow.src_port if client_side else flow.dst_port) if flow.proto in (TCP, UDP) else 0
    is_ephemeral = peer_kind == PeerKind.LOCAL and port >= _MIN_EPHEMERAL_PORT
    if not is_well_known_port(port) and (is_ephemeral or (flow.proto == UDP and peer_kind != PeerKind.LOCAL)):
        port = EPHEMERAL_PORT
    return compute_service_key(flow.proto, port)
