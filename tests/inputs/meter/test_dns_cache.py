"""Deriving `dst_name` from DNS responses."""

import struct

import pytest

from support.packets import (
    ACK,
    DEVICE,
    DEVICE_6,
    DEVICE_MAC,
    PSH,
    ROUTER_MAC,
    SERVER,
    SERVER_6,
    SYN,
    build_client_frame,
    build_dns_response,
    build_ethernet,
    build_ip,
    build_pcap,
    build_server_frame,
    build_tcp,
    build_udp,
    meter_capture,
)

RESOLVER = "192.168.1.1"


def build_response_frame(name, address=SERVER, resolver=RESOLVER, device=DEVICE, device_mac=DEVICE_MAC):
    packet = build_ip(resolver, device, 17, build_udp(53, 5555, build_dns_response(name, address)))
    return build_ethernet(packet, ROUTER_MAC, device_mac)


def get_destination_names(*timed_frames):
    return [record.dst_name for record in meter_capture(build_pcap(timed_frames)) if record.dst_port == 1883]


def test_queried_name_persists_across_reports_and_connections():
    week_seconds = 7 * 86_400
    timed_frames = (
        (0, build_response_frame(b"Broker.Example.com")),
        (1, build_client_frame(SYN)),
        (9, build_server_frame(ACK)),
        (week_seconds, build_client_frame(SYN, seq=5)),
    )
    assert get_destination_names(*timed_frames) == ["broker.example.com"] * 3


def test_connection_keeps_name_when_another_name_resolves_to_same_address():
    timed_frames = (
        (0, build_response_frame(b"a.example")),
        (1, build_client_frame(SYN)),
        (2, build_response_frame(b"b.example")),
        (9, build_client_frame(ACK)),
    )
    assert get_destination_names(*timed_frames, (10, build_client_frame(SYN, seq=5))) == [
        "a.example",
        "a.example",
        "b.example",
    ]


def test_response_to_another_device_is_ignored():
    other_response = build_response_frame(b"a.example", device="192.168.1.21", device_mac="02:00:00:00:00:21")
    assert get_destination_names((0, other_response), (1, build_client_frame(SYN))) == [None]


def test_name_resolved_over_one_ip_version_applies_to_the_other():
    ipv6_response = build_response_frame(b"four.example", resolver="fd00::1", device=DEVICE_6)
    syn_6 = build_ethernet(build_ip(DEVICE_6, SERVER_6, 6, build_tcp(41040, 1883, SYN)))
    timed_frames = (
        (0, ipv6_response),
        (0, build_response_frame(b"six.example", SERVER_6)),
        (1, build_client_frame(SYN)),
        (2, syn_6),
    )
    assert get_destination_names(*timed_frames) == ["four.example", "six.example"]


def test_response_over_tcp_is_recorded():
    message = build_dns_response(b"a.example", SERVER)
    frame = build_server_frame(PSH | ACK, struct.pack(">H", len(message)) + message, ports=(5555, 53))
    assert get_destination_names((0, frame), (1, build_client_frame(SYN))) == ["a.example"]


@pytest.mark.parametrize(
    ("queried_name", "expected_name"),
    [
        (b"a\x1b[2J\xff.example", "a?[2j?.example"),
        (b".".join([b"x" * 63] * 4), ".".join(["x" * 63] * 4)),
        (b".".join([b"x" * 63] * 5), None),
    ],
)
def test_name_is_sanitized_and_length_limited(queried_name, expected_name):
    assert get_destination_names((0, build_response_frame(queried_name)), (1, build_client_frame(SYN))) == [
        expected_name
    ]
