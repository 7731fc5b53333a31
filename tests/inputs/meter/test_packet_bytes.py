"""The `head` column: its layout, and the masking of identifying fields."""

import struct

import numpy as np
import pytest

from support.packets import (
    ACK,
    DEVICE,
    PSH,
    SERVER,
    SYN,
    build_client_frame,
    build_ethernet,
    build_ip,
    build_tcp,
    build_udp,
    meter_frames,
)


def extract_head(*packets):
    """Meter IP `packets` as one flow, and return its `head` as [5, 96] bytes."""
    (record,) = meter_frames(*map(build_ethernet, packets), packet_bytes=True)
    return np.frombuffer(record.head, np.uint8).reshape(5, 96)


def test_head_is_absent_by_default():
    assert meter_frames(build_client_frame(PSH | ACK, b"secret"))[0].head is None


def test_packets_are_padded_or_truncated_and_last_is_repeated():
    packets = [
        build_ip(DEVICE, SERVER, 6, build_tcp(41040, 80, ACK, payload)) for payload in (b"GET", b"y" * 200)
    ]
    rows = extract_head(*packets)
    masked_ip = bytes.fromhex("4500002b 00000000 00060000 00000000 00000000")
    masked_tcp = bytes(12) + bytes.fromhex("50100400 00000000")
    assert rows[0].tobytes() == (masked_ip + masked_tcp + b"GET").ljust(96, b"\0")
    assert rows[1, 40:].tobytes() == b"y" * 56
    assert (rows[2:] == rows[1]).all()


def test_only_first_five_packets_are_kept():
    rows = extract_head(*(build_ip(DEVICE, SERVER, 17, build_udp(5, 6, bytes([i]))) for i in range(9)))
    assert rows[:, 28].tolist() == [0, 1, 2, 3, 4]


def build_transport_messages(capture_id):
    """Return (protocol, bytes) by message type. Only identifying fields depend on `capture_id`."""
    address = bytes([10, capture_id, capture_id, capture_id])
    timestamps = b"\2\4\5\xb4\1\1\x08\x0a" + struct.pack(">II", capture_id, capture_id)
    return {
        "tcp": (6, build_tcp(40000 + capture_id, 80, SYN, b"hello", seq=capture_id, options=timestamps)),
        "dns": (17, build_udp(40000 + capture_id, 53, bytes([capture_id, capture_id]) + b"question")),
        "dhcp": (17, build_udp(68, 67, b"\1\1\6\0" + address * 10)),
        "echo": (
            1,
            bytes([8, 0, *[capture_id] * 6]) + b"abcdef",
        ),
        "unreachable": (
            1,
            bytes([3, 1, capture_id, capture_id, 0, 0, 0, 0])
            + build_ip(f"10.0.0.{capture_id}", SERVER, 17, build_udp(capture_id, capture_id)),
        ),
        "neighbour": (
            58,
            bytes([135, 0, capture_id, capture_id, 0, 0, 0, 0])
            + address * 4
            + b"\1\1"
            + bytes([capture_id] * 6),
        ),
        "tunnel": (4, build_ip(f"10.0.0.{capture_id}", SERVER, 17, build_udp(capture_id, capture_id))),
    }


@pytest.mark.parametrize("message_type", build_transport_messages(0))
@pytest.mark.parametrize("address", ["10.{0}.{0}.{0}", "2001:{0}::{0}"])
def test_identifying_fields_are_masked(message_type, address):
    def build_packet(capture_id):
        addresses = (address.format(capture_id), address.format(capture_id + 1))
        route = bytes([7, 7, 8, 10, capture_id, capture_id, capture_id, 0])
        return build_ip(
            *addresses,
            *build_transport_messages(capture_id)[message_type],
            identification=capture_id,
            ttl=capture_id,
            options=route,
        )

    assert (extract_head(build_packet(11)) == extract_head(build_packet(77))).all()
    assert extract_head(build_packet(11)).any()
