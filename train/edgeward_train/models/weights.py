"""The names under which weights are stored in runs, checkpoints and bundles.

A `state_dict` key is a path of Python attribute names, so renaming an attribute would change it. Every module
class in this package therefore declares `STORED_NAMES`, which maps each attribute that holds weights to the
name that it is stored under. The stored names are part of the file format and never change. PyTorch's own
modules keep the names that PyTorch documents: `weight`, `bias`, or an index in a container.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from edgeward.base.stored_keys import SchemaError, check_keys

if TYPE_CHECKING:  # PyTorch takes seconds to import
    from torch import Tensor, nn


def get_stored_keys(module: nn.Module) -> dict[str, str]:
    """Return the stored key for each key of `module.state_dict()`."""
    return {key: _to_stored_key(module, key) for key in module.state_dict()}


def encode_weights(module: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state`, a `state_dict` of `module`, under its stored keys."""
    return {stored_key: state[key] for key, stored_key in get_stored_keys(module).items()}


def decode_weights(module: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the `state_dict` of `module` that `stored` holds.

    Raise SchemaError if a key is missing or unknown, or if a tensor has the wrong shape.
    """
    expected = encode_weights(module, module.state_dict())
    check_keys(stored, expected)
    for key, tensor in expected.items():
        if stored[key].shape != tensor.shape:
            raise SchemaError(f"{key!r} has shape {list(stored[key].shape)}, expected {list(tensor.shape)}")
    return {key: stored[stored_key] for key, stored_key in get_stored_keys(module).items()}


def _to_stored_key(module: nn.Module, key: str) -> str:
    attribute, _, remainder = key.partition(".")
    if type(module).__module__.startswith("torch."):
        stored_name = attribute
    elif not (stored_name := getattr(module, "STORED_NAMES", {}).get(attribute, "")):
        raise TypeError(f"{type(module).__name__}.STORED_NAMES has no entry for the attribute {attribute!r}")
    if not remainder:
        return stored_name
    return f"{stored_name}.{_to_stored_key(module.get_submodule(attribute), remainder)}"
