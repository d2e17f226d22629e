"""Renews the leases on what the relay holds, and lets go of what it cannot renew."""

import asyncio
import random
from time import monotonic

from msgspec import json

from outbox_relay.records import Delivery
from outbox_relay.relay.dispatcher import Dispatcher
from outbox_relay.relay.settler import Settler
from outbox_relay.relay.shared import Shared

LEASE_SHARE = 0.9  # of a lease may be used; the rest is a margin for abandoning a request


class LeaseKeeper:
    def __init__(self, shared: Shared, dispatcher: Dispatcher, settler: Settler) -> None:
        self._id, self._database = shared.relay_id, shared.database
        self._dispatcher, self._settler = dispatcher, settler
        self._duration = shared.settings.lease
        self._lease = self._duration.total_seconds()
        # Which tokens it may hold. A poll is told, since the database's clock can end leases early.
        self._token = random.getrandbits(62)
        self.held_since: int | None = None
        self.held_tokens: list[int] = []

    def next_token(self) -> int:
        self._token += 1
        return self._token

    def note_claim(self, token: int) -> None:
        self.held_since = min(token, self.held_since or token)

    async def keep_renewing(self) -> None:
        while True:
            await self._renew()
            await asyncio.sleep(self._lease / 10)

    async def _renew(self) -> None:
        started = monotonic()
        held = self._held()
        self.held_since, self.held_tokens = None, list({delivery.lease for delivery in held})
        # Most deliveries are settled long before their first renewal.
        ageing = [d for d in held if started < d.deadline < started + self._lease * 0.7]
        if not ageing:
            return
        leases = json.encode([(d.event_seq, d.subscription, d.lease) for d in ageing]).decode()
        renewed, *_ = await self._database.call(
            "renew", self._id, self._duration, leases, seconds=max(1, self._lease / 4)
        )
        for place in renewed:
            ageing[place].deadline = started + self._lease * LEASE_SHARE

    def _held(self) -> list[Delivery]:
        groups = [
            self._settler.unsettled,
            *self._dispatcher.senders.values(),
            *(line.queue for line in self._dispatcher.holding),
        ]
        return [delivery for group in groups for delivery in group]

    async def keep_watch(self) -> None:
        """Needs no database, since it matters most when that is away."""
        while True:
            await asyncio.sleep(self._lease * (1 - LEASE_SHARE) / 2)
            now = monotonic()
            for sender, batch in self._dispatcher.senders.items():
                if any(delivery.deadline < now for delivery in batch):
                    sender.cancel()
            for line in list(self._dispatcher.holding):
                # An endpoint that has slowed down should not keep work from other relays.
                if line.is_hoarding(now):
                    line.answering = False
                    self._dispatcher.give_back(line)
            self._dispatcher.start_senders()
