"""Checkpointing and exactly-once delivery of followed logs."""

import json
import os
import subprocess
import sys

import pytest

from edgeward.base.errors import InputError
from edgeward.config.settings import Settings
from edgeward.inputs.readers.follower import LogFollower
from edgeward.inputs.readers.read_options import ReadOptions
from edgeward.mqtt.sender import FlowSender
from edgeward.records.conversion import encode_json_lines
from support.commands import EDGEWARD_COMMAND, invoke_cli_error, wait_until
from support.flows import BASE_RECORD, make_flows
from support.logs import (
    EVE_EVENT,
    GOFLOW_EVENT,
    ZEEK_DNS_LOG,
    ZEEK_HEADER,
    ZEEK_ROW,
    format_json_lines,
    format_table,
)
from support.mqtt import GatewayProcess, LoggedProcess, SubscriberProcess


def open_follower(*log_paths):
    """Return a follower whose checkpoint is the file `state`, in the directory of the logs."""
    return LogFollower(log_paths, ReadOptions(), log_paths[0].with_name("state"))


def read_next_ports(follower, sequence_number=0):
    """Read the next batch, and return its source ports."""
    return (
        follower.pending_flows.rows["src_port"].tolist() if follower.read_next_batch(sequence_number) else []
    )


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def wait_for_checkpoint(state_directory, expected_bytes):
    wait_until(lambda: any(expected_bytes in path.read_bytes() for path in state_directory.glob("*/*.json")))


def test_pending_batch_and_sequence_number_survive_restart(tmp_path):
    (log_path := tmp_path / "log").write_text(format_json_lines(BASE_RECORD | {"stats": {"ttl": 64}}))
    first = open_follower(log_path)
    assert read_next_ports(first, sequence_number=7) == [41040]
    second = open_follower(log_path)
    assert (second.checkpoint.sender, second.checkpoint.seq) == (first.checkpoint.sender, 7)
    assert encode_json_lines(second.pending_flows) == encode_json_lines(first.pending_flows)
    assert read_next_ports(second) == []
    assert not len(open_follower(log_path).pending_flows)


def test_checkpoint_is_stored_with_format_1_keys(tmp_path):
    (log_path := tmp_path / "log").write_text(format_json_lines(BASE_RECORD))
    read_next_ports(open_follower(log_path))
    checkpoint = json.loads((tmp_path / "state").read_text())
    assert list(checkpoint) == ["format", "sender", "seq", "pending", "places", "halves"]
    assert list(checkpoint["places"][str(log_path)]) == ["offset", "start", "modified", "done"]


def test_zeek_header_and_dns_names_survive_restart(tmp_path):
    (conn_log := tmp_path / "conn.log").write_text(ZEEK_HEADER[:17])
    (dns_log := tmp_path / "dns.log").write_text(ZEEK_DNS_LOG)
    follower = open_follower(conn_log, dns_log)
    for text, expected_ports in [
        (ZEEK_HEADER[17:] + ZEEK_ROW, [41040]),
        (ZEEK_ROW.replace("41040", "1"), [1]),
    ]:
        assert read_next_ports(follower) == []
        follower.close()
        append_text(conn_log, text)
        follower = open_follower(conn_log, dns_log)
        assert read_next_ports(follower) == expected_ports
        assert follower.pending_flows.get_column("dst_name").tolist() == ["cloud.example.org"]
    assert follower.rejections.rejected_count == 0


def test_unpaired_half_flow_survives_restart(tmp_path, monkeypatch):
    (log_path := tmp_path / "log").write_text(format_json_lines(GOFLOW_EVENT))
    assert read_next_ports(open_follower(log_path)) == []
    monkeypatch.setattr("edgeward.inputs.readers.follower.PAIRING_TIMEOUT_SECONDS", -1)
    assert read_next_ports(open_follower(log_path)) == [41040]


