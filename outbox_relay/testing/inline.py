"""Calls a handler in a test's own transaction, with what a relay would give it."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import psycopg

from outbox_relay.drivers import driver_connection, is_async
from outbox_relay.errors import InvalidInput
from outbox_relay.handlers.definition import Handler
from outbox_relay.handlers.event import Event
from outbox_relay.runtime.loops import run_on_thread


@asynccontextmanager
async def transaction(tx: Any) -> AsyncIterator[None]:
    """Leaves none open that the test has not opened itself."""
    tx = tx.registry() if hasattr(tx, "session_factory") else tx
    begin = getattr(tx, "begin", None) or getattr(tx, "transaction", None)
    async with AsyncExitStack() as stack:
        if begin and not (hasattr(tx, "in_transaction") and tx.in_transaction()):
            if is_async(tx):
                await stack.enter_async_context(begin())
            else:
                stack.enter_context(begin())
        yield


async def call(handler: Handler, events: list[Event], tx: Any) -> None:
    if not handler.transactional:
        await _without_transaction(handler, events, tx)
    elif handler.runner or handler.is_async != is_async(tx):
        raise _mismatch(handler)
    elif handler.session is None:
        await _on_connection(handler, events, tx)
    else:
        await _on_session(handler, events, tx)


async def _without_transaction(handler: Handler, events: list[Event], tx: Any) -> None:
    if handler.is_async and is_async(tx):
        await handler.call((), events)
    elif handler.is_async:
        run_on_thread(handler.call((), events))
    elif is_async(tx):
        await asyncio.to_thread(handler.call, (), events)
    else:
        handler.call((), events)


async def _on_connection(handler: Handler, events: list[Event], tx: Any) -> None:
    conn = (
        await tx.run_sync(driver_connection) if hasattr(tx, "run_sync") else driver_connection(tx)
    )
    if isinstance(conn, psycopg.AsyncConnection):
        async with conn.transaction():
            await handler.call([conn], events)
    elif isinstance(conn, psycopg.Connection):
        with conn.transaction():
            handler.call([conn], events)
    else:
        raise _mismatch(handler)
    _forget_loaded_rows(tx)


async def _on_session(handler: Handler, events: list[Event], tx: Any) -> None:
    from outbox_relay.destinations.handler.sessions import around_async, joined
    from outbox_relay.drivers.sqlalchemy import connection_of

    if not hasattr(tx, "begin_nested"):
        raise _mismatch(handler)

    @contextmanager
    def undone_on_failure(conn: Any, session: Any) -> Iterator[None]:
        with conn.begin_nested(), joined(session, conn):
            yield

    session = handler.session()
    if handler.is_async:
        around = partial(undone_on_failure, await tx.run_sync(connection_of))
        await around_async(session, around, partial(handler.call, [session], events))
    else:
        with undone_on_failure(connection_of(tx), session):
            handler.call([session], events)
    _forget_loaded_rows(tx)


def _forget_loaded_rows(tx: Any) -> None:
    """So that the test's session sees what the handler has changed."""
    if hasattr(tx, "expire_all"):
        tx.expire_all()


def _mismatch(handler: Handler) -> InvalidInput:
    kind = "an async" if handler.is_async else "a synchronous"
    needed = f"{kind} psycopg connection, or a session on one"
    if handler.runner or handler.session:
        needed = "Django's connection" if handler.runner else f"{kind} SQLAlchemy session"
    return InvalidInput(f"to run the handler {handler.name}, `outbox_tx` must be {needed}")
