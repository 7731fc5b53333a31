"""Tests of `mute`, `accept`, `review`, `relearn` and `learn`."""

import json

import pytest

from edgeward.base.errors import InputError
from edgeward.detection.baseline.serialization import load_baseline
from edgeward.records.conversion import encode_json_lines
from edgeward.schemas.commands import (
    AcceptCommand,
    ListMutesCommand,
    MuteCommand,
    RelearnCommand,
    ReviewCommand,
    UnmuteCommand,
)
from support.commands import invoke_cli, invoke_cli_error, invoke_cli_json
from support.flows import make_flows
from support.mqtt import GatewayProcess, SubscriberProcess
from support.pipeline_state import copy_state
from support.sites import (
    CAMERA_FLOW,
    DAY,
    HOUR,
    PLUG_FLOW,
    START_TIME,
    UNKNOWN_PEER,
    PipelineHarness,
    make_learned_site,
    make_routine_traffic,
    repeat_flow,
    schedule_flow,
)

UNEXPLAINED_FLOW = CAMERA_FLOW | UNKNOWN_PEER
NEW_SERVICE_FLOW = UNEXPLAINED_FLOW | {"dst_name": "x.bad.example", "dst_port": 4444}


def add_mute(site, seconds=DAY, **scope):
    return site.pipeline.apply_command(MuteCommand(reason="a test", seconds=seconds, **scope))


def write_flows(path, flows):
    path.write_bytes(encode_json_lines(make_flows(*flows)))
    return path


@pytest.mark.parametrize(
    ("scope", "is_muted"),
    [
        ({"device": "192.168.1.20"}, True),
        ({"device": "02-00-00-00-00-20"}, True),
        ({"class_": "anomaly"}, True),
        ({"peer": "203.0.113.0/24"}, True),
        ({"peer": "*.Bad.example"}, True),
        ({"device": "192.168.1.21"}, False),
        ({"device": "192.168.1.20", "class_": "scan"}, False),
        ({"peer": "ad.example"}, False),
    ],
)
def test_mute_suppresses_and_counts_matching_incidents(scope, is_muted):
    site = make_learned_site()
    add_mute(site, **scope)
    assert bool(site.push_flows(repeat_flow(60, NEW_SERVICE_FLOW, 49, 49.5))) != is_muted
    (rule,) = site.pipeline.apply_command(ListMutesCommand()).result
    assert (rule.muted_incident_count, rule.muted_flow_count) == (is_muted, 30 * is_muted)


@pytest.mark.parametrize(("source_count", "expected_alert_count"), [(10, 0), (500, 1)])
def test_mute_of_main_sender_does_not_suppress_flood_from_other_sources(source_count, expected_alert_count):
    site, flow = PipelineHarness(), {"dst_ip": "192.168.1.50", "label": "dos"}
    add_mute(site, device="192.168.1.20", class_="dos")
    muted_flows = [flow | {"src_ip": "192.168.1.20", "ts": START_TIME + n / 10} for n in range(720)]
    assert site.push_flows(muted_flows) == []
    outside_flows = [
        flow | {"src_ip": f"20.0.{n // 250}.{n % 250 + 1}", "ts": START_TIME + 90 + n / 100}
        for n in range(source_count)
    ]
    alerts = site.collect_new_alerts(outside_flows)
    assert [(alert.class_, alert.target) for alert in alerts] == [
        ("dos", "192.168.1.50")
    ] * expected_alert_count


def test_peer_mute_does_not_suppress_other_peer_in_same_incident():
    site = make_learned_site()
    add_mute(site, peer=UNEXPLAINED_FLOW["dst_ip"])
    assert site.push_flows(schedule_flow(49, UNEXPLAINED_FLOW)) == []
    assert len(site.collect_new_alerts(schedule_flow(49.1, UNEXPLAINED_FLOW | {"dst_ip": "198.18.0.1"}))) == 1


@pytest.mark.parametrize("is_removed", [False, True])
def test_mute_ends_incident_survives_restart_and_expires(is_removed):
    before, site = make_learned_site(), PipelineHarness()
    (alert,) = before.collect_new_alerts(schedule_flow(49, UNEXPLAINED_FLOW))
    reply = add_mute(before, 2 * HOUR, alert=alert.id)
    assert [(end.id, end.state) for end in reply.alerts] == [(alert.id, "end")]
    copy_state(before.pipeline, site.pipeline)
    assert (
        site.push_flows(make_routine_traffic(49.1, 50) + repeat_flow(600, UNEXPLAINED_FLOW, 49.1, 50)) == []
    )
    if is_removed:
        site.pipeline.apply_command(UnmuteCommand(reply.result.id))
    flows = make_routine_traffic(50, 52) + schedule_flow(50.5 if is_removed else 51.5, UNEXPLAINED_FLOW)
    assert len(site.collect_new_alerts(flows)) == 1
    assert site.pipeline.apply_command(ListMutesCommand()).result == []


