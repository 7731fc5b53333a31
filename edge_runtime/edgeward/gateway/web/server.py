"""A small HTTP server with limits on connections, request size and request time."""

import io
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qsl

from edgeward.gateway.web.access import WebAccessPolicy

MAX_CONNECTIONS = 48
MAX_CONNECTIONS_PER_CLIENT = 16
MAX_REQUEST_BYTES = 32_768
REQUEST_TIMEOUT_SECONDS = 10.0
# The delay between connections. It bounds the CPU cost of many clients, and the rate of password guesses.
ACCEPT_INTERVAL_SECONDS = 0.02
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class HttpResponse(NamedTuple):
    """The status and body of a response. The server adds the headers."""

    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


RequestRouter = Callable[[str, dict[str, str]], HttpResponse]  # takes the path and query parameters


class BoundedHttpServer:
    """Serves each connection on its own thread, and uses no CPU while idle.

    The constructor starts listening at the address in `access`, and raises OSError if it cannot.
    """

    def __init__(self, access: WebAccessPolicy, route_request: RequestRouter) -> None:
        self.access, self.route_request = access, route_request
        family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
        self._socket = socket.create_server(
            (access.host, access.port),
            family=family,
            dualstack_ipv6=access.host == "::" and socket.has_dualstack_ipv6(),
        )
        scheme = "https" if access.tls_context else "http"
        host = f"[{access.host}]" if ":" in access.host else access.host
        self.url = f"{scheme}://{host}:{self._socket.getsockname()[1]}/"
        self._client_ips: list[str] = []  # the client address of each open connection
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # unblocks accept()
        self._socket.close()

    def _accept_connections(self) -> None:
        while self._socket.fileno() >= 0:
            with suppress(OSError):
                connection, (client_ip, *_) = self._socket.accept()
                if (
                    len(self._client_ips) < MAX_CONNECTIONS
                    and self._client_ips.count(client_ip) < MAX_CONNECTIONS_PER_CLIENT
                ):
                    self._start_connection_thread(connection, client_ip)
                else:
                    connection.close()
            time.sleep(ACCEPT_INTERVAL_SECONDS)

    def _start_connection_thread(self, connection: socket.socket, client_ip: str) -> None:
        self._client_ips.append(client_ip)
        try:
            threading.Thread(target=self._serve_connection, args=(connection, client_ip), daemon=True).start()
        except RuntimeError:  # the system cannot start another thread
            connection.close()
            self._client_ips.remove(client_ip)

    def _serve_connection(self, connection: socket.socket, client_ip: str) -> None:
        try:
            connection.settimeout(REQUEST_TIMEOUT_SECONDS)
            if self.access.tls_context:
                connection = self.access.tls_context.wrap_socket(connection, server_side=True)
            _RequestHandler(connection, client_ip, self)
        except OSError:
            pass  # a disconnect, a timeout or a failed TLS handshake
        finally:
            connection.close()
            self._client_ips.remove(client_ip)


class _RequestHandler(BaseHTTPRequestHandler):
    """Handles one request. Only GET and HEAD are supported."""

    def __init__(self, connection: socket.socket, client_ip: str, http_server: BoundedHttpServer) -> None:
        self._http_server = http_server
        super().__init__(connection, (client_ip, 0), None)  # type: ignore[arg-type]

    def setup(self) -> None:
        """Read the whole request head first, to enforce the size limit and one overall deadline."""
        request_head, deadline = b"", time.monotonic() + REQUEST_TIMEOUT_SECONDS
        while b"\n\r\n" not in request_head and b"\n\n" not in request_head:
            chunk = self.request.recv(4096)
            request_head += chunk
            if not chunk or len(request_head) > MAX_REQUEST_BYTES or time.monotonic() > deadline:
                raise ConnectionAbortedError
        super().setup()
        self.rfile.close()
        self.rfile = io.BytesIO(request_head)

    def do_GET(self) -> None:
        status, body, content_type = self._build_response()
        self.send_response_only(status)
        headers = SECURITY_HEADERS | {"Content-Type": content_type, "Content-Length": str(len(body))}
        if status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = 'Basic realm="Edgeward", charset="UTF-8"'
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, because an unauthenticated client could otherwise fill the log."""

    def version_string(self) -> str:
        return "Edgeward"

    def _build_response(self) -> HttpResponse:
        access = self._http_server.access
        if not access.is_allowed_host(self.headers.get("Host", "")):
            body = b"Open this as localhost or by its IP address. Other names need page.password_file.\n"
            return HttpResponse(HTTPStatus.MISDIRECTED_REQUEST, body)
        if not access.is_authorised(self.headers.get("Authorization", "")):
            return HttpResponse(HTTPStatus.UNAUTHORIZED, b"This page needs its user name and password.\n")
        path, _, query = self.path.partition("?")
        return self._http_server.route_request(path, dict(parse_qsl(query)))
