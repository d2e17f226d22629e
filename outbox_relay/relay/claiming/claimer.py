"""One poll: has Postgres route new events and lease due ones, and queues what comes back."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any

from msgspec import Struct, json
from msgspec.structs import astuple

from outbox_relay.db.rows import ClaimedRow, ClaimRequest, WorkLeft
from outbox_relay.destinations.contract import Delivery
from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.claiming.demand import Demand
from outbox_relay.relay.database import Database
from outbox_relay.relay.identity import Identity
from outbox_relay.relay.leases import LeaseKeeper
from outbox_relay.relay.sending.dispatcher import Dispatcher
from outbox_relay.relay.sending.loader import SubscriptionLoader
from outbox_relay.settings import Settings
from outbox_relay.telemetry.stats import Stats


class _Report(Struct, array_like=True):
    """From `outbox.poll`. Fields that a newer schema adds at the end are ignored."""

    routed: bool  # there was something to route
    unmatched: int
    states: list[WorkLeft] | None


_ROWS, _REPORT = json.Decoder(list[ClaimedRow]), json.Decoder(_Report)


class Claimer:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        identity: Identity,
        backlog: Backlog,
        demand: Demand,
        leases: LeaseKeeper,
        loader: SubscriptionLoader,
        dispatcher: Dispatcher,
        stats: Stats,
    ) -> None:
        self._database, self._backlog, self._demand = database, backlog, demand
        self._leases, self._stats = leases, stats
        self._loader, self._dispatcher = loader, dispatcher
        self._fixed = {  # with what `_poll` adds, this mirrors `outbox.poll_request`
            "relay": identity.id,
            "abilities": identity.abilities,
            "lease": f"{settings.lease.total_seconds():f} s",
            "timeout": f"{settings.total_timeout.total_seconds():f} s",
            "size_cap": settings.payload_size_cap,
            "first_want": demand.first_claim,
        }

    async def take_turn(self, route_from: int) -> bool:
        """Returns whether there was anything to route."""
        claims, declined = self._demand.claims(self._backlog.due), self._demand.declined()
        routed, _ = await self._poll(route_from, claims, declined, warm=True)
        return routed

    async def take_split_turn(self, route_from: int) -> bool:
        """Routes on one connection while it claims on another, so Postgres can use two cores."""
        halves = await asyncio.gather(
            self._poll(route_from, claims=[]),
            self._poll(None, self._demand.claims(self._backlog.due), warm=True),
            return_exceptions=True,  # so that neither outlives the turn
        )
        routed = False
        for half in halves:
            if isinstance(half, BaseException):
                raise half
            routed |= half[0]
        return routed

    async def settle_and_claim(
        self, settling: Sequence[Any], numbers: Iterable[int]
    ) -> tuple[list[int], list[int]]:
        """As `outbox.settle`, but what that makes due for these subscriptions is claimed too."""
        claims = self._demand.claims(numbers)
        _, (changed, deferred, *_) = await self._poll(None, claims, settling=settling)
        asked = {claim.subscription for claim in claims}
        return [*(set(changed) - asked), *(asked & self._backlog.due)], deferred

    async def _poll(
        self,
        route_from: int | None,  # None routes no new event
        claims: list[ClaimRequest],
        declined: list[int] | None = None,
        *,
        settling: Sequence[Any] = (),
        warm: bool = False,
    ) -> tuple[bool, list[Any]]:
        tokens = self._leases.next_tokens()
        asked = {"wants": claims, "declined": declined, "large_bytes": self._demand.bytes_left}
        poll = json.encode(self._fixed | tokens | asked | {"routing_floor": route_from}).decode()
        for claim in claims:
            self._backlog.mark_asked(claim.subscription)
        started, query = monotonic(), "settle_and_poll" if settling else "poll"
        try:
            text, rows, payloads, *more = await self._database.call(
                query, poll, *settling, warm=warm
            )
        except BaseException:
            for claim in claims:
                self._backlog.mark_due(claim.subscription)
            raise

        report = _REPORT.decode(text)
        self._stats.unmatched += report.unmatched
        self._note_states(report.states or [], claims)
        if rows:
            self._queue_up(_ROWS.decode(rows), payloads, tokens["token"], started)
        return report.routed, more

    def _note_states(self, states: list[WorkLeft], claims: list[ClaimRequest]) -> None:
        floors = {claim.subscription: claim.floor for claim in claims}
        for state in states:
            number = state.subscription
            self._loader.note(state)
            self._backlog.advance_cursor(number, floors.get(number), to=state.floor)
            if state.wait is not None or number in floors:
                self._backlog.expect(number, state.wait)

    def _queue_up(
        self, rows: list[ClaimedRow], payloads: list[bytes], token: int, started: float
    ) -> None:
        deadline = self._leases.note_claim(token, started)
        by_subscription = defaultdict(list)
        for row, payload in zip(rows, payloads, strict=True):
            fields: Any = (*astuple(row), payload, len(payload), token, started, deadline)
            by_subscription[row.subscription].append(Delivery(*fields))
        self._dispatcher.accept(by_subscription)
        self._loader.load_missing(by_subscription)
