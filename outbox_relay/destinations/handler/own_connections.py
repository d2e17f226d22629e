"""Handlers that take a psycopg connection, which is one of the relay's own."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, NoReturn, Self

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from outbox_relay.db.connections import connection_options
from outbox_relay.db.queries import load_queries
from outbox_relay.destinations.contract import Resources
from outbox_relay.destinations.handler.run import Run
from outbox_relay.destinations.handler.runner import Runner, Spares, in_thread
from outbox_relay.drivers.contract import Call

_SQL = load_queries("handlers")
_BACK_TO_BACK = 0.001  # seconds between two runs, when the second was waiting for the first
_CHAIN_SECONDS = 1  # for which a connection goes from run to run without returning to its pool


def _opening(run: Run) -> str:
    return f"{_SQL['open']}; {_inline(run.beginning())}"


def _closing(run: Run, conn: psycopg.BaseConnection[Any]) -> str:
    finishing = run.finishing()
    if conn.pgconn.transaction_status != TransactionStatus.INTRANS:
        raise psycopg.ProgrammingError("the handler ended its transaction, or left it failed")
    return f"{_inline(finishing)}; {_SQL['commit']}"


def _inline(call: Call[str]) -> str:
    """So that it can share a round trip. These parameters are only numbers."""
    with call.scope() as parameters:
        return call.statement.percent % tuple([f"'{value}'" for value in parameters])


def _refuse_commit(*_: object) -> NoReturn:
    raise psycopg.ProgrammingError("a handler cannot commit; return instead")


def _refuse_rollback(*_: object) -> NoReturn:
    raise psycopg.ProgrammingError("a handler cannot roll back; raise, or use a savepoint")


def _is_idle(conn: psycopg.BaseConnection[Any]) -> bool:
    return conn.pgconn.transaction_status == TransactionStatus.IDLE


class _AsyncConnection(psycopg.AsyncConnection[Any]):
    commit, rollback = _refuse_commit, _refuse_rollback


class _Connection(psycopg.Connection[Any]):
    commit, rollback = _refuse_commit, _refuse_rollback


# The server's guard ends with its transaction, so nothing may follow that on the connection.
class _AsyncCursor(psycopg.AsyncCursor[Any]):
    async def execute(self, *args: Any, **kwargs: Any) -> Self:
        try:
            return await super().execute(*args, **kwargs)
        finally:
            if _is_idle(self.connection):
                await self.connection.close()


class _Cursor(psycopg.Cursor[Any]):
    def execute(self, *args: Any, **kwargs: Any) -> Self:
        try:
            return super().execute(*args, **kwargs)
        finally:
            if _is_idle(self.connection):
                self.connection.close()


@dataclass(slots=True)
class _Loan:
    """A connection with a transaction open, for runs that have this time-out."""

    conn: psycopg.AsyncConnection[Any]
    ending: AsyncExitStack
    timeout: float
    chain_until: float

    async def send(self, statements: Any) -> None:
        await psycopg.AsyncCursor(self.conn).execute(statements)

    async def roll_back(self) -> None:
        with suppress(psycopg.Error):
            async with self.ending:
                if not self.conn.closed and not _is_idle(self.conn):
                    await self.send(_SQL["roll_back"])


class AsyncConnections(Runner):
    """Under a backlog, each commit also begins the next transaction, which saves a round trip."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._pool = resources.pools.add(0, self._connections, _AsyncConnection)
        self._begun: _Loan | None = None
        self._ended_at = 0.0
        self._returning: set[asyncio.Task[None]] = set()

    async def run(self, run: Run) -> None:
        is_chained = monotonic() - self._ended_at < _BACK_TO_BACK
        loan = self._take_begun(run) or await self._begin(run)
        conn = loan.conn
        conn.row_factory, conn.cursor_factory = tuple_row, _AsyncCursor
        try:
            await run.call_async(conn)
            is_chained &= monotonic() < loan.chain_until
            await loan.send(_closing(run, conn) + (f"; {_opening(run)}" if is_chained else ""))
        except BaseException as error:
            is_cut_short = conn.pgconn.transaction_status == TransactionStatus.ACTIVE
            if run.note_failure(error, conn.broken) or is_cut_short or run.is_overdue:
                await loan.ending.__aexit__(type(error), error, None)  # which closes it
            else:
                await loan.roll_back()
            raise
        if is_chained:
            self._return_begun()
            self._begun = loan
            asyncio.get_running_loop().call_soon(self._return_begun)  # unless a run takes it first
        else:
            await loan.ending.aclose()
        self._ended_at = monotonic()

    def _take_begun(self, run: Run) -> _Loan | None:
        if not self._begun or self._begun.timeout != run.timeout:
            return None
        loan, self._begun = self._begun, None
        return loan

    async def _begin(self, run: Run) -> _Loan:
        async with AsyncExitStack() as ending:
            borrowing = self._pool.borrow(_CHAIN_SECONDS + run.timeout + 2)
            conn = await ending.enter_async_context(borrowing)
            await psycopg.AsyncCursor(conn).execute(_opening(run).encode())
            return _Loan(conn, ending.pop_all(), run.timeout, monotonic() + _CHAIN_SECONDS)

    def _return_begun(self) -> None:
        if self._begun:
            self._returning.add(task := asyncio.create_task(self._begun.roll_back()))
            task.add_done_callback(self._returning.discard)
            self._begun = None

    async def aclose(self) -> None:
        self._return_begun()
        await asyncio.gather(*self._returning)


class BlockingConnections(Runner):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        url = resources.settings.database_url
        connect = partial(_Connection.connect, url, **connection_options(url))
        self._spares = Spares(connect, _Connection.close)

    async def run(self, run: Run) -> None:
        await in_thread(self._run, run)

    def _run(self, run: Run) -> None:
        with self._spares.borrow(_is_idle) as conn:
            conn.row_factory, conn.cursor_factory = tuple_row, _Cursor
            ours = psycopg.Cursor(conn)
            try:
                with run.interruptible(lambda: [conn]):
                    ours.execute(_opening(run).encode())
                    run.call(conn)
                    ours.execute(_closing(run, conn).encode())
            except BaseException as error:
                if run.note_failure(error, conn.broken):
                    conn.close()
                with suppress(psycopg.Error):
                    ours.execute(_SQL["roll_back"].encode())
                raise

    async def aclose(self) -> None:
        self._spares.close()
