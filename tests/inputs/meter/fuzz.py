"""Fuzzes the meter with corrupt packets and files. Needs NUMBA_BOUNDSCHECK=1 and an empty EDGEWARD_CACHE_DIR.

Usage: fuzz.py ITERATIONS [SEED]. Each iteration tests one frame, and every twentieth also a file.
"""

import contextlib
import random
import struct
import sys

import numpy as np

from edgeward.inputs.meter.binary import read_u8
from edgeward.inputs.meter.flow_meter import FlowMeter
from edgeward.inputs.meter.frames import FRAME, CorruptCaptureError, FrameBlock, parse_frame_blocks
from edgeward.inputs.meter.link_layer import SUPPORTED_LINK_TYPES
from edgeward.inputs.meter.pcap import PcapParser
from edgeward.inputs.meter.pcapng import PcapngParser
from edgeward.records.conversion import encode_json_lines
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.payloads import decode_json_lines
from edgeward.records.rejections import RejectionCounter
from support.packets import (
    ACK,
    DEVICE,
    DEVICE_6,
    ENCAPSULATIONS,
    SERVER,
    SERVER_6,
    START_TIMESTAMP,
    SYN,
    build_dns_response,
    build_ethernet,
    build_ip,
    build_pcap,
    build_pcapng,
    build_tcp,
    build_udp,
)

DNS_RESPONSE = build_dns_response(b"broker.example.com", SERVER)
PACKETS = [
    build_ip(
        DEVICE,
        SERVER,
        6,
        build_tcp(1, 2, SYN, b"hello", options=b"\2\4\5\xb4\1\1\x08\x0a" + bytes(8)),
        options=bytes(8),
    ),
    build_ip(SERVER, DEVICE, 17, build_udp(53, 9, DNS_RESPONSE)),
    build_ip(SERVER, DEVICE, 6, build_tcp(53, 9, ACK, b"\0\0" + DNS_RESPONSE)),
    build_ip(
        SERVER_6, DEVICE_6, 17, build_udp(53, 9, build_dns_response(b".".join([b"x" * 63] * 4), SERVER_6))
    ),
    build_ip(DEVICE, SERVER, 17, build_udp(68, 67, bytes(30)), fragment=1 << 13),
    build_ip(DEVICE, SERVER, 1, b"\x08" + bytes(20)),
    build_ip(
        DEVICE_6, SERVER_6, 0, b"\x2c\0" + bytes(6) + struct.pack(">BxHI", 51, 1, 9) + b"\x3a\1" + bytes(30)
    ),
]
# Values that select a branch in a parser: versions, header lengths, protocols and DNS label types.
SIGNIFICANT_BYTES = [0, 1, 2, 4, 5, 6, 8, 17, 43, 44, 51, 53, 58, 63, 64]
SIGNIFICANT_BYTES += [0x45, 0x4F, 0x60, 0x80, 0xC0, 0xF0, 0xFF]


def corrupt_bytes(content, rng):
    """Return `content` with up to 16 bytes overwritten, and truncated half of the time."""
    data = bytearray(content)
    for _ in range(rng.choice([0, 1, 1, 2, 4, 16])):
        data[rng.randrange(len(data))] = rng.choice([rng.choice(SIGNIFICANT_BYTES), rng.randrange(256)])
    return bytes(data[: rng.choice([None, rng.randrange(len(data))])])


def generate_frame_block(timestamp, rng):
    """Return a block that is exactly one corrupt frame, so any read past the frame is out of bounds."""
    link_type, encapsulate, _ = rng.choice(list(ENCAPSULATIONS.values()))
    data = np.frombuffer(corrupt_bytes(encapsulate(rng.choice(PACKETS)), rng), np.uint8)
    link_type = link_type if rng.random() < 0.9 else rng.choice(SUPPORTED_LINK_TYPES)
    return FrameBlock(
        data, np.array([(timestamp, 0, len(data), rng.choice([len(data), 0, 2**32 - 1]), link_type)], FRAME)
    )


def generate_file_blocks(rng):
    """Yield the blocks of a corrupt pcap or pcapng file, parsed in two chunks."""
    parser_class, build_file, magic_size = rng.choice(
        [(PcapParser, build_pcap, 4), (PcapngParser, build_pcapng, 12)]
    )
    valid_file = build_file(
        [(i, build_ethernet(rng.choice(PACKETS))[:70]) for i in range(3)], byte_order=rng.choice("<>")
    )
    content = valid_file[:magic_size] + corrupt_bytes(valid_file[magic_size:], rng)
    split_offset = rng.randrange(len(content))
    with contextlib.suppress(CorruptCaptureError):
        yield from parse_frame_blocks(parser_class(), [content[:split_offset], content[split_offset:]])


def count_valid_packets(batches):
    """Assert that a gateway would accept every flow in `batches`, and return their packet count."""
    records, errors, *_ = decode_json_lines(encode_json_lines(FlowBatch.concatenate_batches(batches)))
    assert errors == []
    return sum(record.src_pkts + record.dst_pkts for record in records)


def main(iteration_count, seed=0):
    with contextlib.suppress(IndexError):
        read_u8(np.frombuffer(bytes(8), np.uint8)[:4], 5)
        sys.exit("bounds checks are off: set NUMBA_BOUNDSCHECK=1")
    rng = random.Random(seed)
    meter = FlowMeter(packet_bytes=True, max_open_reports=256)
    rejections = RejectionCounter()
    frame_count = packet_count = 0
    for i in range(iteration_count):
        for block in [
            generate_frame_block(START_TIMESTAMP + i / 1000, rng),
            *(generate_file_blocks(rng) if i % 20 == 0 else ()),
        ]:
            frame_count += len(block.frames)
            if batches := list(meter.process_block(block)):
                packet_count += count_valid_packets(batches)
    packet_count += count_valid_packets(list(meter.flush_reports()))
    meter.report_rejections(rejections, "fuzz")
    assert packet_count + rejections.rejected_count + rejections.skipped.total() == frame_count
    print(f"{frame_count} frames, {packet_count} in flows")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
