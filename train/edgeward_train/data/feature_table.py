"""A bounded sample of one partition as a plain table, for fitting forests, scalers and LightGBM."""

from typing import NamedTuple

import numpy as np

from edgeward.features.scaling import select_features
from edgeward.records.flow_batch import FlowBatch
from edgeward_train.config import TrainConfig
from edgeward_train.data.dataset import FlowDataset

REPLAY_BATCH_SIZE = 16_384  # flows
_MIN_FLOWS_PER_CLASS = 500  # subsampling keeps about this many flows of a class, however rare it is


class FeatureTable(NamedTuple):
    """Unscaled features with one row per flow, and the records that they were computed from."""

    feature_names: tuple[str, ...]
    x: np.ndarray  # [flows, features]
    labels: np.ndarray  # [flows]
    flows: FlowBatch
    roles: np.ndarray  # [2, flows]: the roles of the source and destination addresses

    def select_columns(self, feature_names: tuple[str, ...]) -> np.ndarray:
        """Return a copy of the named features, of shape [flows, len(feature_names)]."""
        return self.x.take([self.feature_names.index(name) for name in feature_names], axis=1)

    def select_rows(self, indices: np.ndarray) -> FeatureTable:
        """Return a table of the rows at `indices`."""
        return FeatureTable(
            self.feature_names,
            self.x[indices],
            self.labels[indices],
            self.flows[indices],
            self.roles.take(indices, 1),
        )

    def subsample_rows(self, max_count: int, seed: int) -> FeatureTable:
        """Return a table of about `max_count` random rows, as `subsample_mask` selects them."""
        mask = subsample_mask(self.labels, np.ones(len(self.labels), bool), max_count, seed)
        return self.select_rows(np.flatnonzero(mask))


def subsample_mask(labels: np.ndarray, mask: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return a mask of about `max_count` random flows from `mask`, and extra flows of rare classes."""
    class_counts = np.bincount(labels[mask])
    flow_count = class_counts.sum()
    keep_probabilities = np.maximum(max_count / flow_count, _MIN_FLOWS_PER_CLASS / class_counts.clip(1))
    draws = np.random.default_rng(seed).random(flow_count, np.float32)
    sample_mask = mask.copy()
    sample_mask[mask] = draws < keep_probabilities.astype(np.float32)[labels[mask]]
    return sample_mask


def collect_feature_tables(
    dataset: FlowDataset,
    config: TrainConfig,
    feature_names: tuple[str, ...],
    labels: np.ndarray,
    masks: list[np.ndarray],
) -> list[FeatureTable]:
    """Return a table for each of `masks`, with the flows that it selects in time order, in one replay."""
    chunks_by_mask: list[list[tuple[np.ndarray, FlowBatch, np.ndarray]]] = [[] for _ in masks]
    for batch, span in dataset.replay_batches(config, REPLAY_BATCH_SIZE):
        x = select_features(batch, feature_names)
        packet_bytes = {"head": batch.flows.extra["head"]} if "head" in dataset.complete_fields else {}
        flows = FlowBatch(batch.flows.rows, packet_bytes)
        for chunks, mask in zip(chunks_by_mask, masks, strict=True):
            chunks.append((x[mask[span]], flows[mask[span]], batch.roles[:, mask[span]]))
    tables = []
    for chunks, mask in zip(chunks_by_mask, masks, strict=True):
        x_chunks, flow_chunks, role_chunks = zip(*chunks, strict=True)
        x, flows, roles = (
            np.concatenate(x_chunks),
            FlowBatch.concatenate_batches(flow_chunks),
            np.hstack(role_chunks),
        )
        tables.append(FeatureTable(feature_names, x, labels[mask], flows, roles))
    return tables
