"""A TCP proxy on loopback between a client and the broker, for injecting network failures."""

import socket
import threading
from contextlib import suppress


class TcpProxy:
    """Forwards connections from `url` to `broker`.

    Clear `accepts_connections` to refuse new clients, or `forwards_upstream` to discard what clients send.
    """

    def __init__(self, broker):
        self.accepts_connections = self.forwards_upstream = True
        self._broker, self._sockets = broker, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self._listener.getsockname()[1]}"

    def drop_connections(self):
        """Close every connection, discarding the data in flight."""
        sockets, self._sockets = self._sockets, []
        _shut_down_sockets(*sockets)

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        _shut_down_sockets(self._listener)
        self._listener.close()
        self.drop_connections()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket()
                if not self.accepts_connections or server.connect_ex(("127.0.0.1", self._broker.port)):
                    client.close()
                    server.close()
                    continue
                self._sockets += client, server
                for direction in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._forward_data, args=direction, daemon=True).start()

    def _forward_data(self, source, destination, is_upstream):
        with source, suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if self.forwards_upstream or not is_upstream:
                    destination.sendall(data)
        _shut_down_sockets(destination)


def _shut_down_sockets(*sockets):
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
