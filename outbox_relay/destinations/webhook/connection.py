"""Decides when a connection may carry another request, and keeps what aiohttp cannot parse.

This is the one override of aiohttp's internals. Its parser forgets a good head when bad bytes
arrive with it, and its pool has no limit on a connection's age, or on how many are idle.
"""

import asyncio
import weakref
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, RawResponseMessage

# With 15 s of idling on top, no request starts on a connection that is over a minute old. So a
# name that has moved is followed, a cached address later.
_REUSE_SECONDS = 45
_DNS_SECONDS = 10
_KEPT_BYTES = 128 * 1024


class Unparsed(aiohttp.ClientError):
    """The parser gave up before it had handed over a head. The connection is closed."""

    def __init__(self, received: bytes) -> None:
        super().__init__()
        self.received = received


@dataclass(slots=True)
class SocketBudget:
    """While more than `most` are open, each is closed after its answer."""

    most: int
    open: int = 0

    def give_back(self) -> None:
        self.open -= 1


class Connector(aiohttp.TCPConnector):
    def __init__(self, budget: SocketBudget, **options: Any) -> None:
        super().__init__(ttl_dns_cache=_DNS_SECONDS, **options)
        self._factory: Any = partial(_Connection, asyncio.get_running_loop(), budget)


class _Connection(ResponseHandler):
    """Names its base class in calls, since `super()` would double what this adds to a request."""

    def __init__(self, loop: asyncio.AbstractEventLoop, budget: SocketBudget) -> None:
        super().__init__(loop)
        self._budget = budget
        self._retires_at = monotonic() + _REUSE_SECONDS
        self._received = b""  # of the present answer, until its head is parsed
        self._body: aiohttp.StreamReader | None = None  # from then on

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._budget.open += 1
        # The one that opens a proxy's tunnel hands its socket on, and never hears of the end.
        self._give_back = weakref.finalize(self, self._budget.give_back)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._give_back()
        super().connection_lost(exc)

    def set_response_params(self, **parameters: Any) -> None:
        """A request begins."""
        self._received, self._body = b"", None
        ResponseHandler.set_response_params(self, **parameters)

    def data_received(self, data: bytes) -> None:
        if self._body is None:
            if len(self._received) < _KEPT_BYTES:
                self._received += data
        elif data and self._body.is_eof():
            self.close()  # or the next request would take these bytes for its answer
            return
        ResponseHandler.data_received(self, data)

    def feed_data(
        self, data: tuple[RawResponseMessage, aiohttp.StreamReader], size: int = 0
    ) -> None:
        """A head has been parsed."""
        head, body = data
        if head.code >= 200:
            self._body = body
            is_spare = self._budget.open > self._budget.most or monotonic() > self._retires_at
            if is_spare or (head.code == 204 and _announces_body(head)):
                self.force_close()  # once this answer has been read
        ResponseHandler.feed_data(self, data, size)

    def set_exception(self, exc: BaseException, *cause: BaseException) -> None:
        if isinstance(exc, HttpProcessingError):
            exc = Unparsed(self._received)
        ResponseHandler.set_exception(self, exc, *cause)


def _announces_body(head: RawResponseMessage) -> bool:
    return head.chunked or head.headers.get("Content-Length", "0") != "0"
