"""Captures frames on a Linux interface through a memory-mapped ring buffer (AF_PACKET, TPACKET_V3)."""

import errno
import mmap
import select
import socket
import struct
import sys
from collections.abc import Iterator

import numpy as np

from edgeward.base.errors import EdgewardError, InputError
from edgeward.inputs.meter.binary import read_host_u16, read_host_u32, read_u8
from edgeward.inputs.meter.frames import FRAME, FrameBlock
from edgeward.inputs.meter.link_layer import ETHERNET, RAW_IP
from edgeward.jit.compiler import kernel

BLOCK_BYTES, BLOCK_COUNT = 1 << 17, 128  # a block fits the largest packet that offloading produces
BLOCK_TIMEOUT_MILLISECONDS = 100  # after this time, Linux releases a partly filled block

# From linux/if_packet.h, if_ether.h and if_arp.h.
_SOL_PACKET = 263
_PACKET_ADD_MEMBERSHIP, _PACKET_RX_RING, _PACKET_STATISTICS, _PACKET_VERSION = 1, 5, 6, 10
_TPACKET_V3, _PACKET_MR_PROMISC, _ETH_P_ALL, _PACKET_OUTGOING = 2, 1, 3, 4
_ARPHRD_ETHER, _ARPHRD_LOOPBACK = 1, 772
_TP_STATUS_KERNEL, _TP_STATUS_USER = 0, 1  # which side owns a block

_BLOCK_STATUS_OFFSET = 8
_BIG_ENDIAN = sys.byteorder == "big"


class LiveCapture:
    """A receive-only socket on the interface `name`.

    The interface is in promiscuous mode, which a mirror port requires, until the context exits.
    """

    def __init__(self, name: str) -> None:
        self.name, self._next_block_index = name, 0
        self._interface_index = _find_interface_index(name)
        try:
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)  # receives nothing until bound
        except PermissionError:
            raise InputError(
                f"capturing on {name} needs root or CAP_NET_RAW (in systemd: AmbientCapabilities=CAP_NET_RAW)"
            ) from None
        ring_request = struct.pack(
            "7I", BLOCK_BYTES, BLOCK_COUNT, BLOCK_BYTES, BLOCK_COUNT, BLOCK_TIMEOUT_MILLISECONDS, 0, 0
        )
        self._socket.setsockopt(_SOL_PACKET, _PACKET_VERSION, _TPACKET_V3)
        self._socket.setsockopt(_SOL_PACKET, _PACKET_RX_RING, ring_request)
        self._ring = mmap.mmap(self._socket.fileno(), BLOCK_BYTES * BLOCK_COUNT)
        self._bind_socket()

    def __enter__(self) -> "LiveCapture":
        return self

    def __exit__(self, *_: object) -> None:
        self._ring.close()
        self._socket.close()

    def read_blocks(self, timeout_seconds: float) -> Iterator[FrameBlock]:
        """Yield up to BLOCK_COUNT pending blocks, waiting at most `timeout_seconds` for the first."""
        if not select.select([self._socket], [], [], timeout_seconds)[0]:
            self._rebind_if_replaced()
        # A link that goes down sets an error, which wakes `select` until it is read. Linux resumes capturing.
        self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        for _ in range(BLOCK_COUNT):
            if not self.has_pending_block:
                return
            start = self._next_block_index * BLOCK_BYTES
            data = np.frombuffer(self._ring[start : start + BLOCK_BYTES], np.uint8)
            struct.pack_into("I", self._ring, start + _BLOCK_STATUS_OFFSET, _TP_STATUS_KERNEL)
            self._next_block_index = (self._next_block_index + 1) % BLOCK_COUNT
            yield FrameBlock(data, _parse_ring_block(data))

    @property
    def has_pending_block(self) -> bool:
        status_offset = self._next_block_index * BLOCK_BYTES + _BLOCK_STATUS_OFFSET
        return bool(struct.unpack_from("I", self._ring, status_offset)[0] & _TP_STATUS_USER)

    def read_drop_count(self) -> int:
        """Return how many packets Linux has dropped since the previous call, because the ring was full."""
        drop_count = struct.unpack("3I", self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 12))[1]
        return drop_count // 2 if self._socket.getsockname()[3] == _ARPHRD_LOOPBACK else drop_count

    def _bind_socket(self) -> None:
        self._socket.bind((self.name, _ETH_P_ALL))
        membership = struct.pack("iHH8x", self._interface_index, _PACKET_MR_PROMISC, 0)
        self._socket.setsockopt(_SOL_PACKET, _PACKET_ADD_MEMBERSHIP, membership)

    def _rebind_if_replaced(self) -> None:
        """Bind again if the interface has a new index, as a reconnected USB adapter or tunnel does."""
        try:
            interface_index = socket.if_nametoindex(self.name)
            if interface_index != self._interface_index:
                self._interface_index = interface_index
                self._bind_socket()
        except OSError as error:
            if error.errno not in (None, errno.ENODEV):
                raise EdgewardError(f"cannot resume capturing on {self.name}: {error}") from None


def _find_interface_index(name: str) -> int:
    if sys.platform != "linux":
        raise InputError("--interface needs Linux. On other systems, record with tcpdump and send the file.")
    indices_by_name = {interface_name: index for index, interface_name in socket.if_nameindex()}
    if name not in indices_by_name:
        raise InputError(f"there is no interface {name!r}. This machine has: {', '.join(indices_by_name)}")
    return indices_by_name[name]


@kernel
def _parse_ring_block(block: np.ndarray) -> np.ndarray:
    """Return the frames in `block`. Each packet follows a 48-byte tpacket3_hdr and a sockaddr_ll."""
    packet_count, offset = read_host_u32(block, 12, _BIG_ENDIAN), read_host_u32(block, 16, _BIG_ENDIAN)
    frames, frame_count = np.empty(packet_count, FRAME), 0
    for _ in range(packet_count):
        frame = frames[frame_count]
        hardware_type = read_host_u16(block, offset + 56, _BIG_ENDIAN)
        mac_offset = read_host_u16(block, offset + 24, _BIG_ENDIAN)
        if hardware_type in (_ARPHRD_ETHER, _ARPHRD_LOOPBACK):
            frame.link_type, start = ETHERNET, mac_offset
        else:
            frame.link_type, start = RAW_IP, read_host_u16(block, offset + 26, _BIG_ENDIAN)
        seconds = read_host_u32(block, offset + 4, _BIG_ENDIAN)
        frame.time = seconds + read_host_u32(block, offset + 8, _BIG_ENDIAN) / 1e9
        frame.start = offset + start
        frame.end = offset + mac_offset + read_host_u32(block, offset + 12, _BIG_ENDIAN)
        frame.wire_length = read_host_u32(block, offset + 16, _BIG_ENDIAN) - (start - mac_offset)
        # Loopback delivers each packet twice, so its outgoing copy is skipped.
        frame_count += hardware_type != _ARPHRD_LOOPBACK or read_u8(block, offset + 58) != _PACKET_OUTGOING
        offset += read_host_u32(block, offset, _BIG_ENDIAN)
    return frames[:frame_count]
