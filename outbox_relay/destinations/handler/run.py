"""One call of a handler, with the two statements that fence its transaction."""

import asyncio
import json
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from time import monotonic
from typing import Any
from uuid import UUID

from outbox_relay.db.connections import cut_off
from outbox_relay.db.queries import load_queries
from outbox_relay.db.rows import Trace
from outbox_relay.destinations.contract import Delivery
from outbox_relay.drivers import driver_connection, run_in_tx
from outbox_relay.drivers.contract import Call, Statement
from outbox_relay.handlers.definition import Handler
from outbox_relay.handlers.event import Event
from outbox_relay.telemetry.context import continued

_BEGIN = Statement(load_queries("handlers")["begin"])
_FINISH = Statement(load_queries("handlers")["finish"])
# A failover has left the server read-only, or a migration has changed a function as it ran.
_STALE_STATES = ("25006", "XX000")


class Run:
    def __init__(
        self, handler: Handler, batch: list[Delivery], trace: Trace | None, timeout: float
    ) -> None:
        self.handler, self.timeout = handler, timeout
        self._batch, self._trace, self._started = batch, trace, monotonic()
        self._events = [_to_event(delivery) for delivery in batch]
        self.has_begun = False  # the handler has been called
        self.is_lost = False  # its connection or its lease has failed it
        self._is_abandoned = False
        self._drivers: Callable[[], Iterable[Any]] | None = None  # that a thread is using now
        self._driver_lock = threading.Lock()

    @property
    def is_overdue(self) -> bool:
        return monotonic() - self._started >= self.timeout

    def call(self, *given: object) -> None:
        self.has_begun = True
        with continued(self._trace):
            self.handler.call(given, self._events)

    async def call_async(self, *given: object) -> None:
        """On a task of its own, so that its context variables and cancellations end with it."""

        async def call() -> BaseException | None:
            try:
                with continued(self._trace):
                    await self.handler.call(given, self._events)
            except BaseException as error:  # out of a task, sys.exit would stop the event loop
                return error
            return None

        self.has_begun = True
        if error := await asyncio.create_task(call()):
            raise error

    def beginning(self) -> Call[str]:
        return Call.of("handler", _BEGIN, [str(round(self.timeout * 1000) + 1000)], str)

    def finishing(self) -> Call[str]:
        batch, now = self._batch, monotonic()
        left = min(self._started + self.timeout, *(delivery.deadline for delivery in batch)) - now
        if left <= 0 or self._is_abandoned:
            self.is_lost = not self.is_overdue  # then it is the lease that has ended
            raise TimeoutError  # the handler could not be interrupted, or has swallowed that
        parameters = (
            str(batch[0].subscription),
            f"{{{','.join([str(delivery.event_seq) for delivery in batch])}}}",
            f"{{{','.join([str(delivery.lease) for delivery in batch])}}}",
            f"{now - self._started:f}",
            str(math.ceil(left * 1000)),
        )
        return Call.of("handler", _FINISH, parameters, str)

    @contextmanager
    def fenced(self, tx: object) -> Iterator[None]:
        """Inside, the transaction open on `tx` cannot commit. Afterwards, it has the receipt."""
        run_in_tx(tx, self.beginning())
        driver = driver_connection(tx)
        with self.interruptible(lambda: [driver]):
            yield
            run_in_tx(tx, self.finishing())

    @contextmanager
    def interruptible(self, drivers: Callable[[], Iterable[Any]]) -> Iterator[None]:
        """A thread cannot be stopped, but its connections can be cut."""
        with self._driver_lock:
            if self._is_abandoned:
                raise TimeoutError
            self._drivers = None if self.handler.is_async else drivers
        try:
            yield
        finally:
            with self._driver_lock:
                self._drivers = None

    def note_failure(self, error: BaseException, is_broken: bool) -> bool:
        """Returns whether the connection must not be used again."""
        self.is_lost |= is_broken or sqlstate_of(error) in _STALE_STATES
        return self.is_lost or self._is_abandoned

    def abandon(self) -> Callable[[], None] | None:
        """From now on it cannot commit. What this returns may block, and frees its locks."""
        self._is_abandoned = True
        return self._cut_off if self._drivers else None

    def _cut_off(self) -> None:
        with self._driver_lock:
            for driver in self._drivers() if self._drivers else ():
                with suppress(Exception):  # it may be closed already
                    cut_off(driver)
                    driver.cancel()  # a backend that waits does not notice a closed socket


def sqlstate_of(error: BaseException | None) -> str | None:
    """An ORM gives the driver's error as the cause of its own."""
    for _ in range(4):
        if state := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
            return str(state)
        error = error and error.__cause__
    return None


def _to_event(delivery: Delivery) -> Event:
    return Event(
        id=UUID(delivery.id),
        type=delivery.type,
        key=delivery.key,
        tenant=delivery.tenant,
        created_at=datetime.fromisoformat(delivery.created_at),
        attempt=delivery.attempts + 1,
        raw_payload=delivery.payload,
        metadata=json.loads(delivery.metadata) if delivery.metadata else {},
    )
