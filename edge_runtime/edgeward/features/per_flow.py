"""The features that are computed from one flow record alone."""

import numpy as np

from edgeward.jit.compiler import kernel
from edgeward.records.address_roles import HOME, MULTICAST
from edgeward.records.protocols import ICMP, ICMP6, TCP, UDP

PORT_GROUPS = {  # the keys are part of feature names, which bundles store
    "login": (21, 22, 23, 445, 2222, 2323, 3389, 5900),
    "web": (80, 443, 8000, 8080, 8443),
    "upkeep": (53, 67, 68, 123, 546, 547, 853),  # DNS, DHCP and NTP
    "discovery": (137, 138, 1900, 3702, 5353, 5355),
    # S7, Modbus, RTSP, MQTT, OPC UA, CoAP, DNP3, EtherNet/IP and BACnet
    "control": (102, 502, 554, 1883, 4840, 5683, 5684, 8883, 20000, 44818, 47808),
}
PORT_GROUP_INDICES = np.full(65536, -1, np.int8)  # by port; -1 for a port in no group
for _group_index, _ports in enumerate(PORT_GROUPS.values()):
    PORT_GROUP_INDICES[list(_ports)] = _group_index

PER_FLOW_FEATURE_NAMES = (
    *("duration_ms", "src_pkts", "dst_pkts", "src_bytes", "dst_bytes", "src_packet_size", "dst_packet_size"),
    *("sent_share", "unanswered", "tcp", "udp", "icmp", "dst_port", "src_port_low"),
    *("src_home", "dst_home", "dst_group", "continued"),
    *(f"port_{group}" for group in PORT_GROUPS),
)
_FIRST_PORT_GROUP_COLUMN = len(PER_FLOW_FEATURE_NAMES) - len(PORT_GROUPS)


@kernel
def compute_per_flow_features(
    rows: np.ndarray, roles: np.ndarray, port_group_indices: np.ndarray, out: np.ndarray
) -> None:
    """Write PER_FLOW_FEATURE_NAMES, in order, into the first columns of the zeroed matrix `out`."""
    for i in range(len(rows)):
        flow = rows[i]
        has_ports = flow.proto == TCP or flow.proto == UDP  # meters disagree on what ICMP's ports hold
        out[i, 0] = flow.duration * 1000
        out[i, 1] = flow.src_pkts
        out[i, 2] = flow.dst_pkts
        out[i, 3] = flow.src_bytes
        out[i, 4] = flow.dst_bytes
        out[i, 5] = flow.src_bytes / max(flow.src_pkts, 1)
        out[i, 6] = flow.dst_bytes / max(flow.dst_pkts, 1)
        out[i, 7] = (flow.src_bytes + 1) / (flow.src_bytes + flow.dst_bytes + 1)
        out[i, 8] = flow.dst_pkts == 0 and flow.age == 0
        out[i, 9] = flow.proto == TCP
        out[i, 10] = flow.proto == UDP
        out[i, 11] = flow.proto == ICMP or flow.proto == ICMP6
        out[i, 12] = flow.dst_port if has_ports else 0
        out[i, 13] = has_ports and flow.src_port < 1024
        out[i, 14] = roles[0, i] == HOME
        out[i, 15] = roles[1, i] == HOME
        out[i, 16] = roles[1, i] >= MULTICAST
        out[i, 17] = flow.age > 0
        if has_ports and port_group_indices[flow.dst_port] >= 0:
            out[i, _FIRST_PORT_GROUP_COLUMN + port_group_indices[flow.dst_port]] = 1
