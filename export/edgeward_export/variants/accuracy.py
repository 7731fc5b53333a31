"""Measures the accuracy that a reduced precision loses against float32, on the validation windows."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from edgeward.detection.classification_metrics import compute_classification_metrics, count_confusion_pairs
from edgeward.features.graphs.layout import NamedArrays
from edgeward.inference.predictions import classify_logits
from edgeward.inference.spec import ModelSpec
from edgeward_train.data.samples import UNLABELLED, GraphSample

MAX_MACRO_F1_LOSS, MAX_RECALL_LOSS = 0.5, 2.0  # in percentage points
MIN_CLASS_SUPPORT = 100  # the recall of a class with fewer flows is not checked

ForwardFunction = Callable[[NamedArrays], np.ndarray]  # from a model's inputs to its logits


class AccuracyLoss(msgspec.Struct):
    """Scores in percent, each as (float32, variant). The field names are those of `export --json`."""

    flows: int
    verdicts_changed: int  # flows whose predicted class differs
    macro_f1: tuple[float, float]
    recall: dict[str, tuple[float, float]]  # of the classes with at least MIN_CLASS_SUPPORT flows

    def is_acceptable(self) -> bool:
        recall_loss = max((before - after for before, after in self.recall.values()), default=0)
        return self.macro_f1[0] - self.macro_f1[1] <= MAX_MACRO_F1_LOSS and recall_loss <= MAX_RECALL_LOSS

    def __str__(self) -> str:
        text = "macro-F1 goes from {:.2f} to {:.2f}".format(*self.macro_f1)
        if self.recall:
            name, (before, after) = min(self.recall.items(), key=lambda item: item[1][1] - item[1][0])
            text += f", recall at worst from {before:.2f} to {after:.2f} ({name})"
        return f"{text}, and {self.verdicts_changed:,} of {self.flows:,} verdicts change"


class AccuracyValidator:
    """Compares a variant's predictions on the labelled `batches` with those of `reference`."""

    def __init__(self, spec: ModelSpec, batches: Sequence[GraphSample], reference: ForwardFunction) -> None:
        self._spec, self._batches = spec, batches
        labels = np.concatenate([batch.labels for batch in batches])
        self._true_classes = [None if label == UNLABELLED else spec.classes[label] for label in labels]
        self._reference_classes = self._predict_classes(reference)

    def measure_loss(self, forward: ForwardFunction) -> AccuracyLoss:
        """Return the scores of `forward` beside those of the reference."""
        variant_classes = self._predict_classes(forward)
        before, after = (
            compute_classification_metrics(
                count_confusion_pairs(self._true_classes, classes, self._spec.classes)
            )
            for classes in (self._reference_classes, variant_classes)
        )
        return AccuracyLoss(
            flows=len(variant_classes),
            verdicts_changed=int((variant_classes != self._reference_classes).sum()),
            macro_f1=(100 * before.macro_f1, 100 * after.macro_f1),
            recall={
                name: (100 * metrics.recall, 100 * after.classes[name].recall)
                for name, metrics in before.classes.items()
                if metrics.flows >= MIN_CLASS_SUPPORT
            },
        )

    def _predict_classes(self, forward: ForwardFunction) -> np.ndarray:
        predictions = [classify_logits(forward(batch.inputs), self._spec) for batch in self._batches]
        return np.concatenate([prediction.classes for prediction in predictions])


class LogitDeviation:
    """Measures how far a variant shifts the log-odds between each flow's two most likely classes.

    A count of changed predictions hides this: few validation flows are near the decision threshold, but all
    the flows of a flood may be.
    """

    def __init__(self, batches: Sequence[NamedArrays], reference: ForwardFunction) -> None:
        self._batches = batches
        self._reference_logits = self._compute_logits(reference)
        self._top_two_classes = np.argsort(self._reference_logits)[:, -2:]

    def measure_shift(self, forward: ForwardFunction) -> float:
        """Return the 99th percentile of the absolute shift, or infinity if any shift is not finite."""
        errors = self._compute_logits(forward) - self._reference_logits
        shifts = np.diff(np.take_along_axis(errors, self._top_two_classes, axis=1))
        return float(np.quantile(abs(shifts), 0.99)) if np.isfinite(shifts).all() else np.inf

    def _compute_logits(self, forward: ForwardFunction) -> np.ndarray:
        return np.concatenate([forward(inputs) for inputs in self._batches])
