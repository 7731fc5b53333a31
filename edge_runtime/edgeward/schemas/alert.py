"""The alert message. docs/alerts.md describes its fields."""

from typing import Any, Literal

import msgspec

from edgeward.base.errors import sanitize_text
from edgeward.schemas.severity import Severity

AlertState = Literal["new", "update", "end"]


class Alert(msgspec.Struct, kw_only=True):
    """One message about an incident. `id` runs through its life, and `seq` counts its messages."""

    schema: int = 1
    id: str
    seq: int
    state: AlertState
    site: str
    class_: str = msgspec.field(name="class")
    severity: Severity
    score: float
    device: str
    device_name: str | None = None  # from the setting `device_names`
    source: str | None
    target: str | None
    first_seen: str
    last_seen: str
    flows: int
    summary: str
    evidence: dict[str, Any]
    model: dict[str, str]

    def format_line(self) -> str:
        """Return the alert as one line for a terminal or a log."""
        timestamp = self.last_seen[:19].replace("T", " ")
        return sanitize_text(
            f"{timestamp}  {self.severity:<8} {self.class_:<12} {self.state:<6} {self.summary}"
        )

    def format_line_with_id(self) -> str:
        """Return the alert as one line that ends in its id, which `mute` and `accept` take."""
        return f"{self.format_line()}  [{sanitize_text(self.id, 64)}]"
