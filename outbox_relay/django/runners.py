"""Runs handlers on Django's connections."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from asgiref.sync import sync_to_async
from django.db import Error, close_old_connections, connections, transaction

from outbox_relay.destinations.contract import Resources
from outbox_relay.destinations.handler.run import Run
from outbox_relay.destinations.handler.runner import Runner, Spares, identity, in_thread
from outbox_relay.django import conf
from outbox_relay.handlers.definition import Handler

_MOST_LOOSE = 32  # `def` handlers outside `atomic()`, each of which may open a connection


class Atomic(Runner):
    """Keeps connections between runs whatever CONN_MAX_AGE says, since runs follow so closely."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._alias = conf.alias_of()
        self._spares = Spares(self._new_connection, _close)

    async def run(self, run: Run) -> None:
        await in_thread(self._run, run)

    async def identify(self, handler: Handler) -> Any:
        return await in_thread(self._identify)

    async def aclose(self) -> None:
        await in_thread(self._spares.close)

    def _run(self, run: Run) -> None:
        with self._connection() as connection:
            driver = connection.connection
            try:
                with transaction.atomic(self._alias):
                    driver = connection.connection
                    with run.fenced(connection):
                        run.call()
            except BaseException as error:
                if run.note_failure(error, is_broken=not driver or bool(driver.closed)):
                    _close(connection)
                raise

    def _identify(self) -> Any:
        with self._connection() as connection, transaction.atomic(self._alias):
            return identity(connection)

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """Makes a spare one this thread's."""
        with self._spares.borrow(_is_worth_keeping) as connection:
            usual, connections[self._alias] = connections[self._alias], connection
            try:
                yield connection
            finally:
                connections[self._alias] = usual
                close_old_connections()  # to other databases

    def _new_connection(self) -> Any:
        connection = connections.create_connection(self._alias)
        connection.inc_thread_sharing()
        return connection


class NotAtomic(Runner):
    _tidied_at = 0.0

    async def run(self, run: Run) -> None:
        if not run.handler.is_async:
            await in_thread(_call_and_close, run)
            return
        # Django's async ORM has one connection, which stays broken until something closes it.
        if monotonic() > self._tidied_at + 1:
            self._tidied_at = monotonic()
            await sync_to_async(close_old_connections)()
        try:
            await run.call_async()
        except Exception:
            self._tidied_at = 0
            raise

    def slots(self, handler: Handler) -> tuple[str, int | None]:
        return (handler.url, None) if handler.is_async else ("django", _MOST_LOOSE)


def _call_and_close(run: Run) -> None:
    ours = connections.all()
    try:
        with run.interruptible(lambda: [c.connection for c in ours if c.connection]):
            run.call()
    finally:
        connections.close_all()  # the thread may next serve something else, or nothing


def _is_worth_keeping(connection: Any) -> bool:
    """One from Django's own pool goes back there."""
    return bool(connection.connection and not connection.pool and connection.autocommit)


def _close(connection: Any) -> None:
    with suppress(Error):
        connection.close()
