"""Access control for the web server: open on loopback, and protected by a password elsewhere."""

import base64
import hmac
import ipaddress
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from edgeward.base.errors import InputError
from edgeward.config.certificates import load_certificate
from edgeward.config.listen_address import parse_listen_address
from edgeward.config.settings import PageSettings

MIN_PASSWORD_BYTES = 12


class WebAccessPolicy:
    """The listen address, TLS context and credentials of the web server.

    The constructor raises InputError if `settings` would expose the page to the network without a password,
    or without TLS unless `allow_plaintext` is set.
    """

    def __init__(self, settings: PageSettings) -> None:
        self.host, self.port = parse_listen_address(settings.listen)
        self.tls_context = _create_tls_context(settings)
        self._credentials = _load_credentials(settings)
        if ipaddress.ip_address(self.host).is_loopback:
            return
        if not self._credentials:
            raise InputError(f"page.listen {settings.listen} is open to the network. Set page.password_file.")
        if not (self.tls_context or settings.allow_plaintext):
            raise InputError(
                "the page's password would cross the network in the clear. "
                "Set page.cert_file and page.key_file, or accept the risk with page.allow_plaintext."
            )

    def is_authorised(self, authorization: str) -> bool:
        """Return whether the `authorization` header has the right credentials, or none are required."""
        scheme, _, token = authorization.partition(" ")
        return not self._credentials or (
            scheme.lower() == "basic" and hmac.compare_digest(token.strip().encode(), self._credentials)
        )

    def is_allowed_host(self, host: str) -> bool:
        """Return whether a request with the Host header `host` is safe from DNS rebinding.

        An attacker's site can point its own domain at this machine, and so read a page that has no password.
        It cannot do that with an IP address or `localhost`, and a browser would not send our password to its
        domain.
        """
        try:
            hostname = urlsplit(f"//{host}").hostname or ""
            return bool(self._credentials or hostname == "localhost" or ipaddress.ip_address(hostname))
        except ValueError:
            return False


def _load_credentials(settings: PageSettings) -> bytes:
    """Return the expected Basic authentication token, or b"" if no password is configured."""
    if not settings.password_file:
        return b""
    with Path(settings.password_file).open("rb") as file:
        password = file.read(1024).removeprefix(b"\xef\xbb\xbf").strip()
    if len(password) < MIN_PASSWORD_BYTES or min(password) < ord(" "):
        raise InputError(
            f"{settings.password_file}: a password is one line of UTF-8, "
            f"of {MIN_PASSWORD_BYTES} characters or more"
        )
    return base64.b64encode(settings.username.encode() + b":" + password)


def _create_tls_context(settings: PageSettings) -> ssl.SSLContext | None:
    if not (settings.cert_file or settings.key_file):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_certificate(context, "page", settings.cert_file, settings.key_file)
    return context
