"""Converts a model's logits to a class and a score for each flow."""

import math
from typing import NamedTuple

import numpy as np

from edgeward.inference.spec import ModelSpec
from edgeward.jit.compiler import kernel
from edgeward.schemas.traffic_classes import BENIGN


class FlowPredictions(NamedTuple):
    """The model's prediction for each flow of a batch."""

    classes: np.ndarray  # [flows] indices into `ModelSpec.classes`
    scores: np.ndarray  # [flows] the calibrated probability that the flow is an attack of any class


def classify_logits(logits: np.ndarray, spec: ModelSpec) -> FlowPredictions:
    """Give each flow its most likely attack class if its score reaches `spec.threshold`, and else benign.

    `logits` is [flows, classes]. If the model has no benign class, every score is 1.
    """
    benign_index = spec.classes.index(BENIGN) if BENIGN in spec.classes else -1
    return FlowPredictions(*_apply_threshold(logits, benign_index, spec.threshold, *spec.calibration))


@kernel
def _apply_threshold(
    logits: np.ndarray, benign_index: int, threshold: float, slope: float, intercept: float
) -> tuple[np.ndarray, np.ndarray]:
    classes, scores = np.empty(len(logits), np.int64), np.ones(len(logits))
    for i in range(len(logits)):
        best_index, attack_odds = int(benign_index == 0), 0.0
        for index in range(logits.shape[1]):
            if index != benign_index:
                best_index = index if logits[i, index] > logits[i, best_index] else best_index
                attack_odds += math.exp(min(logits[i, index] - logits[i, benign_index], np.float32(50)))
        if benign_index >= 0:
            scores[i] = 1 / (1 + math.exp(-slope * math.log(attack_odds + 1e-22) - intercept))
        classes[i] = best_index if scores[i] >= threshold else benign_index
    return classes, scores
