"""Tests of the classification metrics."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

from edgeward.detection.classification_metrics import compute_classification_metrics, count_confusion_pairs


def test_metrics_match_scikit_learn():
    classes, rng = np.array(["benign", "dos", "scan"]), np.random.default_rng(0)
    actual, predicted = rng.choice(classes, 200), rng.integers(0, 3, 200)
    pair_counts = count_confusion_pairs([*actual, None], np.append(predicted, 1), classes)
    metrics = compute_classification_metrics(pair_counts)
    assert metrics.flows == 200  # the unlabelled flow is excluded
    assert metrics.macro_f1 == pytest.approx(f1_score(actual, classes[predicted], average="macro"))
    assert metrics.attack_f1 == pytest.approx(f1_score(actual != "benign", predicted > 0))
    assert metrics.false_positive_rate == pytest.approx(np.mean(predicted[actual == "benign"] > 0))
