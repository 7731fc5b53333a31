"""LightGBM for comparison, with the network's split, class weights, calibration and threshold rule."""

from collections import Counter
from functools import cache, partial
from itertools import compress

import lightgbm
import numpy as np

from edgeward.detection.classification_metrics import (
    ClassificationMetrics,
    compute_classification_metrics,
    count_confusion_pairs,
)
from edgeward.features.context import CONTEXT_FEATURE_NAMES
from edgeward.features.graphs.packet_heads import extract_packet_heads
from edgeward.features.scaling import select_features
from edgeward.inference.predictions import classify_logits
from edgeward.inference.spec import ModelSpec
from edgeward_train.data.dataset import FlowDataset
from edgeward_train.data.feature_table import REPLAY_BATCH_SIZE, FeatureTable
from edgeward_train.data.splits import TEST
from edgeward_train.evaluation.calibration import calibrate_model
from edgeward_train.preprocessing.preparation import PreparedDataset

_MAX_BOOSTING_ROUNDS = 300
_EARLY_STOPPING_PATIENCE = 10  # rounds
# Without the L2 penalty and the step limit, the trees for very rare classes diverge.
_PARAMETERS = {
    "objective": "multiclass",
    "lambda_l2": 1,
    "max_delta_step": 5,
    "force_col_wise": True,
    "deterministic": True,
    "verbose": -1,
}


class LightGbmBaseline:
    """A calibrated classifier, trained on construction on `feature_names` and optionally packet bytes."""

    def __init__(self, data: PreparedDataset, feature_names: tuple[str, ...], reads_bytes: bool) -> None:
        self._feature_names, self._reads_bytes = feature_names, reads_bytes
        class_count = len(data.spec.classes)
        class_counts = np.bincount(data.train_table.labels, minlength=class_count)
        class_weights = data.config.optimiser.compute_class_weights(class_counts)
        train_set, validation_set = (
            lightgbm.Dataset(self._build_inputs(table), table.labels, weight=class_weights[table.labels])
            for table in (data.train_table, data.validation_table)
        )
        self._booster = lightgbm.train(
            _PARAMETERS | {"num_class": class_count, "seed": data.config.seed},
            train_set,
            _MAX_BOOSTING_ROUNDS,
            [validation_set],
            callbacks=[lightgbm.early_stopping(_EARLY_STOPPING_PATIENCE, verbose=False, min_delta=1e-4)],
        )
        logits = self._compute_logits(data.validation_table)
        self._spec: ModelSpec = calibrate_model(data.spec, logits, data.validation_table.labels, data.config)

    def predict_classes(self, table: FeatureTable) -> np.ndarray:
        """Return the predicted class index of each row of `table`."""
        return classify_logits(self._compute_logits(table), self._spec).classes

    def _compute_logits(self, table: FeatureTable) -> np.ndarray:
        return np.asarray(self._booster.predict(self._build_inputs(table), raw_score=True), np.float32)

    def _build_inputs(self, table: FeatureTable) -> np.ndarray:
        x = table.select_columns(self._feature_names)
        if not self._reads_bytes:
            return x
        return np.hstack([x, extract_packet_heads(table.flows).reshape(len(x), -1)])


def evaluate_baselines(dataset: FlowDataset, data: PreparedDataset) -> dict[str, ClassificationMetrics]:
    """Return the test metrics of two baselines: one on per-flow features, one on the network's inputs."""
    feature_names, spec = data.train_table.feature_names, data.spec
    variable_names = compress(feature_names, np.ptp(data.train_table.x, axis=0) > 0)
    per_flow_names = tuple(name for name in variable_names if name not in CONTEXT_FEATURE_NAMES)
    train_baseline = cache(partial(LightGbmBaseline, data))  # without context features, the two are the same
    baselines = {
        "own features": train_baseline(per_flow_names or feature_names, False),
        "the model's inputs": train_baseline(spec.scaling.names, "head" in spec.layout),
    }
    confusion: dict[str, Counter[tuple[str, str]]] = {name: Counter() for name in baselines}
    for batch, span in dataset.replay_batches(data.config, REPLAY_BATCH_SIZE):
        if len(test_indices := np.flatnonzero(data.partitions[span] == TEST)):
            x = select_features(batch, feature_names)
            table = FeatureTable(feature_names, x, data.labels[span], batch.flows, batch.roles)
            table = table.select_rows(test_indices)
            true_classes = [data.class_names[label] for label in table.labels]
            for name, baseline in baselines.items():
                predictions = baseline.predict_classes(table)
                confusion[name] += count_confusion_pairs(true_classes, predictions, spec.classes)
    return {
        name: compute_classification_metrics(counts, spec.learned_classes)
        for name, counts in confusion.items()
    }
