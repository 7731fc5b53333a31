"""A device that sends from other addresses keeps its profile, and is reported unless it has moved."""

import pytest

from support.sites import (
    CAMERA_FLOW,
    HOUR,
    PLUG_FLOW,
    ROUTER_MAC,
    START_TIME,
    UNKNOWN_PEER,
    PipelineHarness,
    make_learned_site,
    make_routine_traffic,
    repeat_flow,
    schedule_flow,
)

CAMERA_ADDRESS = CAMERA_FLOW["src_ip"]
ONE_PACKET = {"src_pkts": 1, "dst_pkts": 0, "src_bytes": 60, "dst_bytes": 0, "duration": 0}
SYN_FLOW = CAMERA_FLOW | UNKNOWN_PEER | ONE_PACKET | {"dst_port": 80}
FORGED_ADDRESSES = [f"10.9.{index}.7" for index in range(10)]


def make_forged_flows(template, addresses, hour=50, interval_seconds=6):
    return [
        template | {"src_ip": address, "ts": START_TIME + hour * HOUR + index * interval_seconds}
        for index, address in enumerate(addresses)
    ]


def get_addresses(site):
    return [profile.address for profile in site.pipeline.baseline_view.get_device_profiles()]


@pytest.mark.parametrize(
    "forged_flows",
    [
        make_forged_flows(SYN_FLOW, FORGED_ADDRESSES),
        make_forged_flows(SYN_FLOW, FORGED_ADDRESSES, interval_seconds=1200),
        make_forged_flows(SYN_FLOW, FORGED_ADDRESSES[:5] * 2, interval_seconds=30),
        make_forged_flows(SYN_FLOW, FORGED_ADDRESSES[:1] * 10, interval_seconds=30),
        make_forged_flows(SYN_FLOW, [PLUG_FLOW["src_ip"]] * 10),
        make_forged_flows(SYN_FLOW | {"dst_pkts": 3, "src_flags": 2}, FORGED_ADDRESSES),
        make_forged_flows(CAMERA_FLOW | ONE_PACKET, FORGED_ADDRESSES),
        make_forged_flows(SYN_FLOW, [f"45.{index}.0.7" for index in range(10)]),
    ],
    ids=["fast", "slow", "repeated", "one address", "neighbour", "answered", "usual peer", "public"],
)
def test_forging_device_is_named_and_keeps_profile(forged_flows):
    site = make_learned_site()
    new_call = schedule_flow(58, CAMERA_FLOW | UNKNOWN_PEER | {"dst_port": 4444})
    alerts = site.collect_new_alerts(make_routine_traffic(49, 60) + forged_flows + new_call)
    assert [(alert.class_, alert.severity, alert.device) for alert in alerts] == [
        ("forged-source", "medium", CAMERA_ADDRESS),
        ("anomaly", "medium", CAMERA_ADDRESS),
    ]
    assert alerts[0].evidence["mac"] == CAMERA_FLOW["src_mac"]
    assert alerts[0].evidence["observed"]["forged_address"] in {flow["src_ip"] for flow in forged_flows}
    assert get_addresses(site) == [CAMERA_ADDRESS, PLUG_FLOW["src_ip"]]


def test_forged_ipv6_sources_are_reported_and_teach_no_prefix():
    site, addresses = make_learned_site(), [f"2a03:{index + 1}::7" for index in range(10)]
    forged_flows = make_forged_flows(SYN_FLOW | {"dst_ip": "2a0b:4340::7"}, addresses)
    alerts = site.collect_new_alerts(make_routine_traffic(49, 52) + forged_flows)
    assert ("forged-source", CAMERA_ADDRESS) in [(alert.class_, alert.device) for alert in alerts]
    assert site.pipeline.home_networks.learned_networks == []


def test_inbound_flood_through_second_router_names_victim():
    flood_flow = SYN_FLOW | {"src_mac": PLUG_FLOW["src_mac"], "dst_mac": CAMERA_FLOW["src_mac"]}
    flood_flow |= {"dst_ip": CAMERA_ADDRESS, "label": "dos"}
    sources = [f"45.{index // 250}.{index % 250}.7" for index in range(500)]
    flood_flows = make_forged_flows(flood_flow, sources, hour=49.1, interval_seconds=0.02)
    alerts = make_learned_site().push_flows(flood_flows)
    assert {alert.device for alert in alerts} == {CAMERA_ADDRESS}


def test_forgery_during_learning_does_not_change_inventory():
    site = make_learned_site(make_forged_flows(SYN_FLOW, FORGED_ADDRESSES, hour=5))
    assert site.collect_new_alerts(make_routine_traffic(49, 55)) == []
    assert get_addresses(site) == [CAMERA_ADDRESS, PLUG_FLOW["src_ip"]]


def test_profile_returns_after_connections_from_many_addresses():
    site = make_learned_site()
    alerts = site.collect_new_alerts(
        make_routine_traffic(49, 60) + make_forged_flows(CAMERA_FLOW, FORGED_ADDRESSES, hour=50.01)
    )
    (camera,) = site.pipeline.baseline_view.get_device_profiles(CAMERA_FLOW["src_mac"])
    assert (camera.address, camera.learning) == (CAMERA_ADDRESS, False)
    assert CAMERA_ADDRESS not in {alert.device for alert in alerts}
    assert "silent-device" not in {alert.class_ for alert in alerts}


@pytest.mark.parametrize("reply_count", [0, 1])
def test_udp_device_follows_its_new_lease_without_alert(reply_count):
    report = CAMERA_FLOW | ONE_PACKET | {"proto": 17, "dst_port": 514, "dst_pkts": reply_count}
    site = PipelineHarness()
    alerts = site.push_flows(
        repeat_flow(300, report, 0, 50) + repeat_flow(300, report | {"src_ip": "192.168.1.99"}, 50, 55)
    )
    assert (alerts, get_addresses(site)) == ([], ["192.168.1.99"])


def test_stray_segments_from_container_addresses_raise_no_alert():
    late_fins = make_forged_flows(SYN_FLOW | {"src_flags": 17}, [f"172.17.0.{host}" for host in range(2, 12)])
    assert make_learned_site().collect_new_alerts(make_routine_traffic(49, 52) + late_fins) == []


def test_hosts_that_only_send_through_one_router_are_separate_devices():
    site, addresses = PipelineHarness(), [f"10.0.5.{host}" for host in range(1, 9)]
    syslog = ONE_PACKET | {"src_mac": ROUTER_MAC, "dst_ip": "10.0.0.2", "proto": 17, "dst_port": 514}
    flows = [flow for address in addresses for flow in repeat_flow(600, syslog | {"src_ip": address}, 0, 52)]
    assert (site.push_flows(flows), get_addresses(site)) == ([], addresses)