def test_checkpoint_write_is_retried_while_disk_is_full(tmp_path, monkeypatch, caplog):
    (log_path := tmp_path / "log").write_text(format_json_lines(BASE_RECORD))
    follower = open_follower(log_path)
    (tmp_path / f".state.{os.getpid()}").symlink_to("/dev/full")  # the next checkpoint's temporary file
    monkeypatch.setattr("edgeward.inputs.readers.follower.DISK_FULL_RETRY_SECONDS", 0)
    assert read_next_ports(follower) == [41040]
    assert "the disk is full" in caplog.text
    assert len(open_follower(log_path).pending_flows) == 1


def test_following_json_log_does_not_import_polars(tmp_path):
    (tmp_path / "log").write_text(format_json_lines(EVE_EVENT))
    program = """
import pathlib, sys, edgeward.cli.commands.send
from edgeward.inputs.readers.follower import LogFollower, ReadOptions
assert LogFollower([pathlib.Path("log")], ReadOptions(), pathlib.Path("state")).read_next_batch(0)
assert "polars" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_sender_logs_late_receipt_once_and_then_recovery(broker, monkeypatch, caplog):
    monkeypatch.setattr("edgeward.mqtt.sender.RECEIPT_WARNING_SECONDS", 0)
    with FlowSender(Settings(broker=broker.url), name="a") as sender:
        sender.send_flows(make_flows({}), backlog=False)
        sender.poll_receipts(0.1)
        broker.publish_message("edgeward/default/receipts/a", b"0")
    warning, recovery = caplog.messages
    assert "is `edgeward run --site default` connected" in warning
    assert "taking flows" in recovery


def test_table_without_timestamps_cannot_be_followed(tmp_path):
    row = {field: value for field, value in BASE_RECORD.items() if field != "ts"}
    (log_path := tmp_path / "log").write_text(format_table(row))
    with pytest.raises(InputError, match="with times and addresses"):
        read_next_ports(open_follower(log_path))


def test_gateway_receives_each_line_once_when_sender_is_killed(broker, tmp_path):
    def append_flows(flow_count):
        append_text(log_path, format_json_lines(*[EVE_EVENT] * flow_count, {"event_type": "stats"}))

    log_path, state_directory = tmp_path / "eve.json", tmp_path / "sender"
    arguments = ["send", "--follow", log_path, "--broker", broker.url, "--state-dir", state_directory]
    append_flows(1500)
    with SubscriberProcess(broker) as subscriber, GatewayProcess(broker):
        subscriber.wait_for_status("online")
        with LoggedProcess([*EDGEWARD_COMMAND, *arguments], tmp_path / "send.log"):
            wait_for_checkpoint(state_directory, b"src_ip")
            assert "is following it" in invoke_cli_error(*arguments)
        append_flows(20)
        log_path.rename(tmp_path / "eve.json.1")
        append_flows(3)
        with LoggedProcess([*EDGEWARD_COMMAND, *arguments], tmp_path / "send.log") as sender:
            subscriber.wait_for_stats(flows_scored=1523, flows_rejected=0)
            assert sender.stop_process() == 0


def test_gateway_receives_each_line_once_across_broker_restart(broker, tmp_path):
    log_path, state_directory = tmp_path / "eve.json", tmp_path / "sender"
    arguments = ["send", "--follow", log_path, "--broker", broker.url, "--state-dir", state_directory]
    log_path.write_text(format_json_lines(EVE_EVENT))
    with (
        SubscriberProcess(broker) as subscriber,
        GatewayProcess(broker),
        LoggedProcess([*EDGEWARD_COMMAND, *arguments], tmp_path / "send.log") as sender,
    ):
        subscriber.wait_for_stats(flows_scored=1)
        broker.stop_process()
        append_text(log_path, format_json_lines(*[EVE_EVENT | {"src_port": 1}] * 20))
        log_path.rename(tmp_path / "eve.json.1")
        log_path.write_text(format_json_lines(*[EVE_EVENT] * 300))
        wait_for_checkpoint(state_directory, b'"src_port":1,')
        broker.start_process()
        subscriber.wait_for_stats(flows_scored=321, flows_rejected=0)
        assert sender.stop_process() == 0
    assert "took 321 flows" in sender.log.read_text()
