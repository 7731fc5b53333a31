"""The model of "AGLCNet: A Novel Attention-Driven GLC Framework for Enhancing IoT Cybersecurity"."""

from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor, nn

from edgeward.features.graphs.device_history import SUMMARY_WIDTH
from edgeward.inference.spec import ModelSpec
from edgeward_train.config import AglcSettings
from edgeward_train.layers.graph_attention import GraphAttention
from edgeward_train.layers.periodic_encoding import PeriodicEncoding

_KERNEL_SIZE = 3  # time steps


class AGLCNet(nn.Module):
    """Classifies a flow from its features and the embeddings of its source and destination devices.

    A device's embedding concatenates three branches: graph attention over the device graph, and an LSTM and a
    CNN over the device's recent windows.
    """

    STORED_NAMES: ClassVar = {
        "device_encoder": "embed",
        "attention_layers": "attention",
        "lstm": "lstm",
        "convolution": "convolution",
        "periodic_encoding": "waves",
        "flow_projection": "from_flow",
        "src_projection": "from_src",
        "dst_projection": "from_dst",
        "hidden_layer": "mix",
        "classifier": "classify",
    }

    def __init__(self, spec: ModelSpec, settings: AglcSettings) -> None:
        super().__init__()
        width, temporal_width = settings.width, settings.memory
        self.device_encoder = nn.Linear(SUMMARY_WIDTH, width)
        self.attention_layers = nn.ModuleList(
            GraphAttention(width, settings.heads, negative_slope=0.2) for _ in range(settings.layers)
        )
        self.lstm = nn.LSTM(SUMMARY_WIDTH, temporal_width) if settings.lstm else None
        # A convolution over time, written as a linear layer that is applied to each sliding window of steps.
        self.convolution = nn.Linear(_KERNEL_SIZE * SUMMARY_WIDTH, temporal_width) if settings.cnn else None
        self.periodic_encoding = PeriodicEncoding.from_feature_names(spec.scaling.names, settings.waves or 0)
        self.flow_projection = nn.Linear(self.periodic_encoding.out_width, width)
        device_width = width + temporal_width * (settings.lstm + settings.cnn)
        self.src_projection = nn.Linear(device_width, width, bias=False)
        self.dst_projection = nn.Linear(device_width, width, bias=False)
        self.dropout = nn.Dropout(settings.dropout)
        self.hidden_layer = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.classifier = nn.Linear(width, len(spec.classes))

    def forward(
        self,
        x: Tensor,
        src: Tensor,
        dst: Tensor,
        history: Tensor,
        idle: Tensor,
        rowptr: Tensor,
        cols: Tensor,
        bias: Tensor,
    ) -> Tensor:
        """Return logits [flows, classes]. The parameters are the inputs of the device graph's layout."""
        h, h_idle = self.device_encoder(history[:, -1]).relu(), self.device_encoder(idle).relu()
        for layer in self.attention_layers:
            h = h + layer(h, h_idle, rowptr, cols, bias).relu()
        branches = [h]
        if self.lstm:
            _, (hidden_state, _) = self.lstm(history.transpose(0, 1))
            branches.append(hidden_state[0])
        if self.convolution:
            starts = range(history.shape[1] - _KERNEL_SIZE + 1)
            patches = [history[:, start : start + _KERNEL_SIZE].flatten(1) for start in starts]
            branches.append(reduce(torch.maximum, map(self.convolution, patches)).relu())
        devices = self.dropout(torch.cat(branches, dim=1))
        src_terms = self.src_projection(devices).index_select(0, src)
        device_terms = src_terms + self.dst_projection(devices).index_select(0, dst)
        flow_terms = self.flow_projection(self.periodic_encoding(x))
        return self.classifier(self.hidden_layer(flow_terms + device_terms))
