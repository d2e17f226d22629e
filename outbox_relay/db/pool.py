"""Connection pools in which every loan has a deadline."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import psycopg
from psycopg_pool import AsyncConnectionPool

from outbox_relay.db.connections import connection_options, cut_off, cut_off_after

Connection = psycopg.AsyncConnection[Any]

# After a failover, old connections may lead to a read-only server.
OUTAGE = (
    psycopg.OperationalError,
    psycopg.errors.ReadOnlySqlTransaction,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.TransactionTimeout,
)


class Pool:
    def __init__(
        self,
        url: str,
        min_size: int,
        max_size: int,
        kind: type[Connection],
        autocommit: bool,
    ) -> None:
        self._borrowed: set[Connection] = set()
        self._pool: AsyncConnectionPool[Connection] = AsyncConnectionPool(
            url,
            kwargs=connection_options(url) | {"autocommit": autocommit},
            connection_class=kind,
            min_size=min_size,
            max_size=max_size,
            open=False,
            timeout=2,
            reconnect_timeout=2,  # then the next caller starts afresh, with no long back-off
        )

    async def open(self) -> None:
        await self._pool.open()

    async def aclose(self) -> None:
        await self._pool.close(timeout=0.5)

    @asynccontextmanager
    async def borrow(self, seconds: float) -> AsyncIterator[Connection]:
        conn = await self._pool.getconn()
        self._borrowed.add(conn)
        try:
            with cut_off_after(conn, seconds):
                yield conn
        except BaseException as error:
            await conn.close()
            if isinstance(error, OUTAGE):
                await self.reconnect()  # the others are likely as stale
            raise
        finally:
            self._borrowed.discard(conn)
            await self._pool.putconn(conn)

    async def reconnect(self) -> None:
        await self._pool.drain()

    def cut_off(self) -> None:
        for conn in self._borrowed:
            cut_off(conn)


class Pools:
    """All of one relay's pools, which an outage or a shutdown strikes together."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._pools: list[Pool] = []

    def add(
        self,
        min_size: int,
        max_size: int,
        kind: type[Connection] = psycopg.AsyncConnection,
        autocommit: bool = True,
    ) -> Pool:
        self._pools.append(Pool(self._url, min_size, max_size, kind, autocommit))
        return self._pools[-1]

    async def __aenter__(self) -> None:
        for pool in self._pools:
            await pool.open()

    async def __aexit__(self, *_: object) -> None:
        for pool in self._pools:
            await pool.aclose()

    async def reconnect(self) -> None:
        for pool in self._pools:
            await pool.reconnect()

    def cut_off(self) -> None:
        for pool in self._pools:
            pool.cut_off()
