"""Gives up on a connection without leaving its statement running on the server."""

import asyncio
from contextlib import suppress
from typing import Any, Self, TypeAlias

import psycopg
from psycopg.pq import TransactionStatus

from outbox_relay.db.connections import cut_off

AnyConnection: TypeAlias = psycopg.Connection[Any] | psycopg.AsyncConnection[Any]
_PATIENCE_SECONDS = 2  # with a server that may be frozen


async def abandon(conn: AnyConnection) -> None:
    """A backend that waits does not notice a closed socket, so its statement is cancelled first."""
    try:
        with suppress(TimeoutError, psycopg.Error):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while _is_busy(conn):  # a procedure can go on to wait again
                    await _cancel(conn)
                    await asyncio.sleep(0.1)
    finally:
        cut_off(conn)  # a late cancellation must not strike another statement


def _is_busy(conn: AnyConnection) -> bool:
    return conn.info.transaction_status == TransactionStatus.ACTIVE


async def _cancel(conn: AnyConnection) -> None:
    if isinstance(conn, psycopg.AsyncConnection):
        await conn.cancel_safe()
    else:
        await asyncio.to_thread(conn.cancel_safe, timeout=_PATIENCE_SECONDS)


class Deadline:
    """Abandons the connection if the block outlasts `seconds`, or fails in mid-statement."""

    def __init__(self, conn: AnyConnection, seconds: float) -> None:
        self._conn, self._seconds = conn, seconds
        self._abandoning: asyncio.Task[None] | None = None
        # Cancelling a commit that waits for a standby gives a warning, and the commit stands.
        self.warning: str | None = None

    @property
    def expired(self) -> bool:
        return self._abandoning is not None

    def expire(self) -> None:
        if not self._abandoning:
            self._conn.add_notice_handler(self._note)
            self._abandoning = asyncio.create_task(abandon(self._conn))

    async def __aenter__(self) -> Self:
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self.expire)
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        self._timer.cancel()
        if failure and _is_busy(self._conn):
            self.expire()
        if self._abandoning:
            await self._abandoning

    def _note(self, notice: psycopg.errors.Diagnostic) -> None:
        if notice.source_function == "SyncRepWaitForLSN":
            self.warning = notice.message_primary
