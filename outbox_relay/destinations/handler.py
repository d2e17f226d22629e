"""Python handlers, whose database changes commit with the acknowledgement."""

import asyncio
import json
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Self, TypeAlias
from uuid import UUID

import msgspec
import psycopg
from opentelemetry.trace import SpanKind
from psycopg import sql
from psycopg.abc import QueryNoTemplate
from psycopg.errors import LockNotAvailable
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from outbox_relay.db.connections import describe
from outbox_relay.db.deadlines import abandon
from outbox_relay.db.pool import Pool
from outbox_relay.db.queries import load_queries
from outbox_relay.db.rows import Outcome, Trace
from outbox_relay.destinations.contract import Delivery, Destination, Kind, Resources, Result
from outbox_relay.subscriptions.loading import Subscription
from outbox_relay.telemetry.context import continued
from outbox_relay.telemetry.logs import frames_of
from outbox_relay.values.text import excerpt

log = logging.getLogger(__name__)
_SQL = load_queries("handlers")
_ACKNOWLEDGED = Result("done", settled=True)
_NOT_STARTED = Result("postponed")
_TIMED_OUT = Result(
    "retry", error_code="HANDLER_TIMEOUT", error="the handler timed out", timed_out=True
)
_NOT_ITS_FAULT = (psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.InternalError_)
_FREE_LOSSES = 3
_CONNECTIONS = 10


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


class Handlers(Kind):
    untestable = "a handler runs only in its relay; emit an event to try it"

    def __init__(self, resources: Resources) -> None:
        self._by_url = {f"handler:{name}": handler for name, handler in resources.handlers.items()}
        self._pool = resources.pools.add(0, _CONNECTIONS, HandlerConnection, autocommit=False)

    @property
    def abilities(self) -> list[str]:
        return list(self._by_url)

    async def open(self, subscription: Subscription) -> Destination:
        handler = self._by_url[subscription.settings["url"]]
        return HandlerDestination(subscription, handler, self._pool)


class HandlerDestination(Destination):
    host, host_slots, span_kind = "handler", _CONNECTIONS, SpanKind.CONSUMER

    def __init__(self, subscription: Subscription, handler: Handler, pool: Pool) -> None:
        self._subscription, self._handler, self._pool = subscription, handler, pool
        self._losses: Counter[int] = Counter()
        # The server ends the transaction, and frees its locks, even if this process freezes.
        self._limit = round(subscription.timeout * 1000) + 1000
        self._begin = sql.SQL(_SQL["begin_handler"]).format(milliseconds=self._limit).as_bytes()
        self._postponed_for: str | None = None

    def may_crash(self, delivery: Delivery) -> bool:
        return True

    async def send(self, batch: list[Delivery], trace: Trace | None) -> Result:
        try:
            async with self._pool.borrow(self._subscription.timeout + 2) as conn:
                conn.row_factory, conn.cursor_factory = tuple_row, HandlerCursor
                await conn.execute(self._begin)
                result = await self._handle(conn, batch[0], trace)
                if not conn.closed and conn.info.transaction_status != TransactionStatus.IDLE:
                    await _end(conn, _SQL["abort_handler"])
                self._postponed_for = None
                return result
        except psycopg.OperationalError as error:
            if (reason := describe(error)) != self._postponed_for:
                log.warning("the database failed a handler, which will run later: %s", reason)
            self._postponed_for = reason
            return _NOT_STARTED  # the database's failure is not the handler's

    async def _handle(self, conn: Connection, delivery: Delivery, trace: Trace | None) -> Result:
        started, has_returned = time.monotonic(), False
        try:
            async with asyncio.timeout(self._subscription.timeout) as limit:
                with continued(trace):
                    await self._handler(conn, _to_event(delivery))
            if limit.expired() or time.monotonic() - started > self._subscription.timeout:
                raise TimeoutError  # the handler swallowed the cancellation, or never yielded
            _require_usable(conn)
            has_returned = True
            await _end(conn, self._acknowledgement(delivery, time.monotonic() - started, trace))
        except BaseException as error:  # sys.exit too
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None  # the relay has abandoned it
            if time.monotonic() - started >= self._subscription.timeout:
                await abandon(conn)  # it may have been left in the middle of a statement
                await conn.close()
                return _TIMED_OUT
            if has_returned and isinstance(error, LockNotAvailable) and self._forgive(delivery):
                return _NOT_STARTED  # the acknowledgement gave way, or its lease was lost
            # A restart, failover or migration.
            if (conn.broken or isinstance(error, _NOT_ITS_FAULT)) and self._forgive(delivery):
                raise psycopg.OperationalError("the connection was lost") from error
            return _failure(error, delivery)
        self._losses.pop(delivery.event_seq, None)
        return _ACKNOWLEDGED

    def _forgive(self, delivery: Delivery) -> bool:
        """The database's failure costs no attempt, unless this very event keeps bringing it on."""
        self._losses[delivery.event_seq] += 1
        if self._losses[delivery.event_seq] <= _FREE_LOSSES:
            return True
        del self._losses[delivery.event_seq]
        return False

    def _acknowledgement(
        self, delivery: Delivery, seconds: float, trace: Trace | None
    ) -> sql.Composed:
        outcome = Outcome(
            delivery.event_seq,
            delivery.subscription,
            delivery.lease,
            "delivered",
            attempt=delivery.attempts + 1,
            seconds=seconds,
            trace_id=trace.trace_id if trace else None,
        )
        return sql.SQL(_SQL["finish_handler"]).format(
            outcome=msgspec.json.encode(outcome).decode(),
            milliseconds=self._limit,
            milliseconds_left=max(1, math.ceil((self._subscription.timeout - seconds) * 1000)),
        )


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


def _failure(error: BaseException, delivery: Delivery) -> Result:
    # An exception's message may quote the payload: it goes to the attempt log, not to this one.
    frames = frames_of(error)
    log.warning(
        "handler raised %s", type(error).__name__, extra={"event_id": delivery.id, "frames": frames}
    )
    message = describe(error) if isinstance(error, psycopg.Error) else str(error)
    said = excerpt(f"{type(error).__name__}: {message}")
    return Result("retry", error_code="HANDLER_ERROR", error=said, summary="HANDLER_ERROR")
