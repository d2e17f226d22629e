"""Opens a LISTEN connection, and proves that notifications reach it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, TypeAlias
from uuid import uuid4

import psycopg

from outbox_relay.connections import connect_async, cut_off_after
from outbox_relay.queries import load_queries

Connection: TypeAlias = psycopg.AsyncConnection[Any]
PATIENCE_SECONDS = 3


@asynccontextmanager
async def listening(url: str) -> AsyncIterator[tuple[Connection, Connection]]:
    """Yields a connection that listens, and another that it has been heard to hear."""
    ears = await connect_async(url)
    try:
        voice = await connect_async(url)
        try:
            await execute(ears, "listen")
            if not await _hears(ears, voice):
                await execute(ears, "unlisten")  # behind a pooler, others share the backend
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
    with cut_off_after(conn, PATIENCE_SECONDS):
        cursor = await psycopg.AsyncRawCursor(conn).execute(load_queries("relay")[name], parameters)
    return cursor.rownumber is not None and (await cursor.fetchall())[0][0]


async def _hears(ears: Connection, voice: Connection) -> bool:
    ping, deadline = f"ping {uuid4()}", monotonic() + 2
    await execute(voice, "echo", ping)
    while (left := deadline - monotonic()) > 0:
        if ping in [note.payload async for note in ears.notifies(timeout=left, stop_after=1)]:
            return True
    return False
