"""Score calibration, threshold selection, and the metrics that are reported with them."""

import numpy as np
import pytest
from scipy.special import expit

from edgeward.detection.classification_metrics import compute_classification_metrics
from edgeward.inference.predictions import classify_logits
from edgeward_train.evaluation.calibration import calibrate_model, select_threshold
from support.training import make_mixed_flows, make_train_config, prepare_flows


@pytest.fixture(scope="module")
def overconfident_model():
    """A spec, logits whose log-odds are 3 * the true log-odds + 2, labels, and the true probabilities."""
    rng = np.random.default_rng(0)
    true_log_odds = rng.normal(0, 2, 20_000)
    logits = np.column_stack([np.zeros(len(true_log_odds)), 3 * true_log_odds + 2]).astype(np.float32)
    probabilities = expit(true_log_odds)
    labels = (rng.random(len(probabilities)) < probabilities).astype(int)
    return prepare_flows(make_mixed_flows(classes=("benign", "scan"))).spec, logits, labels, probabilities


def test_calibrated_scores_match_true_probabilities(overconfident_model):
    spec, logits, labels, probabilities = overconfident_model
    spec = calibrate_model(spec, logits, labels, make_train_config())
    assert classify_logits(logits, spec).scores == pytest.approx(probabilities, abs=0.02)


@pytest.mark.parametrize("rate", [0.001, 0.05])
def test_threshold_meets_false_positive_rate(overconfident_model, rate):
    spec, logits, labels, _ = overconfident_model
    spec = calibrate_model(spec, logits, labels, make_train_config(false_positive_rate=rate))
    assert 0.7 * rate <= classify_logits(logits, spec).classes[labels == 0].mean() <= rate


def test_threshold_exceeds_tied_scores_and_is_at_least_one_half():
    assert select_threshold(0.1, np.full(100, 0.8)) > 0.805
    assert select_threshold(0.1, np.full(100, 0.01)) == 0.5


def test_metrics_match_worked_example():
    counts = {("benign", "benign"): 8, ("benign", "scan"): 2, ("scan", "scan"): 6, ("worm", "scan"): 4}
    metrics = compute_classification_metrics(counts, learned_classes=["benign", "scan"])
    assert metrics.confusion == [[8, 2, 0], [0, 6, 0], [0, 4, 0]]
    assert metrics.classes["scan"].false_alarm_rate == 6 / 14
    assert (metrics.false_positive_rate, metrics.attack_f1) == (0.2, 20 / 22)
    assert metrics.macro_f1 == pytest.approx((16 / 18 + 12 / 18) / 3)
    assert metrics.learned_macro_f1 == pytest.approx((16 / 18 + 12 / 18) / 2)
