"""MHPN's two-branch convolutional encoder of packet bytes."""

from typing import ClassVar

import torch
from torch import Tensor, nn


def build_convolution_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    """Return a convolution of kernel size 3, followed by batch normalisation and ReLU.

    The convolution is 2-D with a height of 1, because the runtimes' fast kernels are for 2-D convolutions.
    """
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, (1, 3), (1, stride), (0, 1), bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


class CrossFusion(nn.Module):
    """Runs two branches of four stages: summed after each of the first three, concatenated after the last.

    The upper branch has convolutions with strides 1, 2, 1, 2. The lower branch uses max pooling instead of
    each convolution of stride 2. If `fully_convolutional` is false, so does the upper branch.

    Shapes: [flows, packets, bytes] -> [flows, 2 * channels, bytes / 4]
    """

    STORED_NAMES: ClassVar = {"upper_branch": "upper", "lower_branch": "lower"}

    def __init__(self, packet_count: int, channels: int, fully_convolutional: bool) -> None:
        super().__init__()
        self.upper_branch = _build_branch(packet_count, channels, strided=fully_convolutional)
        self.lower_branch = _build_branch(packet_count, channels, strided=False)

    def forward(self, packet_bytes: Tensor) -> Tensor:
        h = packet_bytes.unsqueeze(2)
        for stage in range(3):
            h = self.upper_branch[stage](h) + self.lower_branch[stage](h)
        return torch.cat([self.upper_branch[3](h), self.lower_branch[3](h)], dim=1).squeeze(2)


def _build_branch(packet_count: int, channels: int, *, strided: bool) -> nn.ModuleList:
    stages = nn.ModuleList()
    for in_channels in (packet_count, channels):
        stages.append(build_convolution_block(in_channels, channels))
        stages.append(build_convolution_block(channels, channels, 2) if strided else nn.MaxPool2d((1, 2)))
    return stages
