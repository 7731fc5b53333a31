"""Synthetic packet bytes for simulated flows, which have no packets."""

import numpy as np

from edgeward.features.graphs.packet_heads import HEAD_PACKET_BYTES, HEAD_PACKET_COUNT
from edgeward.records.flow_batch import FlowBatch


def add_packet_heads(flows):
    """Return `flows` with a `head` column: each packet is the protocol, the destination port, then noise."""
    heads = np.random.default_rng(0).integers(
        0, 64, (len(flows), HEAD_PACKET_COUNT, HEAD_PACKET_BYTES), np.uint8
    )
    port = flows.rows["dst_port"]
    heads[:, :, :3] = np.column_stack([flows.rows["proto"], port >> 8, port & 255])[:, None]
    return FlowBatch(flows.rows, flows.extra | {"head": np.array([head.tobytes() for head in heads], object)})
