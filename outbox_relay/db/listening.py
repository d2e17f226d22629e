"""Opens a LISTEN connection, and proves that notifications reach it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, TypeAlias
from uuid import uuid4

import psycopg

from outbox_relay.db.connections import connect_async
from outbox_relay.db.deadlines import Deadline
from outbox_relay.db.queries import load_queries

Connection: TypeAlias = psycopg.AsyncConnection[Any]
PATIENCE_SECONDS = 3
_SQL = load_queries("listening")


@asynccontextmanager
async def listening(url: str) -> AsyncIterator[tuple[Connection, Connection]]:
    """Yields a connection that listens, and another that it has been heard to hear."""
    ears = await connect_async(url)
    try:
        voice = await connect_async(url)
        try:
            if not await _have_own_backends(ears, voice):
                raise psycopg.OperationalError(
                    "the connection shares its backend; is OUTBOX_LISTEN_URL behind a pooler?"
                )
            await execute(ears, "listen")
            if not await _hears(ears, voice):
                await execute(ears, "unlisten")  # a pooler may hand the backend on
                raise psycopg.OperationalError(
                    "a test notification did not arrive; is OUTBOX_LISTEN_URL behind a pooler?"
                )
            yield ears, voice
        finally:
            await voice.close()
    finally:
        await ears.close()


async def check_listening(url: str) -> None:
    async with listening(url):
        pass


async def execute(conn: Connection, name: str, *parameters: str) -> Any:
    async with Deadline(conn, PATIENCE_SECONDS):
        cursor = await psycopg.AsyncRawCursor(conn).execute(_SQL[name], parameters)
    return cursor.rownumber is not None and (await cursor.fetchall())[0][0]


async def _have_own_backends(*connections: Connection) -> bool:
    """Asked before LISTEN, which a pooler's backend would keep and UNLISTEN might never reach.

    A transaction pooler either rotates its backends, or gives the next client the one just used.
    Two turns in a row show the first, and taking turns shows the second.
    """
    seen = {
        (conn, await execute(conn, "backend"))
        for _ in range(3)  # other clients can hide either for a moment
        for conn in connections
        for _ in range(2)
    }
    return len(seen) == len({backend for _, backend in seen}) == len(connections)


async def _hears(ears: Connection, voice: Connection) -> bool:
    ping, deadline = f"ping {uuid4()}", monotonic() + 2
    await execute(voice, "echo", ping)
    while (left := deadline - monotonic()) > 0:
        if ping in [note.payload async for note in ears.notifies(timeout=left, stop_after=1)]:
            return True
    return False
