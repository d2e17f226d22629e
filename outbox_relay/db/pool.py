"""Connection pools in which every loan has a deadline."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, Protocol, Self

import psycopg
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from outbox_relay.db.connections import connection_options
from outbox_relay.db.deadlines import Deadline
from outbox_relay.db.failures import OUTAGE as OUTAGE
from outbox_relay.db.failures import AllConnectionsBusy, NotReplicated, cause_of

Connection = psycopg.AsyncConnection[Any]
_WAIT_SECONDS = 2  # for a connection


class Watcher(Protocol):
    """Hears of trouble that fails no call, and is closed with the pools."""

    def note(self, error: psycopg.Error) -> None: ...
    async def aclose(self) -> None: ...


class Pool:
    def __init__(
        self,
        url: str,
        min_size: int,
        max_size: int,
        kind: type[Connection],
        watcher: Watcher | None,
    ) -> None:
        self._watcher = watcher
        self._loans: set[Deadline] = set()
        self._refusal: psycopg.Error | None = None  # of the last try to connect
        self._overdue_at = -float("inf")
        self._pool: AsyncConnectionPool[Connection] = AsyncConnectionPool(
            url,
            kwargs=connection_options(url),
            connection_class=self._noting_refusals(kind),
            min_size=min_size,
            max_size=max_size,
            open=False,
            timeout=_WAIT_SECONDS,
            reconnect_timeout=2,  # then the next caller starts afresh, with no long back-off
        )

    async def open(self) -> None:
        await self._pool.open()

    async def aclose(self) -> None:
        await self._pool.close(timeout=0.5)

    @asynccontextmanager
    async def borrow(self, seconds: float) -> AsyncIterator[Connection]:
        try:
            conn = await self._pool.getconn()
        except PoolTimeout as timeout:
            raise self._why_none(timeout) from None
        self._loans.add(loan := Deadline(conn, seconds))
        try:
            async with loan:
                yield conn
        except BaseException as error:
            if not isinstance(error, OUTAGE):
                await conn.close()
            elif not cause_of(error):
                await conn.close()
                await self.reconnect()  # the others are likely as stale
            raise
        finally:
            self._loans.discard(loan)
            if loan.expired:
                self._overdue_at = monotonic()
                await conn.close()
                if loan.warning and self._watcher:
                    self._watcher.note(NotReplicated(loan.warning))
            await self._pool.putconn(conn)

    async def reconnect(self) -> None:
        await self._pool.drain()

    def cut_off(self) -> None:
        for loan in self._loans:
            loan.expire()

    def _why_none(self, timeout: PoolTimeout) -> psycopg.Error:
        if self._refusal:
            return psycopg.OperationalError(str(self._refusal))
        # If the database is lost, those who have the connections will say so.
        if self._loans or monotonic() - self._overdue_at < _WAIT_SECONDS:
            return AllConnectionsBusy(str(timeout))
        return timeout

    def _noting_refusals(self, kind: type[Connection]) -> type[Connection]:
        """psycopg's pool only logs why it cannot connect."""
        pool = self

        class PooledConnection(kind):  # type: ignore[valid-type,misc]
            @classmethod
            async def connect(cls, *args: Any, **kwargs: Any) -> Self:
                try:
                    conn: Self = await super().connect(*args, **kwargs)
                except psycopg.Error as error:
                    pool._refusal = error
                    raise
                pool._refusal = None
                return conn

        return PooledConnection


class Pools:
    """All of one relay's pools, which an outage or a shutdown strikes together."""

    def __init__(self, url: str, watcher: Watcher | None = None) -> None:
        self._url, self._watcher = url, watcher
        self._pools: list[Pool] = []

    def add(
        self,
        min_size: int,
        max_size: int,
        kind: type[Connection] = psycopg.AsyncConnection,
    ) -> Pool:
        self._pools.append(Pool(self._url, min_size, max_size, kind, self._watcher))
        return self._pools[-1]

    async def __aenter__(self) -> None:
        for pool in self._pools:
            await pool.open()

    async def __aexit__(self, *_: object) -> None:
        for pool in self._pools:
            await pool.aclose()
        if self._watcher:
            await self._watcher.aclose()

    async def reconnect(self) -> None:
        for pool in self._pools:
            await pool.reconnect()

    def cut_off(self) -> None:
        for pool in self._pools:
            pool.cut_off()
