"""Detects label leakage: an address or a single feature that predicts the label by itself."""

import numpy as np

from edgeward_train.data.feature_table import FeatureTable

_MIN_LEAKAGE_F1 = 0.85
_BIN_COUNT = 64
_MAX_LISTED_FEATURES = 3


def detect_label_leakage(table: FeatureTable, feature_names: tuple[str, ...], has_benign: bool) -> list[str]:
    """Return notes for the user on the addresses and `feature_names` that predict the labels of `table`.

    If `has_benign` is true, class 0 is benign and the prediction is only attack against benign.
    """
    labels = np.unique(table.labels > 0 if has_benign else table.labels, return_inverse=True)[1]
    if not labels.any():
        return []
    effect = "tells attacks from benign flows" if has_benign else "names the class"
    notes = [
        f"The {side} address alone {effect} (F1 {f1:.2f}). A model can recognise a host by its traffic, "
        "so expect less against another attacker."
        for side, field in (("source", "src_ip"), ("destination", "dst_ip"))
        if (f1 := _compute_lookup_f1(table.flows.rows[field].view("V16")[:, 0], labels)) >= _MIN_LEAKAGE_F1
    ]
    f1_by_feature = {
        name: _compute_lookup_f1(_bin_by_quantile(table.select_columns((name,))[:, 0]), labels)
        for name in feature_names
    }
    leaking = [name for name in feature_names if f1_by_feature[name] >= _MIN_LEAKAGE_F1]
    if leaking:
        leaking.sort(key=lambda name: -f1_by_feature[name])
        listed = ", ".join(
            f"{name} (F1 {f1_by_feature[name]:.2f})" for name in leaking[:_MAX_LISTED_FEATURES]
        )
        if (unlisted_count := len(leaking) - _MAX_LISTED_FEATURES) > 0:
            listed += f" and {unlisted_count} more"
        notes.append(f"A single column {effect}: {listed}. If that is a leak, name it in features.exclude.")
    return notes


def _bin_by_quantile(values: np.ndarray) -> np.ndarray:
    """Return each value's bin index. A value at a bin edge, as a frequent one will be, gets its own bin."""
    edges = np.unique(np.quantile(values, np.linspace(0, 1, _BIN_COUNT), method="nearest"))
    return edges.searchsorted(values) + edges.searchsorted(values, "right")


def _compute_lookup_f1(keys: np.ndarray, labels: np.ndarray) -> float:
    """Return the lowest per-class F1 of a leave-one-out majority vote among the rows with the same key."""
    key_indices, class_count = np.unique(keys, return_inverse=True)[1], labels.max() + 1
    votes = np.zeros((key_indices.max() + 1, class_count), np.int32)
    np.add.at(votes, (key_indices, labels), 1)
    predictions = (votes[key_indices] - np.eye(class_count, dtype=np.int32)[labels]).argmax(axis=1)
    true_positives = np.bincount(predictions[predictions == labels], minlength=class_count)
    predicted_counts = np.bincount(predictions, minlength=class_count)
    actual_counts = np.bincount(labels, minlength=class_count)
    return float((2 * true_positives / (predicted_counts + actual_counts)).min())
