"""Keeps the number of false `high` and `critical` alerts within the site's budget.

There are no labels, so the site's recent incidents are assumed to be false. The severity threshold is set
so that no more of them would have passed it than the budget allows. An incident below the threshold is still
reported, as `medium`. A strong attack is assumed to be real: it neither uses the budget nor is limited by it.
"""

from typing import ClassVar

from edgeward.schemas.past_incident import PastIncident
from edgeward.schemas.traffic_classes import ANOMALY

DAY, WEEK = 86_400.0, 7 * 86_400.0
_HISTORY_SECONDS = 4 * WEEK
_MAX_HISTORY_LENGTH = 512
_STRONG_ATTACK_FACTOR = 3.0  # times `min_threshold`, for an attack that the model recognises
_THRESHOLD_MARGIN = 1.05  # so that a repeat of the incident that set the threshold stays below it


class AlertBudget:
    """Decides which incidents get their class's full severity."""

    STATE_FIELDS: ClassVar = {"past": "past_incidents"}
    past_incidents: list[PastIncident]

    def __init__(self, alerts_per_week: float) -> None:
        self.alerts_per_week = alerts_per_week
        self.min_threshold = alerts_per_week**-0.5  # the threshold at a site with no incidents
        self.past_incidents = []

    def admit_incident(self, incident_id: str, class_name: str, strength: float, now: float) -> bool:
        """Record an incident, and return whether its `strength` reaches the severity threshold.

        It counts at once, not when it ends, because one cause can open many incidents together.
        """
        if strength < self.min_threshold:
            return False
        self.past_incidents = [
            other
            for other in self.past_incidents
            if other.incident_id != incident_id and now - other.last_update_time < _HISTORY_SECONDS
        ]
        if class_name != ANOMALY and strength >= _STRONG_ATTACK_FACTOR * self.min_threshold:
            return True
        severity_threshold = self._compute_threshold(class_name, now)
        self.past_incidents = [
            *self.past_incidents[1 - _MAX_HISTORY_LENGTH :],
            PastIncident(now, class_name, strength, incident_id),
        ]
        return strength >= severity_threshold

    def _compute_threshold(self, class_name: str, now: float) -> float:
        oldest_time = min((other.last_update_time for other in self.past_incidents), default=now)
        allowed_count = int(self.alerts_per_week * max((now - oldest_time) / WEEK, 1))
        # Other classes' incidents of the last day are excluded, as they may be steps of the same attack.
        strengths = [
            other.strength
            for other in self.past_incidents
            if other.class_name == class_name or now - other.last_update_time > DAY
        ]
        if len(strengths) <= allowed_count:
            return self.min_threshold
        return sorted(strengths, reverse=True)[allowed_count] * _THRESHOLD_MARGIN
