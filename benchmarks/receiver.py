"""A receiver that costs next to nothing, so that the senders are what is measured.

POST /ok, /timed (keeps each latency), /flaky (a tenth fail), /hang/…, /batch, /token and /spans.
POST /50ms, /250ms, /1s and /varied take that long to answer.
POST /queueing and /refusing go to a `WeakEndpoint`.
GET /stats, /latencies, /reset (with that endpoint's ?workers=&seconds=) and /resize?workers=.
Run with a port, a TLS port, its certificate and the clients' CA.
"""

import asyncio
import json
import math
import random
import re
import ssl
import sys
import time
from urllib.parse import parse_qsl

import uvloop

from benchmarks.open_files import raise_open_files_limit
from benchmarks.weak_endpoint import OK, WeakEndpoint

FAILED = b"HTTP/1.1 500 No\r\nContent-Length: 0\r\n\r\n"
LENGTH = re.compile(rb"Content-Length: (\d+)", re.IGNORECASE)
SENT_AT = re.compile(rb'"sent": ?([\d.]+)')
ANSWER_SECONDS = {
    b"/50ms": lambda: 0.05,
    b"/250ms": lambda: 0.25,
    b"/1s": lambda: 1,
    # A mean of 50 ms. Half take under 30 ms, and one in a hundred over 310 ms.
    b"/varied": lambda: random.lognormvariate(math.log(0.05) - 0.5, 1),
}
HOSTS = [f"127.1.{n // 250}.{n % 250 + 1}" for n in range(2000)]  # it listens on these too
BACKLOG = 8192  # a connection that does not fit is tried again only after a second


class Tally:
    def __init__(self):
        self.events, self.first, self.first_events, self.last, self.latencies = 0, 0, 0, 0, []
        self.at_once = self.most_at_once = 0


class Receiver(asyncio.Protocol):
    tally, weak = Tally(), WeakEndpoint()

    def connection_made(self, transport):
        self.transport, self.buffer, self.needed = transport, bytearray(), 0

    def data_received(self, data):
        buffer = self.buffer
        buffer += data
        if not self.needed:
            if (end := buffer.find(b"\r\n\r\n")) < 0:
                return
            length = LENGTH.search(buffer, 0, end)
            self.needed = end + 4 + (int(length[1]) if length else 0)
        if len(buffer) >= self.needed:
            self.buffer, self.needed = bytearray(), 0
            method, _, path = bytes(buffer[: buffer.index(b" HTTP")]).partition(b" ")
            if method == b"GET":
                self.report(path.decode())
            else:
                self.answer(path, buffer)

    def report(self, target):
        path, _, query = target.partition("?")
        options = {name: float(value) for name, value in parse_qsl(query)}
        if path == "/reset":
            Receiver.tally, Receiver.weak = Tally(), WeakEndpoint(**options)
        elif path == "/resize":
            Receiver.weak.resize(**options)
        shown = vars(Receiver.tally) | Receiver.weak.stats()
        if path != "/latencies":
            del shown["latencies"]
        self.reply_json(shown)

    def reply_json(self, value):
        body = json.dumps(value).encode()
        self.reply(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body) + body)

    def answer(self, path, request):
        tally = Receiver.tally
        if path == b"/flaky" and random.random() < 0.1:
            self.transport.write(FAILED)
        elif path == b"/token":
            self.reply_json({"access_token": "t" * 800, "expires_in": 3600})  # as long as a JWT
        elif path == b"/spans":
            self.transport.write(OK)
        elif not path.startswith(b"/hang"):
            tally.last = time.time()
            tally.events += request.count(b'"data":') if path == b"/batch" else 1
            if not tally.first:
                tally.first, tally.first_events = tally.last, tally.events
            if path == b"/timed":
                tally.latencies.append(tally.last - float(SENT_AT.search(request)[1]))
            if seconds := ANSWER_SECONDS.get(path):
                tally.at_once += 1
                tally.most_at_once = max(tally.most_at_once, tally.at_once)
                asyncio.get_running_loop().call_later(seconds(), self.answer_late, tally)
            elif path == b"/queueing":
                Receiver.weak.enqueue(self.reply)
            elif path == b"/refusing":
                Receiver.weak.serve_or_refuse(self.reply)
            else:
                self.transport.write(OK)

    def answer_late(self, tally):
        tally.at_once -= 1
        self.reply(OK)

    def reply(self, response):
        if not self.transport.is_closing():  # the sender may have given up
            self.transport.write(response)


async def main(port, tls_port, certificate, client_ca):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client_ca)
    context.load_cert_chain(certificate)
    context.verify_mode = ssl.CERT_OPTIONAL
    loop = asyncio.get_running_loop()
    await loop.create_server(Receiver, "127.0.0.1", int(tls_port), ssl=context, backlog=BACKLOG)
    await loop.create_server(Receiver, HOSTS, int(port), backlog=BACKLOG)
    server = await loop.create_server(Receiver, "127.0.0.1", int(port), backlog=BACKLOG)
    await server.serve_forever()


if __name__ == "__main__":
    raise_open_files_limit()
    uvloop.run(main(*sys.argv[1:]))
