"""Removes the flows that another origin, which is a sensor or a file, has already reported.

Two records describe the same flow if they have the same addresses, ports and protocol, and start in the same
or an adjacent time bucket. Counters are not compared, because meters differ in them. Each origin's records of
a key are counted, and a record is kept if it raises the highest count. Identical records from one origin are
therefore all kept.
"""

import math
import zlib
from typing import ClassVar

import numpy as np

from edgeward.jit.compiler import kernel
from edgeward.jit.hashing import hash_pair
from edgeward.records.flow_batch import FlowBatch

BUCKET_SECONDS = 0.025  # start times that differ by less than this always match
SET_COUNT, WAY_COUNT = 65_536, 16  # the table: 17 MB. A full set evicts its oldest key.
MAX_LOGGED_KEYS = 262_144  # of a site's only sensor: 2 MB
MAX_ORIGIN_ID = 65_535
EXEMPT_ORIGIN_ID = 0  # its flows are neither compared nor stored

_ORIGINS_PER_KEY = 3  # a further origin replaces the one with the lowest count
_MAX_RECORD_COUNT = 65_535  # for one key and origin; further records are kept
_SAMPLE_INTERVAL_FLOWS = 65_536
_RELIABLE_KEY_COUNT = SET_COUNT * WAY_COUNT // 2  # beyond this, over 1% of the sets have overflowed


class FlowKeyTable:
    """A set-associative table of recent flow keys, with each origin's record count. It allocates on use."""

    STATE_FIELDS: ClassVar = {"tags": "tags", "counts": "origin_counts", "next_ways": "next_ways"}
    tags: np.ndarray | None  # uint32 [sets, ways]; 0 in an unused way
    origin_counts: np.ndarray | None  # uint16 [sets, ways, _ORIGINS_PER_KEY, 2]: origin id, record count
    next_ways: np.ndarray | None  # uint8 [sets]: the way that the next insertion overwrites

    def __init__(self) -> None:
        self.tags = self.origin_counts = self.next_ways = None

    @property
    def is_allocated(self) -> bool:
        return self.tags is not None

    def match_keys(self, keys: np.ndarray, origin_ids: np.ndarray) -> np.ndarray:
        """Add `keys`, from the uint16 `origin_ids`, in order. Return a mask of the duplicates."""
        if self.tags is None or self.origin_counts is None or self.next_ways is None:
            self.tags, self.origin_counts, self.next_ways = _allocate_arrays(SET_COUNT)
        return _match_keys(keys, origin_ids, self.tags, self.origin_counts, self.next_ways)


class DuplicateFilter:
    """Removes the flows that another sensor has reported. The result does not depend on batching.

    While the site has one sensor, there is no table and no lookup. That sensor's keys are only appended to a
    log, from which the table is built if a second sensor appears with a backlog of the same traffic.
    """

    STATE_FIELDS: ClassVar = {
        "duplicate_count": "duplicate_count",
        "kept_count": "_kept_count",
        "first_sensor": "_first_sensor",
        "logged_keys": "_logged_keys",
        "sampled_times": "_sampled_times",
        "horizon": "_horizon_time",
        "table": "_table",
    }
    _sampled_times: list[float]  # the end time of every _SAMPLE_INTERVAL_FLOWS-th flow that is still stored

    def __init__(self) -> None:
        self.duplicate_count = self._kept_count = 0
        self._first_sensor = ""
        self._key_log = np.empty(MAX_LOGGED_KEYS, np.uint64)  # a ring buffer, indexed by `_kept_count`
        self._sampled_times = []
        self._horizon_time = -math.inf  # the keys of flows that ended before this have been evicted
        self._table = FlowKeyTable()

    def remove_duplicates(self, flows: FlowBatch, sensor: str) -> tuple[FlowBatch, int]:
        """Return the `flows` of `sensor` that no other sensor has reported.

        Also return how many of them are too late to be compared, because their period has been evicted.
        """
        if not self._kept_count:
            self._first_sensor = sensor
            _load_match_kernel()
        keys, unchecked_count = compute_flow_keys(flows), 0
        if sensor == self._first_sensor and not self._table.is_allocated:
            self._append_to_log(keys)
        else:
            if not self._table.is_allocated:
                self._match_sensor_keys(
                    np.frombuffer(self._logged_keys, np.uint64).copy(), self._first_sensor
                )
                self._key_log = np.empty(0, np.uint64)
            if (duplicate_mask := self._match_sensor_keys(keys, sensor)).any():
                flows = flows[~duplicate_mask]
                self.duplicate_count += len(keys) - len(flows)
            unchecked_count = int(np.count_nonzero(flows.end_times < self._horizon_time))
        self._update_horizon(flows)
        self._kept_count += len(flows)
        return flows, unchecked_count

    @property
    def _logged_keys(self) -> bytes:
        """The valid part of the log, as a snapshot stores it."""
        return self._key_log[: self._kept_count].tobytes()

    @_logged_keys.setter
    def _logged_keys(self, content: bytes) -> None:
        keys = np.frombuffer(content, np.uint64)
        self._key_log = np.empty(MAX_LOGGED_KEYS if content or not self._kept_count else 0, np.uint64)
        self._key_log[: len(keys)] = keys

    def _append_to_log(self, keys: np.ndarray) -> None:
        start = self._kept_count % MAX_LOGGED_KEYS
        while len(keys):
            count = min(len(keys), MAX_LOGGED_KEYS - start)
            self._key_log[start : start + count] = keys[:count]
            keys, start = keys[count:], 0

    def _match_sensor_keys(self, keys: np.ndarray, sensor: str) -> np.ndarray:
        # Two sensors with the same id (one pair in 65,535) count as one, so all their flows are kept.
        origin_id = zlib.crc32(sensor.encode()) % MAX_ORIGIN_ID + 1
        return self._table.match_keys(keys, np.full(len(keys), origin_id, np.uint16))

    def _update_horizon(self, kept_flows: FlowBatch) -> None:
        first_index = -self._kept_count % _SAMPLE_INTERVAL_FLOWS
        if first_index < len(kept_flows):
            self._sampled_times += kept_flows[first_index::_SAMPLE_INTERVAL_FLOWS].end_times.tolist()
            capacity = _RELIABLE_KEY_COUNT if self._table.is_allocated else MAX_LOGGED_KEYS
            max_sample_count = capacity // _SAMPLE_INTERVAL_FLOWS + 1
            if len(self._sampled_times) > max_sample_count:
                self._sampled_times = self._sampled_times[-max_sample_count:]
                self._horizon_time = min(self._sampled_times)


