"""The model of "A multimodal hybrid parallel network intrusion detection model"."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from edgeward.features.graphs.packet_heads import HEAD_PACKET_BYTES, HEAD_PACKET_COUNT
from edgeward.inference.spec import ModelSpec
from edgeward_train.config import MhpnSettings
from edgeward_train.layers.cos_margin import CosMargin
from edgeward_train.layers.cross_fusion import CrossFusion, build_convolution_block
from edgeward_train.layers.periodic_encoding import PeriodicEncoding

_STEP_COUNT = 4  # the LSTMs read the encoded bytes as a sequence of this many segments


class MHPN(nn.Module):
    """Classifies a flow from two modalities, either of which can be disabled.

    The flow's first packet bytes pass through cross-fused convolutions and two LSTMs. Its statistics pass
    through a CNN.
    """

    STORED_NAMES: ClassVar = {
        "byte_encoder": "fusion",
        "upper_lstm": "upper_lstm",
        "lower_lstm": "lower_lstm",
        "statistics_encoder": "statistics",
        "classifier": "classify",
    }

    def __init__(self, spec: ModelSpec, settings: MhpnSettings) -> None:
        super().__init__()
        self.reads_statistics = settings.reads != "bytes"
        feature_count, channels, embedding_width = len(spec.scaling.names), settings.channels, 0
        if "head" in spec.layout:
            self.byte_encoder = CrossFusion(HEAD_PACKET_COUNT, channels, settings.fcn)
            step_width = 2 * channels * HEAD_PACKET_BYTES // 4 // _STEP_COUNT
            self.upper_lstm = nn.LSTM(step_width, settings.memory)
            self.lower_lstm = nn.LSTM(step_width, settings.memory)
            embedding_width += 2 * settings.memory
        if self.reads_statistics:
            encoding = PeriodicEncoding(feature_count, feature_count, settings.waves or 0)
            in_channels = 1 + encoding.frequency_count
            self.statistics_encoder = nn.Sequential(
                encoding,
                nn.Unflatten(1, (in_channels, 1, feature_count)),
                build_convolution_block(in_channels, channels),
                build_convolution_block(channels, channels, 2),
                nn.Flatten(),
                nn.Linear(channels * ((feature_count + 1) // 2), settings.width),
                nn.ReLU(),
                nn.Linear(settings.width, settings.width),
            )
            embedding_width += settings.width
        self.classifier = CosMargin(embedding_width, len(spec.classes), settings.scale, settings.margin)

    def forward(self, x: Tensor, head: Tensor | None = None) -> Tensor:
        """Return logits [flows, classes] for x [flows, features] and head [flows, packets, bytes]."""
        embeddings = [self.statistics_encoder(x)] if self.reads_statistics else []
        if head is not None:
            steps = self.byte_encoder(head).unflatten(2, (_STEP_COUNT, -1)).permute(2, 0, 1, 3).flatten(2)
            for lstm in (self.upper_lstm, self.lower_lstm):
                _, (hidden_state, _) = lstm(steps)
                embeddings.append(hidden_state[0])
        return self.classifier(torch.cat(embeddings, dim=1))
