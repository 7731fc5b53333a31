"""Parses the address that the web server listens on."""

import ipaddress
from urllib.parse import urlsplit

DISABLED_VALUES = ("off", "false", "no")
DEFAULT_PORT = 8470


def parse_listen_address(text: str) -> tuple[str, int]:
    """Parse a port, an IP address or both into (host, port). Raise ValueError if `text` is invalid.

    The host defaults to 127.0.0.1, and the port to `DEFAULT_PORT`.
    """
    try:
        parts = urlsplit(f"//localhost:{text}" if text.isdigit() else f"//{text.removeprefix('http://')}")
        host = ipaddress.ip_address("127.0.0.1" if parts.hostname == "localhost" else parts.hostname or "")
        if parts.username is None and parts.path in ("", "/"):
            return str(host), DEFAULT_PORT if parts.port is None else parts.port
    except ValueError:
        pass
    raise ValueError("that is not an address to listen on. Write 127.0.0.1:8470, [::]:8470, a port, or off.")


def validate_listen_address(text: str) -> None:
    """Raise ValueError unless `text` is a listen address or one of `DISABLED_VALUES`."""
    if text.lower() not in DISABLED_VALUES:
        parse_listen_address(text)
