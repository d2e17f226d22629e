"""What gives a handler its transaction, or its thread."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from anyio import CapacityLimiter, to_thread

from outbox_relay.db.connections import connect
from outbox_relay.db.queries import load_queries
from outbox_relay.destinations.contract import Resources
from outbox_relay.destinations.handler.run import Run
from outbox_relay.drivers import run_in_tx
from outbox_relay.drivers.contract import Call, Statement
from outbox_relay.errors import InvalidInput
from outbox_relay.handlers.definition import Handler

T = TypeVar("T")
_IDENTIFY = Statement(load_queries("handlers")["identify"])
_MOST_THREADS = 512


class Runner(ABC):
    def __init__(self, resources: Resources) -> None:
        self._connections = resources.settings.handler_connections

    @abstractmethod
    async def run(self, run: Run) -> None:
        """Calls the handler and commits. Raises whatever either of those has raised."""

    def slots(self, handler: Handler) -> tuple[str, int | None]:
        """The name of the slots that its runs take, and how many there are."""
        return "handler", self._connections

    async def identify(self, handler: Handler) -> list[Any] | None:
        """What `identity` says of the handler's connections, if they are the application's."""
        return None

    async def aclose(self) -> None:  # noqa: B027
        """Lets go of its connections."""


class NoTransaction(Runner):
    async def run(self, run: Run) -> None:
        await (run.call_async() if run.handler.is_async else in_thread(run.call))

    def slots(self, handler: Handler) -> tuple[str, int | None]:
        return handler.url, None if handler.is_async else _MOST_THREADS


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Unlike asyncio's threads, one that never returns holds up neither others nor the exit."""
    unlimited = CapacityLimiter(math.inf)
    return await to_thread.run_sync(work, *arguments, abandon_on_cancel=True, limiter=unlimited)


class Spares(Generic[T]):
    """Blocking connections between runs. Nobody waits for one that a stuck thread has kept."""

    def __init__(self, make: Callable[[], T], close: Callable[[T], None]) -> None:
        self._make, self._close = make, close
        self._idle: list[T] = []
        self._is_closed = False

    @contextmanager
    def borrow(self, is_reusable: Callable[[T], bool]) -> Iterator[T]:
        try:
            conn = self._idle.pop()
        except IndexError:
            conn = self._make()
        try:
            yield conn
        finally:
            if not self._is_closed and is_reusable(conn):
                self._idle.append(conn)
            else:
                self._close(conn)

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._close(self._idle.pop())


def identity(tx: object) -> Any:
    return run_in_tx(tx, Call.of("handler", _IDENTIFY, [], json.loads))


def check_same_database(handler: Handler, theirs: list[Any], url: str) -> None:
    with connect(url) as conn, conn.transaction():
        ours = identity(conn)
    database, _, role, may_acknowledge = theirs
    if theirs[:2] != ours[:2]:
        where = "another server" if database == ours[0] else f"the database {database}"
        raise InvalidInput(
            f"the handler {handler.name} works on {where}, and not on the outbox's database, so "
            "its changes could not commit with the acknowledgement"
        )
    if not may_acknowledge:
        raise InvalidInput(
            f"the handler {handler.name} connects as {role}, which needs usage on the schema "
            "outbox, and execute on outbox.begin_handler, finish_handler, add_receipts and "
            "refuse_commit"
        )
