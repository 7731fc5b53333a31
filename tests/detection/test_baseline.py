"""Tests of the anomaly detector and its baseline, with a model that predicts each flow's label."""

import json

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeward.base.errors import InputError
from edgeward.config.settings import LimitSettings, Settings
from edgeward.detection.baseline.domains import get_owner_domain
from edgeward.detection.baseline.serialization import load_baseline
from edgeward.detection.pipeline import Pipeline
from edgeward.records.flow_batch import FlowBatch
from edgeward.schemas.severity import SEVERITIES
from edgeward.simulator.simulation import simulate_traffic
from support.flows import make_flows
from support.pipeline_state import copy_state
from support.sites import (
    CAMERA_FLOW,
    HTTPS_FLOW,
    PLUG_FLOW,
    ROUTER_MAC,
    STARTER_BUNDLE,
    UNKNOWN_PEER,
    PipelineHarness,
    make_learned_site,
    make_routine_traffic,
    repeat_flow,
    schedule_flow,
)

NEW_DEVICE = {"src_ip": "192.168.1.77", "src_mac": "02:00:00:00:00:77"}
TO_PLUG = {"dst_ip": PLUG_FLOW["src_ip"], "dst_mac": PLUG_FLOW["src_mac"], "dst_name": None}


def summarize_new_incidents(flows, site=None):
    """Return the class, reason and severity of each incident that `flows` open in routine traffic."""
    alerts = (site or make_learned_site()).collect_new_alerts(make_routine_traffic(49, 60) + flows)
    return [(alert.class_, alert.evidence["reason"], alert.severity) for alert in alerts]


@pytest.mark.parametrize(
    "flows",
    [
        repeat_flow(600, CAMERA_FLOW | {"dst_ip": "203.0.7.1", "dst_name": "eu2.api.CAMS.example."}, 50, 60),
        repeat_flow(600, CAMERA_FLOW | {"dst_name": None}, 50, 60),
        repeat_flow(600, CAMERA_FLOW | {"src_ip": "fe80::20"}, 50, 60),
        repeat_flow(2, CAMERA_FLOW | {"dst_pkts": 0, "dst_bytes": 0}, 50, 51),
        schedule_flow(
            50, CAMERA_FLOW | {"dst_ip": "203.0.113.5", "dst_name": "updates.other.example", "dst_port": 80}
        ),
        schedule_flow(50, CAMERA_FLOW | UNKNOWN_PEER | {"proto": 17, "dst_port": 123}),
        repeat_flow(
            600, PLUG_FLOW | {key: CAMERA_FLOW[key] for key in ("dst_ip", "dst_name", "dst_port")}, 50, 60
        ),
        repeat_flow(
            600, CAMERA_FLOW | UNKNOWN_PEER | {"dst_ip": "224.0.0.251", "proto": 17, "dst_port": 7000}, 50, 60
        ),
        schedule_flow(
            50, {"src_ip": "192.168.9.9", "src_mac": ROUTER_MAC, "dst_ip": CAMERA_FLOW["src_ip"], "proto": 1}
        ),
        repeat_flow(
            600,
            {
                "src_ip": CAMERA_FLOW["dst_ip"],
                "src_port": 443,
                "dst_ip": CAMERA_FLOW["src_ip"],
                "dst_port": 50123,
            },
            50,
            60,
        ),
    ],
    ids=[
        *("rotated cloud address", "missed DNS lookup", "second address", "retries in an outage"),
        *("one download", "new NTP server", "peer of another device", "multicast", "routed ping"),
        "reversed record",
    ],
)
def test_benign_change_raises_no_alert(flows):
    assert summarize_new_incidents(flows) == []


@pytest.mark.parametrize(
    ("flows", "reason", "severity"),
    [
        (schedule_flow(50, CAMERA_FLOW | UNKNOWN_PEER), "unexplained", "medium"),
        (schedule_flow(50, CAMERA_FLOW | TO_PLUG | {"dst_port": 23}), "new-service", "medium"),
        (
            schedule_flow(50, CAMERA_FLOW | UNKNOWN_PEER | {"dst_name": "x.bad.example", "dst_port": 4444}),
            "new-service",
            "medium",
        ),
        (
            repeat_flow(2400, PLUG_FLOW | UNKNOWN_PEER | {"dst_name": "b2.iot.amazonaws.com"}, 50, 60),
            "persistent",
            "low",
        ),
        (repeat_flow(1, CAMERA_FLOW, 50, 50.02), "burst", "medium"),
        (schedule_flow(50, CAMERA_FLOW | {"src_bytes": 80_000_000}), "volume", "medium"),
    ],
)
def test_profile_deviation_opens_one_anomaly(flows, reason, severity):
    assert summarize_new_incidents(flows) == [("anomaly", reason, severity)]


