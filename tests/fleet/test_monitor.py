import msgspec
import pytest

from edgeward.cli.commands.watch import _print_events
from edgeward.fleet.monitor import SILENCE_TIMEOUT_SECONDS, AlertFilter, FleetMonitor, GatewayStatus
from edgeward.gateway.outputs.formats import ALERT_FORMATS
from edgeward.mqtt.message import MqttMessage
from edgeward.schemas.alert import Alert
from support.commands import EDGEWARD_COMMAND, invoke_cli_error
from support.loads import compute_expected_alerts, make_scan
from support.mqtt import LoggedProcess
from support.stats import IDLE_STATS


@pytest.fixture(scope="module")
def alert():
    return compute_expected_alerts(make_scan(0))[-1] | {"device_name": "Lobby camera"}


def make_message(subtopic, payload, retained=False):
    payload = payload if isinstance(payload, bytes) else msgspec.json.encode(payload)
    return MqttMessage(f"edgeward/a/{subtopic}", payload, retained=retained)


@pytest.mark.parametrize(
    ("alert_filter", "expected_match"),
    [
        (AlertFilter("high", ["dos", "Scan"]), True),
        (AlertFilter("critical"), False),
        (AlertFilter(classes=["dos"]), False),
        (AlertFilter(devices=["192.168.1.77"]), True),
        (AlertFilter(devices=["192.168.1.7"]), False),
        (AlertFilter(devices=["10.0.0.0/8", "192.168.0.0/16"]), True),
        (AlertFilter(devices=["lobby camera"]), True),
    ],
)
def test_matching_alert_is_reported_once(alert, alert_filter, expected_match):
    monitor, duplicates = FleetMonitor(alert_filter, False), [make_message("alerts/high/scan", alert)] * 2
    assert [isinstance(monitor.process_message(message, 0), Alert) for message in duplicates] == [
        expected_match,
        False,
    ]


@pytest.mark.parametrize("device", ["192.168.1.999", "192.168.1.*", "192.168.1", "10.0.0.0/33"])
def test_malformed_device_address_is_rejected(broker, device):
    assert "not an address or a network" in invoke_cli_error(
        "watch", "--broker", broker.url, "--device", device
    )


def test_dotted_number_is_accepted_as_device_name(alert):
    assert AlertFilter(devices=["2.1.14"]).matches_alert(
        msgspec.convert(alert | {"device_name": "2.1.14"}, Alert)
    )


def test_alert_line_ends_with_alert_id(alert, capsys):
    list(_print_events(iter([msgspec.convert(alert, Alert)]), None, False))
    assert capsys.readouterr().out.endswith(f"[{alert['id']}]\n")


def test_unknown_site_or_class_prints_warning(broker, tmp_path):
    command = [*EDGEWARD_COMMAND, "watch", "--broker", broker.url, "--site", "typo", "--class", "portscan"]
    with LoggedProcess(command, tmp_path / "watch") as process:
        process.wait_for_log("no gateway has reported")
    assert "only a custom model can report the class 'portscan'" in process.log.read_text()


def test_alert_site_comes_from_topic_and_is_deduplicated_per_site(alert):
    monitor, payload = FleetMonitor(AlertFilter(), False), msgspec.json.encode(alert | {"site": "b"})
    events = [
        monitor.process_message(MqttMessage(f"edgeward/{site}/alerts/high/scan", payload), 0) for site in "ab"
    ]
    assert [event.site for event in events] == ["a", "b"]


@pytest.mark.parametrize("format_name", ALERT_FORMATS)
def test_unconvertible_alert_is_skipped(alert, format_name, capsys):
    invalid_evidence = [{"samples": [1]}, {"samples": [{}]}, {"technique": "T1046"}]
    alerts = [
        msgspec.convert(alert | {"evidence": evidence}, Alert)
        for evidence in [*invalid_evidence, alert["evidence"]]
    ]
    assert list(_print_events(iter(alerts), format_name, False)) == alerts[-1:]
    output = capsys.readouterr()
    assert (output.out.count("\n"), output.err.count("skipped")) == (1, len(invalid_evidence))


def test_gateway_status_is_reported_only_on_change():
    monitor = FleetMonitor(AlertFilter(), False)
    disk_error_stats = msgspec.structs.replace(IDLE_STATS, disk_error="full\x1b[2J")
    assert monitor.process_message(make_message("status", b"offline", True), 0) == GatewayStatus(
        "a", "offline"
    )
    assert monitor.process_message(make_message("stats", IDLE_STATS, True), 0) is None
    assert monitor.process_message(make_message("status", b"online"), 1) == GatewayStatus("a", "online")
    assert [monitor.process_message(make_message("stats", IDLE_STATS), 2) for _ in range(2)] == [
        GatewayStatus("a", "online", IDLE_STATS),
        None,
    ]
    assert (
        monitor.process_message(make_message("stats", disk_error_stats), 3)
        .format_line()
        .endswith(r"cannot write its state: full\x1b[2J")
    )
    assert [
        *monitor.detect_silent_gateways(4),
        *monitor.detect_silent_gateways(4 + SILENCE_TIMEOUT_SECONDS),
    ] == [GatewayStatus("a", "silent")]
    assert monitor.process_message(make_message("stats", IDLE_STATS), 99) == GatewayStatus(
        "a", "online", IDLE_STATS
    )


@pytest.mark.parametrize("subtopic", ["status", "stats", "alerts/high/scan"])
@pytest.mark.parametrize("payload", [b"\xff", b"{}", b'{"id": "\xff"}', b'{"x": ' + b"[" * 9999], ids=len)
def test_malformed_payload_raises_value_error(subtopic, payload):
    with pytest.raises(ValueError, match=r"\w"):
        FleetMonitor(AlertFilter(), False).process_message(make_message(subtopic, payload), 0)
