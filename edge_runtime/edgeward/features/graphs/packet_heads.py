"""MHPN's inputs, which have no graph: each flow's features, and the first bytes of its first packets."""

from typing import ClassVar

import numpy as np

from edgeward.config.loader import ConfigSection
from edgeward.config.settings import LimitSettings
from edgeward.features.extractor import FeatureBatch
from edgeward.features.graphs.layout import InputLayout, NamedArrays, ValueInput
from edgeward.records.flow_batch import FlowBatch

HEAD_PACKET_COUNT, HEAD_PACKET_BYTES = 5, 96
_HEAD_BYTES = HEAD_PACKET_COUNT * HEAD_PACKET_BYTES


class NoGraph(ConfigSection, frozen=True, tag="none"):
    """Each flow is an independent input. With `head`, it includes the flow's packet bytes."""

    head: bool = True

    def get_layout(self, feature_count: int) -> InputLayout:
        layout: InputLayout = {"x": ValueInput("flows", (feature_count,))}
        if self.head:
            layout["head"] = ValueInput("flows", (HEAD_PACKET_COUNT, HEAD_PACKET_BYTES))
        return layout

    def create_builder(self, limits: LimitSettings) -> "PacketHeadBuilder":
        return PacketHeadBuilder(self)


class PacketHeadBuilder:
    """Builds the inputs of a `NoGraph` model, with packet bytes scaled to the range 0 to 1."""

    STATE_FIELDS: ClassVar[dict[str, str]] = {}  # stateless

    def __init__(self, graph: NoGraph) -> None:
        self.graph = graph

    def build_inputs(self, batch: FeatureBatch, x: np.ndarray) -> NamedArrays:
        if not self.graph.head:
            return {"x": x}
        return {"x": x, "head": extract_packet_heads(batch.flows) * np.float32(1 / 255)}


def extract_packet_heads(flows: FlowBatch) -> np.ndarray:
    """Return each flow's `head` as uint8 [flows, packets, bytes], truncated or padded with zeros."""
    heads = flows.get_column("head").astype(f"S{_HEAD_BYTES}")
    return heads.view(np.uint8).reshape(-1, HEAD_PACKET_COUNT, HEAD_PACKET_BYTES)
