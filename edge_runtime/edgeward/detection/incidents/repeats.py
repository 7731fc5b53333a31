"""A fast path for detection groups that only repeat a known conversation of an open incident.

On a quiet link nearly all groups do, with one flow each. Their evidence is added one group at a time, but
their totals are computed for many groups at once. A group that could trigger an alert takes the normal path.
"""

from typing import NamedTuple

from edgeward.detection.incidents.detection_groups import BatchDetections, SenderLoad
from edgeward.detection.incidents.incident import ConversationStats, Incident


class UpdateThresholds(NamedTuple):
    """The limits within which an incident can grow without needing another alert."""

    deadline: float  # in site time
    max_connection_count: int
    max_evidence: float


class RepeatAccumulator:
    """Collects the groups that repeat one conversation of `incident`.

    `sender_loads` are those of the first group if `incident` is a flood, and None otherwise.
    """

    def __init__(
        self,
        incident: Incident,
        stats: ConversationStats,
        thresholds: UpdateThresholds,
        sender_loads: list[SenderLoad] | None,
    ) -> None:
        self._sender_loads = sender_loads
        self.incident, self._stats, self._thresholds = incident, stats, thresholds
        self.group_indices: list[int] = []

    def try_add_group(self, group_index: int, now: float, connection_count: int, weight: float) -> bool:
        """Add a group's evidence and return True, or return False if that would exceed a threshold."""
        incident, (deadline, max_connection_count, max_evidence) = self.incident, self._thresholds
        if (
            now >= deadline
            or incident.connection_count + connection_count > max_connection_count
            or incident.current_evidence + weight > max_evidence
        ):
            return False
        incident.add_evidence(now, connection_count, weight)
        if self._sender_loads is not None:
            incident.flood_weight += weight
            for address, mac, _ in self._sender_loads:  # at most one, which the incident already has
                incident.add_sender_loads([(address, mac, weight)], 0)
        self.group_indices.append(group_index)
        return True

    def flush_totals(self, detections: BatchDetections) -> None:
        """Add the totals of the collected groups to the incident. Call it once."""
        totals = detections.compute_totals(self.group_indices)
        self.incident.add_totals(totals)
        self._stats.record_count += totals.record_count
