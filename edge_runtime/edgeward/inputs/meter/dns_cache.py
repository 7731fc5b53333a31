"""Caches DNS responses, to map a device and a server address to the name that the device resolved."""

from typing import NamedTuple

import numpy as np

from edgeward.inputs.meter.binary import Struct, read_u8, read_u16, read_u32, read_u64, to_int64
from edgeward.inputs.meter.hash_keys import combine_hashes, compute_slot_key, hash_address
from edgeward.inputs.meter.packets import IPV4_MAPPED_PREFIX
from edgeward.jit.compiler import kernel
from edgeward.jit.slot_table import SlotTable, create_slot_table, find_key, find_or_insert_key
from edgeward.records.protocols import TCP

DNS_PORT = 53
MAX_NAME_BYTES = 255
_TYPE_A, _TYPE_AAAA = 1, 28
_COMPRESSION_POINTER = 0xC0
_DOT, _REPLACEMENT_CHARACTER = ord("."), ord("?")


class DnsCache(NamedTuple):
    """Two tables: (device, address) to name key, and name key to text.

    Names are referenced by key and not by slot, so that an evicted name cannot alias its replacement.
    """

    answer_slots: SlotTable
    name_keys: np.ndarray  # [answer slots]
    name_slots: SlotTable
    names: np.ndarray  # [name slots, MAX_NAME_BYTES] zero-padded ASCII
    name_buffer: np.ndarray  # [MAX_NAME_BYTES + 1] the name that is being parsed


def create_dns_cache() -> DnsCache:
    answer_slots, name_slots = create_slot_table(32768), create_slot_table(8192)
    return DnsCache(
        answer_slots=answer_slots,
        name_keys=np.zeros(len(answer_slots.keys), np.uint64),
        name_slots=name_slots,
        names=np.zeros((len(name_slots.keys), MAX_NAME_BYTES), np.uint8),
        name_buffer=np.zeros(MAX_NAME_BYTES + 1, np.uint8),
    )


def get_names(cache: DnsCache, name_keys: np.ndarray, now: float) -> np.ndarray:
    """Return an object array with the name for each of `name_keys`, or None if it is not cached."""
    slots, inverse = np.unique(_refresh_keys(cache.name_slots, name_keys, now), return_inverse=True)
    names = cache.names.view(f"S{MAX_NAME_BYTES}")[slots, 0].astype(str).astype(object)
    names[slots < 0] = None
    return names[inverse]


@kernel
def find_server_name(cache: DnsCache, packet: Struct, client_side: int, seed: int) -> np.uint64:
    """Return the key of the name that `client_side` of `packet` resolved to the other side, or 0."""
    server_hash = hash_address(seed, packet.ip[1 - client_side, 0], packet.ip[1 - client_side, 1])
    for device_hash in _hash_device_identities(packet, client_side, seed):
        slot = _refresh_key(cache.answer_slots, compute_slot_key(device_hash, server_hash), packet.timestamp)
        if slot >= 0:
            return cache.name_keys[slot]
    return np.uint64(0)


@kernel
def record_dns_response(cache: DnsCache, data: np.ndarray, packet: Struct, seed: int) -> None:
    """Map each A and AAAA address in a `packet` from port 53 to the queried name, ignoring aliases."""
    start = to_int64(packet.payload_offset + (2 if packet.protocol == TCP else 0))
    end = to_int64(packet.end)
    if start + 12 > end or read_u16(data, start + 2) & 0xF80F != 0x8000 or read_u16(data, start + 4) != 1:
        return  # not a successful response to a standard query with one question
    offset, name_key = _skip_name(data, start + 12, end) + 4, np.uint64(0)
    for _ in range(read_u16(data, start + 6)):
        offset = _skip_name(data, offset, end) + 10
        if offset > end or offset + read_u16(data, offset - 2) > end:
            return
        record_type, record_size = read_u16(data, offset - 10), read_u16(data, offset - 2)
        if (record_type == _TYPE_A and record_size == 4) or (record_type == _TYPE_AAAA and record_size == 16):
            name_key = name_key or _store_name(cache, data, start + 12, packet.timestamp, seed)
            if record_size == 4:
                high, low = 0, IPV4_MAPPED_PREFIX | read_u32(data, offset)
            else:
                high, low = read_u64(data, offset), read_u64(data, offset + 8)
            for device_hash in _hash_device_identities(packet, 1, seed):
                key = compute_slot_key(device_hash, hash_address(seed, high, low))
                slot, _ = find_or_insert_key(cache.answer_slots, key, packet.timestamp)
                cache.name_keys[slot] = name_key
        offset += record_size


@kernel
def _hash_device_identities(packet: Struct, side: int, seed: int) -> tuple[int, int]:
    """Hash a device's IP address and, if known, its MAC: it may query over IPv6 and connect over IPv4."""
    address_hash = hash_address(seed, packet.ip[side, 0], packet.ip[side, 1])
    return address_hash, combine_hashes(seed, packet.mac[side]) if packet.mac[side] else address_hash


@kernel
def _skip_name(data: np.ndarray, offset: int, end: int) -> int:
    """Return the offset after the name at `offset`. It exceeds `end` if the name is truncated."""
    while offset < end and 0 < read_u8(data, offset) < _COMPRESSION_POINTER:
        offset += 1 + read_u8(data, offset)
    return offset + (2 if offset < end and read_u8(data, offset) else 1)


@kernel
def _store_name(cache: DnsCache, data: np.ndarray, offset: int, timestamp: float, seed: int) -> np.uint64:
    """Store the name at `offset`, which must end inside the packet. Return its key, or 0 if it is invalid."""
    buffer, length, digest = cache.name_buffer, 0, seed
    while read_u8(data, offset):
        label_length = read_u8(data, offset)
        if label_length > 63 or length + label_length > MAX_NAME_BYTES:
            return np.uint64(0)
        for i in range(label_length):
            byte = read_u8(data, offset + 1 + i)
            byte = byte + 32 if 65 <= byte <= 90 else byte  # lower case, because resolvers randomise it
            buffer[length + i] = byte if 32 < byte < 127 and byte != _DOT else _REPLACEMENT_CHARACTER
        buffer[length + label_length] = _DOT
        length, offset = length + label_length + 1, offset + label_length + 1
    if not length:
        return np.uint64(0)
    buffer[length - 1] = 0
    for i in range(length):
        digest = combine_hashes(digest, to_int64(buffer[i]))
    key = compute_slot_key(digest, length)
    slot, _ = find_or_insert_key(cache.name_slots, key, timestamp)
    for i in range(MAX_NAME_BYTES):
        cache.names[slot, i] = buffer[i] if i < length else 0
    return key


@kernel
def _refresh_keys(table: SlotTable, keys: np.ndarray, now: float) -> np.ndarray:
    slots = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        slots[i] = _refresh_key(table, keys[i], now)
    return slots


@kernel
def _refresh_key(table: SlotTable, key: np.uint64, now: float) -> int:
    """Return the slot of `key`, or -1. A hit updates the access time, which delays eviction."""
    return find_or_insert_key(table, key, now)[0] if key and find_key(table, key) >= 0 else -1
