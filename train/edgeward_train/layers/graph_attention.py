"""The layer of "Graph Attention Networks" (GAT), with an optional bias on each edge's score."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeward_train.layers.operators import compute_neighbour_attention


class GraphAttention(nn.Module):
    """Computes out_i = b + the concatenation over heads of sum_j alpha_ij W x_j.

    alpha_ij = softmax_j(LeakyReLU(a_src . W x_j + a_dst . W x_i) + edge_bias_ij). The nodes in `x_past` send
    messages and receive none. `cols` indexes the concatenation of `x` and `x_past`.

    Shapes: x [targets, width], x_past [past nodes, width], edge_bias [edges] -> [targets, width]
    """

    STORED_NAMES: ClassVar = {
        "weight": "weight",
        "src_attention": "att_src",
        "dst_attention": "att_dst",
        "bias": "bias",
    }

    def __init__(self, width: int, heads: int, negative_slope: float) -> None:
        super().__init__()
        self.negative_slope = negative_slope
        self.weight = nn.Parameter(nn.init.kaiming_normal_(torch.empty(width, width)))
        self.src_attention = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, width // heads)))
        self.dst_attention = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, width // heads)))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(
        self, x: Tensor, x_past: Tensor, rowptr: Tensor, cols: Tensor, edge_bias: Tensor | None = None
    ) -> Tensor:
        sources = torch.cat([x, x_past])
        src_score = functional.linear(sources, self._fold_weight(self.src_attention))
        dst_score = functional.linear(x, self._fold_weight(self.dst_attention))
        value = functional.linear(sources, self.weight)
        aggregated = compute_neighbour_attention(
            value, src_score, dst_score, rowptr, cols, edge_bias, slope=self.negative_slope
        )
        return aggregated + self.bias

    def _fold_weight(self, attention: Tensor) -> Tensor:
        """Return a W, of shape [heads, width]. As a . (W x) = (a W) . x, a score costs one small product."""
        return (self.weight.unflatten(0, attention.shape) * attention.unsqueeze(2)).sum(1)
