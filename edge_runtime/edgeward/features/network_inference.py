"""Infers a site's network from a sample of its connections, for when no address is in `home_networks`."""

import ipaddress
from collections import Counter
from collections.abc import Collection, Sequence

from edgeward.base.addresses import IPV4_MAPPED_PREFIX, format_ip, pack_ip

_MIN_COVERAGE = 0.9  # the fraction of the connections that must have an endpoint in the site's block
_MIN_PEER_BLOCK_COUNT = 4  # with fewer, the block could as well be the server of a site that has one range
_MIN_INTERNAL_FRACTION, _MIN_INTERNAL_HOST_COUNT = 0.5, 3
# Not routed on the internet, so all of such a range is inside the network that uses a part of it.
_UNROUTED_NETWORKS = tuple(map(ipaddress.IPv4Network, ("100.64.0.0/10", "198.18.0.0/15")))


def infer_home_network(
    connections: Sequence[tuple[bytes, bytes]], known_networks: Sequence[str]
) -> str | None:
    """Return the site's network in CIDR notation, or None if `connections` do not show it clearly.

    `connections` are pairs of packed addresses of one IP version. A block is a /16, or a /48 in IPv6. The
    site's block takes part in nearly every connection, and either has peers in many blocks or mostly talks
    to itself. If the inferred `known_networks` include one of this IP version, only a block that contains
    one of them is accepted, and it needs only half the connections.
    """
    block_pairs = [{_get_block(source), _get_block(target)} for source, target in connections]
    block_counts = Counter(block for pair in block_pairs for block in sorted(pair))
    known_addresses = [pack_ip(network.partition("/")[0]) for network in known_networks]
    for known_address in known_addresses:
        if 2 * block_counts[block := _get_block(known_address)] >= len(connections):
            return _find_enclosing_network({known_address, *_select_hosts(connections, block)})
    is_ipv4 = connections[0][0].startswith(IPV4_MAPPED_PREFIX)
    if any(address.startswith(IPV4_MAPPED_PREFIX) == is_ipv4 for address in known_addresses):
        return None
    (block, count), *peers = block_counts.most_common()
    hosts = _select_hosts(connections, block)
    is_internal = block_pairs.count({block}) >= _MIN_INTERNAL_FRACTION * len(connections)
    has_many_peers = len(peers) >= _MIN_PEER_BLOCK_COUNT and peers[0][1] < _MIN_COVERAGE * len(connections)
    if count < _MIN_COVERAGE * len(connections):
        return None
    if has_many_peers or (is_internal and len(hosts) >= _MIN_INTERNAL_HOST_COUNT):
        return _find_enclosing_network(hosts)
    return None


def find_enclosing_networks(addresses: Collection[bytes]) -> list[str]:
    """Return one network for each block of the packed `addresses`, the most populated first."""
    hosts_by_block: dict[bytes, list[bytes]] = {}
    for address in addresses:
        hosts_by_block.setdefault(_get_block(address), []).append(address)
    host_lists = sorted(hosts_by_block.values(), key=len, reverse=True)
    return list(dict.fromkeys(map(_find_enclosing_network, host_lists)))


def _select_hosts(connections: Sequence[tuple[bytes, bytes]], block: bytes) -> set[bytes]:
    return {address for pair in connections for address in pair if _get_block(address) == block}


def _get_block(address: bytes) -> bytes:
    return address[:14] if address.startswith(IPV4_MAPPED_PREFIX) else address[:6]


def _find_enclosing_network(hosts: Collection[bytes]) -> str:
    """Return the /24 or /64 of `hosts`, which share a block, or the whole block if they span several."""
    address = ipaddress.ip_address(format_ip(min(hosts)))
    for network in _UNROUTED_NETWORKS:
        if address in network:
            return str(network)
    subnet_bytes, subnet_length, block_length = (15, 24, 16) if address.version == 4 else (8, 64, 48)
    is_one_subnet = len({host[:subnet_bytes] for host in hosts}) == 1
    return str(
        ipaddress.ip_network((address, subnet_length if is_one_subnet else block_length), strict=False)
    )
