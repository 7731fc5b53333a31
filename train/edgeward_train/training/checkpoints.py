"""Stores Lightning's checkpoints as safetensors files, so that resuming a run never unpickles anything."""

import json
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from edgeward.base.atomic_files import write_file_atomically
from edgeward.base.errors import InputError


class SafetensorsCheckpointIO(CheckpointIO):
    """Stores a checkpoint's tensors in the file's body, and their nesting as JSON in its metadata."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        tensors: dict[str, torch.Tensor] = {}
        structure = json.dumps(_encode_structure(checkpoint, tensors))
        write_file_atomically(Path(path), save(tensors, {"structure": structure}))

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        try:
            with safe_open(path, "pt") as file:
                structure = json.loads(file.metadata()["structure"])
            return _decode_structure(structure, load_file(path))
        except SafetensorError as error:
            raise CorruptCheckpointError(path, error) from None

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


class CorruptCheckpointError(InputError):
    """A checkpoint cannot be decoded, or does not match the network."""

    def __init__(self, path: object, reason: object) -> None:
        super().__init__(f"{path}: the checkpoint is damaged ({reason}). Train again in a new directory.")


def _encode_structure(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Return `value` as JSON data, with each tensor moved into `tensors` and replaced by its key there."""
    if isinstance(value, torch.Tensor):
        tensor_key = str(len(tensors))
        tensors[tensor_key] = value.detach().cpu().clone().contiguous()
        return {"tensor": tensor_key}
    if isinstance(value, dict):  # as pairs, because an optimiser's state has integer keys
        return {"pairs": [[key, _encode_structure(item, tensors)] for key, item in value.items()]}
    return [_encode_structure(item, tensors) for item in value] if isinstance(value, list | tuple) else value


def _decode_structure(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Invert `_encode_structure`. Tuples are returned as lists."""
    if isinstance(value, dict):
        if "tensor" in value:
            return tensors[value["tensor"]]
        return {key: _decode_structure(item, tensors) for key, item in value["pairs"]}
    return [_decode_structure(item, tensors) for item in value] if isinstance(value, list) else value
