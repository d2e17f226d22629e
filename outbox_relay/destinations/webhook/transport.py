"""Posts a request with aiohttp, under the address rule, and reads the answer."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from outbox_relay.destinations.contract import Result
from outbox_relay.destinations.webhook import addresses, failures
from outbox_relay.destinations.webhook.connection import Connector, Unparsed
from outbox_relay.destinations.webhook.deadlines import Deadlines
from outbox_relay.destinations.webhook.resolver import Resolver
from outbox_relay.destinations.webhook.sloppy import read_sloppy_answer
from outbox_relay.destinations.webhook.tls import Pins, TlsIdentity
from outbox_relay.settings import Settings

_SUCCESSES = {status: Result("done", status) for status in range(200, 300)}
_BODY_BYTES = 65536
_BODY_SECONDS = 0.25
_STALE = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError, Unparsed)

# For each address that the present request has tried to dial: why it was refused, or None.
_dialled: ContextVar[list[str | None]] = ContextVar("dialled")


@dataclass(frozen=True, slots=True)
class Target:
    url: URL
    timeout: float
    tls: TlsIdentity
    pins: tuple[str, ...] | None


class Transport:
    def __init__(self, settings: Settings) -> None:
        # Without the threshold, aiohttp rounds a longer time-out up to whole seconds.
        self._connect_timeout = aiohttp.ClientTimeout(
            connect=settings.connect_timeout.total_seconds(), ceil_threshold=float("inf")
        )
        self._loop, self._deadlines = asyncio.get_running_loop(), Deadlines()
        self._allowed = settings.allow_networks
        self._sessions: dict[tuple[tuple[str, ...] | None, bool], aiohttp.ClientSession] = {}

    async def post(
        self, target: Target, headers: Mapping[str, str], body: bytes, fresh: bool = False
    ) -> Result:
        session = self._sessions.get((target.pins, fresh)) or self._open(target.pins, fresh)
        dialled: list[str | None] = []
        _dialled.set(dialled)
        task = asyncio.current_task(self._loop)  # without the loop, Python 3.11 makes a system call
        assert task
        if not fresh:  # a repeat keeps the deadline of the request that it repeats
            self._deadlines.start(task, target.timeout)
        try:
            response = await session.post(
                target.url,
                data=body,
                headers=headers,
                allow_redirects=False,
                ssl=target.tls.context or True,
            )
        except asyncio.CancelledError:
            if not self._deadlines.explains_cancellation(task):
                raise
            return failures.TIMED_OUT
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if isinstance(error, Unparsed) and (answer := read_sloppy_answer(error.received)):
                return answer
            if isinstance(error, _STALE) and not (
                dialled or fresh or isinstance(error, aiohttp.ClientConnectorError)
            ):
                # The server closed a kept-alive socket, or was still sending its last answer on it.
                # That says nothing about this request.
                return await self.post(target, headers, body, fresh=True)
            guarded = bool(target.pins or target.tls.context)
            return failures.from_error(error, dialled, guarded, target.tls.has_certificate)
        finally:
            self._deadlines.finish(task)

        try:
            success = _SUCCESSES.get(response.status)
            if success and response.content.is_eof():
                return success
            start = await _read_start(response)
            return success or failures.from_status(
                response.status,
                response.reason or "",
                response.headers.get("Retry-After", ""),
                start,
            )
        finally:
            response.release()

    async def aclose(self) -> None:
        await asyncio.gather(*(session.close() for session in self._sessions.values()))

    def _open(self, pins: tuple[str, ...] | None, fresh: bool) -> aiohttp.ClientSession:
        connector = Connector(
            limit=0,  # the relay hands out slots, so that waiting for one is never a time-out
            ssl=Pins(pins) if pins else True,
            force_close=fresh,
            resolver=Resolver(),
            socket_factory=self._make_socket,
        )
        self._sessions[pins, fresh] = aiohttp.ClientSession(
            connector=connector,
            timeout=self._connect_timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            # Long or many headers must not turn a 200 into a failure.
            max_field_size=_BODY_BYTES,
            max_headers=512,
        )
        return self._sessions[pins, fresh]

    def _make_socket(self, address_info: Any) -> socket.socket:
        """Sees the very address that is connected to, whether resolved or written in the URL."""
        family, kind, protocol, _, address = address_info
        try:
            if refusal := addresses.refusal(address[0], self._allowed):
                refusal += f"; {addresses.MEND}"
        except ValueError:
            refusal = "write the IP address in its usual form"
        _dialled.get().append(refusal)
        if refusal:
            raise PermissionError(refusal)
        return socket.socket(family, kind, protocol)


async def _read_start(response: aiohttp.ClientResponse) -> bytes:
    """The status has decided. Reading a short body to its end keeps the connection usable."""
    start = b""
    with suppress(aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
        async with asyncio.timeout(_BODY_SECONDS):
            while len(start) < _BODY_BYTES and (piece := await response.content.readany()):
                start += piece
    return start
