"""Two simple unsupervised detectors for comparison. Each is fitted on some flows, and then flags others."""

import numpy as np
from sklearn.ensemble import IsolationForest

from edgeward.base.addresses import split_ip_column
from edgeward.config.settings import Settings
from edgeward.features.pipeline import FeaturePipeline
from edgeward.features.windows import WindowSettings
from edgeward.records.flow_batch import FlowBatch

_INCIDENT_GAP_SECONDS = 6 * 3600  # the time for which one of Edgeward's anomaly incidents stays open


class IsolationForestDetector:
    """Flags flows whose portable features are more anomalous than those of 99.9% of the training flows."""

    name = "isolation forest"

    def __init__(self, training_flows: FlowBatch) -> None:
        forest = IsolationForest(contamination=0.001, random_state=0)
        self._forest = forest.fit(_compute_features(training_flows))

    def flag_flows(self, flows: FlowBatch) -> np.ndarray:
        return self._forest.predict(_compute_features(flows)) < 0


class NewPeerDetector:
    """Flags the first flow of each combination of source, destination and port that training did not have."""

    name = "new peer"

    def __init__(self, training_flows: FlowBatch) -> None:
        self._known_keys = set(_list_conversation_keys(training_flows))

    def flag_flows(self, flows: FlowBatch) -> np.ndarray:
        first_indices = {
            key: index for index, key in reversed(list(enumerate(_list_conversation_keys(flows))))
        }
        flagged_indices = [index for key, index in first_indices.items() if key not in self._known_keys]
        return np.isin(np.arange(len(flows)), flagged_indices)


ReferenceDetector = IsolationForestDetector | NewPeerDetector


def count_incidents(flows: FlowBatch, is_flagged: np.ndarray) -> int:
    """Return the number of groups of flagged flows, where a gap of over six hours starts a new group."""
    return int((np.diff(flows.end_times[is_flagged], prepend=-np.inf) > _INCIDENT_GAP_SECONDS).sum())


def _compute_features(flows: FlowBatch) -> np.ndarray:
    batches = FeaturePipeline(Settings(), WindowSettings()).replay_recording([flows])
    return np.log1p(np.concatenate([batch.features for batch in batches]))


def _list_conversation_keys(flows: FlowBatch) -> list[tuple[bytes, bytes, int]]:
    sources, destinations = split_ip_column(flows.rows["src_ip"]), split_ip_column(flows.rows["dst_ip"])
    return list(zip(sources, destinations, flows.rows["dst_port"].tolist(), strict=True))
