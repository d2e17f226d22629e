"""An HTTP server on loopback that records what it is sent."""

import asyncio
import inspect
import json
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Any, Self, TypeAlias

from aiohttp import web

from outbox_relay.runtime.serving import serve
from outbox_relay.settings import Address


@dataclass(frozen=True)
class RecordedRequest:
    path: str
    headers: Mapping[str, str]  # in any letter case
    body: bytes
    received_at: float = field(default_factory=time.monotonic)

    @property
    def json(self) -> Any:
        return json.loads(self.body)


Reply: TypeAlias = int | web.Response
Responder: TypeAlias = Callable[[RecordedRequest], Reply | Awaitable[Reply]]


class RecordingReceiver:
    """Serves from a thread while inside a `with` block, so it suits sync and async tests.

    `respond` is a status, or a function of the request that gives a status or an aiohttp
    response. It may be async, and may be changed at any time.
    """

    url: str

    def __init__(self, respond: int | Responder = 200, *, tls: SSLContext | None = None) -> None:
        self.respond, self._tls = respond, tls
        self.requests: list[RecordedRequest] = []
        self._arrived = threading.Condition()

    def wait_for(self, count: int, timeout: float = 20) -> list[RecordedRequest]:
        """Blocks until this many requests have arrived, and returns all so far."""
        with self._arrived:
            if not self._arrived.wait_for(lambda: len(self.requests) >= count, timeout):
                raise AssertionError(f"{len(self.requests)} of {count} requests in {timeout} s")
            return list(self.requests)

    def __enter__(self) -> Self:
        started: Future[str] = Future()
        self._closed: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(started)], daemon=True
        )
        self._thread.start()
        self.url = started.result(10)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set_result(None)
        self._thread.join()

    async def _serve(self, started: Future[str]) -> None:
        app = web.Application(client_max_size=0)
        app.router.add_route("*", "/{path:.*}", self._record)
        async with serve(app, Address("127.0.0.1", 0), self._tls) as url:
            started.set_result(url)
            await asyncio.wrap_future(self._closed)

    async def _record(self, request: web.Request) -> web.Response:
        recorded = RecordedRequest(request.raw_path, request.headers, await request.read())
        respond = self.respond  # before a waiting test can change it
        with self._arrived:
            self.requests.append(recorded)
            self._arrived.notify_all()
        reply = respond if isinstance(respond, int) else respond(recorded)
        if inspect.isawaitable(reply):
            reply = await reply
        return web.Response(status=reply) if isinstance(reply, int) else reply
