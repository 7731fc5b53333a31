"""Renders a run's report: one HTML file, with its charts as inline SVG and no script."""

from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import jinja2
import msgspec
import numpy as np
from scipy.special import softmax
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score, precision_recall_curve

from edgeward.inference.predictions import classify_logits
from edgeward.inference.spec import ModelSpec
from edgeward.schemas.traffic_classes import BENIGN
from edgeward_train.evaluation.prediction import NetworkOutputs
from edgeward_train.runs import RunRecord

_PALETTE = (
    *("#7b8794", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#6a3d9a", "#8c510a", "#a6b800", "#e7298a", "#01665e"),
)
_TEXT_COLOUR = "#1f2933"
_MAX_CURVE_POINTS = 200
_MAX_POINTS_PER_CLASS = 150  # in the embedding plot
_CALIBRATION_BIN_COUNT = 10
_MIN_FLOWS_PER_BIN = 10  # a bin with fewer flows shows only noise


class ChartSeries(NamedTuple):
    """One line or set of points in a chart."""

    name: str
    colour: str
    points: list[list[float]]  # x and y, each from 0 to 1


def render_report(
    record: RunRecord, file_names: Sequence[str], class_names: Sequence[str], outputs: NetworkOutputs
) -> str:
    """Return the report's HTML.

    `outputs` is from the test partition, or from the validation partition if there is no test partition. Its
    labels are indices into `class_names`.
    """
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8"))
    partition_name = list(record.scores)[-1]
    max_loss = max(max(losses.values()) for losses in record.history) or 1
    return template.render(
        record=record,
        spec=record.model,
        file_names=file_names,
        partition_name=partition_name,
        scores=record.scores[partition_name],
        max_loss=max_loss,
        loss_series=_plot_losses(record.history, max_loss),
        precision_recall_series=_plot_precision_recall(record.model, outputs),
        calibration_series=_plot_calibration(record.model, outputs),
        embedding_series=_plot_embeddings(class_names, outputs),
        settings=msgspec.yaml.encode(record.config).decode(),
    )


def _make_series(name: str, colour: str, x: np.ndarray, y: np.ndarray) -> ChartSeries:
    return ChartSeries(name, colour, np.column_stack([x, y]).astype(float).round(3).tolist())


def _get_colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def _plot_losses(history: list[dict[str, float]], max_loss: float) -> list[ChartSeries]:
    x = np.linspace(0, 1, len(history))
    return [
        _make_series(name, _get_colour(index), x, np.array([losses[key] for losses in history]) / max_loss)
        for index, (name, key) in enumerate((("training", "train_loss"), ("validation", "validation_loss")))
    ]


def _plot_precision_recall(spec: ModelSpec, outputs: NetworkOutputs) -> list[ChartSeries]:
    """Return a one-against-rest curve for each class. Benign is replaced by any attack against benign."""
    probabilities = softmax(outputs.logits, axis=1)
    tasks = [
        (name, _get_colour(index), outputs.labels == index, probabilities[:, index])
        for index, name in enumerate(spec.classes)
    ]
    if BENIGN in spec.classes:
        attack_scores = classify_logits(outputs.logits, spec).scores
        tasks[0] = ("any attack", _TEXT_COLOUR, outputs.labels > 0, attack_scores)
    curves = []
    for name, colour, is_positive, scores in tasks:
        if is_positive.any():
            precision, recall, _ = precision_recall_curve(is_positive, scores, drop_intermediate=True)
            indices = np.unique(np.linspace(0, len(recall) - 1, _MAX_CURVE_POINTS).astype(int))
            title = f"{name} {average_precision_score(is_positive, scores):.2f}"
            curves.append(_make_series(title, colour, recall[indices], precision[indices]))
    return curves


def _plot_calibration(spec: ModelSpec, outputs: NetworkOutputs) -> list[ChartSeries]:
    """Return the ideal line, and the fraction of attacks in each bin of scores against its mean score."""
    if BENIGN not in spec.classes:
        return []
    scores, is_attack = classify_logits(outputs.logits, spec).scores, outputs.labels > 0
    bins = np.minimum(scores * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    min_count = min(_MIN_FLOWS_PER_BIN, len(bins) / _CALIBRATION_BIN_COUNT)
    masks = [bins == index for index in np.flatnonzero(np.bincount(bins) >= min_count)]
    means = np.array([[scores[mask].mean(), is_attack[mask].mean()] for mask in masks])
    ideal = ChartSeries("ideal", _get_colour(0), [[0, 0], [1, 1]])
    return [ideal, _make_series(spec.name, _get_colour(1), *means.T)]


def _plot_embeddings(class_names: Sequence[str], outputs: NetworkOutputs) -> list[ChartSeries]:
    """Return the first two principal components of the embeddings, for a capped sample of each class."""
    rng = np.random.default_rng(0)
    present_labels = np.unique(outputs.labels)
    shuffled = [rng.permutation(np.flatnonzero(outputs.labels == label)) for label in present_labels]
    indices = np.concatenate([class_indices[:_MAX_POINTS_PER_CLASS] for class_indices in shuffled])
    labels, embeddings = outputs.labels[indices], outputs.embeddings[indices]
    if min(embeddings.shape) < 2 or not np.ptp(embeddings, axis=0).any():
        return []
    points = PCA(2, random_state=0).fit_transform(embeddings)
    points = 0.03 + 0.94 * (points - points.min(axis=0)) / (np.ptp(points, axis=0) + 1e-9)
    return [
        _make_series(class_names[label], _get_colour(label), *points[labels == label].T)
        for label in present_labels
    ]
