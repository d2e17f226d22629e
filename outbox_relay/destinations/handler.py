"""Python handlers, whose database changes commit with the acknowledgement."""

import asyncio
import json
import logging
import time
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Self, TypeAlias
from uuid import UUID

import msgspec
import psycopg
from psycopg import sql
from psycopg.abc import QueryNoTemplate
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from outbox_relay import records
from outbox_relay.connections import describe
from outbox_relay.queries import load_queries
from outbox_relay.records import Answer, Delivery, Outcome, Subscription, Trace
from outbox_relay.telemetry.context import continued
from outbox_relay.text import excerpt

log = logging.getLogger(__name__)
_SQL = load_queries("relay")
_ACKNOWLEDGED = Answer(settled=True)
_NOT_STARTED = Answer(postponed=True)
_FREE_LOSSES = 3
HANDLER_SLOTS = 10  # each takes a database connection


@dataclass(frozen=True)
class Event:
    """What a handler is given."""

    id: UUID
    type: str
    key: str | None
    tenant: str | None
    created_at: datetime
    attempt: int
    raw_payload: bytes = field(repr=False)

    @cached_property
    def payload(self) -> Any:
        return json.loads(self.raw_payload)


class HandlerConnection(psycopg.AsyncConnection[Any]):
    """Only the relay ends its transactions, with statements of its own."""

    async def commit(self) -> None:
        raise psycopg.ProgrammingError("a handler cannot commit; return instead")

    async def rollback(self) -> None:
        raise psycopg.ProgrammingError("a handler cannot roll back; raise, or use a savepoint")


class HandlerCursor(psycopg.AsyncCursor[Any]):
    """The server's guard ends with its transaction, so no other may follow on this connection."""

    async def execute(self, *args: Any, **kwargs: Any) -> Self:
        try:
            return await super().execute(*args, **kwargs)
        finally:
            if self.connection.info.transaction_status == TransactionStatus.IDLE:
                await self.connection.close()


Connection: TypeAlias = psycopg.AsyncConnection[Any]
Handler: TypeAlias = Callable[[Connection, Event], Awaitable[object]]
Borrow: TypeAlias = Callable[[float], AbstractAsyncContextManager[Connection]]


class HandlerDestination:
    host = "handler"
    runs_user_code = True

    def __init__(self, subscription: Subscription, handler: Handler, borrow: Borrow) -> None:
        self._subscription, self._handler, self._borrow = subscription, handler, borrow
        self._losses: Counter[int] = Counter()
        # The server ends the transaction, and frees its locks, even if this process freezes.
        limit = round(subscription.timeout * 1000) + 1000
        self._begin = sql.SQL(_SQL["begin_handler"]).format(milliseconds=limit).as_bytes()

    def prepare(self, deliveries: list[Delivery]) -> None:
        """A handler's work all needs its transaction."""

    async def send(self, batch: list[Delivery], trace: Trace | None) -> Answer:
        try:
            async with self._borrow(self._subscription.timeout + 2) as conn:
                conn.row_factory, conn.cursor_factory = tuple_row, HandlerCursor
                await conn.execute(self._begin)
                answer = await self._handle(conn, batch[0], trace)
                if not conn.closed and conn.info.transaction_status != TransactionStatus.IDLE:
                    await _end(conn, _SQL["abort_handler"])
                return answer
        except psycopg.OperationalError as error:
            log.warning("a handler has no connection, and will run later: %s", describe(error))
            return _NOT_STARTED  # the database's failure is not the handler's

    async def _handle(self, conn: Connection, delivery: Delivery, trace: Trace | None) -> Answer:
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._subscription.timeout) as limit:
                with continued(trace):
                    await self._handler(conn, _to_event(delivery))
            if limit.expired() or time.monotonic() - started > self._subscription.timeout:
                raise TimeoutError  # the handler swallowed the cancellation, or never yielded
            _require_usable(conn)
            await _end(conn, _acknowledgement(delivery, time.monotonic() - started, trace))
        except (Exception, asyncio.CancelledError, SystemExit, BaseExceptionGroup) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None  # the relay has abandoned it
            if time.monotonic() - started >= self._subscription.timeout:
                await conn.close()  # it may have been left in the middle of a statement
                return Answer(error_code=records.HANDLER_TIMEOUT, error="the handler timed out")
            if self._is_the_databases_failure(conn, error, delivery):
                raise psycopg.OperationalError("the connection was lost") from error
            return _failure(error, delivery)
        self._losses.pop(delivery.event_seq, None)
        return _ACKNOWLEDGED

    def _is_the_databases_failure(
        self, conn: Connection, error: BaseException, delivery: Delivery
    ) -> bool:
        """A restart or failover, unless this very event keeps bringing it about."""
        if not (conn.broken or isinstance(error, psycopg.errors.ReadOnlySqlTransaction)):
            return False
        self._losses[delivery.event_seq] += 1
        if self._losses[delivery.event_seq] <= _FREE_LOSSES:
            return True
        del self._losses[delivery.event_seq]
        return False


def _to_event(delivery: Delivery) -> Event:
    return Event(
        id=UUID(delivery.id),
        type=delivery.type,
        key=delivery.key,
        tenant=delivery.tenant,
        created_at=datetime.fromisoformat(delivery.created_at),
        attempt=delivery.attempts + 1,
        raw_payload=delivery.payload,
    )


async def _end(conn: Connection, statement: QueryNoTemplate) -> None:
    await psycopg.AsyncCursor(conn).execute(statement)


def _require_usable(conn: Connection) -> None:
    if conn.info.transaction_status != TransactionStatus.INTRANS:
        raise psycopg.ProgrammingError("the handler ended its transaction, or left it failed")


def _acknowledgement(delivery: Delivery, seconds: float, trace: Trace | None) -> sql.Composed:
    outcome = Outcome(
        delivery.event_seq,
        delivery.subscription,
        delivery.lease,
        "delivered",
        attempt=delivery.attempts + 1,
        seconds=seconds,
        trace_id=trace.trace_id if trace else None,
    )
    return sql.SQL(_SQL["finish_handler"]).format(outcome=msgspec.json.encode(outcome).decode())


def _failure(error: BaseException, delivery: Delivery) -> Answer:
    # An exception's message may quote the payload: it goes to the attempt log, not to this one.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.warning(
        "handler raised %s", type(error).__name__, extra={"event_id": delivery.id, "frames": frames}
    )
    message = describe(error) if isinstance(error, psycopg.Error) else str(error)
    return Answer(
        error_code=records.HANDLER_ERROR, error=excerpt(f"{type(error).__name__}: {message}")
    )
