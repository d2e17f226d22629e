"""Finds the one event that keeps killing relays, among all that were claimed beside it.

Only a handler or an oversize payload can kill a relay. When such a delivery's lease has been lost
twice, it is a suspect: it runs while no other does, and the database is told to watch it. From
then on, only a lease that is lost under watch counts against it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from outbox_relay.db.pool import OUTAGE
from outbox_relay.destinations.contract import Delivery
from outbox_relay.relay.database import Database

GUILTY = 4  # lost leases


class Quarantine:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._door = asyncio.Lock()
        self._inside = 0
        self._empty = asyncio.Event()
        self._empty.set()

    @asynccontextmanager
    async def admit(self, delivery: Delivery) -> AsyncIterator[None]:
        if delivery.is_suspect:
            async with self._door:
                await self._empty.wait()
                await self._watch(delivery, True)
                yield  # if this is cancelled, the process may be on its way down
                with suppress(*OUTAGE):  # now, since the next suspect may run before it is settled
                    await self._watch(delivery, False)
            return
        async with self._door:
            self._inside += 1
            self._empty.clear()
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._empty.set()

    async def _watch(self, d: Delivery, watched: bool) -> None:
        await self._database.call("watch", d.event_seq, d.subscription, d.lease, watched)