@pytest.mark.parametrize(("connection_count", "expected"), [(7, []), (8, [("anomaly", "persistent", "low")])])
def test_new_peer_without_dns_names_is_reported_at_eighth_connection(connection_count, expected):
    site, unnamed_flow = PipelineHarness(), CAMERA_FLOW | {"dst_name": None}
    site.push_flows(repeat_flow(600, unnamed_flow, 0, 49))
    alerts = site.collect_new_alerts(repeat_flow(60, unnamed_flow | UNKNOWN_PEER, 49, 50)[:connection_count])
    assert [(alert.class_, alert.evidence["reason"], alert.severity) for alert in alerts] == expected


def test_learning_period_raises_no_anomaly_and_reports_progress():
    site = PipelineHarness()
    assert (
        site.push_flows(make_routine_traffic(0, 12.01) + schedule_flow(5, CAMERA_FLOW | UNKNOWN_PEER)) == []
    )
    assert msgspec.structs.astuple(site.pipeline.baseline_view.get_learning_progress()) == (
        True,
        0.25,
        1.5,
        2,
        2,
    )
    site.push_flows(make_routine_traffic(12.1, 49))
    assert msgspec.structs.astuple(site.pipeline.baseline_view.get_learning_progress()) == (False, 1, 0, 2, 0)


def test_short_learning_period_is_respected():
    site = PipelineHarness(learning_days=0.25)
    site.push_flows(make_routine_traffic(0, 7))
    alerts = site.collect_new_alerts(
        repeat_flow(600, CAMERA_FLOW, 7, 10) + schedule_flow(7, CAMERA_FLOW | UNKNOWN_PEER)
    )
    assert [alert.class_ for alert in alerts] == ["anomaly", "silent-device"]


@pytest.mark.parametrize(
    ("interval_seconds", "start_hour", "end_hour", "status"),
    [
        (2400, 0.5, 49, "unnamed"),
        (8 * 3600, 7, 49, "unnamed"),
        (60, 10, 10.9, "unnamed"),
        (2400, 10, 49, "doubted"),
        (60, 40, 42, "doubted"),
    ],
    ids=["from the start", "within its own interval", "one episode", "slow and late", "fast and late"],
)
def test_late_beacon_during_learning_is_reported_afterwards(interval_seconds, start_hour, end_hour, status):
    site = make_learned_site(
        repeat_flow(interval_seconds, CAMERA_FLOW | UNKNOWN_PEER, start_hour, min(end_hour, 48))
    )
    expected = [("anomaly", "doubted", "medium")] if status == "doubted" else []
    assert summarize_new_incidents(schedule_flow(50, CAMERA_FLOW | UNKNOWN_PEER), site) == expected
    entries = site.pipeline.baseline_view.get_device_profiles(CAMERA_FLOW["src_ip"])[0].entries
    assert {entry.peer: entry.status for entry in entries} == {
        "cams.example": "learned",
        "203.0.0.0/16": status,
    }


def test_downtime_does_not_count_as_learning():
    site = PipelineHarness()
    site.push_flows(make_routine_traffic(0, 1) + make_routine_traffic(720, 722))
    assert site.pipeline.baseline_view.get_learning_progress().learning


def test_device_keeps_profile_after_dhcp_address_change():
    site, moved = make_learned_site(), CAMERA_FLOW | {"src_ip": "192.168.1.99"}
    next_lease_holder = PLUG_FLOW | {"src_ip": CAMERA_FLOW["src_ip"]}
    assert (
        site.collect_new_alerts(
            repeat_flow(600, moved, 49, 60) + repeat_flow(900, next_lease_holder, 49.5, 60)
        )
        == []
    )
    (camera,) = site.pipeline.baseline_view.get_device_profiles(CAMERA_FLOW["src_mac"])
    assert (camera.address, [entry.peer for entry in camera.entries]) == ("192.168.1.99", ["cams.example"])