def compute_flow_keys(flows: FlowBatch) -> np.ndarray:
    """Return a uint64 key for each of `flows`. A flow's key in the next time bucket is greater by 1."""
    return _compute_keys(np.ascontiguousarray(flows.rows))


def _allocate_arrays(set_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return (
        np.zeros((set_count, WAY_COUNT), np.uint32),
        np.zeros((set_count, WAY_COUNT, _ORIGINS_PER_KEY, 2), np.uint16),
        np.zeros(set_count, np.uint8),
    )


def _load_match_kernel() -> None:
    """Compile or load `_match_keys` with the other kernels, so that a second sensor causes no pause."""
    _match_keys(np.zeros(0, np.uint64), np.zeros(0, np.uint16), *_allocate_arrays(1))


@kernel
def _read_word(address: np.ndarray, offset: int) -> np.uint64:
    word = np.uint64(0)
    for i in range(8):
        word |= np.uint64(address[offset + i]) << np.uint64(8 * i)
    return word


@kernel
def _compute_keys(rows: np.ndarray) -> np.ndarray:
    keys = np.empty(len(rows), np.uint64)
    for i in range(len(rows)):
        row = rows[i]
        source = hash_pair(_read_word(row["src_ip"], 0), _read_word(row["src_ip"], 8))
        target = hash_pair(_read_word(row["dst_ip"], 0), _read_word(row["dst_ip"], 8))
        ports = np.int64(row["src_port"]) << 24 | np.int64(row["dst_port"]) << 8 | np.int64(row["proto"])
        bucket = np.int64(row["ts"] / BUCKET_SECONDS)
        keys[i] = hash_pair(source, target + np.uint64(ports)) + np.uint64(bucket)
    return keys


@kernel
def _match_keys(
    keys: np.ndarray, origin_ids: np.ndarray, tags: np.ndarray, counts: np.ndarray, next_ways: np.ndarray
) -> np.ndarray:
    duplicate_mask = np.zeros(len(keys), np.bool_)
    for i in range(len(keys)):
        origin_id = origin_ids[i]
        if origin_id == EXEMPT_ORIGIN_ID:
            continue
        # The earliest bucket is first, so that a constant clock offset leaves no record of a flood unmatched.
        for bucket_offset in range(3):
            set_index, way, _ = _find_key(tags, keys[i] + np.uint64(bucket_offset) - np.uint64(1))
            if way >= 0 and _has_unmatched_record(counts, set_index, way, origin_id):
                duplicate_mask[i] = True
                _increment_count(counts, set_index, way, origin_id)
                break
        if not duplicate_mask[i]:
            set_index, way, tag = _find_key(tags, keys[i])
            if way < 0:
                way = int(next_ways[set_index])
                next_ways[set_index], tags[set_index, way] = (way + 1) % WAY_COUNT, tag
                for slot in range(_ORIGINS_PER_KEY):
                    counts[set_index, way, slot, 0] = counts[set_index, way, slot, 1] = 0
            _increment_count(counts, set_index, way, origin_id)
    return duplicate_mask


@kernel
def _find_key(tags: np.ndarray, key: np.uint64) -> tuple[int, int, np.uint32]:
    """Return the set index of `key`, its way or -1 if it is absent, and its tag."""
    word = hash_pair(key, np.uint64(0))
    set_index = np.int64(word >> np.uint64(1)) & (len(tags) - 1)
    tag, matching_way = np.uint32(word >> np.uint64(32)), -1
    for way in range(WAY_COUNT):
        if tags[set_index, way] == tag:
            matching_way = way
    return int(set_index), matching_way, tag


@kernel
def _has_unmatched_record(counts: np.ndarray, set_index: int, way: int, origin_id: int) -> bool:
    """Return whether another origin has reported more records of this key than `origin_id` has."""
    own_count = max_count = 0
    for slot in range(_ORIGINS_PER_KEY):
        count = int(counts[set_index, way, slot, 1])
        max_count = max(max_count, count)
        if counts[set_index, way, slot, 0] == origin_id:
            own_count = count
    return own_count < max_count


@kernel
def _increment_count(counts: np.ndarray, set_index: int, way: int, origin_id: int) -> None:
    lowest_slot = 0
    for slot in range(_ORIGINS_PER_KEY):
        count = counts[set_index, way, slot, 1]
        if counts[set_index, way, slot, 0] == origin_id:
            counts[set_index, way, slot, 1] = min(count + 1, _MAX_RECORD_COUNT)
            return
        if count <= counts[set_index, way, lowest_slot, 1]:
            lowest_slot = slot
    counts[set_index, way, lowest_slot, 0], counts[set_index, way, lowest_slot, 1] = origin_id, 1
