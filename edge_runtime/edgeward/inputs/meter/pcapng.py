"""Parses the pcapng format: sections, each with its own byte order, interfaces and packets."""

import struct

import numpy as np

from edgeward.inputs.meter.binary import read_host_u16, read_host_u32
from edgeward.inputs.meter.frames import MAX_PACKET_BYTES, MIN_RECORD_BYTES, CorruptCaptureError
from edgeward.jit.compiler import kernel

MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 12, 16_000_000
MAX_INTERFACES = 4096

_MAGIC = b"\n\r\r\n"
_BYTE_ORDERS = {b"\x1a\x2b\x3c\x4d": ">", b"\x4d\x3c\x2b\x1a": "<"}

# Block types.
_SECTION_HEADER, _INTERFACE_DESCRIPTION = 0x0A0D0D0A, 1
_OBSOLETE_PACKET, _SIMPLE_PACKET, _ENHANCED_PACKET = 2, 3, 6

_RESOLUTION_OPTION, _OFFSET_OPTION = 9, 14  # if_tsresol and if_tsoffset
_INTERFACE = np.dtype([("link_type", "i8"), ("ticks_per_second", "u8"), ("offset_seconds", "f8")])


def is_section_header(data: bytes, offset: int = 0) -> bool:
    return data.startswith(_MAGIC, offset) and data[offset + 8 : offset + 12] in _BYTE_ORDERS


class PcapngParser:
    """A CaptureParser for pcapng. A kernel parses runs of packets, and Python the rare metadata blocks."""

    def __init__(self) -> None:
        self._byte_order = "<"
        self._interfaces = np.zeros(0, _INTERFACE)
        self._packet_count = 0

    def __call__(self, data: bytes, frames: np.ndarray) -> tuple[int, int]:
        array, frame_count, offset = np.frombuffer(data, np.uint8), 0, 0
        while True:
            parsed_count, offset = _parse_packet_blocks(
                array, offset, self._byte_order == ">", self._interfaces, frames[frame_count:]
            )
            frame_count += parsed_count
            self._packet_count += parsed_count
            try:
                block_size = self._parse_metadata_block(data, offset)
            except (ValueError, struct.error) as error:
                raise CorruptCaptureError(f"the block after packet {self._packet_count:,} {error}") from None
            if not block_size:
                return frame_count, offset
            offset += block_size

    def _parse_metadata_block(self, data: bytes, offset: int) -> int:
        """Parse the block at which the kernel stopped. Return its size, or 0 if it is zeros or incomplete."""
        if offset + MIN_BLOCK_BYTES > len(data) or not any(data[offset : offset + MIN_RECORD_BYTES]):
            return 0
        if is_section_header(data, offset):
            self._byte_order = _BYTE_ORDERS[data[offset + 8 : offset + 12]]
            self._interfaces = self._interfaces[:0]
        block_type, block_size = struct.unpack_from(self._byte_order + "II", data, offset)
        if not MIN_BLOCK_BYTES <= block_size <= MAX_BLOCK_BYTES or block_size % 4:
            raise ValueError(
                f"claims {block_size:,} bytes; "
                f"expected a multiple of 4 from {MIN_BLOCK_BYTES} to {MAX_BLOCK_BYTES:,}"
            )
        if offset + block_size > len(data):
            return 0
        if block_type == _INTERFACE_DESCRIPTION:
            self._add_interface(data[offset + 8 : offset + block_size - 4])
        elif not is_section_header(data, offset):
            raise ValueError(
                f"is invalid: it refers to no known interface, is shorter than its packet, "
                f"or is over the limit of {MAX_PACKET_BYTES:,} bytes"
            )
        return block_size

    def _add_interface(self, body: bytes) -> None:
        """Append the interface that the `body` of an interface description block defines."""
        if len(self._interfaces) == MAX_INTERFACES:
            raise ValueError(f"is over the limit of {MAX_INTERFACES:,} interfaces")
        (link_type,) = struct.unpack_from(self._byte_order + "H", body)
        ticks_per_second, offset_seconds, position = 10**6, 0, 8
        while position + 4 < len(body):
            option_code, option_size = struct.unpack_from(self._byte_order + "HH", body, position)
            if option_code == _RESOLUTION_OPTION:
                ticks_per_second = (2 if body[position + 4] & 0x80 else 10) ** (body[position + 4] & 0x7F)
            elif option_code == _OFFSET_OPTION:
                (offset_seconds,) = struct.unpack_from(self._byte_order + "q", body, position + 4)
            position += 4 + option_size + -option_size % 4
        if ticks_per_second >= 2**64:
            raise ValueError("has a timestamp resolution of 2**64 or more ticks per second")
        interface = np.array((link_type, ticks_per_second, offset_seconds), _INTERFACE)
        self._interfaces = np.append(self._interfaces, interface)


@kernel
def _parse_packet_blocks(
    data: np.ndarray, offset: int, big_endian: bool, interfaces: np.ndarray, frames: np.ndarray
) -> tuple[int, int]:
    """Fill in `frames`, and return their count and the end offset.

    Stop at a section header, an interface description, or a block that is invalid or incomplete.
    """
    frame_count = 0
    while offset + MIN_BLOCK_BYTES <= len(data):
        block_type = read_host_u32(data, offset, big_endian)
        block_size = read_host_u32(data, offset + 4, big_endian)
        if block_type in (_SECTION_HEADER, _INTERFACE_DESCRIPTION):
            break
        if block_size < MIN_BLOCK_BYTES or block_size % 4 or offset + block_size > len(data):
            break
        if block_type in (_ENHANCED_PACKET, _OBSOLETE_PACKET):
            if block_size < 32:
                break
            if block_type == _ENHANCED_PACKET:
                interface_index = read_host_u32(data, offset + 8, big_endian)
            else:
                interface_index = read_host_u16(data, offset + 8, big_endian)
            captured_size = read_host_u32(data, offset + 20, big_endian)
            if interface_index >= len(interfaces) or captured_size > min(block_size - 32, MAX_PACKET_BYTES):
                break
            frame, interface = frames[frame_count], interfaces[interface_index]
            ticks = np.uint64(
                read_host_u32(data, offset + 12, big_endian) << 32
                | read_host_u32(data, offset + 16, big_endian)
            )
            tick_rate = interface.ticks_per_second
            frame.time = interface.offset_seconds + ticks // tick_rate + ticks % tick_rate / tick_rate
            frame.start, frame.end = offset + 28, offset + 28 + captured_size
            frame.wire_length = read_host_u32(data, offset + 24, big_endian)
            frame.link_type = interface.link_type
            frame_count += 1
        elif block_type == _SIMPLE_PACKET and block_size >= 16:  # no timestamp: it is counted as discarded
            frames[frame_count].time = np.nan
            frame_count += 1
        offset += block_size
    return frame_count, offset
