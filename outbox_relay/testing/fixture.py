"""What the pytest fixture `outbox` is. With an async session or connection, await its methods."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from inspect import CORO_CREATED, getcoroutinestate, isawaitable
from itertools import groupby
from typing import Any, TypeVar

from outbox_relay.db.queries import load_queries
from outbox_relay.drivers import is_async, run_in_tx
from outbox_relay.drivers.contract import Call, Statement
from outbox_relay.errors import InvalidInput
from outbox_relay.handlers.definition import Handler
from outbox_relay.handlers.event import Event
from outbox_relay.relay import Relay
from outbox_relay.testing import inline
from outbox_relay.testing.database import EmittedEvent, assert_emitted, read_events
from outbox_relay.values.jsonable import to_json

T = TypeVar("T")
_SQL = load_queries("testing")
_MOST_ROUNDS = 100


class Outbox:
    """Sees what the test's transaction has emitted, and what was committed since the test began."""

    def __init__(self, tx: Any, app: Relay | None = None) -> None:
        self._tx, self._app, self._began = tx, app, datetime.now(UTC)
        self._attempts: Counter[tuple[str, object]] = Counter()
        self._handled: set[tuple[str, object]] = set()
        self._to_await: list[Coroutine[Any, Any, Any]] = []

    def emitted(self, type: str | None = None) -> Any:
        """A list of `EmittedEvent`, oldest first."""
        return self._do(self._emitted(type))

    def assert_emitted(self, type: str, **fields: Any) -> Any:
        """Returns the one event with this type and these fields, or fails."""

        async def check() -> EmittedEvent:
            return assert_emitted(await self._emitted(), type, **fields)

        return self._do(check())

    def run_handlers(self, *, scheduled: bool = False) -> Any:
        """Runs the matching handlers here, also on what they emit, and returns how many events.

        Their exceptions come through. With `scheduled`, no event waits for its `deliver_at`.
        """
        return self._do(self._run_handlers(scheduled))

    def close(self) -> None:
        """An assertion that is not awaited checks nothing, so that fails the test."""
        forgotten = [work for work in self._to_await if getcoroutinestate(work) == CORO_CREATED]
        for work in forgotten:
            work.close()
        if forgotten:
            raise AssertionError("`outbox_tx` is async, and a call on `outbox` was never awaited")

    def _do(self, work: Coroutine[Any, Any, T]) -> T | Coroutine[Any, Any, T]:
        """The logic is written once, as coroutines. On a blocking connection, none ever waits."""
        if is_async(self._tx):
            self._to_await.append(work)
            return work
        try:
            work.send(None)
        except StopIteration as done:
            result: T = done.value
            return result
        raise AssertionError("unreachable")

    async def _emitted(self, type: str | None = None) -> list[EmittedEvent]:
        async with self._transaction():
            # The database's clock may differ from ours, as in a virtual machine.
            asked = datetime.now(UTC)
            now = await self._query("now", datetime.fromisoformat)
            earliest, latest = (now - (at - self._began) for at in (datetime.now(UTC), asked))
            since = min(max(self._began, earliest), latest)
            events = await _result(run_in_tx(self._tx, read_events(since)))
        return [event for event in events if type in (None, event.type)]

    async def _run_handlers(self, scheduled: bool) -> int:
        if self._app is None:
            raise InvalidInput("define a fixture `outbox_app` that returns your Relay")
        before = len(self._handled)
        for _ in range(_MOST_ROUNDS):
            if not (work := await self._work(self._app, scheduled)):
                return len(self._handled) - before
            for name, pairs in groupby(work, key=lambda pair: pair[0]):
                handler, events = self._app.handlers[name], [event for _, event in pairs]
                size = (handler.declared or {}).get("batch_size") or 1
                for start in range(0, len(events), size):
                    await self._run(handler, events[start : start + size])
        raise AssertionError(f"the handlers still emit new events after {_MOST_ROUNDS} rounds")

    async def _work(self, app: Relay, scheduled: bool) -> list[tuple[str, EmittedEvent]]:
        """Handlers' names with their events, oldest first, but each batch handler's together."""
        events = {str(event.id): event for event in await self._emitted()}
        declared = [{"name": h.name, "declared": h.declared} for h in app.handlers.values()]
        async with self._transaction():
            parameters = to_json([*events]), to_json(declared), str(scheduled)
            pairs = await self._query("handlers_of", json.loads, *parameters)
        work = [
            (name, events[id]) for name, id in pairs if (name, events[id].id) not in self._handled
        ]
        return sorted(work, key=lambda pair: pair[0] if app.handlers[pair[0]].is_batched else "")

    async def _run(self, handler: Handler, emitted: list[EmittedEvent]) -> None:
        keys = [(handler.name, event.id) for event in emitted]
        self._attempts.update(keys)
        events = [e.as_event(self._attempts[key]) for e, key in zip(emitted, keys, strict=True)]
        async with self._transaction():
            await self._call(handler, events)
        self._handled.update(keys)

    async def _call(self, handler: Handler, events: list[Event]) -> None:
        await inline.call(handler, events, self._tx)

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[None]:
        async with inline.transaction(self._tx):
            yield

    async def _query(self, name: str, convert: Callable[[str], Any], *parameters: str) -> Any:
        call = Call.of("outbox", Statement(_SQL[name]), parameters, convert)
        return await _result(run_in_tx(self._tx, call))


async def _result(value: Any) -> Any:
    return await value if isawaitable(value) else value
