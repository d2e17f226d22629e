"""A relay's tasks. If one of them fails, they all stop."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from outbox_relay.relay.database import Database

Work = Callable[[], Coroutine[Any, Any, object]]


class Tasks:
    def __init__(self, database: Database) -> None:
        self.group, self._database = asyncio.TaskGroup(), database
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self.group.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def keep_trying(self, work: Work) -> asyncio.Task[None]:
        """Starts `work`, and starts it again whenever a database outage fails it."""
        return self.start(self._keep_trying(work))

    def cancel(self) -> bool:
        """Returns whether any were still running."""
        for task in self._running:
            task.cancel()
        return bool(self._running)

    async def _keep_trying(self, work: Work) -> None:
        try:
            await self._database.outlast_outages(work)
        except asyncio.CancelledError:
            if not (task := asyncio.current_task()) or not task.cancelling():
                # Nobody asked for this, and a task group would let it pass in silence.
                raise RuntimeError(f"{work} was cancelled") from None
            raise
