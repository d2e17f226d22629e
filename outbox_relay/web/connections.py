"""The few connections that a console or portal keeps, however many requests it gets."""

import asyncio
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolTimeout

from outbox_relay.db.connections import configure, connection_options
from outbox_relay.db.deadlines import abandon

_MOST = 10
_WAIT_SECONDS = 3
_READ_SECONDS = 10


class Connections:
    def __init__(self) -> None:
        self._pools: dict[str, ConnectionPool[Any]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def to_write(self, url: str) -> Iterator[psycopg.Connection[Any]]:
        """With no deadline, since replaying a million events takes its time."""
        try:
            with self._pool(url).connection() as conn:
                yield conn
        except PoolTimeout:
            raise psycopg.OperationalError("it cannot be reached, or is not answering") from None

    @contextmanager
    def to_read(self, url: str) -> Iterator[psycopg.Connection[Any]]:
        with self.to_write(url) as conn, _deadline(conn, _READ_SECONDS):
            yield conn

    def _pool(self, url: str) -> ConnectionPool[Any]:
        """Made at the first request, which is after a server has forked its workers."""
        with self._lock:
            if url not in self._pools:
                pool = self._pools[url] = ConnectionPool(
                    url,
                    kwargs=connection_options(url),
                    min_size=0,
                    max_size=_MOST,
                    open=True,
                    configure=configure,
                    check=lambda conn: _check(pool, conn),
                    timeout=_WAIT_SECONDS,
                    reconnect_timeout=_WAIT_SECONDS,
                    max_idle=60,
                )
                weakref.finalize(self, pool.close, 1)
            return self._pools[url]


def _check(pool: ConnectionPool[Any], conn: psycopg.Connection[Any]) -> None:
    try:
        with _deadline(conn, _WAIT_SECONDS):
            pool.check_connection(conn)
    except psycopg.Error:
        pool.drain()  # the server has gone, and trying the others would take seconds each
        raise


@contextmanager
def _deadline(conn: psycopg.Connection[Any], seconds: float) -> Iterator[None]:
    timer = threading.Timer(seconds, lambda: asyncio.run(abandon(conn)))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
