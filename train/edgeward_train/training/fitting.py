"""Fits a network with Lightning, on one device or in all the processes that `torchrun` starts."""

import copy
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import MultiStepLR, ReduceLROnPlateau
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from edgeward.base.errors import EdgewardError, InputError
from edgeward.base.stored_keys import SchemaError
from edgeward_train.data.samples import UNLABELLED, GraphSample
from edgeward_train.models.weights import decode_weights, encode_weights
from edgeward_train.preprocessing.preparation import PreparedDataset
from edgeward_train.training.checkpoints import CorruptCheckpointError, SafetensorsCheckpointIO
from edgeward_train.training.context_noise import swap_context
from edgeward_train.training.data_loaders import DataLoaderFactory, TensorBatch
from edgeward_train.training.precision import TrainingPrecision, use_supported_kernels

for _logger_name in "lightning.pytorch", "lightning.fabric":
    logging.getLogger(_logger_name).setLevel(logging.WARNING)

_EARLY_STOPPING_MIN_DELTA = 1e-4  # the smallest decrease in validation loss that counts as an improvement


class TrainingModule(lightning.LightningModule):
    """Trains a network, and validates an exponential moving average of its weights.

    `best_state` is the average's `state_dict` from the epoch with the lowest validation loss, and `history`
    has the losses of each epoch.
    """

    STORED_NAMES: ClassVar = {
        "class_weights": "class_weight",
        "network": "network",
        "averaged_network": "average",
    }

    class_weights: Tensor

    def __init__(self, network: nn.Module, data: PreparedDataset) -> None:
        super().__init__()
        self.network = network
        self.averaged_network = copy.deepcopy(network).requires_grad_(False)
        self.spec, self.settings = data.spec, data.config.optimiser
        self.loader_factory = DataLoaderFactory(data)
        class_weights = self.settings.compute_class_weights(self.loader_factory.class_counts)
        self.register_buffer("class_weights", torch.from_numpy(class_weights))
        self.logit_margin = getattr(network.classifier, "logit_margin", 0)
        self.best_state: dict[str, Tensor] = {}
        self.history: list[dict[str, float]] = []

    def train_dataloader(self) -> DataLoader[GraphSample]:
        world_size = self.trainer.world_size
        return self.loader_factory.create_train_loader(self.current_epoch, self.global_rank, world_size)

    def val_dataloader(self) -> DataLoader[GraphSample]:
        return self.loader_factory.create_validation_loader()

    def training_step(self, batch: TensorBatch) -> Tensor:
        inputs, labels = batch
        if self.settings.context_noise and not self.spec.isolated_flows:
            inputs = swap_context(inputs, self.spec, self.settings.context_noise)
        return self._compute_loss(self.network, (inputs, labels), "train_loss")

    def validation_step(self, batch: TensorBatch) -> None:
        self._compute_loss(self.averaged_network, batch, "validation_loss")

    def on_train_start(self) -> None:
        # Collected here, after Lightning has moved the networks to their device.
        self._averaged_tensors, self._current_tensors = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (self.averaged_network, self.network)
        )

    def on_train_batch_end(self, *_: Any) -> None:
        # The decay warms up from a low value, so that the average soon forgets the initial weights.
        decay = min(self.settings.averaging, self.global_step / (self.global_step + 9))
        get_ema_multi_avg_fn(decay)(self._averaged_tensors, self._current_tensors, 0)

    def on_train_epoch_end(self) -> None:
        losses = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
        validation_loss = losses["validation_loss"]
        if not np.isfinite(validation_loss):
            raise EdgewardError(
                f"training diverged: the validation loss is {validation_loss}. Lower optimiser.learning_rate."
            )
        if all(validation_loss < previous["validation_loss"] for previous in self.history):
            state = self.averaged_network.state_dict()
            self.best_state = {key: tensor.cpu().clone() for key, tensor in state.items()}
        self.history.append(losses)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings = self.settings
        optimiser = torch.optim.Adam(
            self.network.parameters(),
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            foreach=True,
        )
        if settings.steps:
            return [optimiser], [MultiStepLR(optimiser, settings.steps)]
        scheduler = ReduceLROnPlateau(optimiser, factor=0.5, patience=settings.patience // 3)
        return {
            "optimizer": optimiser,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "validation_loss"},
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {
            "state_dict": encode_weights(self, checkpoint["state_dict"]),
            "best": encode_weights(self.network, self.best_state),
            "history": self.history,
            "random": torch.get_rng_state(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        try:
            checkpoint["state_dict"] = decode_weights(self, checkpoint["state_dict"])
            self.best_state = decode_weights(self.network, checkpoint["best"])
            self.history, random_state = checkpoint["history"], checkpoint["random"]
        except KeyError as error:
            raise CorruptCheckpointError(self.trainer.ckpt_path, f"missing key {error}") from None
        except SchemaError as error:
            raise CorruptCheckpointError(self.trainer.ckpt_path, error) from None
        if (epoch_count := len(self.history)) > self.settings.epochs:
            raise InputError(
                f"the run has completed {epoch_count} epochs already. Give --epochs {epoch_count} or more."
            )
        torch.set_rng_state(random_state)

    def _compute_loss(self, network: nn.Module, batch: TensorBatch, metric_name: str) -> Tensor:
        """Return the class-weighted cross-entropy of the labelled flows, and log it as `metric_name`."""
        inputs, labels = batch
        is_labelled = labels != UNLABELLED
        logits, labels = network(**inputs)[is_labelled].float(), labels[is_labelled]
        if self.logit_margin:
            logits = logits - self.logit_margin * nn.functional.one_hot(labels, logits.shape[1])
        loss = nn.functional.cross_entropy(logits, labels, self.class_weights, reduction="none").mean()
        self.log(
            metric_name,
            loss,
            prog_bar=True,
            on_step=False,
            on_epoch=True,
            batch_size=len(labels),
            sync_dist=True,
        )
        return loss


class _StderrProgressBar(TQDMProgressBar):
    """Shows training progress on standard error, which keeps standard output for the result."""

    def init_train_tqdm(self) -> Any:
        return Tqdm(desc="Training", file=sys.stderr, dynamic_ncols=True, leave=True)

    def init_validation_tqdm(self) -> Any:
        return Tqdm(disable=True)


def fit_network(
    network: nn.Module, data: PreparedDataset, checkpoint_path: Path, precision: TrainingPrecision
) -> list[dict[str, float]]:
    """Train `network`, resuming from `checkpoint_path` if it exists, and return the losses of each epoch.

    `network` is left on the CPU in evaluation mode, with its best averaged weights. Raise EdgewardError if
    training diverges or is stopped by a signal.
    """
    settings, module = data.config.optimiser, TrainingModule(network, data)
    callbacks: list[Callback] = [
        EarlyStopping("validation_loss", _EARLY_STOPPING_MIN_DELTA, settings.patience),
        ModelCheckpoint(
            checkpoint_path.parent,
            checkpoint_path.stem,
            save_on_train_epoch_end=True,
            enable_version_counter=False,
        ),
    ]
    if show_progress := sys.stderr.isatty():
        callbacks.append(_StderrProgressBar())
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with warnings.catch_warnings(), _raise_on_signal_exit(), use_supported_kernels(precision):
        warnings.filterwarnings("ignore", module="lightning")  # its advice on workers and directories
        lightning.Trainer(
            accelerator="cuda" if torch.cuda.is_available() else "cpu",
            devices=local_world_size,
            num_nodes=world_size // local_world_size,
            strategy="ddp" if world_size > 1 else "auto",
            use_distributed_sampler=False,
            precision=precision,
            max_epochs=settings.epochs,
            reload_dataloaders_every_n_epochs=1,
            gradient_clip_val=settings.gradient_norm,
            callbacks=callbacks,
            plugins=[SafetensorsCheckpointIO()],
            logger=False,
            enable_progress_bar=show_progress,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        ).fit(module, ckpt_path=checkpoint_path if checkpoint_path.exists() else None)
    network.cpu().eval().load_state_dict(module.best_state)
    return module.history


@contextmanager
def _raise_on_signal_exit() -> Iterator[None]:
    """Turn Lightning's exit on a signal into an error. It prints nothing, and its status on SIGTERM is 0."""
    try:
        yield
    except SystemExit:
        raise EdgewardError("training was stopped. Run the same command with --resume to continue.") from None
