"""Goes over the queue's invariants a slice at a time, and has Postgres repair what it can."""

import asyncio
import logging
from time import monotonic

from outbox_relay.relay.database import Database
from outbox_relay.settings import Settings

log = logging.getLogger(__name__)
_REST = 50  # times as long as a slice took, so that a sound queue pays next to nothing


class Auditor:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._database, self._tick = database, settings.tick.total_seconds()

    async def run(self) -> None:
        while True:
            await self.audit(rest=_REST)
            await asyncio.sleep(self._tick)

    async def audit(self, rest: float = 0) -> bool:
        """One pass. Returns whether it repaired anything."""
        next_seq, repaired = None, False
        while True:
            started = monotonic()
            next_seq, repairs, *_ = await self._database.call("repair", next_seq, seconds=60)
            for rule, count in repairs.items():
                log.warning("repaired the queue: %s", rule, extra={"deliveries": count})
                repaired = True
            if next_seq is None:
                return repaired
            await asyncio.sleep((1 if repairs else rest) * min(0.1, monotonic() - started))
