"""Posts a request with aiohttp, under the address rule, and reads the answer."""

import asyncio
import logging
import math
import os
import socket
import weakref
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import aiohttp
from yarl import URL

from outbox_relay.destinations.contract import Result
from outbox_relay.destinations.webhook import addresses, failures
from outbox_relay.destinations.webhook.connection import Connector, SocketBudget, Unparsed
from outbox_relay.destinations.webhook.deadlines import Deadlines
from outbox_relay.destinations.webhook.proxy import REFUSES_LOGIN, Proxy
from outbox_relay.destinations.webhook.resolver import Resolver
from outbox_relay.destinations.webhook.sloppy import read_sloppy_answer
from outbox_relay.destinations.webhook.tls import Pins, TlsIdentity
from outbox_relay.settings import Settings

log = logging.getLogger(__name__)
_SHORTAGE_SECONDS, _OUTAGE_SECONDS = 0.25, 1
_SUCCESSES = {status: Result("done", status) for status in range(200, 300)}
_LOGIN_REFUSED, _CHALLENGE = Result("postponed"), "Proxy-Authenticate"
_BODY_BYTES = 65536
_BODY_SECONDS = 0.25
_STALE = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError, Unparsed)

# For each address that the present request has tried to dial: why it was refused, or None.
_dialled: ContextVar[list[str | None]] = ContextVar("dialled")


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Target:
    url: URL
    timeout: float
    tls: TlsIdentity
    pins: tuple[str, ...] | None
    is_customers: bool = False
    secret_headers: tuple[str, ...] = ()
    keeps_answer: bool = False  # a success then has its body in `Result.response`


Post = Callable[[Target, Mapping[str, str], bytes], Awaitable[Result]]
# Pins belong to a connector, so a target with pins has sessions of its own, under its id. Customers
# have theirs too, or they could use a connection that only an operator's webhook may open.
_SessionKey = tuple[int | None, bool, bool]  # that id, whether a customer's, whether never reused


