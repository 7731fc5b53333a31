"""Classifies the repeated logins of a host that has recently scanned or flooded as `brute-force`.

The model's features count a source's flows over up to two hours. After a scan those counts describe the scan,
and the model takes the logins that follow for benign. The counts of the one service that is being tried are
unaffected, so this rule applies the rates at which the model otherwise recognises a brute force to them.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from edgeward.features.extractor import FEATURE_INDICES, FeatureBatch
from edgeward.inference.predictions import FlowPredictions
from edgeward.jit.compiler import kernel
from edgeward.records.address_roles import HOME
from edgeward.records.protocols import TCP
from edgeward.schemas.incident_policy import INCIDENT_POLICIES
from edgeward.schemas.limits import LimitCounter
from edgeward.schemas.traffic_classes import BENIGN, map_label_to_class

MAX_SCANNERS = 16_384
_WAY_COUNT = 8  # slots in a set
_EVIDENCE, _LAST_PROBE_TIME, _EXPIRY_TIME = range(3)  # the columns of `scanner_states`
_MIN_PROBE_COUNT = float(INCIDENT_POLICIES["scan"].min_evidence)
_PROBE_DECAY_SECONDS = float(INCIDENT_POLICIES["scan"].decay_seconds)
_RETENTION_SECONDS = 86_400.0  # after which even a scan of every port has decayed from the features
_MIN_SESSION_PACKETS = 3  # in each direction. A probe has fewer replies, even on an open port
# The least connections to one service in about 10 seconds, and in about 5 minutes.
_LOGIN_PORT_COUNTS, _WEB_PORT_COUNTS, _OTHER_PORT_COUNTS = (2.5, 20.0), (45.0, 60.0), (25.0, 60.0)
_RULE_SCORE = 0.9
_IS_LOGIN_PORT, _IS_WEB_PORT = FEATURE_INDICES["port_login"], FEATURE_INDICES["port_web"]
_SHORT_COUNT, _LONG_COUNT = FEATURE_INDICES["service_flows_seconds"], FEATURE_INDICES["service_flows_minutes"]


class MaskedLoginDetector:
    """Remembers the sources of scans and floods, and corrects the predictions for their later logins."""

    STATE_FIELDS: ClassVar = {"keys": "scanner_keys", "states": "scanner_states"}

    def __init__(self, limit_counter: LimitCounter) -> None:
        self._limit_counter = limit_counter
        self.scanner_keys = np.zeros(MAX_SCANNERS, np.uint64)
        self.scanner_states = np.zeros((MAX_SCANNERS, 3))
        self._is_probe_class = np.zeros(0, np.bool_)
        self._benign_index = self._brute_force_index = -1

    def set_model_classes(self, model_classes: Sequence[str]) -> None:
        """Use the class indices of a model. The rule needs a benign and a brute-force class."""
        names = [map_label_to_class(name) for name in model_classes]
        self._is_probe_class = np.array([name in ("scan", "dos") for name in names])
        self._benign_index = model_classes.index(BENIGN) if BENIGN in model_classes else -1
        self._brute_force_index = names.index("brute-force") if "brute-force" in names else -1

    def correct_predictions(self, batch: FeatureBatch, predictions: FlowPredictions) -> FlowPredictions:
        """Return `predictions`, or a copy in which the masked logins of `batch` are `brute-force`."""
        if min(self._benign_index, self._brute_force_index) < 0:
            return predictions
        login_indices, evicted_count = _find_masked_logins(
            self.scanner_keys,
            self.scanner_states,
            batch.flows.rows,
            batch.roles,
            batch.keys,
            batch.times,
            batch.features,
            predictions.classes,
            self._is_probe_class,
            self._benign_index,
        )
        self._limit_counter.record_overflow("scanners", evicted_count)
        if not len(login_indices):
            return predictions
        classes, scores = predictions.classes.copy(), predictions.scores.copy()
        classes[login_indices], scores[login_indices] = self._brute_force_index, _RULE_SCORE
        return FlowPredictions(classes, scores)


@kernel
def _find_masked_logins(
    scanner_keys: np.ndarray,
    scanner_states: np.ndarray,
    flows: np.ndarray,
    roles: np.ndarray,
    address_keys: np.ndarray,
    times: np.ndarray,
    features: np.ndarray,
    classes: np.ndarray,
    is_probe_class: np.ndarray,
    benign_index: int,
) -> tuple[np.ndarray, int]:
    """Record the probes in `flows`. Return the indices of masked logins, and the eviction count."""
    login_indices, login_count, evicted_count = np.empty(len(flows), np.int64), 0, 0
    for index in range(len(flows)):
        flow, key, now = flows[index], address_keys[0, index], times[index]
        if flow.age or key == address_keys[1, index]:  # a host's traffic to itself is no login attempt
            continue
        if flow.dst_pkts < _MIN_SESSION_PACKETS:
            if is_probe_class[classes[index]]:
                evicted_count += _record_probe(scanner_keys, scanner_states, key, now)
        elif classes[index] == benign_index and flow.proto == TCP and flow.src_pkts >= _MIN_SESSION_PACKETS:
            if features[index, _IS_LOGIN_PORT]:
                min_short_count, min_long_count = _LOGIN_PORT_COUNTS
            elif roles[1, index] == HOME:
                is_web_port = features[index, _IS_WEB_PORT] > 0
                min_short_count, min_long_count = _WEB_PORT_COUNTS if is_web_port else _OTHER_PORT_COUNTS
            else:  # a browser or a download reaches such rates with outside servers
                continue
            if (
                features[index, _SHORT_COUNT] < min_short_count
                or features[index, _LONG_COUNT] < min_long_count
            ):
                continue
            slot = _select_slot(scanner_keys, scanner_states, key, now)
            if scanner_keys[slot] == key and scanner_states[slot, _EXPIRY_TIME] > now:
                login_indices[login_count] = index
                login_count += 1
    return login_indices[:login_count], evicted_count


@kernel
def _record_probe(scanner_keys: np.ndarray, scanner_states: np.ndarray, key: np.uint64, now: float) -> int:
    """Count a probe by the address with `key`. Return 1 if that evicts a confirmed scanner, and else 0."""
    slot, evicted_count = _select_slot(scanner_keys, scanner_states, key, now), 0
    if scanner_keys[slot] != key:
        evicted_count = 1 if scanner_states[slot, _EXPIRY_TIME] > now else 0
        scanner_keys[slot] = key
        scanner_states[slot, _EVIDENCE] = scanner_states[slot, _EXPIRY_TIME] = 0.0
    elapsed_seconds = max(now - scanner_states[slot, _LAST_PROBE_TIME], 0.0)
    evidence = scanner_states[slot, _EVIDENCE] * math.exp(-elapsed_seconds / _PROBE_DECAY_SECONDS) + 1
    scanner_states[slot, _EVIDENCE], scanner_states[slot, _LAST_PROBE_TIME] = evidence, now
    if evidence >= _MIN_PROBE_COUNT:
        scanner_states[slot, _EXPIRY_TIME] = now + _RETENTION_SECONDS
    return evicted_count


@kernel
def _select_slot(scanner_keys: np.ndarray, scanner_states: np.ndarray, key: np.uint64, now: float) -> int:
    """Return the slot of `key`, or else the slot to evict: unconfirmed sources first, and then the idlest."""
    set_start = int(np.int64((key >> np.uint64(1)) % np.uint64(MAX_SCANNERS // _WAY_COUNT))) * _WAY_COUNT
    selected_slot, min_priority = set_start, np.inf
    for slot in range(set_start, set_start + _WAY_COUNT):
        if scanner_keys[slot] == key:
            return slot
        expiry_time = scanner_states[slot, _EXPIRY_TIME]
        priority = expiry_time if expiry_time > now else scanner_states[slot, _LAST_PROBE_TIME]
        if priority < min_priority:
            selected_slot, min_priority = slot, priority
    return selected_slot
