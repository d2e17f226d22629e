"""Looks over the whole queue now and then, for whatever no signal has announced.

That is: leases that have run out, changed subscriptions, and work below a cursor.
"""

import asyncio
from time import monotonic

from msgspec import json

from outbox_relay.db.rows import WorkLeft
from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.database import Database
from outbox_relay.relay.identity import Identity
from outbox_relay.relay.sending.loader import SubscriptionLoader
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.runtime.waiting import until_set
from outbox_relay.settings import Settings

_STATES = json.Decoder(list[WorkLeft])
_BUSY_SECONDS = 0.5
_FORGET_SECONDS = 600


class Sweeper:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        identity: Identity,
        backlog: Backlog,
        queues: Queues,
        loader: SubscriptionLoader,
    ) -> None:
        self._database, self._identity, self._tick = (
            database,
            identity,
            settings.tick.total_seconds(),
        )
        self._backlog, self._queues, self._loader = backlog, queues, loader
        self._horizon = "{}"  # see `outbox.advance_horizon`
        self._route_from = self._outages = 0
        self._forgot_at = monotonic()
        self._asked = asyncio.Event()

    @property
    def route_from(self) -> int:
        """No unrouted event is below this number. After an outage the server may be another."""
        return self._route_from if self._outages == self._database.outages else 0

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        while True:
            self._asked.clear()
            started = monotonic()
            busy = await self._survey()
            await self._advance_horizon()
            self._forget_unused()
            # An old snapshot makes sweeps slow. They get a twentieth of the time at most.
            cost = monotonic() - started
            await asyncio.sleep(min(2 * cost, _BUSY_SECONDS))
            pause = max(20 * cost, min(self._tick, _BUSY_SECONDS) if busy else self._tick)
            await until_set(self._asked, min(pause, max(self._tick, 30)))

    async def _survey(self) -> bool:
        me, busy = self._identity, [queue.number for queue in self._queues.busy]
        found, *_ = await self._database.call("survey", me.id, me.abilities, busy, seconds=60)
        states = _STATES.decode(found)
        for state in states:
            number = state.subscription
            if state.wait is not None or number in self._queues:
                self._loader.note(state)
                self._backlog.lower_cursor(number, state.floor)
            if state.wait is not None:
                self._backlog.expect(number, state.wait)
        self._backlog.wake.set()
        return bool(states)

    async def _advance_horizon(self) -> None:
        outages = self._database.outages
        previous = self._horizon if outages == self._outages else "{}"
        horizon, *_ = await self._database.call("raise_routing_floor", previous)
        self._horizon, self._route_from = json.encode(horizon).decode(), horizon["floor"]
        self._outages = outages

    def _forget_unused(self) -> None:
        if (now := monotonic()) - self._forgot_at > _FORGET_SECONDS / 10:
            self._forgot_at = now
            self._backlog.forget_unused_since(now - _FORGET_SECONDS)
            self._queues.forget_unused_since(now - _FORGET_SECONDS)
