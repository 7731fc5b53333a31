"""The table of models. To add one, write its network, add its section to `TrainConfig`, and list it here.

Classes are given by name, so that importing this module loads neither PyTorch nor scikit-learn.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from edgeward.features.graphs.packet_heads import NoGraph
from edgeward.features.graphs.registry import GraphSettings
from edgeward.inference.spec import ModelSpec
from edgeward_train.config import FeatureSettings, TrainConfig

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class ModelDefinition:
    """A model's network, graph and default feature selection.

    The network is an `nn.Module` that is constructed from a `ModelSpec` and the model's own settings. It must
    name its output layer `classifier`, and declare `STORED_NAMES` as `weights.py` describes.
    """

    network_class: str  # MODULE:CLASS, in this package
    get_graph_settings: Callable[[TrainConfig], GraphSettings]
    default_features: FeatureSettings  # the selection and scaling of the model's paper
    forest_class: str = "ExtraTreesClassifier"  # in sklearn.ensemble; it ranks the features


_ALL_FEATURES = FeatureSettings(importance=1, most=1024, scaling="z-score")

MODELS = {
    "dimk-gcn": ModelDefinition(
        "dimk_gcn:DimkGCN",
        lambda config: config.similarity_graph,
        FeatureSettings(importance=0.9, most=48, scaling="min-max"),
    ),
    "edge-sage": ModelDefinition("edge_sage:EdgeSage", lambda config: config.endpoint_graph, _ALL_FEATURES),
    "aglcnet": ModelDefinition("aglcnet:AGLCNet", lambda config: config.device_graph, _ALL_FEATURES),
    "mhpn": ModelDefinition(
        "mhpn:MHPN",
        lambda config: NoGraph(head=config.mhpn.reads != "statistics"),
        FeatureSettings(importance=1, most=64, scaling="z-score"),
        "RandomForestClassifier",
    ),
}


def get_section_name(model_name: str) -> str:
    """Return the field of `TrainConfig` that holds the hyperparameters of `model_name`."""
    return model_name.replace("-", "_")


def build_network(spec: ModelSpec, config: TrainConfig) -> nn.Module:
    """Return a randomly initialised network for `spec`."""
    network_class = resolve_name(f"{__package__}.{MODELS[spec.name].network_class}")
    return network_class(spec, getattr(config, get_section_name(spec.name)))
