"""Test receipts on a busy connection."""

from edgeward.config.settings import Settings
from edgeward.gateway.ingest.decoder import MessageDecoder
from edgeward.gateway.ingest.receipts import ReceiptPublisher
from edgeward.mqtt.connection import MAX_IN_FLIGHT_MESSAGES, BrokerConnection
from edgeward.mqtt.message import MqttMessage
from edgeward.schemas.stats import GatewayCounters
from edgeward.schemas.topics import SiteTopics
from support.commands import wait_until


def test_deferred_receipt_has_latest_seq(broker):
    topics, decoder = SiteTopics("default"), MessageDecoder(GatewayCounters())
    connection = BrokerConnection(Settings(broker=broker.url), "test", [topics.get_receipt_topic("a")])
    connection.wait_until_connected(60)
    publisher = ReceiptPublisher(connection, topics)
    for _ in range(MAX_IN_FLIGHT_MESSAGES // 2):
        connection.publish_message("alerts", b"")
    for seq in range(3):
        envelope = MqttMessage("flows/a", b'{"sender":"a","seq":%d,"flows":[]}' % seq)
        list(decoder.decode_messages([envelope], 1, False))
        publisher.publish_receipts(decoder, stored=True)
    assert len(connection.pending_publishes) == MAX_IN_FLIGHT_MESSAGES // 2
    wait_until(lambda: not connection.poll_messages(0.1) and publisher.has_capacity)
    publisher.publish_receipts(decoder, stored=True)
    assert [message.payload for message in wait_until(lambda: connection.poll_messages(0.1))] == [b"2"]
    connection.close()
