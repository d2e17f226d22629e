"""The HTTP proxy that all requests go through, if there is one."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from ipaddress import ip_address
from typing import Any, TypeVar

import aiohttp
from aiohttp import hdrs
from yarl import URL

from outbox_relay.destinations.contract import Result
from outbox_relay.destinations.webhook import addresses, failures
from outbox_relay.destinations.webhook.headers import basic_login
from outbox_relay.destinations.webhook.resolver import Resolver
from outbox_relay.settings import Settings

T = TypeVar("T")
REFUSES_LOGIN = "the proxy refuses its credentials"
_DNS_SECONDS, _PROBE_SECONDS = 10, 1


class Proxy:
    def __init__(self, settings: Settings) -> None:
        self.url, self._settings = URL(settings.proxy_url or ""), settings
        self._recent: dict[str | None, asyncio.Task[Any]] = {}  # by host; None is the probe

    async def refusal(self, url: URL, is_customers: bool) -> Result | None:
        """The address rule. The proxy picks among a name's addresses, so all must pass."""
        if self._settings.proxy_guards:
            return None
        host = url.raw_host or ""
        if is_customers and url.scheme == "http" and not _is_address(host):
            # The proxy looks the name up again, and only TLS would notice another answer.
            return failures.blocked("the URL must begin with https://", is_customers)
        if not (found := await self._shared(host, _DNS_SECONDS, partial(_resolve, host))):
            return failures.unresolved(host)
        for address in found:
            if why := addresses.why_blocked(address, self._settings.networks_for(is_customers)):
                return failures.blocked(why, is_customers)
        return None

    async def problem(self) -> str | None:
        """Why the proxy itself is of no use. A failed request does not show who is to blame."""
        return await self._shared(None, _PROBE_SECONDS, self._probe)

    async def _probe(self) -> str | None:
        login = basic_login(self.url)
        timeout = aiohttp.ClientTimeout(self._settings.connect_timeout.total_seconds())
        try:
            async with aiohttp.request(
                "OPTIONS",
                self.url.with_user(None),
                headers={hdrs.PROXY_AUTHORIZATION: login} if login else {},
                timeout=timeout,
                allow_redirects=False,
            ) as answer:
                return REFUSES_LOGIN if answer.status in (401, 407) else None
        except (aiohttp.ClientError, OSError):
            return "the proxy does not answer"

    async def _shared(self, key: str | None, seconds: float, work: Callable[[], Awaitable[T]]) -> T:
        """One piece of work for all who ask meanwhile, or within `seconds` after it."""

        async def run() -> T:
            try:
                return await work()
            finally:
                asyncio.get_running_loop().call_later(seconds, self._recent.pop, key)

        if key not in self._recent:
            self._recent[key] = asyncio.create_task(run())
        task: asyncio.Task[T] = self._recent[key]
        return task.result() if task.done() else await asyncio.shield(task)


async def _resolve(host: str) -> list[str]:
    try:
        return [found["host"] for found in await Resolver().resolve(host, 0, socket.AF_UNSPEC)]
    except (OSError, UnicodeError):
        return []


def _is_address(host: str) -> bool:
    try:
        return bool(ip_address(host))
    except ValueError:
        return False
