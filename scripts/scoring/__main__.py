"""Measures the tables in docs/models.md: trains, exports and scores each row with several seeds."""

import tempfile
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

from edgeward.config.loader import load_config
from edgeward.config.settings import Settings
from edgeward.detection.classification_metrics import ClassificationMetrics
from edgeward.detection.evaluation import evaluate_bundle
from edgeward.inputs.readers.read_options import ReadOptions
from edgeward.inputs.readers.sources import InputSource
from edgeward.inputs.recordings import expand_source_pattern
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter
from edgeward_export.bundling import build_bundle
from edgeward_train.config import TrainConfig
from edgeward_train.data.dataset import DatasetOrigin, FlowDataset, read_sources
from edgeward_train.data.splits import TEST, split_dataset
from edgeward_train.training.workflow import train_model
from scoring.experiments import EXPERIMENTS, ExperimentRow

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(EXPERIMENTS)))
@click.option(
    "--data",
    "data_directory",
    envvar="EDGEWARD_DATA",
    required=True,
    type=click.Path(exists=True, path_type=Path),
)
@click.option("--model", "model_names", multiple=True, help="Measure only this model's rows. Repeatable.")
@click.option("--seeds", "seed_count", default=3, show_default=True)
def main(names: tuple[str, ...], data_directory: Path, model_names: tuple[str, ...], seed_count: int) -> None:
    """Run the experiments in NAMES, or all of them, and print a Markdown table."""
    print("| data | model | attack F1 | macro-F1 | accuracy | false positives |\n|---|---|--:|--:|--:|--:|")
    for name in names or EXPERIMENTS:
        experiment = EXPERIMENTS[name]
        flows, origin = _read_flows(data_directory, experiment.file_patterns)
        for row in experiment.rows:
            if model_names and row.model_name not in model_names:
                continue
            metrics_by_title = defaultdict(list)
            for seed in range(seed_count):
                results = _measure_row(row, flows, origin, seed, baselines=row is experiment.rows[0])
                for title, metrics in results.items():
                    metrics_by_title[title].append(metrics)
            for title, seed_metrics in metrics_by_title.items():
                print(f"| {name} | {title} | {' | '.join(_format_cells(seed_metrics))} |", flush=True)


def _read_flows(data_directory: Path, file_patterns: tuple[str, ...]) -> tuple[FlowBatch, DatasetOrigin]:
    sources = []
    for pattern in file_patterns:
        source = InputSource.parse_argument(str(data_directory / pattern), ReadOptions())
        sources += expand_source_pattern(source)
    chunks, origin = read_sources(sources, packet_bytes=True)
    return FlowBatch.concatenate_batches(list(chunks)), origin


def _measure_row(
    row: ExperimentRow, flows: FlowBatch, origin: DatasetOrigin, seed: int, *, baselines: bool
) -> dict[str, ClassificationMetrics]:
    """Train `row` once, and return the test metrics of its bundle, and of LightGBM if `baselines` is true.

    The bundle processes all of `flows`, as a gateway would, with only the test partition labelled.
    """
    overrides = row.overrides | {"seed": seed, "baselines": baselines}
    config = load_config(TrainConfig, CONFIG_DIRECTORY / f"{row.config_name}.yaml", overrides)
    with tempfile.TemporaryDirectory() as run_directory:
        run = train_model([flows], row.model_name, config, Path(run_directory), origin=origin)
    is_test = split_dataset(FlowDataset([flows], config, origin), config.split, seed).partitions == TEST
    test_flows = flows.with_column("label", np.where(is_test, flows.get_column("label"), None))
    bundle, settings = build_bundle(run, "onnx", "fp32")[0], Settings(home_networks=config.home_networks)
    results = {f"LightGBM, {name}": metrics for name, metrics in run.record.baselines.items()}
    return results | {row.title: evaluate_bundle(bundle, settings, [test_flows], RejectionCounter())}


def _format_cells(seed_metrics: list[ClassificationMetrics]) -> list[str]:
    """Return a row's cells: the means over the seeds, with a standard deviation for each F1 score."""
    attack_f1, macro_f1, accuracy, false_positive_rate = np.transpose(
        [
            (metrics.attack_f1, metrics.learned_macro_f1, metrics.accuracy, metrics.false_positive_rate)
            for metrics in seed_metrics
        ]
    )
    f1_cells = [f"{values.mean():.3f} ± {values.std():.3f}" for values in (attack_f1, macro_f1)]
    return [*f1_cells, f"{accuracy.mean():.2%}", f"{false_positive_rate.mean():.2%}"]


if __name__ == "__main__":
    main()
