"""Tells the database that this relay is alive, and learns whether the schema still suits it."""

import asyncio
import os
import socket
from collections import Counter
from time import monotonic

from msgspec import json

from outbox_relay.db.schema import Installed
from outbox_relay.relay.claiming.listener import Listener
from outbox_relay.relay.claiming.sweeper import Sweeper
from outbox_relay.relay.database import Database
from outbox_relay.relay.identity import Identity
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.settings import Settings
from outbox_relay.telemetry.stats import RecentRates, Stats
from outbox_relay.version import VERSION

_SECONDS = 3
_RECENT_SECONDS = 60


class Heartbeat:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        identity: Identity,
        stats: Stats,
        listener: Listener,
        sweeper: Sweeper,
        queues: Queues,
    ) -> None:
        self._database, self._id, self._stats = database, identity.id, stats
        self._listener, self._sweeper, self._queues = listener, sweeper, queues
        self._description = (
            *(identity.id, socket.gethostname(), os.getpid(), VERSION),
            *(identity.handlers, identity.abilities, settings.lease, settings.total_timeout),
        )
        self.is_recorded = asyncio.Event()  # once Postgres knows of this relay
        self._tallied = self._totals()
        self._rates = RecentRates(monotonic(), self._tallied[:2])

    async def run(self) -> None:
        while True:
            await self._beat()
            self.is_recorded.set()
            await asyncio.sleep(_SECONDS)

    async def sign_off(self, has_finished: bool) -> None:
        """Unless requests may still be under way, its rate limits pass to other relays at once."""
        await self._beat()
        await self._database.call("sign_off", self._id, has_finished, seconds=1)

    async def _beat(self) -> None:
        before, self._tallied = self._tallied, self._totals()
        news = [total - earlier for total, earlier in zip(self._tallied, before, strict=True)]
        state = (self._listener.listening, self._sweeper.route_from)
        rates = self._rates.note(monotonic(), self._tallied[:2])
        report = (*state, *news, self._note_paces(), *rates)
        found = await self._database.call("heartbeat", *self._description, *report, seconds=5)
        await self._database.note_schema(Installed(*found[:2]))

    def _note_paces(self) -> str:
        """For the metrics; and as JSON for `status`: each limit and its reason, by subscription."""
        paces, gauges = {}, Counter[tuple[str, str]]()
        for queue in self._queues.in_use_since(monotonic() - _RECENT_SECONDS):
            assert queue.loaded
            limit, reason = queue.concurrency.limit, queue.concurrency.reason
            paces[queue.number] = limit, reason
            gauges[self._stats.subscriber(queue.loaded.subscription.id), reason] += limit
        self._stats.concurrency = dict(gauges)
        return json.encode(paces).decode()

    def _totals(self) -> tuple[int, int, float]:
        outcomes = self._stats.outcomes
        failed = outcomes["retry"] + outcomes["dead"]
        return outcomes["delivered"], failed, float(self._stats.latency.total)