@pytest.mark.parametrize(
    ("port", "severity"), [(1883, "medium"), (23, "high")], ids=["swapped", "swapped with a new service"]
)
def test_address_swap_without_macs_stays_medium_unless_traffic_is_new(port, severity):
    def make_traffic(first_host, second_host, start_hour, end_hour, port=1883):
        conversations = [
            (first_host, server, port),
            (second_host, server, 554),
            (server, first_host, 502),
            (server, second_host, 80),
            (first_host, second_host, 102),
        ]
        flows = [
            HTTPS_FLOW | {"src_ip": src, "dst_ip": dst, "dst_port": port, "dst_mac": None}
            for src, dst, port in conversations
        ]
        return [flow for template in flows for flow in repeat_flow(60, template, start_hour, end_hour)]

    site, server = PipelineHarness(learning_days=0.25), "10.0.0.2"
    site.push_flows(make_traffic("10.0.0.10", "10.0.0.11", 0, 7))
    alerts = (
        site.push_flows(make_traffic("10.0.0.11", "10.0.0.10", 7, 14, port)) + site.pipeline.finish_stream()
    )
    assert max((alert.severity for alert in alerts), key=SEVERITIES.index) == severity


def test_device_alternating_between_two_addresses_raises_no_alert():
    second_address = CAMERA_FLOW | {"src_ip": "192.168.1.99"}
    assert (
        summarize_new_incidents(
            repeat_flow(60, CAMERA_FLOW, 50, 51) + repeat_flow(70, second_address, 50, 51)
        )
        == []
    )


def test_hosts_behind_one_router_are_separate_devices():
    site = PipelineHarness()
    hosts = [
        {"src_ip": f"10.0.5.{n}", "src_mac": ROUTER_MAC, "dst_ip": "10.0.0.2", "dst_pkts": 1}
        for n in range(5)
    ]
    site.push_flows([flow for host in hosts for flow in repeat_flow(60, host, 0, 1)])
    _server, *clients = site.pipeline.baseline_view.get_device_profiles()
    assert [client.address for client in clients] == [host["src_ip"] for host in hosts]


def test_midstream_connection_learns_its_dns_name_later():
    midstream = CAMERA_FLOW | {"dst_port": 8883, "dst_ip": "198.18.0.1", "dst_name": None, "src_flags": 24}
    named = midstream | {"dst_ip": "198.19.7.7", "dst_name": "mqtt.other.example", "src_flags": 26}
    assert (
        summarize_new_incidents(
            repeat_flow(900, named, 50, 60), make_learned_site(schedule_flow(0, midstream))
        )
        == []
    )


def test_new_device_is_reported_and_compared_with_site_profile():
    assert summarize_new_incidents(repeat_flow(600, CAMERA_FLOW | NEW_DEVICE, 50, 60)) == [
        ("new-device", None, "low")
    ]
    assert summarize_new_incidents(schedule_flow(50, CAMERA_FLOW | NEW_DEVICE | UNKNOWN_PEER))[1:] == [
        ("anomaly", "newcomer", "low")
    ]


def test_many_new_devices_share_one_incident():
    hosts = (
        CAMERA_FLOW | {"src_ip": f"192.168.2.{n}", "src_mac": f"02:00:00:00:02:{n:02x}"} for n in range(200)
    )
    assert len(summarize_new_incidents([flow for host in hosts for flow in schedule_flow(50, host)])) == 6


def test_silent_device_incident_ends_when_device_returns():
    site = make_learned_site()
    (silence,) = site.push_flows(repeat_flow(600, CAMERA_FLOW, 49, 52))
    assert (silence.class_, silence.device, silence.evidence["mac"]) == (
        "silent-device",
        PLUG_FLOW["src_ip"],
        PLUG_FLOW["src_mac"],
    )
    assert silence.evidence["usual"] == {"silence_seconds": 900}
    assert [(alert.id, alert.state) for alert in site.push_flows(make_routine_traffic(52, 53))] == [
        (silence.id, "end")
    ]


def test_device_that_left_during_learning_is_not_reported():
    site = PipelineHarness()
    assert site.push_flows(make_routine_traffic(0, 30) + repeat_flow(600, CAMERA_FLOW, 30, 60)) == []
    assert [profile.silent for profile in site.pipeline.baseline_view.get_device_profiles()] == [False, True]


def test_site_wide_outage_reports_no_silent_device():
    assert make_learned_site().collect_new_alerts(make_routine_traffic(100, 110)) == []


def test_two_macs_at_one_address_raise_conflict():
    alerts = make_learned_site().collect_new_alerts(
        make_routine_traffic(49, 52)
        + repeat_flow(500, CAMERA_FLOW | {"src_mac": "02:00:00:00:00:66"}, 50, 52)
    )
    (conflict,) = (alert for alert in alerts if alert.class_ == "address-conflict")
    assert conflict.summary == (
        "192.168.1.20 is claimed by two MAC addresses, 02:00:00:00:00:20 and 02:00:00:00:00:66"
    )


