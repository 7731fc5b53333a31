"""Groups graph samples into the batches of each epoch."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from edgeward.features.graphs.layout import InputLayout
from edgeward_train.data.disk_backed_list import DiskBackedList
from edgeward_train.data.samples import UNLABELLED, GraphSample, concatenate_samples
from edgeward_train.preprocessing.preparation import PreparedDataset

TensorBatch = tuple[dict[str, Tensor], Tensor]  # the inputs by name, and the labels

_MIN_BATCHES_PER_EPOCH = 32  # a small data set gets smaller batches instead of fewer
_SAMPLES_PER_VALIDATION_BATCH = 16


class DataLoaderFactory:
    """Creates the data loaders for a prepared data set."""

    def __init__(self, data: PreparedDataset) -> None:
        self._data = data
        class_count = len(data.spec.classes)
        self.class_counts = np.zeros(class_count, np.int64)  # the training flows of each class
        for _, labels in data.train:
            self.class_counts += np.bincount(labels[labels != UNLABELLED], minlength=class_count)

    def create_train_loader(self, epoch: int, rank: int, world_size: int) -> DataLoader[GraphSample]:
        """Return the shard of `epoch` for process `rank` of `world_size`.

        The order depends only on the seed and `epoch`, so a resumed run draws the same batches.
        """
        config, samples = self._data.config, self._data.train
        flows_per_sample = self.class_counts.sum() / len(samples)
        order = np.random.default_rng([config.seed, epoch]).permutation(len(samples))
        order = order[: max(round(config.optimiser.epoch_flows / flows_per_sample), 2)]
        requested_size = round(config.optimiser.batch_flows / flows_per_sample)
        # Batch normalisation needs at least two flows in a batch.
        batch_size = max(min(requested_size, len(order) // _MIN_BATCHES_PER_EPOCH), 2)
        # Every process needs the same number of full batches, so np.resize repeats some samples.
        batch_count = math.ceil(len(order) / (batch_size * world_size))
        batches = np.resize(order, (batch_count, world_size, batch_size))
        return _create_loader(samples, batches[:, rank].tolist(), self._data.spec.layout)

    def create_validation_loader(self) -> DataLoader[GraphSample]:
        """Return a loader of all validation samples, in order."""
        samples = self._data.validation
        batch_count = math.ceil(len(samples) / _SAMPLES_PER_VALIDATION_BATCH)
        batches = np.array_split(np.arange(len(samples)), batch_count)
        return _create_loader(samples, [batch.tolist() for batch in batches], self._data.spec.layout)


def _create_loader(
    samples: DiskBackedList[GraphSample], batches: list[list[int]], layout: InputLayout
) -> DataLoader[GraphSample]:
    collate = partial(_collate_samples, layout=layout)
    # With its own generator, the loader does not advance the global one, whose state a checkpoint restores.
    return DataLoader(samples, batch_sampler=batches, collate_fn=collate, generator=torch.Generator())  # type: ignore[arg-type]


def _collate_samples(samples: list[GraphSample], layout: InputLayout) -> TensorBatch:
    inputs, labels = concatenate_samples(samples, layout)
    return {name: torch.from_numpy(array) for name, array in inputs.items()}, torch.from_numpy(labels)
