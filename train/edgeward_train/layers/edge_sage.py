"""A GraphSAGE layer that also aggregates edge features."""

from typing import ClassVar

from torch import Tensor, nn

from edgeward_train.layers.operators import compute_neighbour_sum


class EdgeSageLayer(nn.Module):
    """Computes out_u = ReLU(W [h_u, mean of h_v, mean of e_uv] + b) over the sampled neighbours v of u.

    Edge features are the same in every layer, so the caller computes `edge_mean` once.

    Shapes: h [nodes, in_width], edge_mean [nodes, edge_width] -> [nodes, out_width]
    """

    STORED_NAMES: ClassVar = {
        "root_projection": "from_self",
        "neighbour_projection": "from_neighbours",
        "edge_projection": "from_edges",
    }

    def __init__(self, in_width: int, edge_width: int, out_width: int) -> None:
        super().__init__()
        self.root_projection = nn.Linear(in_width, out_width)
        self.neighbour_projection = nn.Linear(in_width, out_width, bias=False)
        self.edge_projection = nn.Linear(edge_width, out_width, bias=False)

    def forward(self, h: Tensor, edge_mean: Tensor, rowptr: Tensor, cols: Tensor, weight: Tensor) -> Tensor:
        neighbour_mean = compute_neighbour_sum(h, rowptr, cols, weight)
        node_terms = self.root_projection(h) + self.neighbour_projection(neighbour_mean)
        return (node_terms + self.edge_projection(edge_mean)).relu()
