"""The relay's calls to Postgres, and how its loops outlive an outage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg.errors import LockNotAvailable
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_random

from outbox_relay.db.blockers import lasting_holders
from outbox_relay.db.connections import connect, describe
from outbox_relay.db.deadlines import Deadline
from outbox_relay.db.failures import OUTAGE, cause_of
from outbox_relay.db.pool import Pools
from outbox_relay.db.queries import load_queries
from outbox_relay.db.schema import Installed, installed_schema
from outbox_relay.relay.troubles import Troubles

T = TypeVar("T")
log = logging.getLogger(__name__)
_SQL = load_queries("relay")


class Database:
    def __init__(self, url: str) -> None:
        self.reachable = True
        self.outages = 0
        self._url = url
        self._schema: Installed | None = None
        self._thread = asyncio.Lock()  # so that threads take one connection between them
        self._troubles = Troubles(lambda: self.in_thread(lasting_holders))
        self.pools = Pools(url, self._troubles)
        self._warm = self.pools.add(1, 1)  # for polls: always one backend, whose plans are warm
        self._for_the_rest = self.pools.add(1, 5)

    async def call(
        self, name: str, *parameters: Any, seconds: float = 10, warm: bool = False
    ) -> Sequence[Any]:
        """Runs a named statement and returns its first row."""
        rows = await self.fetch(name, *parameters, seconds=seconds, warm=warm)
        return rows[0] if rows else ()

    async def fetch(
        self, name: str, *parameters: Any, seconds: float = 10, warm: bool = False
    ) -> list[Any]:
        pool = self._warm if warm else self._for_the_rest
        async with pool.borrow(seconds) as conn:
            cursor = psycopg.AsyncRawCursor(conn)
            await cursor.execute(_SQL[name], parameters, binary=True)
            rows = await cursor.fetchall() if cursor.rownumber is not None else []
        if not self.reachable:
            self.reachable = True
            log.info("the database is back")
        return rows

    async def in_thread(
        self, work: Callable[[psycopg.Connection[Any]], T], seconds: float = 30
    ) -> T:
        """For the rare jobs that the relay shares with the commands, which are synchronous."""
        async with self._thread:
            connecting = _start_thread(connect, self._url)
            try:
                conn = await asyncio.shield(connecting)
            except asyncio.CancelledError:
                connecting.add_done_callback(_close_unwanted)
                raise
            working = _start_thread(work, conn)
            try:
                async with Deadline(conn, seconds) as deadline:
                    try:
                        return await asyncio.shield(working)
                    except asyncio.CancelledError:
                        deadline.expire()
                        raise
            finally:
                _close_after(conn, working)

    async def check_schema(self) -> None:
        await self.note_schema(await self.in_thread(installed_schema))

    async def note_schema(self, found: Installed) -> None:
        found.require_usable()
        before, self._schema = self._schema, found
        if before and before != found:
            log.info("the schema is now version %d", found.version)
            await self.pools.reconnect()  # a session's plans may name types that are gone

    async def outlast_outages(self, work: Callable[[], Awaitable[T]]) -> T:
        """Starts `work` again whenever the database fails it. Any other error is fatal."""
        retrying = AsyncRetrying(retry=retry_if_exception_type(OUTAGE), wait=_pause)
        return await retrying(self._noting_outage, work)

    async def _noting_outage(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._across_migrations(work)
        except OUTAGE as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            if cause_of(error):
                self._troubles.note(error)
                raise
            if self.reachable:
                log.warning("lost the database, retrying: %s", describe(error))
            self.reachable = False
            self.outages += 1
            await self.pools.reconnect()  # on a demoted server, a reader would never notice
            raise

    async def _across_migrations(self, work: Callable[[], Awaitable[T]]) -> T:
        """A call can fail because a migration changed its functions as it ran."""
        while True:
            schema = self._schema
            try:
                return await work()
            except OUTAGE:
                raise
            except psycopg.Error:
                await self.check_schema()
                if self._schema == schema:
                    raise


def _start_thread(function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(None, function, *arguments)


def _close_unwanted(connecting: asyncio.Future[psycopg.Connection[Any]]) -> None:
    if not connecting.exception():
        connecting.result().close()


def _close_after(conn: psycopg.Connection[Any], working: asyncio.Future[Any]) -> None:
    """Closing is not safe while a thread uses the connection."""
    if working.done():
        working.exception()  # or asyncio logs it, if nobody waits any more
        conn.close()
    else:
        working.add_done_callback(lambda _: _close_after(conn, working))


def _pause(state: RetryCallState) -> float:
    """What has given way stays away for long enough that others get on."""
    gave_way = state.outcome and isinstance(state.outcome.exception(), LockNotAvailable)
    return (wait_random(1, 2) if gave_way else wait_random(0.05, 0.4))(state)
