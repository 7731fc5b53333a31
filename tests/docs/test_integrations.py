"""Runs the examples of docs/integrations.md, on two sites that are bridged to one central broker."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trustme
import yaml

from support import logs
from support.commands import EDGEWARD_COMMAND, invoke_cli, require_tool, wait_until
from support.mqtt import GatewayProcess, LoggedProcess, Mosquitto
from support.web import fetch_url, wait_for_page_url

MANUAL = (Path(__file__).parents[2] / "docs/integrations.md").read_text()
BRIDGE_HEADING = "Bridge gateways to a central broker"
SITES = ("plant-a", "plant-b")


def extract_code_blocks(heading, *replacements):
    """Return the code blocks under `heading`, after applying each (original, replacement) pair."""
    section = MANUAL.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for original, replacement in replacements:
        section = section.replace(original, str(replacement))
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def parse_command(line):
    program, *arguments = shlex.split(line)
    return [*(EDGEWARD_COMMAND if program == "edgeward" else [require_tool(program)]), *arguments]


def make_zeek_scan_log():
    rows = (logs.ZEEK_ROW.replace("0.25", f"0.{n:03}").replace("113.9", f"113.{n}") for n in range(200))
    return logs.ZEEK_HEADER + "".join(rows)


def make_suricata_scan_log():
    def make_event(n):
        time = datetime.fromtimestamp(1.7e9 + n / 50, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f%z")
        return logs.EVE_EVENT | {
            "dest_ip": f"203.0.113.{n}",
            "flow": logs.EVE_EVENT["flow"] | {"start": time, "end": time},
        }

    return logs.format_json_lines(*map(make_event, range(200)))


def create_central_broker(directory):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.crt")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(directory / "own.pem")
    rules = [extract_code_blocks(BRIDGE_HEADING, ("plant-a", site))[1] for site in SITES]
    (directory / "acl").write_text("".join(["topic read edgeward/#\n", *rules]))
    tls = f"certfile {directory}/own.pem\nkeyfile {directory}/own.pem"
    return Mosquitto(directory, f"user root\nallow_anonymous true\nacl_file {directory}/acl\n{tls}")


class BridgedFleet(ExitStack):
    """Two bridged sites: Zeek feeds plant-a, and Suricata feeds plant-b.

    Each process writes its output to a file in `directory` that has the process's name.
    """

    def __init__(self, directory):
        super().__init__()
        self.directory, self.brokers, self.gateways = directory, {}, {}

    def start_process(self, name, command):
        return self.enter_context(LoggedProcess(command, self.directory / name))

    def wait_for_matches(self, name, pattern, min_count=1):
        """Wait until the file `name` has `min_count` matches of `pattern`, and return all matches."""

        def find_matches():
            matches = re.findall(pattern, (self.directory / name).read_text(), re.MULTILINE)
            return len(matches) >= min_count and matches

        return wait_until(find_matches)

    def add_site(self, site, central, outputs):
        central_address = "central.example.net:8883", f"localhost:{central.port}"
        authority = "/etc/mosquitto/ca_certificates/central.crt", self.directory / "ca.crt"
        bridge = extract_code_blocks(BRIDGE_HEADING, ("plant-a", site), central_address, authority)[0]
        broker = self.enter_context(Mosquitto(self.directory, f"user root\nallow_anonymous true\n{bridge}"))
        config = self.directory / f"{site}.yaml"
        config.write_text(json.dumps({"site": site, "outputs": outputs}))
        self.brokers[site] = broker
        self.gateways[site] = self.enter_context(GatewayProcess(broker, "--config", config, name=site))

    def start_subscribers(self, central):
        local = self.brokers["plant-a"]
        port = "1883", local.port
        self.start_process(
            "mosquitto_sub", parse_command(extract_code_blocks("Subscribe with mosquitto_sub", port)[0])
        )
        self.start_process(
            "python", [sys.executable, "-c", extract_code_blocks("Subscribe from Python", port)[0]]
        )
        topics = "-t homeassistant/+/+/config -t edgeward/+/ocsf -t edgeward/+/eve"
        self.start_process("topics", parse_command(f"mosquitto_sub -h 127.0.0.1 -p {local.port} -v {topics}"))
        single_site_flags = ["--broker", local.url, "--site", "plant-a", "--count", 1, "--json"]
        self.single_site_watch = self.start_process(
            "watch-one", parse_command(extract_code_blocks("Watch in a terminal")[0]) + single_site_flags
        )
        (self.directory / "centre.yaml").write_text(f"mqtt: {{ca_file: {self.directory}/ca.crt}}")
        watch = extract_code_blocks(
            BRIDGE_HEADING, ("central.example.net:8883", f"localhost:{central.port}")
        )[2]
        self.start_process("watch-all", [*parse_command(watch), "--config", self.directory / "centre.yaml"])
        self.wait_for_matches("watch-all", " scored on ", 2)
        self.wait_for_matches("watch-one", "online")
        self.wait_for_matches(local.log, "my-pager|my-script", 2)

    def connect_meters(self):
        (log_directory := self.directory / "meter").mkdir()
        for name, text in [
            ("conn.log", make_zeek_scan_log()),
            ("dns.log", logs.ZEEK_DNS_LOG),
            ("eve.json", make_suricata_scan_log()),
        ]:
            (log_directory / name).write_text(text)
        path_replacements = ("/opt/zeek/logs/current", log_directory), ("/var/log/suricata", log_directory)
        for site, line in zip(
            SITES, extract_code_blocks("Connect Zeek or Suricata", *path_replacements), strict=True
        ):
            flags = ["--broker", self.brokers[site].url, "--site", site, "--state-dir", self.directory]
            self.start_process(f"send-{site}", parse_command(line) + flags)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    outputs = {"ocsf_log": str(directory / "ocsf.json"), "eve_topic": True}
    for heading in ("EVE and OCSF", "Home Assistant"):
        outputs |= yaml.safe_load(extract_code_blocks(heading, ("/var/lib/edgeward", directory))[0])[
            "outputs"
        ]
    with create_central_broker(directory) as central, BridgedFleet(directory) as fleet:
        fleet.add_site("plant-a", central, outputs)
        fleet.add_site("plant-b", central, {})
        fleet.start_subscribers(central)
        fleet.connect_meters()
        yield fleet


def test_watch_shows_both_bridged_sites(fleet):
    sites = fleet.wait_for_matches("watch-all", r"^(\S+) .* scan +new +192.168.1.20 tried port 23", 2)
    assert sorted(sites) == ["plant-a", "plant-b"]
    fleet.gateways["plant-b"].kill_process()
    assert fleet.wait_for_matches("watch-all", r"^(\S+) .* gateway +offline") == ["plant-b"]


def test_watch_filters_by_site_and_exits_after_count(fleet):
    assert fleet.single_site_watch.process.wait(60) == 0
    *statuses, alert = map(json.loads, fleet.wait_for_matches("watch-one", "^{.*"))
    assert {(status["site"], status["status"]) for status in statuses} == {("plant-a", "online")}
    assert (alert["class"], alert["severity"]) == ("scan", "high")


def test_example_subscribers_receive_alert(fleet):
    assert json.loads(fleet.wait_for_matches("mosquitto_sub", "^{.*}$")[0])["device"] == "192.168.1.20"
    assert fleet.wait_for_matches("python", r"^plant-a \w+ (\S+) tried port 23") == ["192.168.1.20"]


def test_eve_and_ocsf_are_written_to_topics_and_files(fleet):
    for format_name, expected_text in (("eve", '"event_type":"alert"'), ("ocsf", '"class_uid":2004')):
        published = fleet.wait_for_matches("topics", rf"^edgeward/plant-a/{format_name} (.*}})$")[0]
        assert expected_text in published
        assert fleet.wait_for_matches(f"{format_name}.json", "^.*}$")[0] == published


def test_discovery_is_republished_when_home_assistant_starts(fleet):
    fleet.wait_for_matches("topics", "^homeassistant/binary_sensor/")
    fleet.brokers["plant-a"].publish_message("homeassistant/status", b"online")
    configs = fleet.wait_for_matches("topics", r"^homeassistant/binary_sensor/\S+ (.*})$", 2)
    assert json.loads(configs[-1])["name"] == "Intrusion"


def test_health_and_metrics_endpoints_match_docs(fleet, tmp_path):
    url = wait_for_page_url(fleet.gateways["plant-a"])
    curl, scrape_config = extract_code_blocks("Prometheus and health", ("8470", urlsplit(url).port))
    assert json.loads(subprocess.check_output([*parse_command(curl), "--noproxy", "*"]))["healthy"]
    (tmp_path / "prometheus.yml").write_text(scrape_config)
    subprocess.run([require_tool("promtool"), "check", "config", tmp_path / "prometheus.yml"], check=True)

    open_incident = b'incidents_open{severity="high",site="plant-a"} 1.0\n'
    wait_until(lambda: open_incident in fetch_url(url + "metrics").body)
    text = fetch_url(url + "metrics").body
    subprocess.run([require_tool("promtool"), "check", "metrics"], input=text, check=True)
    assert b'flows_scored_total{site="plant-a"} 200.0\n' in text
    # Home Assistant's status message must not be counted as invalid telemetry.
    assert b'flows_rejected_total{site="plant-a"} 0.0\n' in text
    documented_names = re.findall(r"`([a-z]+_\w+)", MANUAL.split("| metric |")[1].split("\n\n")[0])
    assert documented_names
    assert [name for name in documented_names if f"\nedgeward_{name}{{".encode() not in text] == []


def test_schema_example_prints_alert_schema():
    arguments = shlex.split(extract_code_blocks("JSON Schemas")[0].split(">")[0])[1:]
    assert "device_name" in json.loads(invoke_cli(*arguments).stdout)["$defs"]["Alert"]["properties"]


def test_library_examples_report_scan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conn.log").write_text(make_zeek_scan_log())
    for code in extract_code_blocks("Use the detector as a library"):
        exec(code, {})
    *_, from_file, pushed = capsys.readouterr().out.splitlines()
    assert from_file.startswith("end high scan 192.168.1.20 tried port 23 on 200 hosts")
    assert re.match(r"Lobby camera \(192.168.1.20\) tried port 23 on (199|200) hosts", pushed)
