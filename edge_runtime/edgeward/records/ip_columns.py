"""Parses a column of IP addresses. IPv4 is parsed in a kernel, as every address of a scan misses a cache."""

from collections.abc import Sequence

import numpy as np

from edgeward.base.addresses import pack_ip
from edgeward.jit.compiler import kernel

_ZERO, _DOT, _LINE_FEED = b"0.\n"


def pack_ip_column(texts: Sequence[str]) -> np.ndarray:
    """Return `pack_ip` of each of `texts`, as uint8 [n, 16]. Raise ValueError if one is not an address."""
    packed = np.zeros((len(texts), 16), np.uint8)
    lines = "\n".join([*texts, ""])
    if lines.count("\n") != len(texts):  # a text contains a line feed: empty lines leave all to `pack_ip`
        lines = "\n" * len(texts)
    unparsed_indices = _parse_ipv4_lines(
        np.frombuffer(lines.encode(errors="replace"), np.uint8), packed
    ).tolist()
    if unparsed_indices:
        addresses = b"".join([pack_ip(texts[i]) for i in unparsed_indices])
        packed[unparsed_indices] = np.frombuffer(addresses, np.uint8).reshape(-1, 16)
    return packed


@kernel
def _parse_ipv4_lines(lines: np.ndarray, packed: np.ndarray) -> np.ndarray:
    """Write each of `lines` that is an IPv4 address to `packed`, and return the indices of the others."""
    unparsed_indices, unparsed_count, offset = np.empty(len(packed), np.int64), 0, 0
    for i in range(len(packed)):
        is_valid = True
        for octet_index in range(4):
            start, octet = offset, 0
            while _ZERO <= lines[offset] <= _ZERO + 9 and offset < start + 3:
                offset, octet = offset + 1, 10 * octet + lines[offset] - _ZERO
            has_leading_zero = lines[start] == _ZERO and offset > start + 1
            terminator = _DOT if octet_index < 3 else _LINE_FEED
            if offset == start or has_leading_zero or octet > 255 or lines[offset] != terminator:
                is_valid = False
                break
            offset, packed[i, 12 + octet_index] = offset + 1, octet
        if is_valid:
            packed[i, 10] = packed[i, 11] = 255
        else:
            while lines[offset] != _LINE_FEED:
                offset += 1
            unparsed_indices[unparsed_count], unparsed_count, offset = i, unparsed_count + 1, offset + 1
    return unparsed_indices[:unparsed_count]
