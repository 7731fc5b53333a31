"""DIMK-GCN's parallel graph convolutions."""

from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor, nn

from edgeward_train.layers.operators import compute_neighbour_sum


class MultiChannelGCN(nn.Module):
    """Computes out = the maximum over channels k of ReLU(A X W_k + b_k).

    `weight` holds the normalised adjacency matrix A. The channels share one aggregation, because
    A (X W) = (A X) W. The nodes in `x_past` send messages and receive none.

    Shapes: x [targets, width], x_past [past nodes, width], weight [edges] -> [targets, width]
    """

    STORED_NAMES: ClassVar = {"channels": "channels"}

    def __init__(self, width: int, channel_count: int) -> None:
        super().__init__()
        channels = [nn.Linear(width, width) for _ in range(channel_count)]
        for channel in channels:
            nn.init.xavier_uniform_(channel.weight)
            nn.init.zeros_(channel.bias)
        self.channels = nn.ModuleList(channels)

    def forward(self, x: Tensor, x_past: Tensor, rowptr: Tensor, cols: Tensor, weight: Tensor) -> Tensor:
        aggregated = compute_neighbour_sum(torch.cat([x, x_past]), rowptr, cols, weight)
        return reduce(torch.maximum, [channel(aggregated) for channel in self.channels]).relu()
