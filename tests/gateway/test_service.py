"""Test a running gateway together with its broker, `edgeward send` and systemd's notification socket."""

import json
import os
import socket
import subprocess

import pytest

from edgeward.gateway.state_directory import DATABASE_FILE_NAME
from support.commands import EDGEWARD_COMMAND, invoke_cli, invoke_cli_json
from support.flows import BASE_RECORD
from support.mqtt import GatewayProcess, SubscriberProcess, reserve_unreachable_broker
from support.parity import assert_gateway_matches_detect


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_gateway_matches_detect_on_simulated_site(broker, simulated_flows_file, version, monkeypatch):
    monkeypatch.setenv("EDGEWARD_MQTT__VERSION", version)
    assert_gateway_matches_detect(broker, simulated_flows_file)
    assert f"with MQTT {version}" in (broker.directory / "gateway.log").read_text()


def test_starter_model_reports_real_botnet_flood(broker, data_directory):
    alerts = assert_gateway_matches_detect(
        broker, data_directory / "iot23/CTU-IoT-Malware-Capture-34-1.conn.log.labeled.gz"
    )
    flood_alert = max(alerts, key=lambda alert: alert["flows"])
    assert (flood_alert["class"], flood_alert["device"]) == ("dos", "192.168.1.195")
    assert flood_alert["flows"] > 14_000
    assert sum(alert["id"] == flood_alert["id"] for alert in alerts) <= 5


def test_malformed_payloads_are_counted_and_do_not_stop_gateway(broker):
    record = json.dumps(BASE_RECORD).encode()
    envelope = b'{"sender": "s", "seq": %d, "flows": [' + record + b"]}"
    payloads = [b"", b"\xff" * 9, b"[" * 99_999, b"x" * 3_000_000, b"[1, %b]" % record, record + b"\nnull"]
    with SubscriberProcess(broker) as subscriber, GatewayProcess(broker) as gateway:
        subscriber.wait_for_status("online")
        for payload in [*payloads, envelope % 0, envelope % 0, envelope % 3]:
            broker.publish_message("edgeward/default/flows/a", payload)
        stats = subscriber.wait_for_stats(flows_scored=4, flows_rejected=5)
        assert (stats["batches_repeated"], stats["batches_missed"], stats["backend"]) == (1, 2, "cpu")
        assert "over the limit" in str(stats["rejected_by_cause"])
        gateway.process.kill()
        subscriber.wait_for_status("offline")


def test_send_waits_for_gateway_that_starts_later(broker, simulated_flows_file):
    flow_count = len(simulated_flows_file.read_bytes().splitlines())
    command = [
        *EDGEWARD_COMMAND,
        "send",
        simulated_flows_file,
        "--broker",
        broker.url,
        "--patience",
        "120",
        "--json",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as sender, SubscriberProcess(broker) as subscriber:
        broker.wait_for_log("edgeward-send")
        with GatewayProcess(broker):
            assert json.loads(sender.communicate(timeout=120)[0])["flows"] == flow_count
            assert subscriber.wait_for_stats(flows_scored=flow_count)["batches_missed"] == 0


def test_gateway_reconnects_after_broker_restart(broker, simulated_flows_file):
    with GatewayProcess(broker) as gateway:
        gateway.wait_for_log("connected to")
        broker.stop_process()
        broker.start_process()
        with SubscriberProcess(broker) as subscriber:
            subscriber.wait_for_status("online")
            (report,) = invoke_cli_json("send", simulated_flows_file, "--broker", broker.url)
            subscriber.wait_for_stats(flows_scored=report["flows"])


def test_send_reports_missing_gateway_or_broker(broker, simulated_flows_file):
    result = invoke_cli(
        "send", simulated_flows_file, "--broker", broker.url, "--patience", 2, expected_exit_code=1
    )
    assert "edgeward run" in result.stderr
    with reserve_unreachable_broker() as url:
        result = invoke_cli(
            "send", simulated_flows_file, "--broker", url, "--patience", 1, expected_exit_code=1
        )
    assert "refused" in result.stderr


def test_gateway_starts_without_broker_and_notifies_systemd(tmp_path):
    socket_name = f"edgeward-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, reserve_unreachable_broker() as url:
        systemd.bind(f"\0{socket_name}")
        systemd.settimeout(120)
        command = [*EDGEWARD_COMMAND, "run", "--broker", url, "--state-dir", tmp_path, "--page", "0"]
        with subprocess.Popen(command, env=os.environ | {"NOTIFY_SOCKET": f"@{socket_name}"}) as gateway:
            try:
                assert systemd.recv(999) == b"READY=1"
                assert systemd.recv(999).startswith(b"WATCHDOG=1\nSTATUS=no broker (Connection refused)")
            finally:
                gateway.terminate()
        assert gateway.returncode == 0
    assert (tmp_path / DATABASE_FILE_NAME).exists()
