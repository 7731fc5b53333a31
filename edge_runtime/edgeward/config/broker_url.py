"""Parse the `broker` setting."""

import ipaddress
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}


class BrokerAddress(NamedTuple):
    """The parts of a broker URL. `str` gives the URL back."""

    scheme: str
    host: str
    port: int

    @property
    def is_local(self) -> bool:
        """Whether `host` is a loopback address or a name of this machine."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host in ("localhost", socket.gethostname().lower())

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


def parse_broker_url(url: str) -> BrokerAddress:
    """Parse `url`, or raise ValueError. A bare `host` or `host:port` means `mqtt://`."""
    if "@" in url:
        raise ValueError("a broker's URL cannot hold a user or a password, as URLs end up in logs")
    try:
        parts = urlsplit(url if "://" in url else f"mqtt://{url}")
        if (
            parts.scheme in DEFAULT_PORTS
            and parts.hostname
            and parts.path in ("", "/")
            and parts.hostname.encode("idna")
        ):
            return BrokerAddress(parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme])
    except ValueError:
        pass
    raise ValueError(f"{url!r} is not a broker. Write it like mqtt://localhost:1883 or mqtts://host.")
