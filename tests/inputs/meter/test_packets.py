"""Decoding link-layer, IP and transport headers."""

import struct

import msgspec
import pytest

from edgeward.records.rejections import RejectionCounter
from support.packets import (
    ACK,
    DEVICE,
    DEVICE_6,
    ENCAPSULATIONS,
    ETHERNET_ADDRESSES,
    SERVER,
    SERVER_6,
    SYN,
    build_client_frame,
    build_ethernet,
    build_ip,
    build_pcap,
    build_tcp,
    build_udp,
    meter_capture,
    meter_frames,
)

SYN_4 = build_ip(DEVICE, SERVER, 6, build_tcp(41040, 23, SYN))
SYN_6 = build_ip(DEVICE_6, SERVER_6, 6, build_tcp(41040, 23, SYN))


def summarize_record(record):
    return record.src_ip, record.src_port, record.dst_ip, record.dst_port, record.proto, record.src_bytes


@pytest.mark.parametrize("name", ENCAPSULATIONS)
@pytest.mark.parametrize(
    ("packet", "expected"),
    [(SYN_4, (DEVICE, 41040, SERVER, 23, 6, 40)), (SYN_6, (DEVICE_6, 41040, SERVER_6, 23, 6, 60))],
    ids=["ipv4", "ipv6"],
)
def test_all_link_types_produce_same_flow_and_head(name, packet, expected):
    link_type, encapsulate, expected_macs = ENCAPSULATIONS[name]
    (record,) = meter_capture(build_pcap([(0, encapsulate(packet))], link_type), packet_bytes=True)
    assert summarize_record(record) == expected
    assert (record.src_mac, record.dst_mac) == expected_macs
    record_without_macs = msgspec.structs.replace(record, src_mac=None, dst_mac=None)
    assert [record_without_macs] == meter_capture(build_pcap([(0, packet)], 101), packet_bytes=True)


def test_ipv6_extension_headers_are_skipped():
    hop_by_hop, routing, authentication = b"\x2b\0" + bytes(6), b"\x33\2" + bytes(22), b"\x11\4" + bytes(22)
    (record,) = meter_frames(
        build_ethernet(
            build_ip(DEVICE_6, SERVER_6, 0, hop_by_hop + routing + authentication + build_udp(5, 6))
        )
    )
    assert summarize_record(record) == (DEVICE_6, 5, SERVER_6, 6, 17, 104)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
@pytest.mark.parametrize("version", [4, 6])
def test_fragments_are_assigned_ports_of_their_datagram(version, order):
    datagram = build_udp(5683, 40000, b"x" * 136)

    def build_fragment(i):
        body, more_fragments = datagram[48 * i : 48 * i + 48], i < 2
        if version == 4:
            return build_ip(DEVICE, SERVER, 17, body, identification=9, fragment=more_fragments << 13 | 6 * i)
        return build_ip(DEVICE_6, SERVER_6, 44, struct.pack(">BxHI", 17, 48 * i | more_fragments, 9) + body)

    (record,) = meter_frames(*(build_ethernet(build_fragment(i)) for i in order))
    assert (record.src_port, record.dst_port, record.proto, record.src_pkts) == (5683, 40000, 17, 3)
    assert record.stats["src_payload_bytes"] == 136


def test_fragment_without_first_fragment_has_zero_ports():
    (record,) = meter_frames(build_ethernet(build_ip(DEVICE, SERVER, 17, b"x" * 48, fragment=6)))
    assert summarize_record(record) == (DEVICE, 0, SERVER, 0, 17, 68)


@pytest.mark.parametrize(
    ("src", "dst", "proto", "request_type", "reply_type"),
    [(DEVICE, SERVER, 1, 8, 0), (DEVICE_6, SERVER_6, 58, 128, 129)],
)
def test_icmp_echo_request_and_reply_form_one_flow(src, dst, proto, request_type, reply_type):
    request = build_ip(src, dst, proto, bytes([request_type]) + bytes(7))
    reply = build_ip(dst, src, proto, bytes([reply_type]) + bytes(7))
    (record,) = meter_frames(build_ethernet(request), build_ethernet(reply))
    assert summarize_record(record)[:5] == (src, request_type, dst, reply_type, proto)
    assert (record.dst_pkts, record.src_flags) == (1, None)


def test_byte_counts_ignore_snapshot_length_and_offloading():
    frame = build_client_frame(ACK, bytes(1000))
    offloaded = frame[:16] + bytes(2) + frame[18:]  # with segmentation offload, the IP length field is 0
    for capture in (
        build_pcap([(0, frame)], snapshot_length=54),
        build_pcap([(0, offloaded)], snapshot_length=54),
    ):
        (record,) = meter_capture(capture)
        assert (record.src_bytes, record.stats["src_payload_bytes"]) == (1040, 1000)


def test_discarded_frames_are_counted_by_reason():
    arp, truncated = ETHERNET_ADDRESSES + b"\x08\x06" + bytes(28), build_client_frame(SYN)[:30]
    rejections = RejectionCounter()
    assert len(meter_frames(arp, build_client_frame(SYN), arp, truncated, rejections=rejections)) == 1
    invalid_line, not_ip_line = sorted(rejections.format_summary())
    assert invalid_line.startswith("1 ") and "damaged" in invalid_line
    assert not_ip_line.startswith("2 ") and "not IP" in not_ip_line
