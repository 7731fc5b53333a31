"""Blocks of captured frames: the meter's input, from a capture file or a live interface."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

FRAME = np.dtype(
    [
        ("time", "f8"),  # epoch seconds; NaN if the capture has none
        ("start", "i4"),  # `start` and `end` are byte offsets into the block's data
        ("end", "i4"),
        ("wire_length", "i8"),  # exceeds end - start if the snapshot length truncated the frame
        ("link_type", "i8"),  # tcpdump.org's LINKTYPE number
    ]
)
MAX_PACKET_BYTES = 1_000_000
MIN_RECORD_BYTES = 16  # the smallest record that holds a frame, in any file format


class FrameBlock(NamedTuple):
    """A byte buffer, and the location of each frame in it."""

    data: np.ndarray  # [bytes] read-only
    frames: np.ndarray  # [frames] FRAME


class CorruptCaptureError(ValueError):
    """The remainder of a capture cannot be parsed."""


class TruncatedCaptureError(CorruptCaptureError):
    """A capture ends inside a packet. All earlier packets are valid."""


class CaptureParser(Protocol):
    """An incremental parser for one capture file format."""

    def __call__(self, data: bytes, frames: np.ndarray) -> tuple[int, int]:
        """Parse the complete records at the start of `data` into `frames`.

        Return the frame count and the number of bytes consumed. Stop at MIN_RECORD_BYTES zero bytes.
        """


def parse_frame_blocks(parser: CaptureParser, chunks: Iterable[bytes]) -> Iterator[FrameBlock]:
    """Yield one block for each of a file's `chunks`, which may have any size.

    Raise TruncatedCaptureError if the file ends inside a packet or in zeros, and CorruptCaptureError if it
    is invalid in another way.
    """
    remainder, chunks = b"", iter(chunks)
    for chunk in chunks:
        data = remainder + chunk
        frames = np.empty(len(data) // MIN_RECORD_BYTES, FRAME)
        frame_count, consumed_bytes = parser(data, frames)
        remainder = data[consumed_bytes:]
        yield FrameBlock(np.frombuffer(data, np.uint8), frames[:frame_count])
        if remainder.startswith(bytes(MIN_RECORD_BYTES)):
            if any(trailing.strip(b"\0") for trailing in chain([remainder], chunks)):
                raise CorruptCaptureError("it has a run of zeros where a packet should be")
            raise TruncatedCaptureError("the capture ends in zeros, as after a loss of power")
    if remainder:
        raise TruncatedCaptureError("the capture ends in the middle of a packet")
