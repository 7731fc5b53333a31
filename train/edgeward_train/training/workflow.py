"""The training workflow from end to end: prepare, fit, calibrate, evaluate and save."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from edgeward.base.errors import InputError
from edgeward.records.flow_batch import FlowBatch
from edgeward_train.config import TrainConfig
from edgeward_train.data.dataset import DatasetOrigin, FlowDataset
from edgeward_train.models.registry import MODELS, build_network
from edgeward_train.preprocessing import fine_tuning
from edgeward_train.preprocessing.preparation import prepare_dataset
from edgeward_train.runs import CHECKPOINT_FILE, RunRecord, TrainingRun

_MAX_STORED_SAMPLES = 256


def is_rank_zero() -> bool:
    """Return whether this process writes files and prints. Under `torchrun`, only the first one does."""
    return os.environ.get("RANK", "0") == "0"


def train_model(
    chunks: Iterable[FlowBatch],
    model_name: str,
    config: TrainConfig,
    output_directory: Path,
    *,
    origin: DatasetOrigin = DatasetOrigin(),  # noqa: B008
    parent: TrainingRun | None = None,
    resume: bool = False,
) -> TrainingRun:
    """Train `model_name` on the labelled flows in `chunks`, and write the run to `output_directory`.

    `chunks` must be in time order, and `origin` describes their files. `parent` is a run to fine-tune. If
    `resume` is true, training continues from the checkpoint in `output_directory`; otherwise that directory
    must be empty or absent. Raise InputError for data or settings that cannot be trained on.
    """
    if model_name not in MODELS:
        raise InputError(f"there is no model {model_name!r}. Choose from {', '.join(MODELS)}.")
    resumed_record = RunRecord.read_json(output_directory) if resume else None
    if not resume and is_rank_zero() and output_directory.exists() and any(output_directory.iterdir()):
        raise InputError(
            f"{output_directory} is not empty. Give --out another directory, or continue with --resume."
        )
    if parent:
        config = fine_tuning.inherit_config(parent, model_name, config)

    dataset = FlowDataset(chunks, config, origin)
    data = prepare_dataset(dataset, model_name, config, parent)
    record = RunRecord(model=data.spec, config=data.config, notes=data.notes)
    if resumed_record and _get_resume_key(resumed_record) != _get_resume_key(record):
        raise InputError(
            f"{output_directory} was started with other data, settings or model. Only the epochs may change."
        )
    # These imports take seconds, so they follow the validation of the data.
    from lightning import seed_everything

    from edgeward_train.training.finalization import finalize_run
    from edgeward_train.training.fitting import fit_network
    from edgeward_train.training.precision import select_precision

    precision = select_precision(config.optimiser.precision)
    if not resumed_record and is_rank_zero():
        output_directory.mkdir(parents=True, exist_ok=True)
        record.write_json(output_directory)

    seed_everything(config.seed, verbose=False)
    network = build_network(data.spec, data.config)
    if parent:
        fine_tuning.copy_parent_weights(parent, network, data.spec.classes)
    history = fit_network(network, data, output_directory / CHECKPOINT_FILE, precision)
    stride = len(data.validation) // _MAX_STORED_SAMPLES + 1
    samples = [data.validation[index] for index in range(0, len(data.validation), stride)]
    run = TrainingRun(replace(record, history=history), network, samples)
    return finalize_run(run, dataset, data, output_directory) if is_rank_zero() else run


def _get_resume_key(record: RunRecord) -> object:
    """Return what must not change on resuming: the model and settings, except calibration and epochs."""
    config = replace(record.config, optimiser=replace(record.config.optimiser, epochs=1))
    return replace(record.model, threshold=0.5, calibration=(1.0, 0.0)), config
