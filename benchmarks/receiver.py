"""A receiver that costs next to nothing, so that the senders are what is measured.

POST /ok, /timed (keeps each latency), /slow (50 ms), /flaky (a tenth fail), /hang,
/batch and /spans. GET /stats, /latencies and /reset.
Run with a port, a TLS port, its certificate and the clients' CA.
"""

import asyncio
import json
import random
import re
import ssl
import sys
import time

import uvloop

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
FAILED = b"HTTP/1.1 500 No\r\nContent-Length: 0\r\n\r\n"
LENGTH = re.compile(rb"Content-Length: (\d+)", re.IGNORECASE)
SENT_AT = re.compile(rb'"sent": ?([\d.]+)')


class Tally:
    def __init__(self):
        self.events, self.first, self.first_events, self.last, self.latencies = 0, 0, 0, 0, []


class Receiver(asyncio.Protocol):
    tally = Tally()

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
            self.answer(buffer[: buffer.index(b" HTTP")], buffer)

    def answer(self, line, request):
        tally = Receiver.tally
        if line.startswith(b"GET"):
            if line == b"GET /reset":
                Receiver.tally = Tally()
            shown = vars(tally) | ({} if line == b"GET /latencies" else {"latencies": []})
            body = json.dumps(shown).encode()
            self.transport.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body) + body
            )
        elif line == b"POST /flaky" and random.random() < 0.1:
            self.transport.write(FAILED)
        elif line == b"POST /spans":
            self.transport.write(OK)
        elif line != b"POST /hang":
            tally.last = time.time()
            tally.events += request.count(b'"data":') if line == b"POST /batch" else 1
            if not tally.first:
                tally.first, tally.first_events = tally.last, tally.events
            if line == b"POST /timed":
                tally.latencies.append(tally.last - float(SENT_AT.search(request)[1]))
            if line == b"POST /slow":
                asyncio.get_running_loop().call_later(0.05, self.transport.write, OK)
            else:
                self.transport.write(OK)


async def main(port, tls_port, certificate, client_ca):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client_ca)
    context.load_cert_chain(certificate)
    context.verify_mode = ssl.CERT_OPTIONAL
    loop = asyncio.get_running_loop()
    await loop.create_server(Receiver, "127.0.0.1", int(tls_port), ssl=context, backlog=1024)
    server = await loop.create_server(Receiver, "127.0.0.1", int(port), backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
