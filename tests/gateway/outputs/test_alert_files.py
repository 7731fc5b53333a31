import json
import logging
import os
import subprocess
import threading
from contextlib import closing

import pytest

from edgeward.base.errors import InputError
from edgeward.config.settings import Settings
from edgeward.gateway.outputs import background_writer
from edgeward.gateway.outputs.alert_file import RotatingAlertFile
from edgeward.gateway.outputs.background_writer import BackgroundWriter
from edgeward.mqtt.sender import FlowSender
from support.commands import wait_until
from support.loads import make_scan
from support.mqtt import GatewayProcess, SubscriberProcess, find_free_port
from support.web import fetch_url


def test_alert_file_rotates_at_size_limit_and_keeps_newest_lines(tmp_path):
    with pytest.raises(InputError, match="not a regular file"):
        RotatingAlertFile(tmp_path, 100)
    alert_file = RotatingAlertFile(tmp_path / "eve.json", 100)
    for number in range(100):
        alert_file.append_lines(b"%d\n" % number)
    files = sorted(tmp_path.iterdir(), reverse=True)
    assert [file.name for file in files if file.stat().st_size <= 100] == ["eve.json.1", "eve.json"]
    numbers = [int(line) for file in files for line in file.read_text().splitlines()]
    assert numbers == list(range(numbers[0], 100))


@pytest.mark.parametrize("multiple", [1, 2, 10])
def test_blocked_writer_drops_lowest_priority_first(monkeypatch, multiple):
    monkeypatch.setattr(background_writer, "STALL_TIMEOUT_SECONDS", 0)
    unblocked, written_lines, limit = threading.Event(), [], background_writer.MAX_QUEUED_LINES
    with closing(
        BackgroundWriter("a file", lambda lines: unblocked.wait() and written_lines.extend(lines.split()))
    ) as writer:
        writer.write_line(b"blocked")
        wait_until(writer.list_errors)
        writer.write_line(b"critical", priority=3)
        dropped_count = sum(writer.write_line(b"low") for _ in range(multiple * limit - 1))
        unblocked.set()
    assert dropped_count == (multiple - 1) * limit
    assert written_lines == [b"blocked", b"critical", *[b"low"] * (limit - 1)]


def test_blocked_writer_keeps_newest_lines_and_logs_dropped_count(monkeypatch, caplog):
    monkeypatch.setattr(background_writer, "STALL_TIMEOUT_SECONDS", 0)
    unblocked, written_lines = threading.Event(), []
    with closing(
        BackgroundWriter("a file", lambda lines: unblocked.wait() and written_lines.extend(lines.split()))
    ) as writer:
        writer.write_line(b"0")
        assert wait_until(writer.list_errors) == ["cannot write a file: it does not answer"]
        for number in range(1, background_writer.MAX_QUEUED_LINES + 6):
            writer.write_line(b"%d" % number)
        unblocked.set()
        wait_until(lambda: caplog.records)
    assert list(map(int, written_lines)) == [0, *range(6, background_writer.MAX_QUEUED_LINES + 6)]
    assert [(record.levelno, "dropped 5 lines" in record.message) for record in caplog.records] == [
        (logging.ERROR, True)
    ]
    assert writer.list_errors() == []


@pytest.fixture
def full_pipe():
    """The write end of a full pipe that nothing reads, so every write to it blocks."""
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    os.write(write_fd, bytes(2**21))
    os.set_blocking(write_fd, True)
    yield write_fd
    os.close(read_fd), os.close(write_fd)


def test_detection_continues_with_blocked_streams_and_failing_alert_file(broker, tmp_path, full_pipe):
    (log_directory := tmp_path / "logs").mkdir()
    (tmp_path / "site.yaml").write_text(f"outputs: {{eve_log: {log_directory}/eve.json}}")
    gateway = GatewayProcess(broker, "--config", tmp_path / "site.yaml", "--page", port := find_free_port())
    gateway.process = subprocess.Popen(gateway.command, stdout=full_pipe, stderr=full_pipe)
    try:
        with SubscriberProcess(broker) as subscriber:
            subscriber.wait_for_status("online")
            log_directory.rename(tmp_path / "moved")
            with FlowSender(Settings(broker=broker.url)) as sender:
                sender.send_flows(make_scan(0))
            first_alert = wait_until(subscriber.read_alerts)[0]
        health_url = f"http://127.0.0.1:{port}/health"
        wait_until(lambda: b"eve.json: No such file" in fetch_url(health_url).body)
        log_directory.mkdir()
        wait_until(lambda: fetch_url(health_url).status == 200)
        assert gateway.stop_process() == 0
    finally:
        gateway.kill_process()
    event = json.loads((log_directory / "eve.json").read_text().splitlines()[0])
    assert event["alert"]["context"]["edgeward"] == first_alert
