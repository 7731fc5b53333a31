"""Encodes a data set as graph samples, with the gateway's own graph builders."""

from collections.abc import Iterator

import numpy as np

from edgeward.config.settings import LimitSettings
from edgeward.features.graphs.isolated import build_isolated_inputs
from edgeward.features.graphs.packet_heads import NoGraph
from edgeward.inference.model import InputEncoder
from edgeward.inference.spec import ModelSpec
from edgeward_train.config import TrainConfig
from edgeward_train.data.dataset import FlowDataset
from edgeward_train.data.feature_table import REPLAY_BATCH_SIZE
from edgeward_train.data.samples import UNLABELLED, GraphSample
from edgeward_train.data.splits import TEST, TRAIN, VALIDATION

_PARTITIONS = (TRAIN, VALIDATION, TEST)


def encode_samples(
    dataset: FlowDataset, config: TrainConfig, spec: ModelSpec, labels: np.ndarray, partitions: np.ndarray
) -> Iterator[tuple[int, GraphSample]]:
    """Yield each sample with its partition. `labels` and `partitions` have an entry for each flow."""
    # Flows without timestamps have been shuffled, so even a large sample of them holds every class.
    max_sample_size = 64 if dataset.origin.has_timestamps else 256
    sample_size = int(np.clip(len(dataset) // 200, 16, max_sample_size))
    encode = (
        _encode_isolated_flows if spec.isolated_flows or isinstance(spec.graph, NoGraph) else _encode_windows
    )
    return encode(dataset, config, spec, labels, partitions, sample_size)


def _encode_isolated_flows(
    dataset: FlowDataset,
    config: TrainConfig,
    spec: ModelSpec,
    labels: np.ndarray,
    partitions: np.ndarray,
    sample_size: int,
) -> Iterator[tuple[int, GraphSample]]:
    """Yield samples of shuffled flows from one partition each, with no edges between the flows."""
    rng = np.random.default_rng(config.seed)
    for batch, span in dataset.replay_batches(config, REPLAY_BATCH_SIZE):
        x = spec.scaling.scale_batch(batch)
        for partition in _PARTITIONS:
            shuffled = rng.permutation(np.flatnonzero(partitions[span] == partition))
            for start in range(0, len(shuffled), sample_size):
                indices = shuffled[start : start + sample_size]
                roles = batch.roles.take(indices, 1)
                inputs = build_isolated_inputs(spec.graph, batch.flows[indices], roles, x[indices])
                yield partition, GraphSample(inputs, labels[span][indices].astype(np.int64))


def _encode_windows(
    dataset: FlowDataset,
    config: TrainConfig,
    spec: ModelSpec,
    labels: np.ndarray,
    partitions: np.ndarray,
    sample_size: int,
) -> Iterator[tuple[int, GraphSample]]:
    """Yield samples of whole windows. One that spans partitions is yielded for each, with only its labels."""
    encoder = InputEncoder(spec, LimitSettings())
    for batch, span in dataset.replay_batches(config, sample_size):
        inputs = encoder(batch)  # the graph builders are stateful, so they must see every batch in order
        for partition in _PARTITIONS:
            if (mask := partitions[span] == partition).any():
                visible_labels = np.where(mask, labels[span], UNLABELLED).astype(np.int64)
                yield partition, GraphSample(inputs, visible_labels)