class Transport:
    def __init__(self, settings: Settings, sockets: int = 64) -> None:
        # Without the threshold, aiohttp rounds a longer time-out up to whole seconds.
        self._connect_timeout = aiohttp.ClientTimeout(
            connect=settings.connect_timeout.total_seconds(), ceil_threshold=float("inf")
        )
        self._loop, self._deadlines = asyncio.get_running_loop(), Deadlines()
        self._settings = settings
        self._budget, self._warned_at = SocketBudget(sockets), -math.inf
        self._sessions: dict[_SessionKey, aiohttp.ClientSession] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._proxy = Proxy(settings) if settings.proxy_url else None
        self.post: Post = partial(self._post_through, self._proxy) if self._proxy else self._post

    async def _post_through(
        self, proxy: Proxy, target: Target, headers: Mapping[str, str], body: bytes
    ) -> Result:
        try:
            async with asyncio.timeout(target.timeout):
                if refusal := await proxy.refusal(target.url, target.is_customers):
                    return refusal
        except TimeoutError:
            return failures.unresolved(target.url.raw_host or "")
        result = await self._post(target, headers, body)
        if result is _LOGIN_REFUSED:
            return await self._put_off(REFUSES_LOGIN, target, _OUTAGE_SECONDS)
        # Some proxies refuse a login with 401. In a tunnel, only the endpoint answers.
        may_be_its = not result.status or (result.status == 401 and target.url.scheme == "http")
        if may_be_its and (problem := await proxy.problem()):
            return await self._put_off(problem, target, _OUTAGE_SECONDS)
        return result

    async def _post(
        self, target: Target, headers: Mapping[str, str], body: bytes, fresh: bool = False
    ) -> Result:
        key = id(target) if target.pins else None, target.is_customers, fresh
        session = self._sessions.get(key) or self._open(key, target)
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
            if failures.is_local_shortage(error):
                self._deadlines.finish(task)
                return await self._put_off(os.strerror(getattr(error, "errno", 0)), target)
            if isinstance(error, aiohttp.ClientHttpProxyError) and error.status in (401, 407):
                return _LOGIN_REFUSED
            if isinstance(error, Unparsed):
                received = failures.without_secrets(error.received, headers, target.secret_headers)
                if answer := read_sloppy_answer(received):
                    return answer
            if isinstance(error, _STALE) and not (
                dialled or fresh or isinstance(error, aiohttp.ClientConnectorError)
            ):
                # The server closed a kept-alive socket, or was still sending its last answer on it.
                # That says nothing about this request.
                return await self._post(target, headers, body, fresh=True)
            if dialled and all(dialled):
                return failures.blocked(dialled[0] or "", target.is_customers)
            guarded = bool(target.pins or target.tls.context)
            return failures.from_error(error, guarded, target.tls.has_certificate)
        finally:
            self._deadlines.finish(task)

        try:
            success = _SUCCESSES.get(response.status)
            if success and target.keeps_answer:
                whole = await _read_start(response, target.timeout)
                return Result("done", response.status, response=whole.decode(errors="replace"))
            if success and response.content.is_eof():
                return success
            # A proxy does not pass this header on, so it is the proxy's own.
            is_challenge = response.status == 407 and _CHALLENGE in response.headers
            if is_challenge and self._proxy and target.url.scheme == "http":
                return _LOGIN_REFUSED
            start = await _read_start(response, _BODY_SECONDS)
            hide = partial(failures.without_secrets, headers=headers, names=target.secret_headers)
            return success or failures.from_status(
                response.status,
                hide((response.reason or "").encode(errors="replace")).decode(),
                response.headers.get("Retry-After", ""),
                hide(start),
            )
        finally:
            response.release()

    async def aclose(self) -> None:
        closes = [session.close() for session in list(self._sessions.values())]
        await asyncio.gather(*closes, *self._closing)

    async def _put_off(
        self, why: str, target: Target, seconds: float = _SHORTAGE_SECONDS
    ) -> Result:
        """For trouble on this side, which must cost no endpoint an attempt or its health."""
        if monotonic() > self._warned_at + 60:
            self._warned_at = monotonic()
            log.warning("requests are put off: %s", why)
        await asyncio.sleep(seconds)
        said = "the trouble is on the sender's side" if target.is_customers else why
        return Result("postponed", error=f"nothing could be sent: {said}")

    def _open(self, key: _SessionKey, target: Target) -> aiohttp.ClientSession:
        pins, (_, is_customers, fresh) = target.pins, key
        if pins:
            weakref.finalize(target, self._forget, key).atexit = False
        connector = Connector(
            self._budget,
            limit=0,  # the relay hands out slots, so that waiting for one is never a time-out
            ssl=Pins(pins) if pins else True,
            force_close=fresh,
            resolver=Resolver(),
            socket_factory=partial(self._make_socket, is_customers),
        )
        self._sessions[key] = aiohttp.ClientSession(
            connector=connector,
            proxy=self._proxy.url if self._proxy else None,
            timeout=self._connect_timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            # Long or many headers must not turn a 200 into a failure.
            max_field_size=_BODY_BYTES,
            max_headers=512,
        )
        return self._sessions[key]

    def _forget(self, key: _SessionKey) -> None:
        """Its target is gone. The collector may say so on any thread."""

        def close() -> None:
            self._closing.add(task := self._loop.create_task(session.close()))
            task.add_done_callback(self._closing.discard)

        if not (session := self._sessions.pop(key)).closed:
            self._loop.call_soon_threadsafe(close)

    def _make_socket(self, is_customers: bool, address_info: Any) -> socket.socket:
        """Sees the very address that is connected to, whether resolved or written in the URL."""
        family, kind, protocol, _, address = address_info
        allowed = self._settings.networks_for(is_customers)
        refusal = None if self._proxy else addresses.why_blocked(address[0], allowed)
        _dialled.get().append(refusal)
        if refusal:
            raise PermissionError(refusal)
        return socket.socket(family, kind, protocol)


async def _read_start(response: aiohttp.ClientResponse, seconds: float) -> bytes:
    """The status has decided. Reading a short body to its end keeps the connection usable."""
    start = b""
    with suppress(aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
        async with asyncio.timeout(seconds):
            while len(start) < _BODY_BYTES and (piece := await response.content.readany()):
                start += piece
    return start
