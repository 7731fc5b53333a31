"""Looks up and searches the baseline's devices, and groups their addresses into subnets."""

import ipaddress
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from edgeward.base.addresses import IPV4_MAPPED_PREFIX, format_ip, format_mac, pack_ip, split_ip_column
from edgeward.config.device_names import DeviceNames, normalize_address
from edgeward.detection.baseline.view import BaselineView

# Limits that keep the graph readable.
MAX_UNGROUPED_DEVICES = 60
MAX_SUBNETS = 24
MAX_SEARCH_RESULTS = 30
# The subnet sizes to try, narrowest first, as host bits for (IPv4, IPv6).
_HOST_BITS = ((4, 56), (8, 60), (8, 64), (12, 80), (16, 96), (24, 112), (32, 128))

Subnet = tuple[int, int]  # (the prefix of a 128-bit address, the number of host bits after it)


class DeviceIndex(NamedTuple):
    """The baseline's devices as parallel columns, sorted by `ids`."""

    ids: np.ndarray
    addresses: list[bytes]
    macs: np.ndarray
    silent: np.ndarray

    @classmethod
    def from_baseline(cls, baseline: BaselineView) -> "DeviceIndex":
        devices = baseline.get_device_columns()
        return cls(devices.ids, split_ip_column(devices.addresses), devices.macs, devices.is_silent)

    def find_indices(self, device_ids: np.ndarray) -> np.ndarray:
        """Return the index of each of `device_ids` in `self.ids`, or -1 if it is absent."""
        indices = np.searchsorted(self.ids, device_ids)
        return np.where(np.append(self.ids, np.uint64(0))[indices] == device_ids, indices, -1)

    def find_mac(self, address: str) -> str | None:
        """Return the MAC address of the device at `address`, or None unless exactly one device has it."""
        with suppress(ValueError):  # `address` may be a domain name
            if self.addresses.count(packed := pack_ip(address)) == 1:
                return format_mac(int(self.macs[self.addresses.index(packed)]))
        return None

    def search_devices(self, query: str, names: DeviceNames) -> list[dict[str, str | None]]:
        """Return the first devices whose name, IP address or MAC address contains `query`."""
        query = normalize_address(query) or query.strip().casefold()
        matches = []
        for packed, mac_value in sorted(zip(self.addresses, self.macs.tolist(), strict=True)):
            address, mac = format_ip(packed), format_mac(mac_value)
            name = names.get_name(address, mac)
            if query in f"{address}\n{mac or ''}\n{name or ''}".casefold():
                matches.append({"address": address, "mac": mac, "name": name})
                if len(matches) == MAX_SEARCH_RESULTS:
                    break
        return matches


def group_into_subnets(addresses: list[bytes]) -> list[Subnet | None]:
    """Return the subnet of each of `addresses`, using the narrowest size that gives at most `MAX_SUBNETS`.

    The result is None for an address that is alone in its subnet, and for all addresses if there are at most
    `MAX_UNGROUPED_DEVICES`.
    """
    if len(addresses) <= MAX_UNGROUPED_DEVICES:
        return [None] * len(addresses)
    address_values = [
        (int.from_bytes(address, "big"), not address.startswith(IPV4_MAPPED_PREFIX)) for address in addresses
    ]
    narrowest_blocks = {(value >> 4 << 4, is_v6) for value, is_v6 in address_values}
    host_bits = next(
        host_bits
        for host_bits in _HOST_BITS
        if len({(value >> host_bits[is_v6], is_v6) for value, is_v6 in narrowest_blocks}) <= MAX_SUBNETS
    )
    subnets = [(value >> host_bits[is_v6], host_bits[is_v6]) for value, is_v6 in address_values]
    subnet_sizes = Counter(subnets)
    return [subnet if subnet_sizes[subnet] > 1 else None for subnet in subnets]


def format_subnet(subnet: Subnet) -> str:
    """Return `subnet` in CIDR notation."""
    prefix, host_bits = subnet
    first_address = format_ip((prefix << host_bits).to_bytes(16, "big"))
    return f"{first_address}/{(128 if ':' in first_address else 32) - host_bits}"


def parse_address_range(cidr: str) -> tuple[bytes, bytes]:
    """Return the first and last packed address of `cidr`. Raise ValueError if it is not a network."""
    network = ipaddress.ip_network(cidr, strict=False)
    prefix = IPV4_MAPPED_PREFIX if network.version == 4 else b""
    return prefix + network.network_address.packed, prefix + network.broadcast_address.packed
