"""Tests the limits on a variant's accuracy loss."""

import pytest

from edgeward_export.variants.accuracy import AccuracyLoss


@pytest.mark.parametrize(
    ("macro_f1", "recall", "expected"),
    [(89.5, 78, True), (89.4, 80, False), (95, 77.9, False), (99, 99, True)],
)
def test_loss_is_acceptable_within_macro_f1_and_recall_limits(macro_f1, recall, expected):
    loss = AccuracyLoss(1000, 7, (90, macro_f1), {"benign": (99, 99), "scan": (80, recall)})
    assert loss.is_acceptable() == expected


def test_description_names_class_with_largest_recall_loss():
    assert str(AccuracyLoss(1000, 7, (90, 89), {"benign": (99, 98), "scan": (80, 75)})) == (
        "macro-F1 goes from 90.00 to 89.00, recall at worst from 80.00 to 75.00 (scan), "
        "and 7 of 1,000 verdicts change"
    )
