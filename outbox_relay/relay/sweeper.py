"""Looks over the whole queue now and then, for whatever no signal has announced.

That is: leases that have run out, changed subscriptions, and work below a line's floor.
"""

import asyncio
from time import monotonic

from msgspec import json

from outbox_relay.relay.dispatcher import Dispatcher
from outbox_relay.relay.lines import Prospect
from outbox_relay.relay.opener import Opener
from outbox_relay.relay.shared import Shared
from outbox_relay.relay.waiting import until_set

_PROSPECTS = json.Decoder(list[Prospect])
_BUSY_SECONDS = 0.5


class Sweeper:
    def __init__(self, shared: Shared, opener: Opener, dispatcher: Dispatcher) -> None:
        self._shared, self._database, self._lines = shared, shared.database, shared.lines
        self._opener, self._dispatcher = opener, dispatcher
        self._tick = shared.settings.tick.total_seconds()
        self._horizon = "{}"
        self._floor = self._outages = 0
        self.asked = asyncio.Event()

    @property
    def routing_floor(self) -> int:
        """No unrouted event is below this. After an outage the server may be another one."""
        return self._floor if self._outages == self._database.outages else 0

    async def run(self) -> None:
        while True:
            self.asked.clear()
            started = monotonic()
            busy = await self._survey()
            await self._raise_routing_floor()
            # An old snapshot makes sweeps slow. They get a twentieth of the time at most.
            cost = monotonic() - started
            await asyncio.sleep(min(2 * cost, _BUSY_SECONDS))
            pause = max(20 * cost, min(self._tick, _BUSY_SECONDS) if busy else self._tick)
            await until_set(self.asked, min(pause, max(self._tick, 30)))

    async def _survey(self) -> bool:
        holding = [line.number for line in self._dispatcher.holding]
        (found,) = await self._database.call(
            "survey", self._shared.relay_id, self._shared.abilities, holding, seconds=60
        )
        prospects = _PROSPECTS.decode(found)
        for prospect in prospects:
            if prospect.wait is None and prospect.subscription not in self._lines.all:
                continue
            line = self._lines.get(prospect.subscription)
            self._opener.note_version(line, prospect.version)
            line.floor = min(line.floor, prospect.floor) if line.used_at else prospect.floor
            if prospect.wait is not None:
                self._lines.expect(line, prospect.wait)
        self._lines.wake.set()
        return bool(prospects)

    async def _raise_routing_floor(self) -> None:
        outages = self._database.outages
        previous = self._horizon if outages == self._outages else "{}"
        horizon, *_ = await self._database.call("raise_routing_floor", previous)
        self._horizon, self._floor = json.encode(horizon).decode(), horizon["floor"]
        self._outages = outages
