"""Runs a trained network over the samples of a partition."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from edgeward.detection.classification_metrics import (
    ClassificationMetrics,
    compute_classification_metrics,
    count_confusion_pairs,
)
from edgeward.features.graphs.layout import InputLayout, NamedArrays
from edgeward.inference.predictions import classify_logits
from edgeward.inference.spec import ModelSpec
from edgeward_train.data.disk_backed_list import DiskBackedList
from edgeward_train.data.samples import UNLABELLED, GraphSample, concatenate_samples

_SAMPLES_PER_BATCH = 16
_MAX_RETAINED_BATCHES = 40  # the outputs that are kept for the report amount to about this many batches


class NetworkOutputs(NamedTuple):
    """A network's outputs for some labelled flows."""

    labels: np.ndarray  # [flows]
    logits: np.ndarray  # [flows, classes]
    embeddings: np.ndarray  # [flows, width]: the input of the output layer

    @classmethod
    def concatenate_batches(cls, batches: Iterable[NetworkOutputs]) -> NetworkOutputs:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


@torch.inference_mode()
def compute_logits(network: nn.Module, inputs: NamedArrays) -> np.ndarray:
    """Return the logits [flows, classes] of `network`, which must be on the CPU."""
    return network(**{name: torch.from_numpy(array) for name, array in inputs.items()}).numpy()


def iterate_outputs(
    network: nn.Module, layout: InputLayout, samples: DiskBackedList[GraphSample]
) -> Iterator[NetworkOutputs]:
    """Yield the outputs for the labelled flows of `samples`, one batch at a time."""
    embeddings = []
    classifier = network.get_submodule("classifier")
    remaining = iter(samples)
    with classifier.register_forward_pre_hook(lambda _, arguments: embeddings.append(arguments[0].numpy())):
        while batch := list(islice(remaining, _SAMPLES_PER_BATCH)):
            inputs, labels = concatenate_samples(batch, layout)
            logits = compute_logits(network, inputs)
            is_labelled = labels != UNLABELLED
            yield NetworkOutputs(labels[is_labelled], logits[is_labelled], embeddings.pop()[is_labelled])


def evaluate_network(
    network: nn.Module, spec: ModelSpec, class_names: Sequence[str], samples: DiskBackedList[GraphSample]
) -> tuple[ClassificationMetrics, NetworkOutputs]:
    """Return the metrics over all labelled flows of `samples`, and the outputs of an evenly spaced subset.

    The samples' labels are indices into `class_names`.
    """
    confusion: Counter[tuple[str, str]] = Counter()
    retained = []
    stride = len(samples) // (_SAMPLES_PER_BATCH * _MAX_RETAINED_BATCHES) + 1
    for outputs in iterate_outputs(network, spec.layout, samples):
        true_classes = [class_names[label] for label in outputs.labels]
        predictions = classify_logits(outputs.logits, spec).classes
        confusion += count_confusion_pairs(true_classes, predictions, spec.classes)
        retained.append(NetworkOutputs(*(array[::stride].copy() for array in outputs)))
    metrics = compute_classification_metrics(confusion, spec.learned_classes)
    return metrics, NetworkOutputs.concatenate_batches(retained)
