"""Expires deliveries and deletes finished events, a slice at a time."""

import asyncio
from time import monotonic
from typing import Any

from outbox_relay.relay.database import Database
from outbox_relay.settings import Settings


class Pruner:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._database, self._retention = database, settings.retention
        self._expiry = settings.self_service_expire_after

    async def run(self) -> None:
        pause = min(60, max(1, self._retention.total_seconds() / 4))
        while True:
            started = monotonic()
            await self._in_slices("expire", self._expiry)
            await self._in_slices("prune_erased")
            await self._in_slices("prune", self._retention)
            await self._database.call("forget_old_records")
            await asyncio.sleep(max(pause, min(600, monotonic() - started)))

    async def _in_slices(self, query: str, *arguments: Any) -> None:
        after = 0
        while after is not None:
            started = monotonic()
            after, *_ = await self._database.call(query, *arguments, after, seconds=60)
            await asyncio.sleep(monotonic() - started)  # half of the time is for routing
