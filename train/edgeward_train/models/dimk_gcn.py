"""The model of "DIMK-GCN: A Dynamic Interactive Multi-Channel Graph Convolutional Network Model for
Intrusion Detection".
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from edgeward.features.graphs.device_history import SUMMARY_WIDTH
from edgeward.inference.spec import ModelSpec
from edgeward_train.config import DimkSettings
from edgeward_train.layers.feature_weighting import FeatureWeighting
from edgeward_train.layers.graph_attention import GraphAttention
from edgeward_train.layers.multi_channel_gcn import MultiChannelGCN
from edgeward_train.layers.operators import compute_neighbour_sum
from edgeward_train.layers.periodic_encoding import PeriodicEncoding

_NEGATIVE_SLOPE = 0.01


class FusionBlock(nn.Module):
    """Computes h' = h + LeakyReLU(GAT(h)), then out = BatchNorm(h' + MultiChannelGCN(h'))."""

    STORED_NAMES: ClassVar = {"attention": "attention", "convolution": "convolution", "norm": "norm"}

    def __init__(self, settings: DimkSettings) -> None:
        super().__init__()
        width = settings.width
        self.attention = GraphAttention(width, settings.heads, _NEGATIVE_SLOPE) if settings.gat else None
        self.convolution = MultiChannelGCN(width, settings.channels) if settings.channels else None
        self.norm = nn.BatchNorm1d(width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, h: Tensor, h_past: Tensor, rowptr: Tensor, cols: Tensor, weight: Tensor) -> Tensor:
        if self.attention:
            attended = self.attention(h, h_past, rowptr, cols)
            h = h + self.dropout(nn.functional.leaky_relu(attended, _NEGATIVE_SLOPE))
        if self.convolution:
            h = h + self.dropout(self.convolution(h, h_past, rowptr, cols, weight))
        return self.norm(h)


class DimkGCN(nn.Module):
    """Applies feature weighting, fusion blocks over the similarity graph, and a GRU for each source device.

    The GRU reads the summaries of the device's earlier windows, then the mean embedding of its flows in the
    current window.
    """

    STORED_NAMES: ClassVar = {
        "flow_encoder": "embed",
        "blocks": "blocks",
        "gru": "gru",
        "summary_projection": "summarise",
        "device_projection": "from_device",
        "flow_projection": "from_flow",
        "classifier": "classify",
    }

    def __init__(self, spec: ModelSpec, settings: DimkSettings) -> None:
        super().__init__()
        feature_count, depth, width = len(spec.scaling.names), settings.attention_depth, settings.width
        encoding = PeriodicEncoding.from_feature_names(spec.scaling.names, settings.waves or 0)
        weighting = FeatureWeighting(feature_count, depth) if depth else nn.Identity()
        self.flow_encoder = nn.Sequential(weighting, encoding, nn.Linear(encoding.out_width, width))
        self.blocks = nn.ModuleList(FusionBlock(settings) for _ in range(settings.blocks))
        self.gru = nn.GRU(SUMMARY_WIDTH, settings.memory) if settings.gru else None
        if settings.gru:
            self.summary_projection = nn.Linear(width, SUMMARY_WIDTH)
            self.device_projection = nn.Linear(settings.memory, width, bias=False)
        self.flow_projection = nn.Linear(width, width)
        self.classifier = nn.Linear(width, len(spec.classes))

    def forward(
        self,
        x: Tensor,
        x_past: Tensor,
        rowptr: Tensor,
        cols: Tensor,
        weight: Tensor,
        history: Tensor,
        device: Tensor,
        pool_rowptr: Tensor,
        pool_cols: Tensor,
        pool_weight: Tensor,
    ) -> Tensor:
        """Return logits [flows, classes]. The parameters are the inputs of the similarity graph's layout."""
        h, h_past = self.flow_encoder(x), self.flow_encoder(x_past)
        for block in self.blocks:
            h = block(h, h_past, rowptr, cols, weight)
        if not self.gru:
            return self.classifier(self.flow_projection(h).relu())
        current_step = compute_neighbour_sum(self.summary_projection(h), pool_rowptr, pool_cols, pool_weight)
        _, hidden_state = self.gru(torch.cat([history.transpose(0, 1), current_step.unsqueeze(0)]))
        flow_terms = self.flow_projection(h)
        device_terms = self.device_projection(hidden_state[0]).index_select(0, device)
        return self.classifier((flow_terms + device_terms).relu())
