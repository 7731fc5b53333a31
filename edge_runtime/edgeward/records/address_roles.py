"""Classifies IP addresses by their role at the site, and computes their hash table keys."""

import ipaddress
from collections.abc import Iterable

import numpy as np

from edgeward.base.addresses import pack_ip
from edgeward.jit.compiler import kernel
from edgeward.jit.hashing import hash_pair

REMOTE, HOME, MULTICAST, BROADCAST = range(4)


class AddressClassifier:
    """Distinguishes addresses in `home_networks` from remote, multicast and broadcast addresses."""

    def __init__(self, home_networks: Iterable[str]) -> None:
        networks = [ipaddress.ip_network(text, strict=False) for text in home_networks]
        subnets = [network for network in networks if network.version == 4 and network.prefixlen <= 30]
        roles_by_network = [  # the first match applies
            ("255.255.255.255", BROADCAST),
            ("224.0.0.0/4", MULTICAST),
            ("ff00::/8", MULTICAST),
            *((str(network.broadcast_address), BROADCAST) for network in subnets),
            *((str(network), HOME) for network in networks),
        ]
        rules = [(*_pack_network(text), role) for text, role in roles_by_network]
        # A wide range such as 10/8 holds many unlisted subnets, nearly always /24, so .255 is broadcast.
        last_octet = np.frombuffer(bytes(15) + b"\xff", np.uint64)
        wide_subnets = [_pack_network(str(network)) for network in subnets if network.prefixlen <= 16]
        rules[:0] = [(base | last_octet, mask | last_octet, BROADCAST) for base, mask in wide_subnets]
        self._bases, self._masks, self._roles = (np.array(column) for column in zip(*rules, strict=True))

    def classify_addresses(self, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the role (uint8 [n]) and the key (uint64 [n]) of each of `addresses` (uint8 [n, 16]).

        A key is a hash of the address. Its lowest bit is set if the role is HOME.
        """
        words = np.array(addresses.view(np.uint64), order="C")
        return _match_rules(words, self._bases, self._masks, self._roles)


def _pack_network(cidr: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the base address and the mask of the network `cidr`, each as two 64-bit words."""
    network = ipaddress.ip_network(cidr)
    mask = network.netmask.packed.rjust(16, b"\xff")
    return np.frombuffer(pack_ip(str(network.network_address)), np.uint64), np.frombuffer(mask, np.uint64)


@kernel
def _match_rules(
    words: np.ndarray, bases: np.ndarray, masks: np.ndarray, rule_roles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    roles = np.zeros(len(words), np.uint8)
    keys = np.empty(len(words), np.uint64)
    for i in range(len(words)):
        high, low = words[i, 0], words[i, 1]
        for rule in range(len(rule_roles)):
            if low & masks[rule, 1] == bases[rule, 1] and high & masks[rule, 0] == bases[rule, 0]:
                roles[i] = rule_roles[rule]
                break
        keys[i] = hash_pair(high, low) | np.uint64(roles[i] == HOME)
    return roles, keys
