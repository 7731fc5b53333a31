"""Test a running gateway on a full disk, with corrupt files, and through crashes."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from edgeward.base.errors import EdgewardError
from edgeward.config.settings import Settings
from edgeward.gateway.persistence.journal import WRITE_RETRY_SECONDS
from edgeward.gateway.startup import open_stopped_gateway
from edgeward.gateway.state_directory import DATABASE_FILE_NAME
from edgeward.mqtt.connection import BrokerConnection
from edgeward.mqtt.sender import MAX_IN_FLIGHT_BATCHES, FlowSender
from edgeward.records.conversion import encode_json_lines
from edgeward.schemas.commands import ListMutesCommand
from support import loads
from support.commands import require_condition, require_tool, wait_until
from support.drills import create_persistent_broker
from support.flows import BASE_RECORD
from support.mqtt import GatewayProcess, SubscriberProcess

FLOW_TOPIC = "edgeward/default/flows/a"
EMPTY_ENVELOPE = b'{"sender": "plain", "seq": 7, "flows": []}'


def block_database_writes(gateway):
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (4000, -1))  # the log still fits


def unblock_database_writes(gateway):
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (-1, -1))


def count_stored_flows(state_directory):
    with open_stopped_gateway(Settings(), state_directory) as durable:
        durable.prepare_shutdown()
        return durable.pipeline.scored_flow_count


def test_detection_and_alerts_continue_on_full_disk(broker):
    with SubscriberProcess(broker) as subscriber, GatewayProcess(broker) as gateway:
        subscriber.wait_for_status("online")
        block_database_writes(gateway)
        broker.publish_message(FLOW_TOPIC, encode_json_lines(loads.make_scan(0)))
        (first_alert, *_) = wait_until(subscriber.read_alerts)
        subscriber.wait_for_stats(lambda stats: stats["disk_trouble"])
        assert gateway.log.read_text().count("Is the disk full?") == 1
        unblock_database_writes(gateway)
        gateway.wait_for_log("is being written again")
        gateway.kill_process()
        gateway.start_process()
        gateway.wait_for_log("connected to", 2)
        assert gateway.stop_process() == 0
        subscriber.wait_for_stats(flows_scored=200, incidents_open=0)
        states = [alert["state"] for alert in subscriber.read_alerts() if alert["id"] == first_alert["id"]]
        assert "end" in states


def test_unstored_batches_get_no_receipt_and_only_live_sender_continues(broker):
    settings, batch_count = Settings(broker=broker.url), 2 * MAX_IN_FLIGHT_BATCHES
    with SubscriberProcess(broker) as subscriber, GatewayProcess(broker) as gateway:
        subscriber.wait_for_status("online")
        block_database_writes(gateway)
        client = BrokerConnection(settings, "plain", ["edgeward/default/receipts/plain"])
        client.wait_until_connected(60)
        client.publish_message(FLOW_TOPIC, EMPTY_ENVELOPE)
        with FlowSender(settings, 120, live=True) as live_sender:
            for index in range(batch_count):
                live_sender.send_flows(loads.make_scan(index, 1, 10), backlog=False)
        wait_until(subscriber.read_alerts)
        with (
            pytest.raises(EdgewardError, match=r"0 flows delivered.*Is its disk full"),
            FlowSender(settings, 3) as file_sender,
        ):
            file_sender.send_flows(loads.make_scan(batch_count))
        assert client.poll_messages(0.1) == []
        unblock_database_writes(gateway)
        assert [message.payload for message in wait_until(lambda: client.poll_messages(0.1))] == [b"7"]
        client.close()
    assert count_stored_flows(gateway.state_directory) == 10 * batch_count + 200


def test_deferred_receipt_is_published_when_command_makes_first_successful_write(broker):
    settings = Settings(broker=broker.url)
    with (
        SubscriberProcess(broker) as subscriber,
        GatewayProcess(broker) as gateway,
        closing(BrokerConnection(settings, "plain", ["edgeward/default/receipts/+"])) as client,
    ):
        subscriber.wait_for_status("online")
        block_database_writes(gateway)
        client.wait_until_connected(60)
        client.publish_message(FLOW_TOPIC, EMPTY_ENVELOPE)
        assert wait_until(lambda: client.poll_messages(0.1))[0].topic.endswith("/plain~unstored")
        gateway.process.send_signal(signal.SIGSTOP)
        unblock_database_writes(gateway)
        (gateway.state_directory / "commands/a.command").write_bytes(msgspec.json.encode(ListMutesCommand()))
        time.sleep(WRITE_RETRY_SECONDS)
        gateway.process.send_signal(signal.SIGCONT)
        assert wait_until(lambda: client.poll_messages(0.1), 30)[0].topic.endswith("/plain")


def test_flows_acknowledged_on_full_disk_survive_crash(broker):
    unshare_command = [require_tool("unshare"), "-rm"]
    has_namespaces = subprocess.run([*unshare_command, "true"], check=False).returncode == 0
    require_condition(has_namespaces, "no mount namespaces")
    gateway = GatewayProcess(broker)
    gateway.state_directory.mkdir()
    mount_script = 'mount -t tmpfs -o size=130m disk "$0" && exec "$@"'
    gateway.command[:0] = [*unshare_command, "sh", "-c", mount_script, gateway.state_directory]
    with SubscriberProcess(broker) as subscriber, gateway:
        subscriber.wait_for_stats()
        mount_path = Path(f"/proc/{gateway.process.pid}/root{gateway.state_directory}")
        with (mount_path / "filler").open("wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(mount_path).free)
        with FlowSender(Settings(broker=broker.url), timeout_seconds=120) as sender:
            sender.send_flows(loads.make_scan(0, count=20_000))
        gateway.process.send_signal(signal.SIGSTOP)
        state_copy = broker.directory / "state-copy"
        shutil.copytree(mount_path, state_copy, ignore=shutil.ignore_patterns("filler"))
    assert "using up its reserve" in gateway.log.read_text()
    assert count_stored_flows(state_copy) == 20_000


def test_gateway_starts_and_quarantines_corrupt_files(broker):
    gateway, garbage = GatewayProcess(broker), b"\xffgarbage" * 999
    (gateway.state_directory / "bundles").mkdir(parents=True)
    for file_name in (DATABASE_FILE_NAME, "site.json", "bundles/shelf.json"):
        (gateway.state_directory / file_name).write_bytes(garbage)
    with SubscriberProcess(broker) as subscriber, gateway:
        subscriber.wait_for_status("online")
        broker.publish_message(FLOW_TOPIC, encode_json_lines(loads.make_scan(0)))
        wait_until(subscriber.read_alerts)
    assert gateway.log.read_text().count("is damaged") == 3
    assert [path.read_bytes() for path in gateway.state_directory.glob("**/*.damaged-1")] == [garbage] * 3


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_single_records_are_scored_exactly_once_through_crashes(tmp_path, version, monkeypatch):
    monkeypatch.setenv("EDGEWARD_MQTT__VERSION", version)
    with (
        create_persistent_broker(tmp_path) as broker,
        SubscriberProcess(broker) as subscriber,
        GatewayProcess(broker) as gateway,
        loads.open_publisher(broker) as publish_payload,
    ):
        for round_index in range(3):
            gateway.wait_for_log("connected to", round_index + 1)
            for index in range(1500):
                timestamp = 1.7e9 + 30 * round_index + index / 100
                last_publish = publish_payload(json.dumps(BASE_RECORD | {"ts": timestamp}))
            time.sleep(0.05 * round_index)
            gateway.kill_process()
            gateway.start_process()
        last_publish.wait_for_publish()
        gateway.wait_for_log("connected to", 4)
        subscriber.wait_for_stats(lambda stats: stats["flows_scored"] >= 4500)
        assert gateway.stop_process() == 0
        subscriber.wait_for_status("offline")
        assert subscriber.read_stats()[-1]["flows_scored"] == 4500
