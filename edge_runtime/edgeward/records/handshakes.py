"""Tests whether a flow shows that its source address is real."""

from typing import Any

from edgeward.jit.compiler import kernel
from edgeward.records.protocols import ACK, SYN, TCP


@kernel
def is_source_verified(flow: Any) -> bool:
    """Return whether the source of `flow`, a row of FLOW_DTYPE, received packets at its address.

    One reply proves nothing, because a forged packet is answered too. A record without packet counts is
    judged by its bytes.
    """
    if not (flow.src_pkts or flow.dst_pkts):
        return flow.dst_bytes > 0
    if flow.proto == TCP and flow.src_flags >= 0:
        if not flow.src_flags & ACK:
            return False
        if flow.src_flags & SYN and flow.src_pkts >= 3:  # a handshake, even if the tap misses the replies
            return True
    return min(flow.src_pkts, flow.dst_pkts) >= 2
