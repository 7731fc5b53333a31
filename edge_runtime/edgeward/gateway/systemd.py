"""Implement systemd's notification protocol, for readiness, status and the watchdog."""

import os
import socket
from contextlib import suppress


def send_notification(*assignments: str) -> None:
    """Send `assignments`, such as `READY=1`, to `$NOTIFY_SOCKET`. Do nothing if that is unset or fails."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):  # the abstract socket namespace
            address = "\0" + address[1:]
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, suppress(OSError):
            sock.setblocking(False)
            sock.sendto("\n".join(assignments).encode(), address)
