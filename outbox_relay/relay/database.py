"""The relay's pools: every call has a deadline, and every loop outlives an outage."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import psycopg
from psycopg_pool import AsyncConnectionPool
from tenacity import AsyncRetrying, retry_if_exception_type, wait_random

from outbox_relay.connections import (
    connect,
    connection_options,
    cut_off,
    cut_off_after,
    describe,
)
from outbox_relay.destinations.handler import HandlerConnection
from outbox_relay.queries import load_queries

T = TypeVar("T")
log = logging.getLogger(__name__)
SQL = load_queries("relay")

# After a failover, old connections may lead to a read-only server.
OUTAGE = (
    psycopg.OperationalError,
    psycopg.errors.ReadOnlySqlTransaction,
    psycopg.errors.IdleInTransactionSessionTimeout,
)


class Database:
    def __init__(
        self, url: str, *, min_size: int, max_size: int, for_handlers: bool = False
    ) -> None:
        self.reachable = True
        self.outages = 0
        self._url = url
        self._borrowed: set[psycopg.AsyncConnection[Any]] = set()
        self._pool: AsyncConnectionPool[psycopg.AsyncConnection[Any]] = AsyncConnectionPool(
            url,
            kwargs=connection_options(url) | {"autocommit": not for_handlers},
            connection_class=HandlerConnection if for_handlers else psycopg.AsyncConnection,
            min_size=min_size,
            max_size=max_size,
            open=False,
            timeout=2,
            reconnect_timeout=2,  # then the next caller starts afresh, with no long back-off
        )

    async def __aenter__(self) -> "Database":
        await self._pool.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close(timeout=0.5)

    @asynccontextmanager
    async def borrow(self, seconds: float) -> AsyncIterator[psycopg.AsyncConnection[Any]]:
        conn = await self._pool.getconn()
        self._borrowed.add(conn)
        try:
            with cut_off_after(conn, seconds):
                yield conn
        except BaseException as error:
            await conn.close()
            if isinstance(error, OUTAGE):
                await self._pool.drain()  # the others are likely as stale
            raise
        finally:
            self._borrowed.discard(conn)
            await self._pool.putconn(conn)

    async def call(self, name: str, *parameters: Any, seconds: float = 10) -> Sequence[Any]:
        """Runs a named statement and returns its first row."""
        rows = await self.fetch(name, *parameters, seconds=seconds)
        return rows[0] if rows else ()

    async def fetch(self, name: str, *parameters: Any, seconds: float = 10) -> list[Any]:
        async with self.borrow(seconds) as conn:
            cursor = psycopg.AsyncRawCursor(conn)
            await cursor.execute(SQL[name], parameters, binary=True)
            rows = await cursor.fetchall() if cursor.rownumber is not None else []
        if not self.reachable:
            self.reachable = True
            log.info("the database is back")
        return rows

    async def in_thread(self, work: Callable[[psycopg.Connection[Any]], T]) -> T:
        """For the rare jobs that the relay shares with the commands, which are synchronous."""

        def run() -> T:
            with connect(self._url) as conn:
                return work(conn)

        return await asyncio.to_thread(run)

    async def outlast_outages(self, work: Callable[[], Awaitable[T]]) -> T:
        """Starts `work` again whenever the database fails it. Any other error is fatal."""
        retrying = AsyncRetrying(retry=retry_if_exception_type(OUTAGE), wait=wait_random(0.05, 0.4))
        return await retrying(self._noting_outage, work)

    async def _noting_outage(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await work()
        except OUTAGE as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            if self.reachable:
                log.warning("lost the database, retrying: %s", describe(error))
            self.reachable = False
            self.outages += 1
            raise

    def cut_off(self) -> None:
        for conn in self._borrowed:
            cut_off(conn)