def test_mute_on_stopped_gateway_expires_relative_to_issue_time():
    site = make_learned_site()
    add_mute(site, DAY, class_="anomaly", issued=START_TIME + 500 * HOUR)
    assert site.push_flows(make_routine_traffic(501, 503) + schedule_flow(502, UNEXPLAINED_FLOW)) == []
    assert (
        len(site.collect_new_alerts(make_routine_traffic(503, 526) + schedule_flow(525, UNEXPLAINED_FLOW)))
        == 1
    )


@pytest.mark.parametrize("label", [None, "c2"])
def test_accept_is_permanent_and_limited_to_peer_and_service(label):
    site, beacon = make_learned_site(), UNEXPLAINED_FLOW | {"label": label}
    (alert,) = site.collect_new_alerts(repeat_flow(5, beacon, 49, 49.1))
    assert [end.state for end in site.pipeline.apply_command(AcceptCommand(alert.id)).alerts] == ["end"]
    site.pipeline.apply_command(RelearnCommand(CAMERA_FLOW["src_ip"]))
    assert site.push_flows(make_routine_traffic(49.2, 100) + repeat_flow(5, beacon, 99, 100)) == []
    assert len(site.collect_new_alerts(schedule_flow(100, UNEXPLAINED_FLOW | {"dst_port": 23}))) == 1


def test_ended_incident_can_be_accepted():
    site = make_learned_site()
    new, _ = site.push_flows(make_routine_traffic(49, 60) + schedule_flow(50, UNEXPLAINED_FLOW))
    site.pipeline.apply_command(AcceptCommand(new.id))
    assert site.push_flows(schedule_flow(60, UNEXPLAINED_FLOW)) == []


def test_accepted_new_device_learns_own_profile():
    site, new_device_flow = (
        make_learned_site(),
        UNEXPLAINED_FLOW | {"src_ip": "192.168.1.77", "src_mac": "02:00:00:00:00:77"},
    )
    arrival, _ = site.collect_new_alerts(schedule_flow(49, new_device_flow))
    site.pipeline.apply_command(AcceptCommand(arrival.id))
    site.push_flows(make_routine_traffic(49.1, 60) + repeat_flow(600, new_device_flow, 49.1, 60))
    assert not site.pipeline.open_incidents
    assert len(site.pipeline.baseline_view.get_device_profiles("192.168.1.77")[0].entries) == 1


def test_relearn_resets_only_one_device():
    site = make_learned_site()
    site.collect_new_alerts(schedule_flow(49, UNEXPLAINED_FLOW))
    assert len(site.pipeline.apply_command(RelearnCommand(CAMERA_FLOW["src_mac"])).alerts) == 1
    camera, plug = site.pipeline.apply_command(ReviewCommand()).result["devices"]
    assert (camera.learning, camera.entries, plug.learning, len(plug.entries)) == (True, [], False, 1)
    alerts = site.collect_new_alerts(
        make_routine_traffic(49.1, 51)
        + schedule_flow(50, UNEXPLAINED_FLOW)
        + schedule_flow(50, PLUG_FLOW | UNKNOWN_PEER)
    )
    assert [alert.device for alert in alerts] == [PLUG_FLOW["src_ip"]]


def test_invalid_command_changes_no_state():
    site = make_learned_site()
    scan = [
        flow
        for port in range(100)
        for flow in schedule_flow(49, UNEXPLAINED_FLOW | {"dst_port": port, "label": "scan"})
    ]
    (alert,) = site.collect_new_alerts(scan)
    scopes = {}, {"class_": "scans"}, {"device": "camera"}, {"peer": "10.0.0.300"}, {"alert": "0"}
    mutes = [MuteCommand(reason="r", seconds=1, **scope) for scope in scopes]
    for command in (
        *mutes,
        UnmuteCommand("m1"),
        AcceptCommand("0"),
        AcceptCommand(alert.id),
        RelearnCommand("10.0.0.1"),
        ReviewCommand("x"),
    ):
        with pytest.raises(InputError):
            site.pipeline.apply_command(command)
    assert site.pipeline.apply_command(ListMutesCommand()).result == []
    assert len(site.pipeline.open_incidents) == 1


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ([], "--list"),
        (["--list", "--class", "scan"], "--list"),
        (["--class", "scan"], "--reason"),
        (["--class", "scan", "--reason", "r", "--for", "5"], "90m"),
        (["--class", "scan", "--reason", "r", "--for", "2 months"], "90m"),
        (["--class", "scan", "--reason", "a\x1b[2Jb"], "one line"),
    ],
)
def test_mute_rejects_invalid_arguments(arguments, expected_text, tmp_path):
    assert expected_text in invoke_cli_error("mute", *arguments, "--state-dir", tmp_path)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("learn")
    (result,) = invoke_cli_json(
        "learn",
        write_flows(directory / "a.jsonl", make_routine_traffic(100, 148)),
        "--out",
        directory / "baseline",
    )
    assert (result["devices"], result["habits"], result["to_check"]) == (2, 2, [])
    return directory / "baseline"


