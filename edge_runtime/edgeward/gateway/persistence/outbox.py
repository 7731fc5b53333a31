"""Queue alert messages, in order and on disk, until the broker has acknowledged them."""

import struct
import time
from bisect import bisect_left
from collections import OrderedDict
from functools import partial
from itertools import islice

from edgeward.gateway.persistence.database import OutboxChanges, OutboxMessage, StateDatabase
from edgeward.mqtt.connection import BrokerConnection
from edgeward.schemas.severity import SEVERITIES
from edgeward.schemas.stats import GatewayCounters
from edgeward.schemas.topics import parse_alert_severity

DELIVERY_BATCH_SIZE = 50  # messages; at most twice this many are in flight
MAX_UNSAVED_MESSAGES = 10_000  # held in memory while the disk cannot be written
REFUSAL_BACKOFF_SECONDS = 10.0  # the pause after the broker has refused a message
_PACKED_ID = struct.Struct("q")


class _IdQueue:
    """Ascending ids, packed in a bytearray because that removes its first bytes in constant time."""

    def __init__(self) -> None:
        self._packed_ids = bytearray()

    def __len__(self) -> int:
        return len(self._packed_ids) // _PACKED_ID.size

    def append_id(self, message_id: int) -> None:
        self._packed_ids += _PACKED_ID.pack(message_id)

    def pop_first_id(self, min_id: int) -> int | None:
        """Remove and return the first id of at least `min_id`, or return None if there is none."""
        if (offset := self._find_offset(min_id)) == len(self._packed_ids):
            return None
        (message_id,) = _PACKED_ID.unpack_from(self._packed_ids, offset)
        del self._packed_ids[offset : offset + _PACKED_ID.size]
        return int(message_id)

    def remove_ids(self, max_id: int) -> int:
        """Remove the ids up to `max_id`, and return their number."""
        offset = self._find_offset(max_id + 1)
        del self._packed_ids[:offset]
        return offset // _PACKED_ID.size

    def _find_offset(self, message_id: int) -> int:
        with memoryview(self._packed_ids).cast("q") as ids:
            return bisect_left(ids, message_id) * _PACKED_ID.size


class Outbox:
    """A FIFO queue of at most `capacity` messages. When full, it drops the oldest of the lowest severity.

    A new message is in `unsaved_messages` until a commit stores it. Every message up to `last_settled_id` has
    been either delivered or dropped.
    """

    def __init__(self, database: StateDatabase, counters: GatewayCounters, capacity: int) -> None:
        self.unsaved_messages: OrderedDict[int, OutboxMessage] = OrderedDict()  # by id
        self._database, self._counters, self._capacity = database, counters, capacity
        self._ids_by_severity = {severity: _IdQueue() for severity in SEVERITIES}
        self._dropped_ids: set[int] = set()  # stored messages that the next commit deletes
        self._last_severity = SEVERITIES[0]
        stored_ids = database.read_outbox_id_range()
        self.last_settled_id = self._last_sent_id = stored_ids.start - 1
        self._last_id = stored_ids.stop - 1
        for message_id, topic in database.read_outbox_topics():
            self._index_message(message_id, topic)
        self._in_flight_count, self._paused_until = 0, 0.0

    def __len__(self) -> int:
        return sum(map(len, self._ids_by_severity.values()))

    def add_message(self, topic: str, payload: bytes) -> None:
        """Append a message, and drop the least important one if the outbox is then over its capacity."""
        self._last_id += 1
        self.unsaved_messages[self._last_id] = OutboxMessage(self._last_id, topic, payload)
        self._index_message(self._last_id, topic)
        if len(self) > self._capacity:
            self._drop_message("outbox", min_id=0)

    def trim_unsaved_messages(self) -> None:
        """Drop the least important unsaved messages above MAX_UNSAVED_MESSAGES."""
        for _ in range(len(self.unsaved_messages) - MAX_UNSAVED_MESSAGES):
            self._drop_message("unsaved_alerts", min_id=next(iter(self.unsaved_messages)))

    def get_changes(self) -> OutboxChanges:
        """Return what the next commit must store. Call `clear_changes` once it has."""
        return OutboxChanges(self.unsaved_messages.values(), self._dropped_ids, self.last_settled_id)

    def clear_changes(self) -> None:
        self.unsaved_messages.clear()
        self._dropped_ids.clear()

    def deliver_messages(self, connection: BrokerConnection) -> None:
        """Publish the next batch of messages: stored ones, or else those that could not be stored."""
        if (
            not (connection.connected and len(self))
            or self._in_flight_count > DELIVERY_BATCH_SIZE
            or time.monotonic() < self._paused_until
        ):
            return
        messages = self._read_unsent_messages()
        if not messages and not self._in_flight_count:  # the remaining messages are corrupt
            self._counters.alerts_dropped += self._settle_messages(self._last_id)
        for message in messages:
            on_result = partial(self._record_result, message.id)
            if connection.publish_message(message.topic, message.payload, on_result=on_result):
                self._last_sent_id = message.id
                self._in_flight_count += 1

    def _read_unsent_messages(self) -> list[OutboxMessage]:
        after_id = max(self._last_sent_id, self.last_settled_id)
        stored = self._database.read_outbox(after_id, DELIVERY_BATCH_SIZE + len(self._dropped_ids))
        stored = (message for message in stored if message.id not in self._dropped_ids)
        unsaved = (message for message in self.unsaved_messages.values() if message.id > after_id)
        return list(islice(stored, DELIVERY_BATCH_SIZE)) or list(islice(unsaved, DELIVERY_BATCH_SIZE))

    def _index_message(self, message_id: int, topic: str) -> None:
        # A copy in another format has no severity in its topic, and directly follows its alert.
        self._last_severity = parse_alert_severity(topic) or self._last_severity
        self._ids_by_severity[self._last_severity].append_id(message_id)

    def _drop_message(self, limit_name: str, min_id: int) -> None:
        """Drop the oldest message of the lowest severity, among those with an id of at least `min_id`."""
        for ids in self._ids_by_severity.values():
            if (message_id := ids.pop_first_id(min_id)) is not None:
                if self.unsaved_messages.pop(message_id, None) is None:
                    self._dropped_ids.add(message_id)
                self._counters.alerts_dropped += 1
                self._counters.limit_counter.record_overflow(limit_name)
                return

    def _settle_messages(self, max_id: int) -> int:
        """Remove the messages up to `max_id`, and return how many of them were still queued."""
        self.last_settled_id = max_id
        while self.unsaved_messages and next(iter(self.unsaved_messages)) <= max_id:
            self.unsaved_messages.popitem(last=False)
        return sum(ids.remove_ids(max_id) for ids in self._ids_by_severity.values())

    def _record_result(self, message_id: int, accepted: bool) -> None:
        self._in_flight_count -= 1
        if not accepted:
            self._last_sent_id = self.last_settled_id
            self._paused_until = time.monotonic() + REFUSAL_BACKOFF_SECONDS
        elif self.last_settled_id < message_id <= self._last_sent_id:
            self._counters.alerts_dropped += self._settle_messages(message_id - 1)  # skipped as corrupt
            self._counters.alerts_published += self._settle_messages(message_id)
