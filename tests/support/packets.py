"""Builds packets and capture files in memory. None of them is ever sent."""

import ipaddress
import struct

from edgeward.inputs.meter.flow_meter import FlowMeter
from edgeward.inputs.meter.frames import parse_frame_blocks
from edgeward.inputs.meter.pcap import PcapParser
from edgeward.records.conversion import build_flow_records
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter

START_TIMESTAMP = 1_700_000_000
FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
DEVICE, SERVER = "192.168.1.20", "203.0.113.9"
DEVICE_6, SERVER_6 = "fd00::20", "2001:db8::9"
DEVICE_MAC, ROUTER_MAC = "02:00:00:00:00:20", "02:00:00:00:00:01"


def build_ip(src, dst, protocol, body, *, identification=0, fragment=0, ttl=64, options=b""):
    """Build an IPv4 or IPv6 packet, depending on the form of `src`."""
    addresses = ipaddress.ip_address(src).packed + ipaddress.ip_address(dst).packed
    if ":" in src:
        return struct.pack(">IHBB", 6 << 28 | identification, len(body), protocol, ttl) + addresses + body
    size = 20 + len(options)
    checksum = identification ^ ttl  # invalid, but it varies with the header
    fields = (0x40 | size // 4, 0, size + len(body), identification, fragment, ttl, protocol, checksum)
    return struct.pack(">BBHHHBBH", *fields) + addresses + options + body


def build_tcp(src_port, dst_port, flags, payload=b"", *, seq=0, options=b""):
    fields = (src_port, dst_port, seq, seq, (5 + len(options) // 4) << 4, flags, 1024, src_port, 0)
    return struct.pack(">HHIIBBHHH", *fields) + options + payload


def build_udp(src_port, dst_port, payload=b""):
    return struct.pack(">4H", src_port, dst_port, 8 + len(payload), src_port) + payload


def pack_mac(text):
    return bytes.fromhex(text.replace(":", ""))


def get_ethertype(packet):
    return b"\x86\xdd" if packet[0] >> 4 == 6 else b"\x08\x00"


def build_ethernet(packet, src=DEVICE_MAC, dst=ROUTER_MAC, tags=b""):
    return (pack_mac(dst) + pack_mac(src) + tags + get_ethertype(packet) + packet).ljust(60, b"\0")


ETHERNET_ADDRESSES = pack_mac(ROUTER_MAC) + pack_mac(DEVICE_MAC)
BOTH_MACS, SOURCE_MAC_ONLY, NO_MACS = (DEVICE_MAC, ROUTER_MAC), (DEVICE_MAC, None), (None, None)
ENCAPSULATIONS = {  # name: (link type, function that wraps an IP packet, expected MACs)
    "ethernet": (1, build_ethernet, BOTH_MACS),
    "vlan": (1, lambda packet: build_ethernet(packet, tags=b"\x81\x00\x00\x07"), BOTH_MACS),
    "stacked": (
        1,
        lambda packet: build_ethernet(packet, tags=b"\x88\xa8\x00\x07\x81\x00\x00\x08"),
        BOTH_MACS,
    ),
    "snap": (1, lambda packet: build_ethernet(packet, tags=b"\x00\x50\xaa\xaa\x03\x00\x00\x00"), BOTH_MACS),
    "pppoe": (
        1,
        lambda packet: (
            ETHERNET_ADDRESSES
            + b"\x88\x64\x11\0\0\1\0\x40\0"
            + (b"\x21" if packet[0] < 96 else b"\x57")
            + packet
        ),
        BOTH_MACS,
    ),
    "mpls": (1, lambda packet: ETHERNET_ADDRESSES + b"\x88\x47\0\1\0\x40\0\1\1\x40" + packet, BOTH_MACS),
    "cooked": (
        113,
        lambda packet: b"\0\0\0\1\0\6" + pack_mac(DEVICE_MAC) + bytes(2) + get_ethertype(packet) + packet,
        SOURCE_MAC_ONLY,
    ),
    "cooked 2": (
        276,
        lambda packet: (
            get_ethertype(packet) + bytes(6) + b"\0\1\0\6" + pack_mac(DEVICE_MAC) + bytes(2) + packet
        ),
        SOURCE_MAC_ONLY,
    ),
    "loopback": (0, lambda packet: b"\2\0\0\0" + packet, NO_MACS),
    "raw": (101, lambda packet: packet, NO_MACS),
}


def build_client_frame(flags, payload=b"", *, ports=(41040, 1883), **fields):
    """Build a TCP frame from DEVICE to SERVER. `ports` is (client port, server port)."""
    return build_ethernet(build_ip(DEVICE, SERVER, 6, build_tcp(*ports, flags, payload, **fields)))


def build_server_frame(flags, payload=b"", *, ports=(41040, 1883), **fields):
    """Build a TCP frame from SERVER to DEVICE. `ports` is (client port, server port)."""
    return build_ethernet(
        build_ip(SERVER, DEVICE, 6, build_tcp(*ports[::-1], flags, payload, **fields)), ROUTER_MAC, DEVICE_MAC
    )


def build_dns_response(name, address):
    """Build a response that resolves `name` to `address` through a CNAME, with name compression."""
    packed = ipaddress.ip_address(address).packed
    type_code = 1 if len(packed) == 4 else 28
    question = b"".join(bytes([len(label)]) + label for label in name.split(b".")) + b"\0"
    alias = b"\xc0\x0c" + struct.pack(">HHIH", 5, 1, 60, 6) + b"\x03cdn\xc0\x0c"
    record = b"\x03cdn\xc0\x0c" + struct.pack(">HHIH", type_code, 1, 60, len(packed)) + packed
    return (
        struct.pack(">6H", 7, 0x8180, 1, 2, 0, 0)
        + question
        + struct.pack(">HH", type_code, 1)
        + alias
        + record
    )


def build_pcap(timed_frames, link_type=1, byte_order="<", ticks_per_second=10**6, snapshot_length=None):
    """Build a pcap file from `timed_frames`: pairs of seconds after START_TIMESTAMP and a frame."""
    magic_number = 0xA1B2C3D4 if ticks_per_second == 10**6 else 0xA1B23C4D
    chunks = [struct.pack(byte_order + "IHH4I", magic_number, 2, 4, 0, 0, 2**18, link_type)]
    for time, frame in timed_frames:
        seconds, ticks = divmod(round(time * ticks_per_second), ticks_per_second)
        captured = frame[:snapshot_length]
        header = struct.pack(byte_order + "4I", START_TIMESTAMP + seconds, ticks, len(captured), len(frame))
        chunks += header, captured
    return b"".join(chunks)


def build_pcapng_block(type_code, body, byte_order="<"):
    body += bytes(-len(body) % 4)
    size = struct.pack(byte_order + "I", len(body) + 12)
    return struct.pack(byte_order + "I", type_code) + size + body + size


def build_pcapng(timed_frames, link_type=1, byte_order="<", resolution=6, offset=0):
    """Build a pcapng file whose packets are on a second interface, after a block of another type."""
    ticks_per_second = (2 if resolution & 0x80 else 10) ** (resolution & 0x7F)
    options = struct.pack(byte_order + "HHB3xHHq4x", 9, 1, resolution, 14, 8, offset)
    blocks = [
        (0x0A0D0D0A, struct.pack(byte_order + "IHHq", 0x1A2B3C4D, 1, 0, -1)),
        (1, struct.pack(byte_order + "HHI", 127, 0, 0)),
        (1, struct.pack(byte_order + "HHI", link_type, 0, 0) + options),
        (4, bytes(4)),
    ]
    for time, frame in timed_frames:
        timestamp_halves = divmod(
            (START_TIMESTAMP - offset) * ticks_per_second + round(time * ticks_per_second), 2**32
        )
        blocks.append(
            (6, struct.pack(byte_order + "5I", 1, *timestamp_halves, len(frame), len(frame)) + frame)
        )
    return b"".join(build_pcapng_block(*block, byte_order) for block in blocks)


def meter_capture(capture, *, chunk_size=None, rejections=None, **meter_options):
    """Meter the bytes of a pcap file, and return its flow records sorted by start time."""
    meter, chunk_size = FlowMeter(**meter_options), chunk_size or len(capture)
    chunks = (capture[offset : offset + chunk_size] for offset in range(0, len(capture), chunk_size))
    blocks = parse_frame_blocks(PcapParser(), chunks)
    batches = [flows for block in blocks for flows in meter.process_block(block)]
    batches += meter.flush_reports()
    meter.report_rejections(rejections or RejectionCounter(), "capture")
    return sorted(build_flow_records(FlowBatch.concatenate_batches(batches)), key=lambda record: record.ts)


def meter_frames(*frames, **options):
    """Meter `frames` at 10 ms intervals, and return the flow records."""
    return meter_capture(build_pcap((i / 100, frame) for i, frame in enumerate(frames)), **options)
