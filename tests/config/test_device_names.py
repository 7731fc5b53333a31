import pytest

from edgeward.config.device_names import DeviceNames
from support.commands import invoke_cli_error, invoke_cli_json
from support.flows import BASE_RECORD
from support.logs import format_json_lines


@pytest.fixture
def build_detect_arguments(tmp_path):
    probe = BASE_RECORD | {"src_mac": "b8:27:eb:12:34:56", "src_pkts": 1, "src_bytes": 60}
    scan = (probe | {"ts": probe["ts"] + n / 20, "dst_ip": f"203.0.113.{n}"} for n in range(200))
    (tmp_path / "scan.jsonl").write_text(format_json_lines(*scan))

    def build_arguments(names):
        (tmp_path / "site.yaml").write_text(f"device_names:\n  {names}\n", "utf-8")
        return "detect", tmp_path / "scan.jsonl", "--config", tmp_path / "site.yaml"

    return build_arguments


@pytest.mark.parametrize("key", ["192.168.1.20", "B8-27-EB-12-34-56", "b8:27:eb:12:34:56", "b827.eb12.3456"])
def test_name_appears_verbatim_in_alert(build_detect_arguments, key):
    alert = invoke_cli_json(*build_detect_arguments(rf"{key}: Küche {{0}} \1"))[0]
    assert (alert["device"], alert["device_name"]) == ("192.168.1.20", r"Küche {0} \1")
    assert alert["summary"].startswith(r"Küche {0} \1 (192.168.1.20) tried port 23")


@pytest.mark.parametrize(
    ("names", "expected_error"),
    [
        ("Camera: 192.168.1.20", "'Camera' is not an IP or MAC address"),
        ("192.168.001.020: Camera", "is not an IP or MAC address"),
        ("192.168.1.20:", "1 to 80 characters"),
        ("fd00::1: a\n  FD00:0::1: b", "fd00::1 has two names"),
    ],
)
def test_invalid_device_name_entry_is_rejected(build_detect_arguments, names, expected_error):
    assert expected_error in invoke_cli_error(*build_detect_arguments(names))


def test_only_complete_ip_addresses_are_annotated():
    names = DeviceNames({"10.0.0.1": "A", "fd00::1": "B", "00:00:00:00:00:01": "C"})
    summary = "10.0.0.10 and 10.0.0.1, fd00::1; x.example (10.0.0.1) with 00:00:00:00:00:01"
    assert names.annotate_text(summary, "", None) == (
        "10.0.0.10 and A (10.0.0.1), B (fd00::1); x.example (10.0.0.1) with 00:00:00:00:00:01"
    )
