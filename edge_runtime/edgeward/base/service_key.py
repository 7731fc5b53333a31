"""Packs an IP protocol and a port into one integer, the service key. Baselines and snapshots store it."""

_PORT_BITS = 16


def encode_service_key(protocol: int, port: int) -> int:
    """Return the key of `port` (0 to 65,535) under the IP protocol number `protocol`."""
    return protocol << _PORT_BITS | port


def decode_service_key(service_key: int) -> tuple[int, int]:
    """Return the protocol and the port of `service_key`, ignoring any flag bits above the protocol."""
    return service_key >> _PORT_BITS & 0xFF, service_key & 0xFFFF
