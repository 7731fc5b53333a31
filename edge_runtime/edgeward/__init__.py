"""Graph-based intrusion detection for IoT gateways: the runtime and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edgeward.base.errors import InputError
    from edgeward.detector import Detector
    from edgeward.schemas.alert import Alert

__all__ = ["Alert", "Detector", "InputError"]


def __getattr__(name: str) -> Any:
    """Import the library API on first use, so that each command loads only the modules that it needs."""
    if name not in __all__:
        raise AttributeError(f"module 'edgeward' has no attribute {name!r}")
    return getattr(import_module("edgeward.detector"), name)
