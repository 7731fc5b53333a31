"""Calibrates scores as probabilities of attack and selects the threshold, on validation flows only."""

import numpy as np
from msgspec.structs import replace
from scipy.optimize import minimize
from scipy.special import expit, logit, logsumexp

from edgeward.inference.predictions import classify_logits
from edgeward.inference.spec import ModelSpec
from edgeward.schemas.traffic_classes import BENIGN
from edgeward_train.config import TrainConfig

# In log-odds. Many flows can have the same score, and a backend's rounding must not push them over it.
_THRESHOLD_MARGIN = 0.05


def calibrate_model(
    spec: ModelSpec, logits: np.ndarray, labels: np.ndarray, config: TrainConfig
) -> ModelSpec:
    """Return `spec` with the calibration and threshold fitted to `logits` [flows, classes] and `labels`."""
    is_attack = labels > 0
    has_benign_class = BENIGN in spec.classes
    if has_benign_class and 0 < is_attack.sum() < len(is_attack):
        log_odds = (logsumexp(logits[:, 1:], axis=1) - logits[:, 0]).clip(-50, 50).astype(np.float64)
        spec = replace(spec, calibration=_fit_platt_scaling(log_odds, is_attack))
    if config.threshold is not None:
        return replace(spec, threshold=config.threshold)
    benign_scores = classify_logits(logits, spec).scores[~is_attack] if has_benign_class else np.empty(0)
    return replace(spec, threshold=select_threshold(config.false_positive_rate, benign_scores))


def select_threshold(false_positive_rate: float, benign_scores: np.ndarray) -> float:
    """Return the lowest threshold, from 0.5, that at most `false_positive_rate` of `benign_scores` reach."""
    allowed_count = int(false_positive_rate * len(benign_scores))
    if allowed_count >= len(benign_scores):
        return 0.5
    highest_rejected_score = np.sort(benign_scores)[-allowed_count - 1]
    return max(float(expit(logit(highest_rejected_score) + _THRESHOLD_MARGIN)), 0.5)


def _fit_platt_scaling(log_odds: np.ndarray, is_attack: np.ndarray) -> tuple[float, float]:
    """Return the slope and intercept of a logistic regression of `is_attack` on `log_odds`.

    The fit is regularised towards the identity, which determines the result if the classes are separable.
    """

    def compute_loss(parameters: np.ndarray) -> float:
        slope, intercept = parameters
        z = slope * log_odds + intercept
        return np.logaddexp(0, np.where(is_attack, -z, z)).sum() + 2 * (slope - 1) ** 2 + intercept**2 / 2

    slope, intercept = minimize(compute_loss, np.array([1.0, 0.0]), bounds=[(0.05, 4), (-20, 20)]).x
    return float(slope), float(intercept)
