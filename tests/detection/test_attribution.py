"""Tests of the choice of an incident's `device`."""

import pytest

from support.sites import (
    CAMERA_FLOW,
    HOUR,
    PLUG_FLOW,
    ROUTER_MAC,
    START_TIME,
    UNKNOWN_PEER,
    make_learned_site,
)

CAMERA, PLUG, OUTSIDE_VICTIM = CAMERA_FLOW["src_ip"], PLUG_FLOW["src_ip"], "203.0.113.9"
FLOOD_START = START_TIME + 49 * HOUR


def make_flood(sources, target=OUTSIDE_VICTIM, start_seconds=0):
    """Return 100 flows a second to `target`, one for each (address, MAC address) in `sources`."""
    flow = {"dst_ip": target, "dst_port": 80, "src_pkts": 1, "label": "dos"}
    return [
        flow | {"ts": FLOOD_START + start_seconds + n / 100, "src_ip": address, "src_mac": mac}
        for n, (address, mac) in enumerate(sources)
    ]


def collect_flood_alerts(flows):
    site = make_learned_site()
    alerts = site.push_flows(flows) + site.pipeline.finish_stream()
    flood_alerts = [alert for alert in alerts if alert.class_ == "dos"]
    assert len({alert.id for alert in flood_alerts}) == 1
    return flood_alerts


@pytest.mark.parametrize(
    ("target", "address_format"),
    [
        (OUTSIDE_VICTIM, "45.1.{}.{}"),
        (OUTSIDE_VICTIM, "45.1.0.1"),
        (OUTSIDE_VICTIM, "10.7.{}.{}"),
        (PLUG, "10.7.{}.{}"),
    ],
)
def test_forged_flood_names_device_that_owns_mac_address(target, address_format):
    sources = [(address_format.format(n // 250, 1 + n % 250), CAMERA_FLOW["src_mac"]) for n in range(1000)]
    for alert in collect_flood_alerts(make_flood(sources, target)):
        assert (alert.device, alert.target, alert.evidence["mac"]) == (CAMERA, target, CAMERA_FLOW["src_mac"])
        assert alert.summary.endswith(f"sent mostly by {CAMERA}")
        assert "devices" not in alert.evidence


@pytest.mark.parametrize("address_format", ["45.1.{}.{}", "45.1.0.1"])
def test_flood_from_outside_addresses_names_local_victim(address_format):
    """The sender's MAC address could be that of a second router, which only forwards the flood."""
    sources = [(address_format.format(n // 250, 1 + n % 250), CAMERA_FLOW["src_mac"]) for n in range(1000)]
    assert {alert.device for alert in collect_flood_alerts(make_flood(sources, PLUG))} == {PLUG}


def test_flood_through_router_names_victim():
    router_flow = {"ts": FLOOD_START - 1, "src_ip": "192.168.1.1", "src_mac": ROUTER_MAC, "dst_pkts": 3}
    sources = [(f"45.1.{n // 250}.{1 + n % 250}", ROUTER_MAC) for n in range(1000)]
    alerts = collect_flood_alerts([router_flow, *make_flood(sources, PLUG)])
    assert {alert.device for alert in alerts} == {PLUG}


@pytest.mark.parametrize(
    ("later_sources", "expected_device"),
    [
        ([PLUG] * 2000, PLUG),
        ([f"10.7.0.{1 + n % 20}" for n in range(2000)], OUTSIDE_VICTIM),
        ([f"45.1.{n // 250}.{1 + n % 250}" for n in range(600)] + [PLUG] * 2000, PLUG),
        ([PLUG] * 20, CAMERA),
    ],
    ids=["another device", "many devices", "after many addresses", "minor second source"],
)
def test_flood_names_main_source_or_victim_whichever_source_opened_it(later_sources, expected_device):
    flows = make_flood([(address, None) for address in [CAMERA] * 100 + later_sources])
    first_alert, *_, end_alert = collect_flood_alerts(flows)
    assert (first_alert.device, end_alert.device) == (CAMERA, expected_device)


def test_main_source_is_chosen_by_packets_not_by_records():
    flows = make_flood([(CAMERA, None)] * 100)
    stream = make_flood([(PLUG, None)] * 3, start_seconds=2)
    flows += [flow | {"proto": 17, "src_pkts": 100_000} for flow in stream]
    assert collect_flood_alerts(flows)[-1].device == PLUG


def test_call_from_secondary_ipv6_address_names_device_by_its_main_address():
    call = CAMERA_FLOW | UNKNOWN_PEER | {"src_ip": "fd00::20", "dst_ip": "2001:db8::9", "dst_port": 4444}
    (alert,) = make_learned_site().collect_new_alerts([call | {"ts": FLOOD_START}])
    assert (alert.device, alert.source) == (CAMERA, "fd00::20")
    assert alert.evidence["usual"]
