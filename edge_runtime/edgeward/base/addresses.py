"""Converts IP and MAC addresses between text and binary. Light commands import it, so it loads no NumPy."""

import socket
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"  # IPv4 addresses are stored in their IPv6-mapped form


@lru_cache(maxsize=8192)
def pack_ip(text: str) -> bytes:
    """Return the 16 bytes of the IPv4 or IPv6 address `text`. Raise ValueError if it is neither."""
    try:
        if ":" in text:
            return socket.inet_pton(socket.AF_INET6, text.partition("%")[0])
        return IPV4_MAPPED_PREFIX + socket.inet_pton(socket.AF_INET, text)
    except (OSError, ValueError):
        raise ValueError(f"{text[:60]!r} is not an IP address") from None


@lru_cache(maxsize=8192)
def format_ip(packed: bytes) -> str:
    """Return the text form of the 16-byte address `packed`."""
    if packed.startswith(IPV4_MAPPED_PREFIX):
        return socket.inet_ntop(socket.AF_INET, packed[12:])
    return socket.inet_ntop(socket.AF_INET6, packed)


def split_ip_column(column: "np.ndarray") -> list[bytes]:
    """Return one bytes object for each address in `column`, uint8 [n, 16]."""
    return column.view("V16")[:, 0].tolist()


@lru_cache(maxsize=4096)
def pack_mac(text: str) -> int:
    """Return the MAC address `text`, written with colons, hyphens or dots, as a 48-bit integer.

    Raise ValueError if it is not a MAC address.
    """
    try:
        octets = bytes.fromhex(text.translate({ord(separator): None for separator in ":-."}))
    except ValueError:
        octets = b""
    if len(octets) != 6:
        raise ValueError(f"{text[:60]!r} is not a MAC address")
    return int.from_bytes(octets, "big")


@lru_cache(maxsize=4096)
def format_mac(mac: int) -> str | None:
    """Return `mac` as colon-separated hexadecimal, or None for 0, which means unknown."""
    return mac.to_bytes(6, "big").hex(":") if mac else None