def test_only_unreported_candidates_are_learned():
    site = make_learned_site()
    rare_flow = CAMERA_FLOW | {"dst_ip": "198.18.0.1", "dst_name": "updates.other.example"}
    alerts = site.push_flows(
        make_routine_traffic(49, 300)
        + repeat_flow(2400, CAMERA_FLOW | UNKNOWN_PEER, 50, 300)
        + schedule_flow(60, rare_flow | {"src_ip": PLUG_FLOW["src_ip"], "src_mac": PLUG_FLOW["src_mac"]})
        + schedule_flow(290, rare_flow | {"src_ip": PLUG_FLOW["src_ip"], "src_mac": PLUG_FLOW["src_mac"]})
    )
    assert len({alert.id for alert in alerts}) == 1
    assert alerts[-1].state == "update"
    peers = [
        {entry.peer for entry in profile.entries}
        for profile in site.pipeline.baseline_view.get_device_profiles()
    ]
    assert peers == [{"cams.example"}, {PLUG_FLOW["dst_name"], "other.example"}]


def test_known_false_positive_is_suppressed_until_its_rate_grows():
    poll = CAMERA_FLOW | TO_PLUG | {"dst_port": 502, "label": "brute-force"}
    site = make_learned_site(repeat_flow(15, poll, 0, 49))
    assert site.collect_new_alerts(make_routine_traffic(49, 55) + repeat_flow(15, poll, 49, 55)) == []
    assert not site.pipeline.open_incidents
    assert site.collect_new_alerts(repeat_flow(0.2, poll, 55, 55.02))[-1].class_ == "brute-force"


def test_model_detection_of_learned_entry_is_overridden():
    flow = CAMERA_FLOW | {"dst_port": 9000}
    site = make_learned_site(repeat_flow(20, flow, 0, 49))
    assert summarize_new_incidents(repeat_flow(20, flow | {"label": "c2"}, 49, 55), site) == []


@pytest.mark.parametrize(
    ("attack", "end_hour"),
    [(TO_PLUG | {"dst_port": 22, "label": "brute-force"}, 10.5), (UNKNOWN_PEER | {"label": "c2"}, 49)],
)
def test_attack_during_learning_is_not_learned_as_normal(attack, end_hour):
    undetected_flow = schedule_flow(9.999, CAMERA_FLOW | attack | {"label": None})
    site = make_learned_site(undetected_flow, repeat_flow(15, CAMERA_FLOW | attack, 10, end_hour))
    class_name, _, _ = summarize_new_incidents(repeat_flow(15, CAMERA_FLOW | attack, 55, 56), site)[-1]
    assert class_name == attack["label"]
    (camera,) = site.pipeline.baseline_view.get_device_profiles(CAMERA_FLOW["src_ip"])
    assert "doubted" in [entry.status for entry in camera.entries]


@pytest.mark.parametrize("spoofed_prefix", ["198.18", "10.9"])
def test_spoofed_flood_evicts_no_profile_entry(spoofed_prefix):
    site = make_learned_site(limits=LimitSettings(devices=64, pairs=64))
    flood = [
        {"src_ip": f"{spoofed_prefix}.{n // 200}.{n % 200}", "dst_ip": CAMERA_FLOW["src_ip"]}
        for n in range(3000)
    ]
    site.push_flows([flow for record in flood for flow in schedule_flow(49, record | {"label": "dos"})])
    assert summarize_new_incidents(schedule_flow(50, CAMERA_FLOW | UNKNOWN_PEER), site) == [
        ("anomaly", "unexplained", "medium")
    ]


@pytest.mark.parametrize("limits", [LimitSettings(), LimitSettings(devices=128, pairs=256)])
def test_baseline_survives_restart_and_changed_limits(limits):
    before, after = make_learned_site(), PipelineHarness(limits=limits)
    copy_state(before.pipeline, after.pipeline)
    expected_profiles = before.pipeline.baseline_view.get_device_profiles()
    assert after.pipeline.baseline_view.get_device_profiles() == expected_profiles != []
    assert summarize_new_incidents(schedule_flow(50, CAMERA_FLOW | UNKNOWN_PEER), after) == [
        ("anomaly", "unexplained", "medium")
    ]


def test_load_baseline_rejects_capture_file(tmp_path):
    (tmp_path / "own.pcap").write_bytes(bytes.fromhex("d4c3b2a1"))
    with pytest.raises(InputError, match=r"own\.pcap is not a baseline"):
        load_baseline(tmp_path / "own.pcap")


