"""Renews the leases on what the relay holds, and lets go of what it cannot renew."""

import asyncio
import random
from time import monotonic
from typing import Any

from msgspec import json

from outbox_relay.destinations.contract import Delivery
from outbox_relay.relay.database import Database
from outbox_relay.relay.identity import Identity
from outbox_relay.relay.sending.dispatcher import Dispatcher
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.relay.settling.outcome_buffer import OutcomeBuffer
from outbox_relay.settings import Settings

_USABLE = 0.9  # of a lease; the rest is a margin for abandoning a request


class LeaseKeeper:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        identity: Identity,
        queues: Queues,
        dispatcher: Dispatcher,
        outcomes: OutcomeBuffer,
    ) -> None:
        self._database, self._id = database, identity.id
        self._queues, self._dispatcher, self._outcomes = queues, dispatcher, outcomes
        self._duration, self._lease = settings.lease, settings.lease.total_seconds()
        self._token = random.getrandbits(62)
        # The tokens in use when it last looked, and the first that it has claimed with since.
        self._live_tokens: list[int] = []
        self._live_since: int | None = None

    def next_tokens(self) -> dict[str, Any]:
        """A poll's token, and the earlier ones whose deliveries that poll must leave alone."""
        self._token += 1
        return {
            "token": self._token,
            "live_tokens": self._live_tokens,
            "live_since": self._live_since,
        }

    def note_claim(self, token: int, started: float) -> float:
        """Returns the deadline of the deliveries that a poll has leased."""
        self._live_since = min(token, self._live_since or token)
        return started + self._lease * _USABLE

    async def keep_renewing(self) -> None:
        while True:
            await self._renew()
            await asyncio.sleep(self._lease / 10)

    async def _renew(self) -> None:
        started, leased = monotonic(), self._all_leased()
        self._live_tokens, self._live_since = list({delivery.lease for delivery in leased}), None
        # Most deliveries are settled long before their first renewal.
        ageing = [d for d in leased if started < d.deadline < started + self._lease * 0.7]
        if not ageing:
            return
        leases = json.encode([(d.event_seq, d.subscription, d.lease) for d in ageing]).decode()
        renewed, *_ = await self._database.call(
            "renew", self._id, self._duration, leases, seconds=max(1, self._lease / 4)
        )
        for place in renewed:
            ageing[place].deadline = started + self._lease * _USABLE

    def _all_leased(self) -> list[Delivery]:
        waiting = [delivery for queue in self._queues.busy for delivery in queue.waiting]
        return [*waiting, *self._dispatcher.deliveries(), *self._outcomes.deliveries()]

    async def keep_watch(self) -> None:
        """Needs no database, since it matters most when that is away."""
        while True:
            await asyncio.sleep(self._lease * (1 - _USABLE) / 2)
            self._dispatcher.abandon_expired(monotonic())
