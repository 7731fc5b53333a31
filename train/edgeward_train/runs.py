"""A run: the directory that training writes and export reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import field
from safetensors import SafetensorError
from safetensors import numpy as safetensors_numpy

from edgeward.base.atomic_files import write_file_atomically
from edgeward.base.errors import InputError
from edgeward.base.stored_keys import SchemaError, check_document_keys, check_keys
from edgeward.base.versioned_json import decode_versioned_json
from edgeward.detection.classification_metrics import ClassificationMetrics
from edgeward.features.graphs.layout import NamedArrays
from edgeward.inference.spec import ModelSpec
from edgeward_train.config import TrainConfig
from edgeward_train.data.samples import GraphSample
from edgeward_train.models.registry import build_network
from edgeward_train.models.weights import decode_weights, encode_weights

if TYPE_CHECKING:  # PyTorch takes seconds to import, and an invalid directory is refused without it
    from torch import nn

FORMAT = 1
RECORD_FILE = "run.json"
WEIGHTS_FILE = "weights.safetensors"
SAMPLES_FILE = "samples.safetensors"
CHECKPOINT_FILE = "resume.ckpt"
REPORT_FILE = "report.html"


class RunRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `run.json`. Each field's stored name is explicit, and is part of the format.

    `history` has the losses of each epoch, and `scores` the metrics of each partition. `baselines` has
    LightGBM's metrics on the test partition. `notes` are caveats for a reader of the scores.

    A stored record must have exactly the keys that encoding it gives, at every depth. A new field here, in
    `ModelSpec` or in `TrainConfig` therefore needs a new `FORMAT` and a migration in `read`.
    """

    format: int = field(name="format", default=FORMAT)
    model: ModelSpec = field(name="model")
    config: TrainConfig = field(name="config")
    finished: bool = field(name="finished", default=False)
    history: list[dict[str, float]] = field(name="history", default_factory=list)
    scores: dict[str, ClassificationMetrics] = field(name="scores", default_factory=dict)
    baselines: dict[str, ClassificationMetrics] = field(name="baselines", default_factory=dict)
    notes: list[str] = field(name="notes", default_factory=list)

    @classmethod
    def read_json(cls, directory: Path) -> RunRecord:
        """Read the record in `directory`. Raise InputError if it is absent, damaged or of a newer format."""
        path = directory / RECORD_FILE
        if not path.is_file():
            raise InputError(
                f"{directory}: not a run, as it has no {RECORD_FILE}. `edgeward train --out` creates one."
            )
        content = path.read_bytes()
        record = decode_versioned_json(content, cls, FORMAT, path)
        try:
            check_document_keys(content, record)
        except SchemaError as error:
            raise InputError(f"{path}: damaged: {error}") from None
        return record

    def write_json(self, directory: Path) -> None:
        """Write the record into `directory` atomically."""
        write_file_atomically(directory / RECORD_FILE, msgspec.json.format(msgspec.json.encode(self)))


@dataclass(frozen=True)
class TrainingRun:
    """A trained network, with its record and a sample of its validation data."""

    record: RunRecord
    network: nn.Module
    samples: list[GraphSample]  # real validation windows, as scaled features without addresses

    @classmethod
    def read_directory(cls, directory: Path) -> TrainingRun:
        """Load the run in `directory`. Raise InputError if it is absent, unfinished or damaged."""
        record = RunRecord.read_json(directory)
        if not record.finished:
            raise InputError(f"{directory}: its training did not finish. Run the same command with --resume.")
        from safetensors import torch as safetensors_torch

        network = build_network(record.model, record.config).eval()
        try:
            stored_weights = safetensors_torch.load((directory / WEIGHTS_FILE).read_bytes())
            network.load_state_dict(decode_weights(network, stored_weights))
            stored_samples = safetensors_numpy.load((directory / SAMPLES_FILE).read_bytes())
            samples = _decode_samples(stored_samples, record.model)
        except (SafetensorError, SchemaError, RuntimeError) as error:
            raise InputError(f"{directory}: its weights or samples are damaged: {error}") from None
        return cls(record, network, samples)

    def write_directory(self, directory: Path) -> None:
        """Write the run into `directory`. The record goes last, because it marks the run as finished."""
        (directory / SAMPLES_FILE).write_bytes(safetensors_numpy.save(_encode_samples(self.samples)))
        weights = encode_weights(self.network, self.network.state_dict())
        arrays = {key: tensor.numpy() for key, tensor in weights.items()}
        (directory / WEIGHTS_FILE).write_bytes(safetensors_numpy.save(arrays))
        self.record.write_json(directory)


def _encode_samples(samples: list[GraphSample]) -> NamedArrays:
    """Return the arrays of `samples` under the keys `INDEX/INPUT` and `INDEX/labels`."""
    return {
        f"{index}/{name}": array
        for index, (inputs, labels) in enumerate(samples)
        for name, array in {**inputs, "labels": labels}.items()
    }


def _decode_samples(arrays: NamedArrays, spec: ModelSpec) -> list[GraphSample]:
    """Invert `_encode_samples`. Raise SchemaError if a key is missing or unknown."""
    layout = spec.layout
    indices = range(max(len({key.partition("/")[0] for key in arrays}), 1))
    check_keys(arrays, [f"{index}/{name}" for index in indices for name in (*layout, "labels")])
    return [
        GraphSample({name: arrays[f"{index}/{name}"] for name in layout}, arrays[f"{index}/labels"])
        for index in indices
    ]
