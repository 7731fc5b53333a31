"""Publish receipts, which tell each sender the last sequence number that is stored on disk."""

from edgeward.gateway.ingest.decoder import MessageDecoder
from edgeward.mqtt.connection import MAX_IN_FLIGHT_MESSAGES, BrokerConnection
from edgeward.schemas.topics import SiteTopics


class ReceiptPublisher:
    """Publishes receipts, and defers them while the disk fails or the connection is busy."""

    def __init__(self, connection: BrokerConnection, topics: SiteTopics) -> None:
        self._connection, self._topics = connection, topics
        self.deferred_senders: set[str] = set()

    @property
    def has_capacity(self) -> bool:
        """Whether receipts can be published. Half of the in-flight window is reserved for alerts."""
        return len(self._connection.pending_publishes) < MAX_IN_FLIGHT_MESSAGES // 2

    def publish_receipts(self, decoder: MessageDecoder, *, stored: bool) -> None:
        """Answer the senders that await a receipt. Call this after each commit.

        If the commit was not `stored`, publish to each sender's unstored topic instead. The sender then
        decides whether to continue, and its receipt is deferred.
        """
        last_seq, new_senders = decoder.deduplicator.last_seq, decoder.senders_awaiting_receipt
        senders = (self.deferred_senders | new_senders) & last_seq.keys()
        has_capacity = self.has_capacity
        if has_capacity:
            get_topic = self._topics.get_receipt_topic if stored else self._topics.get_unstored_topic
            for sender in senders if stored else senders & new_senders:
                self._connection.publish_message(get_topic(sender), b"%d" % last_seq[sender])
        self.deferred_senders = set() if has_capacity and stored else senders
        new_senders.clear()
