"""Servers below HTTP, on loopback: one that follows a script, and a proxy that can fail."""

import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from yarl import URL


@contextmanager
def raw_server(handle):
    """Calls `handle(socket)` on a thread for each connection. Yields the port."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler, False) as server:
        server.daemon_threads, server.block_on_close, server.request_queue_size = True, False, 128
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def read_request(conn):
    data = b""
    while True:
        head, blank, body = data.partition(b"\r\n\r\n")
        if blank and len(body) >= int(re.search(rb"Content-Length: (\d+)", head)[1]):
            return data
        if not (piece := conn.recv(65536)):
            raise ConnectionError
        data += piece


class Proxy:
    """Stands in front of the server that a URL names."""

    def __init__(self, stack, url):
        self._target = URL(url)
        self._open, self._silenced = set(), set()
        self._connecting = threading.Lock()
        self.silent = False  # for new connections too
        self.url = str(self._target.with_port(stack.enter_context(raw_server(self._connect))))
        stack.callback(self.cut)

    def cut(self):
        for conn in list(self._open):
            with suppress(OSError):
                conn.shutdown(socket.SHUT_RDWR)

    def switch_to(self, url):
        """Once this returns, no connection leads to the former server."""
        with self._connecting:
            self._target = URL(url)
            self.cut()

    def silence(self):
        """The connections open now stay open, and their bytes vanish."""
        self._silenced |= self._open

    def _connect(self, client):
        with self._connecting:
            try:
                server = socket.create_connection((self._target.host, self._target.port))
            except ConnectionRefusedError:
                return
            self._open |= {client, server}
        with server:
            for conn in (client, server):
                conn.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=[server, client], daemon=True).start()
            self._pump(client, server)
            self._open -= {client, server}

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if source not in self._silenced and not self.silent:
                    sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
