"""The table of alert formats. To add one, write a converter module and register it here."""

from collections.abc import Callable
from typing import Any

from edgeward.gateway.outputs.eve import convert_to_eve
from edgeward.gateway.outputs.ocsf import convert_to_ocsf
from edgeward.schemas.alert import Alert

AlertConverter = Callable[[Alert], dict[str, Any]]

# Each key is the last level of a topic, and a value of `watch --format`. `OutputSettings` must have the
# fields `<key>_topic` and `<key>_log` for it.
ALERT_FORMATS: dict[str, AlertConverter] = {"eve": convert_to_eve, "ocsf": convert_to_ocsf}
