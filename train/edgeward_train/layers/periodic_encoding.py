"""A learned sinusoidal encoding of numeric features."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from edgeward.features import context


class PeriodicEncoding(nn.Module):
    """Computes out = [x, sin(w_1 y + b_1), ..., sin(w_k y + b_k)], where k is `frequency_count`.

    y is the first `encoded_count` features of x, and each has its own learned w and b. The sinusoids let a
    small network separate close values, as the splits of a decision tree do.

    Shapes: [flows, features] -> [flows, features + frequency_count * encoded_count]
    """

    STORED_NAMES: ClassVar = {"frequency": "frequency", "phase": "phase"}

    def __init__(self, feature_count: int, encoded_count: int, frequency_count: int) -> None:
        super().__init__()
        self.encoded_count = encoded_count
        self.frequency_count = frequency_count if encoded_count else 0
        self.out_width = feature_count + frequency_count * encoded_count
        if self.frequency_count:
            frequencies = torch.logspace(0.3, 1.7, frequency_count)
            self.frequency = nn.Parameter(frequencies.repeat_interleave(encoded_count))
            self.phase = nn.Parameter(torch.rand(frequency_count * encoded_count) * math.tau)

    @classmethod
    def from_feature_names(cls, feature_names: tuple[str, ...], frequency_count: int) -> PeriodicEncoding:
        """Return an encoding of the per-flow features, which come first in `feature_names`.

        Context features are not encoded, because the exact value of a rolling count is noise.
        """
        per_flow_count = sum(name not in context.CONTEXT_FEATURE_NAMES for name in feature_names)
        return cls(len(feature_names), per_flow_count, frequency_count)

    def forward(self, x: Tensor) -> Tensor:
        if not self.frequency_count:
            return x
        y = torch.cat([x[:, : self.encoded_count]] * self.frequency_count, dim=1)
        return torch.cat([x, (y * self.frequency + self.phase).sin()], dim=1)
