"""The record of an incident that the alert budget keeps, and that a baseline file stores."""

from typing import NamedTuple


class PastIncident(NamedTuple):
    """A recent incident. It is stored by position, so the order of its fields must not change."""

    last_update_time: float  # the site time at which it last grew
    class_name: str
    strength: float
    incident_id: str = ""
