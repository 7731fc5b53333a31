"""Parsing pcap and pcapng files, including truncated and corrupt ones."""

import gzip
import struct

import pytest

from support.commands import invoke_cli, invoke_cli_error, invoke_cli_json
from support.packets import (
    ACK,
    FIN,
    PSH,
    START_TIMESTAMP,
    SYN,
    build_client_frame,
    build_pcap,
    build_pcapng,
    build_pcapng_block,
    build_server_frame,
    meter_capture,
)

TIMED_FRAMES = [
    (0, build_client_frame(SYN)),
    (0.25, build_server_frame(SYN | ACK)),
    (0.5, build_client_frame(PSH | ACK, b"hello")),
    (7, build_server_frame(FIN | ACK)),
]
FILE_VARIANTS = {
    "big-endian": build_pcap(TIMED_FRAMES, byte_order=">"),
    "nanoseconds": build_pcap(TIMED_FRAMES, ticks_per_second=10**9),
    "big-endian nanoseconds": build_pcap(TIMED_FRAMES, byte_order=">", ticks_per_second=10**9),
    "with a checksum's length in the link type": build_pcap(TIMED_FRAMES, link_type=0x44000001),
    "modified": bytes.fromhex("34cdb2a1")
    + build_pcap([])[4:]
    + b"".join(build_pcap([packet])[24:40] + bytes(8) + packet[1] for packet in TIMED_FRAMES),
    "joined end to end": build_pcap(TIMED_FRAMES[:1])
    + build_pcap([])
    + build_pcap(TIMED_FRAMES[1:], ticks_per_second=10**9),
    "gzip": gzip.compress(build_pcap(TIMED_FRAMES)),
    "pcapng": build_pcapng(TIMED_FRAMES),
    "pcapng, big-endian nanoseconds": build_pcapng(TIMED_FRAMES, byte_order=">", resolution=9),
    "pcapng, binary ticks from an offset": build_pcapng(
        TIMED_FRAMES, resolution=0x80 | 20, offset=START_TIMESTAMP - 5
    ),
    "pcapng, two sections": build_pcapng(TIMED_FRAMES[:2])
    + build_pcapng(TIMED_FRAMES[2:], byte_order=">", resolution=3),
}


@pytest.fixture
def write_capture(tmp_path):
    def write_content(content):
        (tmp_path / "capture").write_bytes(content)
        return tmp_path / "capture"

    return write_content


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_all_file_variants_produce_same_records(variant, write_capture):
    records = invoke_cli_json("convert", write_capture(FILE_VARIANTS[variant]))
    assert [(record["ts"], record["duration"], record.get("age")) for record in records] == [
        (START_TIMESTAMP, 0.5, None),
        (START_TIMESTAMP + 7, 0, 7),
    ]
    assert records == invoke_cli_json("convert", write_capture(build_pcap(TIMED_FRAMES)))


@pytest.mark.parametrize("build_file", [build_pcap, build_pcapng])
@pytest.mark.parametrize("truncated_bytes", [1, 30, 70])
def test_truncated_capture_yields_complete_packets_with_warning(build_file, truncated_bytes, write_capture):
    result = invoke_cli("convert", write_capture(build_file(TIMED_FRAMES)[:-truncated_bytes]))
    assert "ends in the middle of a packet" in result.stderr
    assert result.stdout == invoke_cli("convert", write_capture(build_file(TIMED_FRAMES[:-1]))).stdout


@pytest.mark.parametrize("build_file", [build_pcap, build_pcapng])
def test_trailing_zeros_are_truncation_and_interior_zeros_are_corruption(build_file, write_capture):
    result = invoke_cli("convert", write_capture(build_file(TIMED_FRAMES) + bytes(3_000_000)))
    assert "ends in zeros" in result.stderr
    assert result.stdout == invoke_cli("convert", write_capture(build_file(TIMED_FRAMES))).stdout
    assert (
        "run of zeros"
        in invoke_cli(
            "convert", write_capture(build_file(TIMED_FRAMES) + bytes(4096) + b"x"), expected_exit_code=2
        ).stderr
    )


@pytest.mark.parametrize("chunk_size", [1, 7, 16, 23, 50])
def test_concatenated_files_parse_with_any_chunk_size(chunk_size):
    assert meter_capture(FILE_VARIANTS["joined end to end"], chunk_size=chunk_size) == meter_capture(
        build_pcap(TIMED_FRAMES)
    )


def test_truncated_gzip_yields_complete_packets(write_capture):
    result = invoke_cli(
        "convert", write_capture(gzip.compress(build_pcap(TIMED_FRAMES), compresslevel=0)[:-30])
    )
    assert "cut off" in result.stderr
    assert result.stdout == invoke_cli("convert", write_capture(build_pcap(TIMED_FRAMES[:-1]))).stdout


def test_head_is_printed_only_with_packet_bytes_flag(write_capture):
    assert not any(
        "head" in record for record in invoke_cli_json("convert", write_capture(build_pcap(TIMED_FRAMES)))
    )
    records = invoke_cli_json("convert", write_capture(build_pcap(TIMED_FRAMES)), "--packet-bytes")
    assert [len(record["head"]) for record in records] == [640, 640]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (
            build_pcap([]) + struct.pack("<4I", START_TIMESTAMP, 0, 2**31, 2**31),
            "packet 1 claims 2,147,483,648 bytes, over",
        ),
        (build_pcapng([]) + struct.pack("<3I", 6, 2**31, 0), "claims 2,147,483,648 bytes"),
        (build_pcapng([]) + build_pcapng_block(6, struct.pack("<5I", 2, 0, 0, 0, 0)), "no known interface"),
        (
            build_pcapng([]) + build_pcapng_block(3, struct.pack("<I", 60) + build_client_frame(SYN)),
            "no usable time",
        ),
        (build_pcap(TIMED_FRAMES, link_type=127), "link type"),
    ],
    ids=["huge packet", "huge block", "no interface", "no time", "radio"],
)
def test_invalid_capture_is_rejected_with_reason(content, expected_message, write_capture):
    assert expected_message in invoke_cli_error("convert", write_capture(content))
