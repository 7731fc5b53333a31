"""The settings of a training run.

The field names are public: they are the keys of the YAML file given to `--config`, and of `config` in a run's
`run.json`. `configs/train.yaml` lists them for users.
"""

from fnmatch import fnmatchcase
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from edgeward.config.loader import ConfigSection
from edgeward.config.settings import PRIVATE_NETWORKS, CidrNetwork
from edgeward.features.graphs.devices import DeviceGraph
from edgeward.features.graphs.endpoints import EndpointGraph
from edgeward.features.graphs.similarity import SimilarityGraph
from edgeward.features.windows import WindowSettings
from edgeward.inference.spec import ClassName
from edgeward.schemas.traffic_classes import LabelStyle

PositiveSize = Annotated[int, Meta(ge=1, le=1024)]
SmallCount = Annotated[int, Meta(ge=0, le=32)]
FractionBelowOne = Annotated[float, Meta(ge=0, lt=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
GlobPatterns = tuple[str, ...]  # names, in which * matches any characters
SplitKind = Literal["auto", "time", "time-per-class", "capture", "random"]


class NetworkSettings(ConfigSection, frozen=True):
    """The hyperparameters that every network has."""

    width: PositiveSize = 64
    waves: SmallCount | None = None  # sinusoids per feature; by default 4, or 8 if flows are isolated


class GraphNetworkSettings(NetworkSettings, frozen=True):
    """The hyperparameters of the networks that have graph attention and a recurrent layer."""

    heads: PositiveSize = 2
    memory: PositiveSize = 16  # the width of the layers that read a device's recent windows

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}")


class DimkSettings(GraphNetworkSettings, frozen=True):
    """DIMK-GCN's hyperparameters. A value of 0 or false disables a component."""

    blocks: PositiveSize = 2
    attention_depth: SmallCount = 4
    gat: bool = True
    channels: SmallCount = 3
    gru: bool = True
    dropout: FractionBelowOne = 0.1


class AglcSettings(GraphNetworkSettings, frozen=True):
    """AGLCNet's hyperparameters. A value of 0 or false disables a branch."""

    layers: SmallCount = 2
    lstm: bool = True
    cnn: bool = True
    dropout: FractionBelowOne = 0.2


class SageSettings(NetworkSettings, frozen=True):
    """The hyperparameters of the edge-feature GraphSAGE."""

    node_width: PositiveSize = 32
    layers: PositiveSize = 3
    own_features: bool = True  # whether the classifier reads the flow's features as well as its endpoints
    dropout: FractionBelowOne = 0.2


class MhpnSettings(NetworkSettings, frozen=True):
    """MHPN's hyperparameters."""

    reads: Literal["both", "bytes", "statistics"] | None = None  # by default both, if the flows have bytes
    channels: PositiveSize = 16
    memory: PositiveSize = 16  # the width of each LSTM
    fcn: bool = True  # whether the upper branch downsamples by strided convolution instead of pooling
    scale: Annotated[float, Meta(gt=0, le=64)] = 12.0
    margin: FractionBelowOne = 0.1


class FeatureSettings(ConfigSection, frozen=True):
    """Which features a model reads, and how they are scaled."""

    include: GlobPatterns | None = None  # in addition to the portable features: stats.NAME and src_port
    exclude: GlobPatterns = ()
    context: bool | None = None  # whether to use the rolling counts for devices, pairs and services
    drift: Fraction = 0.5  # a count whose correlation with time exceeds this is excluded
    importance: Fraction | None = None  # the cumulative forest importance that the selection must reach
    most: PositiveSize | None = None  # the maximum number of features
    scaling: Literal["min-max", "z-score"] | None = None
    log: bool = True  # whether a signed logarithm precedes the scaling


class SplitSettings(ConfigSection, frozen=True):
    """How flows are divided into training, validation and test partitions."""

    by: SplitKind = "auto"
    test: FractionBelowOne = 0.3
    validation: Annotated[float, Meta(gt=0, le=0.5)] = 0.15  # of the non-test flows, in scattered segments
    held_out: GlobPatterns = ()  # the test files of a split by capture; by default the last file
    keep_duplicates: bool = False  # applies to a random split


class OptimiserSettings(ConfigSection, frozen=True):
    """The training schedule, regularisation and arithmetic precision."""

    epochs: Annotated[int, Meta(ge=1)] = 40
    patience: Annotated[int, Meta(ge=1)] = 6  # epochs without a lower validation loss before early stopping
    epoch_flows: Annotated[int, Meta(ge=1024)] = 65_536  # the approximate maximum per epoch
    batch_flows: Annotated[int, Meta(ge=64)] = 512
    learning_rate: Annotated[float, Meta(gt=0)] = 4e-3
    steps: tuple[int, ...] = ()  # epochs at which the rate is divided by 10; if empty, it halves on a plateau
    weight_decay: Annotated[float, Meta(ge=0)] = 1e-5
    gradient_norm: Annotated[float, Meta(gt=0)] = 5.0  # gradients are clipped to this norm
    averaging: FractionBelowOne = 0.99  # the decay of the weights' moving average, which is what a run stores
    balance: Fraction = 0.25  # a class's loss weight is (1 / its frequency) ** balance
    context_noise: FractionBelowOne = 0.4  # the fraction of training flows that get another flow's context
    oversample: Literal["none", "random", "smote"] = "none"
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto"

    def compute_class_weights(self, class_counts: np.ndarray) -> np.ndarray:
        """Return each class's loss weight, normalised to a mean of 1 over the flows in `class_counts`."""
        weights = (1 / class_counts.clip(1)) ** self.balance
        return (weights / np.average(weights, weights=class_counts)).astype(np.float32)


class TrainConfig(ConfigSection, frozen=True):
    """All training settings. `preprocessing/defaults.py` resolves those whose default depends on the data."""

    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    labels: LabelStyle = "kit"
    groups: dict[ClassName, GlobPatterns] = {}  # noqa: RUF012
    home_networks: tuple[CidrNetwork, ...] = PRIVATE_NETWORKS
    false_positive_rate: Fraction = 0.02  # the maximum that the threshold may allow on the validation flows
    threshold: Fraction | None = None  # a fixed threshold, which overrides false_positive_rate
    baselines: bool = True  # whether to train LightGBM for comparison
    alone: bool | None = None  # whether flows are isolated: no neighbours, history or context
    window: WindowSettings = WindowSettings()
    features: FeatureSettings = FeatureSettings()
    split: SplitSettings = SplitSettings()
    optimiser: OptimiserSettings = OptimiserSettings()
    dimk_gcn: DimkSettings = DimkSettings()
    similarity_graph: SimilarityGraph = SimilarityGraph()
    aglcnet: AglcSettings = AglcSettings()
    device_graph: DeviceGraph = DeviceGraph()
    edge_sage: SageSettings = SageSettings()
    endpoint_graph: EndpointGraph = EndpointGraph()
    mhpn: MhpnSettings = MhpnSettings()


def matches_any_pattern(name: str, patterns: GlobPatterns) -> bool:
    """Return whether `name` matches one of the case-sensitive glob `patterns`."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)
