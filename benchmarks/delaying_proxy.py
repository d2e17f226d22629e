"""A TCP proxy on loopback that adds to each round trip.

Run with its port, the server's port and the milliseconds to add.
It uses threads, since an event loop's timers are only good to a millisecond.
"""

import socket
import sys
import time
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread


def read(source, in_transit, delay):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            in_transit.put((time.monotonic() + delay, data))
    in_transit.put(None)


def write(sink, in_transit):
    with suppress(OSError):
        for due, data in iter(in_transit.get, None):
            time.sleep(max(0, due - time.monotonic()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def forward(source, sink, delay):
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    in_transit = SimpleQueue()
    Thread(target=read, args=(source, in_transit, delay), daemon=True).start()
    Thread(target=write, args=(sink, in_transit), daemon=True).start()


def main(port, server_port, milliseconds):
    each_way = milliseconds / 2000
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            client, _ = listener.accept()
            server = socket.create_connection(("127.0.0.1", server_port))
            forward(client, server, each_way)
            forward(server, client, each_way)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
