"""The incidents that have too little evidence to be reported, or are muted."""

import zlib
from collections import OrderedDict
from typing import ClassVar

import msgspec

from edgeward.detection.incidents.incident import Incident, IncidentKey
from edgeward.schemas.incident_policy import get_incident_policy
from edgeward.schemas.limits import LimitCounter
from edgeward.schemas.severity import SEVERITIES, Severity

MAX_CANDIDATE_INCIDENTS = 512  # each takes up to 80 kB
MAX_COMPACT_CANDIDATES = 65_536
_MIN_IDLE_SECONDS = 60  # a candidate that was active more recently keeps its details when the table is full


class CompactCandidate(msgspec.Struct, array_like=True, gc=False, forbid_unknown_fields=True):
    """The fields of an Incident that decide when it opens. It is stored by position: keep the field order."""

    expiry_time: float
    peak_evidence: float
    current_evidence: float
    last_detection_time: float
    first_seen: float
    connection_count: int
    answered_count: int
    sent_bytes: int
    severity: Severity
    is_muted: bool
    was_evicted: bool


class CandidateTable:
    """Holds MAX_CANDIDATE_INCIDENTS candidates in full, and further ones without addresses and samples.

    A compact candidate keeps its evidence, so it opens when it would have opened in a table of any size.
    """

    STATE_FIELDS: ClassVar = {"compact": "compact_candidates"}  # the tracker stores `incidents`
    compact_candidates: dict[IncidentKey, CompactCandidate]

    def __init__(self, limit_counter: LimitCounter) -> None:
        self._limit_counter = limit_counter
        self.incidents: OrderedDict[IncidentKey, Incident] = OrderedDict()  # the idlest first
        self.compact_candidates = {}

    def pop_incident(self, key: IncidentKey) -> Incident | None:
        """Remove and return the candidate with `key`, which may have expired, or return None."""
        if compact := self.compact_candidates.pop(key, None):
            return Incident(*key, **msgspec.structs.asdict(compact))
        return self.incidents.pop(key, None)

    def add_incident(self, incident: Incident, now: float) -> None:
        """Add `incident`. If the table is full, compact the idlest candidate, or else `incident` itself."""
        self.compact_candidates.pop(incident.key, None)
        if len(self.incidents) >= MAX_CANDIDATE_INCIDENTS:
            idlest = next(iter(self.incidents.values()))
            if now - idlest.last_detection_time < _MIN_IDLE_SECONDS:
                self.add_compact_candidate(incident, now)
                return
            self.add_compact_candidate(self.incidents.pop(idlest.key), now)
        self.incidents[incident.key] = incident

    def add_compact_candidate(self, incident: Incident, now: float) -> None:
        """Keep only the evidence and the counters of `incident`, unless it has expired by `now`."""
        if incident.expiry_time <= now:
            return
        if len(self.compact_candidates) >= MAX_COMPACT_CANDIDATES:
            self._prune_compact_candidates(now)
        values = [getattr(incident, name) for name in CompactCandidate.__struct_fields__]
        self.compact_candidates[incident.key] = CompactCandidate(*values)

    def _prune_compact_candidates(self, now: float) -> None:
        """Remove the expired candidates, and the least important ones until a quarter of the table is free.

        Ties are broken by a hash, not by idle time. Sources that take turns would otherwise each be removed
        just before their next flow, and none would ever open.
        """
        candidates, salt = self.compact_candidates, int(now * 1000) % 2**32

        def compute_importance(key: IncidentKey) -> tuple[int, float, int]:
            candidate, min_evidence = candidates[key], max(get_incident_policy(key[0]).min_evidence, 1)
            progress = 0.0 if candidate.is_muted else candidate.peak_evidence / min_evidence
            return SEVERITIES.index(candidate.severity), progress, zlib.crc32(key[1], salt)

        live_keys = [key for key, candidate in candidates.items() if candidate.expiry_time > now]
        excess_count = max(len(live_keys) - MAX_COMPACT_CANDIDATES * 3 // 4, 0)
        if excess_count:
            live_keys.sort(key=compute_importance)
        self.compact_candidates = {key: candidates[key] for key in live_keys[excess_count:]}
        self._limit_counter.record_overflow("candidates", excess_count)
