"""Heartbeats, from a sender through the broker to the gateway."""

from edgeward.config.settings import Settings
from edgeward.gateway.ingest.heartbeats import MAX_STEP_SECONDS, HeartbeatScheduler
from edgeward.mqtt.connection import BrokerConnection
from edgeward.mqtt.sender import FlowSender
from support.commands import EDGEWARD_COMMAND, wait_until
from support.flows import BASE_RECORD, make_flows
from support.logs import format_json_lines
from support.mqtt import GatewayProcess, LoggedProcess, SubscriberProcess


def test_scheduler_counts_neither_outage_nor_stall():
    scheduler = HeartbeatScheduler(0, 900)
    assert scheduler.poll_connected_seconds(0.5, connected=True, has_heartbeats=True) is None
    assert scheduler.poll_connected_seconds(1, connected=True, has_heartbeats=True) == 1
    assert scheduler.poll_connected_seconds(3600, connected=False, has_heartbeats=False) is None
    assert scheduler.poll_connected_seconds(3602, connected=True, has_heartbeats=False) is None
    assert (
        scheduler.poll_connected_seconds(7200, connected=True, has_heartbeats=False) == 2 + MAX_STEP_SECONDS
    )


def test_sender_publishes_heartbeat_at_qos_0_and_only_after_receipts(broker):
    def poll_subscriber():
        sender.poll_receipts(0.02)
        sender.send_heartbeat_when_due()
        messages.extend(subscriber.poll_messages(0.02))
        return len(messages)

    settings, messages = Settings(broker=broker.url, sensor="tap"), []
    subscriber = BrokerConnection(settings, "subscriber", ["edgeward/default/flows/tap"])
    subscriber.wait_until_connected(10)
    with FlowSender(settings, name="a", live=True) as sender:
        sender.send_flows(make_flows({}), backlog=False)
        for _ in range(5):
            poll_subscriber()
        assert b"[]" not in [message.payload for message in messages]
        broker.publish_message("edgeward/default/receipts/a", b"0")
        wait_until(lambda: poll_subscriber() and messages[-1].payload == b"[]")
    subscriber.close()
    assert (messages[-1].packet_id, sender.next_seq) == (0, 1)


def test_heartbeat_of_idle_follower_ends_silence(broker, tmp_path):
    records = [BASE_RECORD | {"ts": BASE_RECORD["ts"] + index, "dst_port": 443} for index in range(10)]
    (log_path := tmp_path / "flows.jsonl").touch()
    (config_path := tmp_path / "gateway.yaml").write_text("sensor_silence_minutes: 0.01\n")
    arguments = ["send", "--follow", log_path, "--sensor", "tap", "--broker", broker.url]
    arguments += ["--state-dir", tmp_path / "sender"]
    with SubscriberProcess(broker) as subscriber, GatewayProcess(broker, "--config", config_path):
        subscriber.wait_for_status("online")
        broker.publish_message("edgeward/default/flows/tap", format_json_lines(*records).encode())
        wait_until(lambda: subscriber.read_messages("alerts/high/silent-sensor"))
        with LoggedProcess([*EDGEWARD_COMMAND, *arguments], tmp_path / "send.log"):
            wait_until(lambda: len(subscriber.read_messages("alerts/high/silent-sensor")) > 1)
            alerts = subscriber.read_alerts()
        subscriber.wait_for_stats(flows_scored=10, flows_rejected=0, batches_repeated=0, flows_duplicate=0)
    assert [alert["state"] for alert in alerts if alert["class"] == "silent-sensor"] == ["new", "end"]
