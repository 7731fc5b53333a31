"""Assigns each flow to the training, validation or test partition, before anything is fitted."""

from typing import NamedTuple

import numpy as np

from edgeward.base.errors import InputError
from edgeward.detection.classification_metrics import compute_tail_start
from edgeward.inference.spec import MIN_CLASS_FLOW_COUNT
from edgeward_train.config import SplitKind, SplitSettings, matches_any_pattern
from edgeward_train.data.dataset import FlowDataset
from edgeward_train.data.samples import UNLABELLED

TRAIN, VALIDATION, TEST, UNUSED = range(4)
_MAX_SEGMENT_SIZE = 128  # consecutive flows that are assigned to validation together
# The splits whose scores overestimate a model's accuracy in service, each with the note that says so.
_OPTIMISTIC_SPLITS = {
    "random": "A split at random flatters every model",
    "time-per-class": "Each class was cut at its own time",
}


class DatasetSplit(NamedTuple):
    """The result of `split_dataset`."""

    kind: SplitKind  # never "auto"
    partitions: np.ndarray  # [flows] TRAIN, VALIDATION, TEST or UNUSED
    notes: list[str]  # caveats for the user


def split_dataset(dataset: FlowDataset, settings: SplitSettings, seed: int) -> DatasetSplit:
    """Split `dataset` as `settings` request. Raise InputError if the data cannot support that split."""
    if not dataset.label_ids:
        raise InputError("no flow has a label. Give a whole file one class with FILE=LABEL.")
    kind, notes = (settings.by, []) if settings.by != "auto" else _select_split_kind(dataset, settings, seed)
    if kind in ("time", "time-per-class") and not dataset.origin.has_timestamps:
        raise InputError(
            f"the data has no timestamps, and file order cannot replace them, so --split {kind} is not "
            "possible. Use --split random."
        )
    partitions = _assign_partitions(dataset, kind, settings, seed)
    if reason := _describe_unusable_split(dataset, partitions):
        raise InputError(f"the data cannot support --split {kind}: {reason}. {_suggest_fix(dataset, kind)}")
    if not (partitions == VALIDATION).any():
        raise InputError("too few labelled flows for a validation partition. Give a longer recording.")
    if kind in _OPTIMISTIC_SPLITS:
        notes.append(f"{_OPTIMISTIC_SPLITS[kind]}: these scores are not a field result.")
    if settings.test and (reason := _describe_single_class(dataset, partitions == TEST, "test")):
        notes.append(f"With this split {reason}, so it does not show how well classes are told apart.")
    if unseen := _find_unseen_classes(dataset, partitions):
        notes.append(f"Only the test part has flows of {', '.join(unseen)}, so the model cannot name them.")
    return DatasetSplit(kind, partitions, notes)


def _select_split_kind(
    dataset: FlowDataset, settings: SplitSettings, seed: int
) -> tuple[SplitKind, list[str]]:
    """Return the strictest split that `dataset` supports, with a note on why if it is not by time."""
    if not dataset.origin.has_timestamps:
        return "random", ["The data has no times, so it was split at random."]
    is_labelled = dataset.index["label"] != UNLABELLED
    file_count = len(np.unique(dataset.index["file"][is_labelled]))
    if 1 < file_count == len(np.unique(_compute_file_class_keys(dataset)[is_labelled])):
        return "time-per-class", [
            "Each file holds one class, so each was split by time. A model can tell such files apart by "
            "their networks as well as by their attacks."
        ]
    partitions = _assign_partitions(dataset, "time", settings, seed)
    reason = _describe_unusable_split(dataset, partitions) or _describe_scarce_classes(dataset, partitions)
    if settings.test:
        reason = reason or _describe_single_class(dataset, partitions == TEST, "test")
    return ("time-per-class", [f"With one cut in time, {reason}."]) if reason else ("time", [])


def _suggest_fix(dataset: FlowDataset, refused_kind: SplitKind) -> str:
    if refused_kind in _OPTIMISTIC_SPLITS:
        return "Give more labelled flows."
    return f"Use --split {'time-per-class' if dataset.origin.has_timestamps else 'random'}."


def _assign_partitions(
    dataset: FlowDataset, kind: SplitKind, settings: SplitSettings, seed: int
) -> np.ndarray:
    """Return the partition of each flow."""
    index, rng = dataset.index, np.random.default_rng(seed)
    partitions = np.full(len(index), UNUSED, np.uint8)
    test_files = _select_test_files(dataset, settings) if kind == "capture" else []
    for stratum in _list_strata(dataset, kind, settings):
        if kind == "random":
            rng.shuffle(stratum)
        test_start = max(compute_tail_start(settings.test, len(stratum)), 1)
        if kind == "capture":
            test_start = 0 if index["file"][stratum[0]] in test_files else len(stratum)
        # Validation takes many short segments, as a single long one would remove whole attacks from training.
        segments = np.arange(test_start) // np.clip(test_start // 50, 1, _MAX_SEGMENT_SIZE)
        is_validation = (rng.random() + segments * settings.validation) % 1 < settings.validation
        partitions[stratum[:test_start]] = np.where(is_validation, VALIDATION, TRAIN)
        partitions[stratum[test_start:]] = TEST
    _reassign_continuations(index, partitions)
    labels = index["label"]
    partitions[labels == UNLABELLED] = UNUSED
    partitions[(partitions == VALIDATION) & ~np.isin(labels, labels[partitions == TRAIN])] = TRAIN
    return partitions