MIXED_FLOWS = FlowBatch.concatenate_batches(
    [
        simulate_traffic(5, device_count=5, duration_seconds=1500, start_time=1.7e9),
        make_flows(*repeat_flow(20, CAMERA_FLOW | UNKNOWN_PEER, 0.2, 0.4)),
    ]
).sort_by_end_time()


@settings(max_examples=8)
@given(st.lists(st.integers(0, len(MIXED_FLOWS)), max_size=40))
def test_alerts_are_independent_of_batching_and_restarts(split_indices):
    def collect_alerts(bounds):
        pipeline, alerts = Pipeline(STARTER_BUNDLE, site_settings), []
        for batch_index, span in enumerate(map(slice, bounds, bounds[1:], strict=False)):
            alerts += pipeline.push_flows(MIXED_FLOWS[span], "a")
            if batch_index % 16 == 1:
                previous, pipeline = pipeline, Pipeline(STARTER_BUNDLE, site_settings)
                copy_state(previous, pipeline)
        return alerts + pipeline.finish_stream()

    site_settings = Settings(learning_days=0.002, limits=LimitSettings(devices=256, pairs=1024))
    expected = collect_alerts([0, len(MIXED_FLOWS)])
    assert {"anomaly", "new-device", "dos"} <= {alert.class_ for alert in expected}
    assert collect_alerts([0, *sorted(split_indices), len(MIXED_FLOWS)]) == expected


@pytest.mark.parametrize(
    ("name", "domain"),
    [
        ("rest-7.Cams.example.co.uk.", "example.co.uk"),
        ("d111.cloudfront.net", "d111.cloudfront.net"),
        ("a1.iot.eu-west-1.amazonaws.com", "a1.iot.eu-west-1.amazonaws.com"),
        ("printer", "printer"),
    ],
)
def test_owner_domain_keeps_full_name_under_shared_suffix(name, domain):
    assert get_owner_domain(name) == domain


def test_domain_registry_size_is_bounded():
    site = make_learned_site()
    flows = make_flows(*schedule_flow(50, CAMERA_FLOW))[np.zeros(20_000, int)]
    flows.extra["dst_name"] = np.array([f"n{n}.example" for n in range(len(flows))], object)
    site.push_flows(flows)
    assert len(site.pipeline._baseline.domains.domains_by_key) < 16_384
    assert site.pipeline.baseline_view.get_device_profiles()[0].entries[0].peer == "cams.example"


@pytest.mark.parametrize("seed", range(3))
def test_random_records_give_well_formed_incidents(seed):
    rng = np.random.default_rng(seed)
    site = PipelineHarness(learning_days=0.1, limits=LimitSettings(64, 64, 8))
    addresses = [f"10.0.0.{n}" for n in range(12)] + [
        "fe80::1",
        "2001:db8::1",
        "8.8.8.8",
        "224.0.0.1",
        "0.0.0.0",
    ]
    choices = {"proto": [1, 6, 17, 47], "duration": [0, 1, 5000], "age": [0, 0, 9]}
    choices |= {
        "label": [None] * 6 + ["dos", "scan", "c2"],
        "dst_name": [None, "a.example", "{x}\n", ".", "é"],
    }
    for end in ("src", "dst"):
        choices |= {f"{end}_ip": addresses, f"{end}_port": [0, 53, 443, 9000, 65535]}
        choices |= {f"{end}_pkts": [0, 1, 9], f"{end}_bytes": [0, 100, 2**53]}
        choices |= {f"{end}_mac": [None, *(f"02:00:00:00:00:0{n}" for n in range(1, 9))]}
    times = 1.7e9 + np.cumsum(rng.choice([0, 1, 60, 9000], 1500, p=[0.5, 0.3, 0.19, 0.01]))
    alerts = site.push_flows(
        [
            {key: values[rng.integers(len(values))] for key, values in choices.items()} | {"ts": ts}
            for ts in times.tolist()
        ]
    )
    assert copy_state(site.pipeline, Pipeline(STARTER_BUNDLE, site.pipeline.settings)) == []
    assert all(
        line.isprintable()
        for profile in site.pipeline.baseline_view.get_device_profiles()
        for line in profile.format_lines()
    )
    alerts_by_id = {}
    for alert in json.loads(msgspec.json.encode(alerts + site.pipeline.finish_stream())):
        alerts_by_id.setdefault(alert["id"], []).append((alert["seq"], alert["state"]))
    assert len(alerts_by_id) > 20
    for sequence in alerts_by_id.values():
        assert sequence == list(enumerate(["new", *["update"] * (len(sequence) - 2), "end"]))
