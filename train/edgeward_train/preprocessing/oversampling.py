"""Generates extra training flows for the rare classes, with imbalanced-learn."""

from collections.abc import Iterator

import numpy as np
from imblearn.over_sampling import SMOTE, RandomOverSampler
from sklearn.metrics import pairwise_distances_argmin

from edgeward.features.graphs.isolated import build_isolated_inputs
from edgeward.inference.spec import ModelSpec
from edgeward_train.data.feature_table import FeatureTable
from edgeward_train.data.samples import GraphSample

_MAX_CLASS_SIZE = 20_000  # flows
_SMOTE_NEIGHBOUR_COUNT = 5  # imbalanced-learn's default
_SAMPLE_SIZE = 64  # flows


def oversample_rare_classes(
    table: FeatureTable, spec: ModelSpec, method: str, seed: int
) -> Iterator[GraphSample]:
    """Yield synthetic flows that fill each class of `table` up to the largest, by "smote" or "random".

    A synthetic flow has no timestamp, so it is isolated. It takes its endpoints and packet bytes from the
    nearest real flow of its class. A class with too few flows for `method` is left as it is.
    """
    class_counts = np.bincount(table.labels)
    target_count = min(int(class_counts.max()), _MAX_CLASS_SIZE)
    min_count = _SMOTE_NEIGHBOUR_COUNT + 1 if method == "smote" else 1
    targets = {
        label: target_count
        for label, count in enumerate(class_counts.tolist())
        if min_count <= count < target_count
    }
    if not targets:
        return
    x = spec.scaling.scale_in_place(table.select_columns(spec.scaling.names))
    sampler_class = SMOTE if method == "smote" else RandomOverSampler
    sampler = sampler_class(sampling_strategy=targets, random_state=seed)
    new_x, new_labels = (array[len(x) :] for array in sampler.fit_resample(x, table.labels))
    nearest_indices = np.empty(len(new_labels), np.int64)
    for label in targets:
        real_indices, mask = np.flatnonzero(table.labels == label), new_labels == label
        nearest_indices[mask] = real_indices[pairwise_distances_argmin(new_x[mask], x[real_indices])]
    order = np.random.default_rng(seed).permutation(len(new_labels))
    for indices in np.array_split(order, len(order) // _SAMPLE_SIZE + 1):
        nearest = table.select_rows(nearest_indices[indices])
        inputs = build_isolated_inputs(spec.graph, nearest.flows, nearest.roles, new_x[indices])
        yield GraphSample(inputs, nearest.labels.astype(np.int64))
