"""MHPN's output layer: a cosine classifier with an additive margin."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional


class CosMargin(nn.Module):
    """Computes out_c = scale * cos(angle between x and W_c).

    The margin applies in training only: the loss subtracts `logit_margin` from the true class's logit.

    Shapes: [flows, width] -> [flows, classes]
    """

    STORED_NAMES: ClassVar = {"weight": "weight"}

    def __init__(self, width: int, class_count: int, scale: float, margin: float) -> None:
        super().__init__()
        self.scale = scale
        self.logit_margin = scale * margin
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(class_count, width)))

    def forward(self, x: Tensor) -> Tensor:
        norm = ((x * x).sum(1, keepdim=True) + 1e-4).sqrt()  # this epsilon is representable in float16 too
        return functional.linear(x, self.scale * functional.normalize(self.weight)) / norm