def _list_strata(dataset: FlowDataset, kind: SplitKind, settings: SplitSettings) -> list[np.ndarray]:
    """Return the groups of flows that are split separately, each as flow indices in time order."""
    index = dataset.index
    flow_indices = np.arange(len(index))
    if kind == "time":
        return [flow_indices]
    if kind == "random" and not settings.keep_duplicates:
        flow_indices = np.sort(np.unique(index["content_hash"], return_index=True)[1])
    keys = {"capture": index["file"], "random": index["label"]}.get(kind, _compute_file_class_keys(dataset))
    keys = keys[flow_indices]
    return [flow_indices[keys == key] for key in np.unique(keys)]


def _compute_file_class_keys(dataset: FlowDataset) -> np.ndarray:
    """Return, for each flow, an integer that identifies its combination of file and class."""
    return dataset.index["file"].astype(np.int32) * 1024 + dataset.index["label"]


def _select_test_files(dataset: FlowDataset, settings: SplitSettings) -> list[int]:
    """Return the indices of the files that a split by capture holds out."""
    file_names = dataset.origin.file_names
    matches = [index for index, name in enumerate(file_names) if matches_any_pattern(name, settings.held_out)]
    if len(file_names) < 2 or len(matches) == len(file_names):
        raise InputError("a split by capture needs a file to train on and another to test on")
    if settings.held_out and not matches:
        raise InputError(f"split.held_out matches none of the files: {', '.join(file_names)}")
    return matches or [len(file_names) - 1]


def _reassign_continuations(index: np.ndarray, partitions: np.ndarray) -> None:
    """Move each later report of a connection to the partition of its first report, in place.

    A report becomes UNUSED instead if that would move it into or out of the test partition.
    """
    if not index["is_continuation"].any():
        return
    order = np.argsort(index["connection_hash"], kind="stable")
    connections, current = index["connection_hash"][order], partitions[order]
    is_first_report = ~index["is_continuation"][order] | (connections != np.roll(connections, 1))
    initial = current[np.maximum.accumulate(np.where(is_first_report, np.arange(len(order)), 0))]
    partitions[order] = np.where((current == TEST) == (initial == TEST), initial, UNUSED)


def _describe_unusable_split(dataset: FlowDataset, partitions: np.ndarray) -> str | None:
    """Return the reason why `partitions` cannot train and test a model, or None if they can."""
    if reason := _describe_single_class(dataset, partitions == TRAIN, "training"):
        return reason
    labels = dataset.index["label"]
    train_classes, test_labels = np.unique(labels[partitions == TRAIN]), labels[partitions == TEST]
    if len(test_labels) and np.isin(test_labels, train_classes).mean() < 0.5:
        unseen = ", ".join(_find_unseen_classes(dataset, partitions))
        return f"most test flows are of classes that training lacks ({unseen})"
    return None


def _describe_single_class(dataset: FlowDataset, mask: np.ndarray, partition_name: str) -> str | None:
    """Return a description if the flows in `mask` have under two of the data set's classes, else None.

    A model cannot learn from one class, and on benign flows alone even a perfect model has an attack F1 of 0.
    """
    class_count = len(np.unique(dataset.index["label"][mask]))
    if class_count < min(2, len(dataset.label_ids)):
        return f"the {partition_name} part has {'one class only' if class_count else 'no labels'}"
    return None


def _describe_scarce_classes(dataset: FlowDataset, partitions: np.ndarray) -> str | None:
    """Return a description of the classes with enough test flows but too few training flows, or None."""
    train_counts, test_counts = (
        np.bincount(dataset.index["label"][partitions == partition], minlength=len(dataset.label_ids))
        for partition in (TRAIN, TEST)
    )
    names = [
        name
        for name, label_id in dataset.label_ids.items()
        if train_counts[label_id] < MIN_CLASS_FLOW_COUNT <= test_counts[label_id]
    ]
    return f"too little of {', '.join(names)} would be left to learn from" if names else None


def _find_unseen_classes(dataset: FlowDataset, partitions: np.ndarray) -> list[str]:
    """Return the names of the classes that are in the test partition but not the training partition."""
    labels = dataset.index["label"]
    unseen_ids = np.setdiff1d(labels[partitions == TEST], labels[partitions == TRAIN])
    return [name for name, label_id in dataset.label_ids.items() if label_id in unseen_ids]
