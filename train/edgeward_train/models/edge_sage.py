"""The model of "Enhancing Multi-Class Attack Detection in Graph Neural Network through Feature
Rearrangement".
"""

from typing import ClassVar

from torch import Tensor, nn

from edgeward.features.graphs.endpoints import EndpointGraph
from edgeward.inference.spec import ModelSpec
from edgeward_train.config import SageSettings
from edgeward_train.layers.edge_sage import EdgeSageLayer
from edgeward_train.layers.operators import compute_neighbour_sum
from edgeward_train.layers.periodic_encoding import PeriodicEncoding


class EdgeSage(nn.Module):
    """Runs GraphSAGE on a graph whose nodes are endpoints and whose edges are flows.

    A flow is classified from the embeddings of its two endpoints and from its own features.
    """

    STORED_NAMES: ClassVar = {
        "layers": "layers",
        "src_projection": "from_src",
        "dst_projection": "from_dst",
        "flow_projection": "from_flow",
        "hidden_layer": "mix",
        "classifier": "classify",
    }

    def __init__(self, spec: ModelSpec, settings: SageSettings) -> None:
        super().__init__()
        assert isinstance(spec.graph, EndpointGraph)
        feature_count, width, node_width = len(spec.scaling.names), settings.width, settings.node_width
        in_widths = [spec.graph.node_width, *[node_width] * (settings.layers - 1)]
        self.layers = nn.ModuleList(EdgeSageLayer(size, feature_count, node_width) for size in in_widths)
        self.dropout = nn.Dropout(settings.dropout)
        self.src_projection = nn.Linear(node_width, width)
        self.dst_projection = nn.Linear(node_width, width, bias=False)
        encoding = PeriodicEncoding.from_feature_names(spec.scaling.names, settings.waves or 0)
        self.flow_projection = (
            nn.Sequential(encoding, nn.Linear(encoding.out_width, width, bias=False))
            if settings.own_features
            else None
        )
        self.hidden_layer = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.classifier = nn.Linear(width, len(spec.classes))

    def forward(
        self,
        x: Tensor,
        src: Tensor,
        dst: Tensor,
        nodes: Tensor,
        rowptr: Tensor,
        cols: Tensor,
        flow: Tensor,
        weight: Tensor,
    ) -> Tensor:
        """Return logits [flows, classes]. The parameters are the inputs of the endpoint graph's layout."""
        h, edge_mean = nodes, compute_neighbour_sum(x, rowptr, flow, weight)
        for layer in self.layers:
            h = self.dropout(layer(h, edge_mean, rowptr, cols, weight))
        edge = self.src_projection(h.index_select(0, src)) + self.dst_projection(h.index_select(0, dst))
        if self.flow_projection:
            edge = edge + self.flow_projection(x)
        return self.classifier(self.hidden_layer(edge))
