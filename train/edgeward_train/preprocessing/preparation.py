"""Turns a labelled data set into samples for training. Everything fitted here sees training flows only."""

from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from edgeward.base.errors import InputError
from edgeward.features.scaling import SRC_PORT_FEATURE
from edgeward.inference.spec import ModelSpec
from edgeward.schemas.traffic_classes import BENIGN
from edgeward_train.config import TrainConfig
from edgeward_train.data.dataset import FlowDataset
from edgeward_train.data.disk_backed_list import DiskBackedList
from edgeward_train.data.feature_table import FeatureTable, collect_feature_tables, subsample_mask
from edgeward_train.data.samples import UNLABELLED, GraphSample
from edgeward_train.data.splits import TEST, TRAIN, UNUSED, VALIDATION, split_dataset
from edgeward_train.models.registry import MODELS
from edgeward_train.preprocessing import fine_tuning
from edgeward_train.preprocessing.defaults import resolve_defaults
from edgeward_train.preprocessing.encoding import encode_samples
from edgeward_train.preprocessing.feature_selection import fit_scaling, list_candidate_features
from edgeward_train.preprocessing.leakage import detect_label_leakage
from edgeward_train.runs import TrainingRun

# Approximate limits, in flows.
_MAX_TRAIN_TABLE_SIZE = 120_000
_MAX_VALIDATION_SIZE = 24_000
_MAX_LEAKAGE_TABLE_SIZE = 20_000

_VALIDATION_SEGMENT_SIZE = 256  # consecutive validation flows that are kept or dropped together


@dataclass
class PreparedDataset:
    """A data set that has been split, scaled and encoded for one model."""

    config: TrainConfig  # with its defaults resolved
    spec: ModelSpec
    notes: list[str]
    class_names: tuple[str, ...]  # the model's classes, then those that only the test partition has
    labels: np.ndarray  # [flows] indices into `class_names`, or UNLABELLED
    partitions: np.ndarray  # [flows]
    train_table: FeatureTable
    validation_table: FeatureTable
    train: DiskBackedList[GraphSample] = field(default_factory=DiskBackedList)
    validation: DiskBackedList[GraphSample] = field(default_factory=DiskBackedList)
    test: DiskBackedList[GraphSample] = field(default_factory=DiskBackedList)


def prepare_dataset(
    dataset: FlowDataset, model_name: str, config: TrainConfig, parent: TrainingRun | None = None
) -> PreparedDataset:
    """Split `dataset`, select and scale its features, and encode it as samples for `model_name`.

    With a `parent` run to fine-tune, use that run's windows, features and scaling, and add its samples.
    Raise InputError if the data or the settings cannot train the model.
    """
    split_kind, partitions, split_notes = split_dataset(dataset, config.split, config.seed)
    config, default_notes = resolve_defaults(config, model_name, dataset, split_kind)
    if parent:
        fine_tuning.check_required_inputs(parent, config, dataset)
        config = replace(config, window=parent.record.model.window)
    classes = _list_model_classes(dataset, partitions, parent)
    class_names = tuple(dict.fromkeys([*classes, *dataset.label_ids]))
    label_map = np.array([*map(class_names.index, dataset.label_ids), UNLABELLED], np.int16)
    labels = label_map[dataset.index["label"]]

    candidates = list_candidate_features(dataset, config.features)
    parent_features = parent.record.model.scaling.names if parent else ()
    table_features = tuple(dict.fromkeys([*candidates, *parent_features, SRC_PORT_FEATURE]))
    masks = [
        subsample_mask(labels, partitions == TRAIN, _MAX_TRAIN_TABLE_SIZE, config.seed),
        subsample_mask(labels, partitions == VALIDATION, _MAX_VALIDATION_SIZE, config.seed),
    ]
    train_table, validation_table = collect_feature_tables(dataset, config, table_features, labels, masks)

    class_counts = np.bincount(labels[partitions == TRAIN], minlength=len(classes))
    if parent:
        spec = fine_tuning.extend_spec(parent.record.model, classes, class_counts)
    else:
        spec = _build_spec(model_name, config, classes, class_counts, train_table, candidates)
    leakage_table = train_table.subsample_rows(_MAX_LEAKAGE_TABLE_SIZE, config.seed)
    leakage_notes = detect_label_leakage(leakage_table, spec.scaling.names, BENIGN in classes)

    notes = split_notes + default_notes + leakage_notes
    data = PreparedDataset(
        config, spec, notes, class_names, labels, partitions, train_table, validation_table
    )
    _add_samples(data, dataset, parent)
    return data


def _list_model_classes(
    dataset: FlowDataset, partitions: np.ndarray, parent: TrainingRun | None
) -> tuple[str, ...]:
    """Return the classes of the training partition and of `parent`, sorted with benign first."""
    train_ids = np.unique(dataset.index["label"][partitions == TRAIN])
    names = {name for name, label_id in dataset.label_ids.items() if label_id in train_ids}
    names.update(parent.record.model.classes if parent else ())
    if len(names) < 2:
        raise InputError(f"every labelled flow is {min(names)!r}, and a model needs two classes. Add a file.")
    return tuple(sorted(names, key=lambda name: (name != BENIGN, name)))


def _build_spec(
    model_name: str,
    config: TrainConfig,
    classes: tuple[str, ...],
    class_counts: np.ndarray,
    train_table: FeatureTable,
    candidate_features: tuple[str, ...],
) -> ModelSpec:
    """Return the description of a new, uncalibrated model, with its scaling fitted on `train_table`."""
    definition = MODELS[model_name]
    return ModelSpec(
        name=model_name,
        classes=classes,
        labels=config.labels,
        groups=config.groups,
        threshold=0.5,
        window=config.window,
        scaling=fit_scaling(train_table, candidate_features, config, definition.forest_class),
        graph=definition.get_graph_settings(config),
        isolated_flows=bool(config.alone),
        training_flow_counts=tuple(class_counts.tolist()),
    )


def _add_samples(data: PreparedDataset, dataset: FlowDataset, parent: TrainingRun | None) -> None:
    """Fill the partitions of `data` with the samples of `dataset`, of oversampling, and of `parent`."""
    config, spec = data.config, data.spec
    samples = {TRAIN: data.train, VALIDATION: data.validation, TEST: data.test}
    partitions = _limit_validation_size(data.partitions)
    for partition, sample in encode_samples(dataset, config, spec, data.labels, partitions):
        samples[partition].append(sample)
    if (method := config.optimiser.oversample) != "none":
        from edgeward_train.preprocessing.oversampling import oversample_rare_classes  # slow to import

        data.train.extend(oversample_rare_classes(data.train_table, spec, method, config.seed))
    if parent:
        fine_tuning.add_parent_samples(parent, spec.classes, data.train, data.validation)


def _limit_validation_size(partitions: np.ndarray) -> np.ndarray:
    """Return `partitions` with only evenly spaced segments of a large validation partition kept.

    Validation runs after every epoch, so its cost must be bounded.
    """
    is_validation = partitions == VALIDATION
    cumulative_counts = np.cumsum(is_validation, dtype=np.int32)
    stride = cumulative_counts[-1] // _MAX_VALIDATION_SIZE + 1
    is_kept = (cumulative_counts // _VALIDATION_SEGMENT_SIZE) % stride == 0
    return np.where(is_validation & ~is_kept, UNUSED, partitions)
