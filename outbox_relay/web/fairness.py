"""Keeps one tenant from taking the portal's time, threads and connections from the others."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic

from outbox_relay.errors import RateLimited

_GAP_SECONDS = 0.1
_BURST_SECONDS = 6
_LONGEST_WAIT = 3
_AT_ONCE = 3


@dataclass
class _Share:
    spent_until: float = 0
    callers: int = 0
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_AT_ONCE))


class Turns:
    """A hasty caller is slowed before it is refused, since a refusal only brings it back sooner."""

    def __init__(self) -> None:
        self._shares: dict[str, _Share] = {}
        self._swept_at = 0.0

    @asynccontextmanager
    async def take(self, tenant: str) -> AsyncIterator[None]:
        self._sweep(now := monotonic())
        share = self._shares.setdefault(tenant, _Share())
        share.callers += 1
        try:
            await _wait_for_turn(share, now)
            try:
                yield
            finally:
                share.slots.release()
        finally:
            share.callers -= 1

    def _sweep(self, now: float) -> None:
        if now > self._swept_at + 60:
            busy = {t: s for t, s in self._shares.items() if s.callers or s.spent_until > now}
            self._shares, self._swept_at = busy, now


async def _wait_for_turn(share: _Share, now: float) -> None:
    wait = share.spent_until - _BURST_SECONDS - now
    if wait < _LONGEST_WAIT - 1:
        share.spent_until = max(share.spent_until, now) + _GAP_SECONDS
    try:
        async with asyncio.timeout(_LONGEST_WAIT):
            await asyncio.sleep(max(0, wait) if wait < _LONGEST_WAIT - 1 else 2 * _LONGEST_WAIT)
            await share.slots.acquire()
    except TimeoutError:
        raise RateLimited("requests", 1) from None
