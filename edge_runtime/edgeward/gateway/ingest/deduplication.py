"""Detect messages that the gateway has already accepted."""

import zlib
from collections import OrderedDict, deque

from edgeward.base.bounded_dict import insert_bounded
from edgeward.mqtt.connection import RECEIVE_MAXIMUM
from edgeward.mqtt.message import MqttMessage
from edgeward.records.payloads import FlowEnvelope
from edgeward.schemas.stats import GatewayCounters

MAX_SENDER_COUNT = 4096
ACTIVE_SENDER_SECONDS = 3600.0  # evicting a sender that has been idle for longer loses nothing


class MessageDeduplicator:
    """Identifies envelopes by sequence number, and plain messages by packet id and checksum."""

    def __init__(self, counters: GatewayCounters) -> None:
        self.last_seq: OrderedDict[str, int] = OrderedDict()  # by sender, least recently active first
        self.newest_timestamp: dict[str, float] = {}  # by sender: the largest `timestamp` that was accepted
        self.fingerprints: deque[int] = deque(maxlen=4 * RECEIVE_MAXIMUM)  # of recent plain messages
        self.new_fingerprints: list[int] = []  # since the last checkpoint
        self._counters = counters

    def accept_envelope(self, envelope: FlowEnvelope, timestamp: float = 0.0) -> bool:
        """Return whether to process `envelope`, whose last record starts at `timestamp`.

        A duplicate is refused, and so is a batch after a gap that its sender can still fill. An old sequence
        number with a newer `timestamp` is not a duplicate: the sender has restarted under the same name.
        """
        last_seq, oldest_seq = self.last_seq.get(envelope.sender), envelope.oldest
        newest_timestamp = self.newest_timestamp.get(envelope.sender, 0.0)
        if last_seq is not None and envelope.seq <= last_seq:
            has_restarted = oldest_seq is None and envelope.seq < last_seq and timestamp > newest_timestamp
            if not has_restarted:
                self._counters.batches_repeated += 1
                return False
            last_seq = None
        if oldest_seq is not None and envelope.seq > max(oldest_seq, 0 if last_seq is None else last_seq + 1):
            return False
        if last_seq is not None:
            self._counters.batches_missed += envelope.seq - last_seq - 1
        if envelope.sender not in self.last_seq and len(self.last_seq) >= MAX_SENDER_COUNT:
            idle_seconds = timestamp - self.newest_timestamp[next(iter(self.last_seq))]
            self._counters.limit_counter.record_overflow("senders", abs(idle_seconds) < ACTIVE_SENDER_SECONDS)
        self.record_seq(envelope.sender, envelope.seq, max(timestamp, newest_timestamp))
        return True

    def accept_plain_message(self, message: MqttMessage) -> bool:
        """Return whether to process `message`, which has no envelope.

        If a crash prevented its acknowledgement, the broker redelivers it with the same packet id.
        """
        if message.retained:  # the broker sends this copy on every connection
            self._counters.batches_repeated += 1
            return False
        if message.packet_id:
            fingerprint = zlib.crc32(message.payload) << 16 | message.packet_id
            if message.duplicate and fingerprint in self.fingerprints:
                self._counters.batches_repeated += 1
                return False
            self.fingerprints.append(fingerprint)
            self.new_fingerprints.append(fingerprint)
        return True

    def record_seq(self, sender: str, seq: int, newest_timestamp: float) -> None:
        """Record the progress of `sender`. Above MAX_SENDER_COUNT, evict the least recently active sender."""
        self.newest_timestamp[sender] = newest_timestamp
        evicted_sender = insert_bounded(self.last_seq, sender, seq, MAX_SENDER_COUNT)
        if evicted_sender is not None:
            del self.newest_timestamp[evicted_sender]
