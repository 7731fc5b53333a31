"""Test BrokerConnection, and the bulk client under it, against real brokers."""

import random
import tracemalloc

import paho.mqtt.client as paho
import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from edgeward.cli.demo_runner import run_embedded_broker
from edgeward.config.settings import MqttSettings, Settings
from edgeward.mqtt import bulk_client
from edgeward.mqtt.connection import MAX_GATEWAY_PACKET_BYTES, MAX_IN_FLIGHT_MESSAGES, BrokerConnection
from support.commands import wait_until


def test_connection_falls_back_to_mqtt_3_1_1():
    with run_embedded_broker() as url:
        connection = BrokerConnection(Settings(broker=url), "test", ["greeting"])
        connection.wait_until_connected(60)
        connection.publish_message("greeting", b"hello")
        (message,) = wait_until(lambda: connection.poll_messages(0.1))
        assert (message.topic, message.payload) == ("greeting", b"hello")
        connection.close()


@pytest.mark.parametrize("version", ["5", "3.1.1"])
@pytest.mark.parametrize("read_bytes", [7, 65_536])
def test_messages_of_every_size_arrive_intact_and_in_order(broker, version, read_bytes, monkeypatch):
    monkeypatch.setattr(bulk_client, "READ_BYTES", read_bytes)
    rng = random.Random(0)
    payloads = [rng.randbytes(rng.choice([0, 1, 110, 130, 16_400, 70_000])) for _ in range(300)]
    expected = [(f"é/{index}", payload) for index, payload in enumerate(payloads)]
    settings = Settings(broker=broker.url, mqtt=MqttSettings(version=version))
    connection = BrokerConnection(settings, "test", ["é/+"])
    connection.wait_until_connected(60)
    publisher = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5)
    publisher.connect("127.0.0.1", broker.port)
    publisher.loop_start()
    properties = Properties(PacketTypes.PUBLISH)
    properties.ContentType = "bytes"
    for index, (topic, payload) in enumerate(expected):
        last_publish = publisher.publish(topic, payload, 1, properties=None if index % 7 else properties)
    last_publish.wait_for_publish()
    publisher.disconnect()
    messages = []
    wait_until(lambda: messages.extend(connection.poll_messages(0.1)) or len(messages) >= len(expected))
    assert [(message.topic, message.payload) for message in messages] == expected
    connection.close()


@pytest.mark.parametrize("version", ["5", "3.1.1"])
@pytest.mark.parametrize(
    ("read_bytes", "limit"), [(7, 1000), (65_536, 1000), (65_536, MAX_GATEWAY_PACKET_BYTES)]
)
def test_gateway_discards_oversize_packets_and_keeps_the_others(
    broker, version, read_bytes, limit, monkeypatch
):
    monkeypatch.setattr(bulk_client, "READ_BYTES", read_bytes)
    monkeypatch.setattr("edgeward.mqtt.connection.MAX_GATEWAY_PACKET_BYTES", limit)
    settings = Settings(broker=broker.url, mqtt=MqttSettings(version=version))
    connection = BrokerConnection(settings, "test", ["size/+"], "status")
    connection.wait_until_connected(60)
    sizes, messages = [5, limit - 100, limit, 2 * limit, 6, 10 * limit, 7], []
    for size in sizes:
        broker.publish_message(f"size/{size}", b"x" * size)
    tracemalloc.start()
    while len(messages) < len(sizes) and connection.connected:
        messages += connection.poll_messages(0.1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [(message.topic, message.payload) for message in messages] == [
        (f"size/{size}", b"x" * size * (size < limit)) for size in sizes
    ]
    assert [message.discarded_bytes // limit for message in messages] == [size // limit for size in sizes]
    assert (len(connection.unacknowledged_ids), connection.connection_count) == (len(sizes), 1)
    assert peak_bytes < 6 * MAX_GATEWAY_PACKET_BYTES
    connection.close()


def test_poll_size_is_bounded_in_bytes(broker):
    connection = BrokerConnection(Settings(broker=broker.url), "test", ["large"])
    connection.wait_until_connected(60)
    for _ in range(200):
        connection.publish_message("large", bytes(100_000))
    poll_sizes = []
    wait_until(lambda: poll_sizes.append(len(connection.poll_messages(0.1))) or sum(poll_sizes) == 200)
    assert max(poll_sizes) <= bulk_client.MAX_INBOX_BYTES // 100_000
    connection.close()


@pytest.mark.parametrize(
    ("dropped_count", "connection_count"), [(MAX_IN_FLIGHT_MESSAGES - 1, 1), (MAX_IN_FLIGHT_MESSAGES, 2)]
)
def test_publishing_continues_after_dropped_pubacks(broker, dropped_count, connection_count, monkeypatch):
    """Mosquitto drops PUBACKs to a client whose queue is full. This test drops them on arrival."""
    settings = Settings(broker=broker.url, mqtt=MqttSettings(keepalive_seconds=5))
    connection = BrokerConnection(settings, "test", ["nothing"], "status")
    wait_until(
        lambda: connection.poll_messages(0.1) or (connection.connected and not connection.pending_publishes)
    )
    drop_flags, handle_puback = iter([True] * dropped_count), paho.Client._handle_pubackcomp
    monkeypatch.setattr(
        paho.Client,
        "_handle_pubackcomp",
        lambda *arguments: 0 if next(drop_flags, False) else handle_puback(*arguments),
    )
    results = []
    for index in range(50):
        connection.publish_message(
            "alerts", b"", on_result=lambda accepted, index=index: results.append((index, accepted))
        )
    wait_until(lambda: connection.poll_messages(0.1) or not connection.pending_publishes, 30)
    assert results == [(index, True) for index in range(50)]
    assert connection.connection_count == connection_count
    connection.close()
