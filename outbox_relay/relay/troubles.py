"""Says why the database fails calls while it is reachable, once for each spell."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

import psycopg

from outbox_relay.db.blockers import Holder
from outbox_relay.db.connections import describe
from outbox_relay.db.failures import AllConnectionsBusy, cause_of

log = logging.getLogger(__name__)
_SPELL_SECONDS = 150  # a cause that stays away this long is news again; over any call's deadline
_SEARCH_SECONDS = 10  # between searches for blockers
_WAITS = (psycopg.errors.LockNotAvailable, psycopg.errors.QueryCanceled, AllConnectionsBusy)


class Troubles:
    def __init__(self, find_holders: Callable[[], Awaitable[list[Holder]]]) -> None:
        self._find_holders = find_holders
        self._seen_at: dict[str | None, float] = {}
        self._search: asyncio.Task[None] | None = None
        self._next_search = 0.0

    def note(self, error: psycopg.Error) -> None:
        if self._is_news(cause := cause_of(error)):
            log.warning("%s: %s", cause, describe(error))
        if isinstance(error, _WAITS) and not self._search and monotonic() >= self._next_search:
            # Beside the retry, since only a waiter shows who holds a row's lock.
            self._search = asyncio.create_task(self._name_blockers())

    async def aclose(self) -> None:
        if search := self._search:
            search.cancel()
            await asyncio.wait([search])

    async def _name_blockers(self) -> None:
        try:
            with suppress(psycopg.Error):
                for holder in await self._find_holders():
                    if holder.blocks and self._is_news(holder.transaction):
                        log.warning("held up: %s", holder)
        finally:
            self._search, self._next_search = None, monotonic() + _SEARCH_SECONDS

    def _is_news(self, cause: str | None) -> bool:
        now = monotonic()
        recent = {key: at for key, at in self._seen_at.items() if now - at < _SPELL_SECONDS}
        self._seen_at = recent | {cause: now}
        return cause not in recent