@pytest.mark.parametrize("hour", [0, 100, 148, 9000])
def test_baseline_file_applies_to_traffic_of_any_date(baseline, tmp_path, hour):
    file = write_flows(
        tmp_path / "b.jsonl",
        make_routine_traffic(hour, hour + 24) + schedule_flow(hour + 3, UNEXPLAINED_FLOW),
    )
    assert invoke_cli_json("detect", file) == []
    alerts = invoke_cli_json("detect", file, "--baseline", baseline)
    assert [alert["class"] for alert in alerts] == ["anomaly"] * 2


def test_review_reads_baseline_file(baseline):
    assert "to   cams.example" in invoke_cli("review", CAMERA_FLOW["src_ip"], "--baseline", baseline).stdout


def test_invalid_baseline_file_is_rejected(baseline, tmp_path):
    valid = json.loads(baseline.read_text())
    file, invalid_file = write_flows(tmp_path / "b.jsonl", schedule_flow(0, CAMERA_FLOW)), tmp_path / "broken"
    wrong_row_count = valid | {"site": valid["site"] | {"count": 2}}
    wrong_column_type = valid | {"site": {"count": 1, "columns": {"clock": ["O", ""]}}}
    for content in (
        wrong_row_count,
        wrong_column_type,
        valid | {"tables": {}},
        valid | {"format": 99},
        [],
        "text",
    ):
        invalid_file.write_text(json.dumps(content))
        assert str(invalid_file) in invoke_cli_error("detect", file, "--baseline", invalid_file)
    assert "--home-network" in invoke_cli_error(
        "learn", file, "--home-network", "10.0.0.0/8", "--out", invalid_file
    )
    assert "recordings" in invoke_cli_error("learn", file, "--out", file)


def test_new_baseline_file_replaces_learned_entries_once_and_keeps_accepted(baseline):
    def restart_site(site, initial_baseline):
        after = PipelineHarness(initial_baseline)
        copy_state(site.pipeline, after.pipeline)
        return after

    site = make_learned_site(schedule_flow(1, NEW_SERVICE_FLOW))
    site.pipeline.apply_command(
        AcceptCommand(site.collect_new_alerts(schedule_flow(49, UNEXPLAINED_FLOW))[0].id)
    )
    site = restart_site(site, load_baseline(baseline))
    assert [entry.status for entry in site.pipeline.baseline_view.get_device_profiles()[0].entries] == [
        "learned",
        "accepted",
    ]
    site.pipeline.apply_command(RelearnCommand(CAMERA_FLOW["src_ip"]))
    for initial_baseline in (load_baseline(baseline), None):
        assert restart_site(site, initial_baseline).pipeline.baseline_view.get_device_profiles()[0].learning


def test_mute_and_accept_work_on_running_gateway(baseline, broker, tmp_path):
    state_options = ("--state-dir", tmp_path / "state")
    with (
        SubscriberProcess(broker) as subscriber,
        GatewayProcess(broker, "--baseline", baseline, *state_options),
    ):
        subscriber.wait_for_status("online")
        (rule,) = invoke_cli_json(
            "mute", "--device", PLUG_FLOW["src_ip"], "--reason", "repairs", "--for", "2 h", *state_options
        )
        flows = (
            schedule_flow(0, UNEXPLAINED_FLOW)
            + schedule_flow(0, PLUG_FLOW | UNKNOWN_PEER)
            + make_routine_traffic(0.1, 0.5)
        )
        invoke_cli("send", write_flows(tmp_path / "b.jsonl", flows), "--broker", broker.url)
        stats = subscriber.wait_for_stats(flows_scored=len(flows), incidents_muted=1)
        assert (stats["baseline"]["learning"], stats["sensors_silent"]) == (False, [])
        (alert,) = subscriber.read_alerts()
        assert invoke_cli_json("accept", alert["id"], *state_options)[0]["habits"] == 1
    assert "accepted by an operator" in invoke_cli("review", *state_options).stdout
    assert "hid 1 incident, 1 flow  repairs" in invoke_cli("mute", "--list", *state_options).stdout
    invoke_cli("mute", "--undo", rule["id"], *state_options)
    assert invoke_cli_json("mute", "--list", *state_options) == [[]]


def test_commands_resolve_device_names():
    site = PipelineHarness(
        device_names={CAMERA_FLOW["src_mac"]: "Lobby camera", "10.0.0.1": "Twin", "10.0.0.2": "twin"}
    )
    site.push_flows(make_routine_traffic(0, 1))
    reply = site.pipeline.apply_command(ReviewCommand("lobby CAMERA"))
    assert reply.lines[1].startswith("Lobby camera, 192.168.1.20 (")
    assert site.pipeline.apply_command(RelearnCommand("Lobby camera")).result == {
        "device": CAMERA_FLOW["src_ip"]
    }
    assert add_mute(site, device="Lobby camera").result.device == CAMERA_FLOW["src_mac"]
    for device, expected_message in (("Twin", "Give one of those"), ("192.168.001.020", "not an IP address")):
        with pytest.raises(InputError, match=expected_message):
            add_mute(site, device=device)


def test_broker_without_key_suggests_local_command(broker, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert "leave out --broker" in invoke_cli_error(
        "mute", "--list", "--broker", broker.url, "--state-dir", tmp_path
    )
