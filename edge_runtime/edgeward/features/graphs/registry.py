"""The graph types that a model can read. To add one, write its module and add its settings class here."""

from edgeward.features.graphs.devices import DeviceGraph
from edgeward.features.graphs.endpoints import EndpointGraph
from edgeward.features.graphs.packet_heads import NoGraph
from edgeward.features.graphs.similarity import SimilarityGraph

GraphSettings = SimilarityGraph | DeviceGraph | EndpointGraph | NoGraph
