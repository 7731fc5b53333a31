"""Parses the pcap format: a file header, then each packet after a header with its timestamp and lengths."""

import numpy as np

from edgeward.inputs.meter.binary import read_host_u32
from edgeward.inputs.meter.frames import MAX_PACKET_BYTES, CorruptCaptureError
from edgeward.jit.compiler import kernel

FILE_HEADER_BYTES, PACKET_HEADER_BYTES = 24, 16
_VARIANTS = {  # magic number: (timestamp ticks per second, packet header size)
    0xA1B2C3D4: (1e6, PACKET_HEADER_BYTES),
    0xA1B23C4D: (1e9, PACKET_HEADER_BYTES),
    0xA1B2CD34: (1e6, PACKET_HEADER_BYTES + 8),  # "modified" pcap, which FRITZ!Box routers write
}
_MAGIC_NUMBERS = tuple(_VARIANTS)
MAGICS = {  # a file's first four bytes: (is big-endian, ticks per second, packet header size)
    magic_number.to_bytes(4, byte_order): (byte_order == "big", *variant)
    for magic_number, variant in _VARIANTS.items()
    for byte_order in ("big", "little")
}


class PcapParser:
    """A CaptureParser for pcap. Concatenated files are parsed as one capture."""

    def __init__(self) -> None:
        self._layout: tuple[bool, float, int, int] | None = None  # an entry of MAGICS, and the link type
        self._packet_count = 0

    def __call__(self, data: bytes, frames: np.ndarray) -> tuple[int, int]:
        array, frame_count, offset = np.frombuffer(data, np.uint8), 0, 0
        while True:
            if self._layout is not None:
                parsed_count, offset, last_size = _parse_packets(
                    array, offset, *self._layout, frames[frame_count:]
                )
                frame_count += parsed_count
                self._packet_count += parsed_count
                if last_size > MAX_PACKET_BYTES:
                    raise CorruptCaptureError(
                        f"packet {self._packet_count + 1:,} claims {last_size:,} bytes, "
                        f"over the limit of {MAX_PACKET_BYTES:,}"
                    )
                if last_size:  # the remaining bytes start a packet, not another file
                    return frame_count, offset
            magic = data[offset : offset + 4]
            if magic not in MAGICS or offset + FILE_HEADER_BYTES > len(data):
                return frame_count, offset
            big_endian, ticks_per_second, header_size = MAGICS[magic]
            link_type = (
                int.from_bytes(data[offset + 20 : offset + 24], "big" if big_endian else "little") & 0xFFFF
            )
            self._layout = big_endian, ticks_per_second, header_size, link_type
            offset += FILE_HEADER_BYTES


@kernel
def _parse_packets(
    data: np.ndarray,
    offset: int,
    big_endian: bool,
    ticks_per_second: float,
    header_size: int,
    link_type: int,
    frames: np.ndarray,
) -> tuple[int, int, int]:
    """Fill in `frames`. Return their count, the end offset, and the captured size in the last header read."""
    frame_count = captured_size = 0
    while offset + header_size <= len(data):
        seconds, ticks = read_host_u32(data, offset, big_endian), read_host_u32(data, offset + 4, big_endian)
        captured_size = read_host_u32(data, offset + 8, big_endian)
        wire_length = read_host_u32(data, offset + 12, big_endian)
        if captured_size > MAX_PACKET_BYTES or offset + header_size + captured_size > len(data):
            break
        if captured_size == wire_length == 0 and (seconds in _MAGIC_NUMBERS or seconds == ticks == 0):
            break  # the next file's header, or a run of zeros
        frame = frames[frame_count]
        frame.time, frame.wire_length = seconds + ticks / ticks_per_second, wire_length
        frame.link_type = link_type
        frame.start = offset + header_size
        frame.end = offset = offset + header_size + captured_size
        frame_count += 1
    return frame_count, offset, captured_size
