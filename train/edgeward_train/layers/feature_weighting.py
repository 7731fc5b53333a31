"""DIMK-GCN's self-attention across the features of a flow."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from edgeward_train.layers.operators import compute_feature_attention


class FeatureWeighting(nn.Module):
    """Computes out = x + softmax(Q K^T / sqrt(depth)) V.

    Each feature is a token. Its query, key and value are learned affine functions of its scalar value.

    Shapes: [flows, features] -> [flows, features]
    """

    STORED_NAMES: ClassVar = {"query": "query", "key": "key", "value": "value"}

    def __init__(self, feature_count: int, depth: int) -> None:
        super().__init__()
        # On the first axis, index 0 is the slope and index 1 the intercept.
        self.query = nn.Parameter(torch.randn(2, feature_count, depth))
        self.key = nn.Parameter(torch.randn(2, feature_count, depth))
        self.value = nn.Parameter(torch.randn(2, feature_count) * 0.1)

    def forward(self, x: Tensor) -> Tensor:
        return x + compute_feature_attention(
            x, self.query * self.query.shape[2] ** -0.5, self.key, self.value
        )
