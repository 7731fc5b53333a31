"""Tests of the starter and the baseline on public captures. scripts/detection-table measures them fully."""

import pytest

from support.commands import invoke_cli, invoke_cli_json


def test_large_flood_gives_at_most_five_alerts(data_directory):
    alerts = invoke_cli_json(
        "detect", data_directory / "iot23/CTU-IoT-Malware-Capture-34-1.conn.log.labeled.gz"
    )
    flood = [alert for alert in alerts if alert["target"] == "123.59.209.185"]
    assert {alert["class"] for alert in flood} == {"dos"}
    assert len(flood) <= 5
    assert (flood[-1]["flows"], flood[-1]["severity"]) == (14_260, "critical")


@pytest.mark.parametrize(
    ("file", "expected_class"),
    [
        ("stopddos/pkt.TCP.synflood.spoofed.pcap", "dos"),
        ("lab_attacks/nmap_scan.pcapng", "scan"),
        ("lab_attacks/ssh_bruteforce.pcap", "brute-force"),
    ],
)
def test_attack_capture_gives_one_incident(data_directory, file, expected_class):
    alerts = invoke_cli_json("detect", data_directory / file)
    assert [alert["class"] for alert in alerts if alert["state"] == "new"] == [expected_class]


def test_hue_switch_setup_raises_no_alert(data_directory):
    capture = data_directory / "benign_iot_sentinel/HueSwitch/Setup-A-1-STA.pcap"
    assert invoke_cli_json("detect", capture) == []


def test_lock_raises_no_alert_after_two_days_of_learning(data_directory, tmp_path):
    capture = data_directory / "benign_week/schlage-lock-01.pcap"
    lines = invoke_cli("convert", capture).stdout.splitlines(keepends=True)
    learning_file, detection_file, baseline = (
        tmp_path / "early.jsonl",
        tmp_path / "late.jsonl",
        tmp_path / "baseline",
    )
    learning_file.write_text("".join(lines[: len(lines) * 2 // 7]))
    detection_file.write_text("".join(lines[len(lines) * 2 // 7 :]))
    invoke_cli("learn", learning_file, "--out", baseline)
    assert invoke_cli_json("detect", detection_file, "--baseline", baseline) == []
