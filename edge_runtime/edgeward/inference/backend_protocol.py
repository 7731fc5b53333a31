"""The interface that every inference backend implements."""

from typing import Protocol

import numpy as np

from edgeward.base.errors import InputError
from edgeward.features.graphs.layout import NamedArrays


class Backend(Protocol):
    """Runs one bundle's model. `name` is reported in the gateway's stats."""

    name: str

    def __call__(self, inputs: NamedArrays) -> np.ndarray:
        """Return the logits, [flows, classes], for `inputs` in the model's input layout."""


class BackendUnavailableError(InputError):
    """This machine lacks a library that the backend needs. The bundle is not at fault."""
