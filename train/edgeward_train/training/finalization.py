"""The steps after the last epoch: calibration, evaluation, the report and the run's files."""

from pathlib import Path

from msgspec.structs import replace

from edgeward_train.data.dataset import FlowDataset
from edgeward_train.evaluation.baselines import evaluate_baselines
from edgeward_train.evaluation.calibration import calibrate_model
from edgeward_train.evaluation.prediction import NetworkOutputs, evaluate_network, iterate_outputs
from edgeward_train.evaluation.report import render_report
from edgeward_train.preprocessing.preparation import PreparedDataset
from edgeward_train.runs import REPORT_FILE, TrainingRun


def finalize_run(
    run: TrainingRun, dataset: FlowDataset, data: PreparedDataset, output_directory: Path
) -> TrainingRun:
    """Calibrate and evaluate `run`, write it to `output_directory`, and return the finished run."""
    outputs = NetworkOutputs.concatenate_batches(
        iterate_outputs(run.network, data.spec.layout, data.validation)
    )
    spec = calibrate_model(data.spec, outputs.logits, outputs.labels, data.config)
    scores = {}
    for partition_name, samples in (("validation", data.validation), ("test", data.test)):
        if samples:  # the report plots the outputs of the last partition that is not empty
            scores[partition_name], outputs = evaluate_network(run.network, spec, data.class_names, samples)
    baselines = evaluate_baselines(dataset, data) if data.config.baselines and data.test else {}
    record = replace(run.record, model=spec, finished=True, scores=scores, baselines=baselines)
    report = render_report(record, dataset.origin.file_names, data.class_names, outputs)
    (output_directory / REPORT_FILE).write_text(report, "utf-8")
    finished_run = TrainingRun(record, run.network, run.samples)
    finished_run.write_directory(output_directory)
    return finished_run
