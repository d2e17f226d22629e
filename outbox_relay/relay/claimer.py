"""One turn of the relay: route new events, and claim what the senders can start soon."""

import asyncio
from collections import defaultdict
from time import monotonic
from typing import Any

from msgspec import Struct, json
from msgspec.structs import astuple

from outbox_relay.records import ClaimedRow, Delivery
from outbox_relay.relay.dispatcher import Dispatcher
from outbox_relay.relay.leases import LEASE_SHARE, LeaseKeeper
from outbox_relay.relay.line import FIRST_BYTES, FIRST_WINDOW, Line
from outbox_relay.relay.lines import Prospect
from outbox_relay.relay.opener import Opener
from outbox_relay.relay.settler import Settler
from outbox_relay.relay.shared import Shared
from outbox_relay.relay.sweeper import Sweeper

_TOTAL_BYTES = 48 * 1024 * 1024
_WORTH_CLAIMING = 250  # rows, even for a line that is still over half full


class _Report(Struct, array_like=True):
    """From `outbox.poll`. Fields that a newer schema adds at the end are ignored."""

    routed: bool
    unmatched: int
    prospects: list[Prospect] | None


_ROWS, _REPORT = json.Decoder(list[ClaimedRow]), json.Decoder(_Report)


class _Want(Struct, gc=False):
    """Mirrors `outbox.want`."""

    subscription: int
    count: int
    bytes: int
    floor: float


class Claimer:
    def __init__(
        self,
        shared: Shared,
        sweeper: Sweeper,
        opener: Opener,
        dispatcher: Dispatcher,
        settler: Settler,
        leases: LeaseKeeper,
    ) -> None:
        self._settings = settings = shared.settings
        self._database, self._lines, self._stats = shared.database, shared.lines, shared.stats
        self._sweeper, self._opener = sweeper, opener
        self._dispatcher, self._settler, self._leases = dispatcher, settler, leases
        self._lease = settings.lease.total_seconds()
        self._fixed = {
            "relay": shared.relay_id,
            "lease": f"{self._lease:f} s",
            "timeout": f"{settings.total_timeout.total_seconds():f} s",
            "size_cap": settings.payload_size_cap,
            "abilities": shared.abilities,
            "first_want": _Want(0, min(FIRST_WINDOW, settings.claim_size), FIRST_BYTES, 0),
        }

    async def take_turn(self) -> bool:
        """Returns whether there was anything to route."""
        return await self._poll(self._sweeper.routing_floor, self._wants(), self._declined())

    async def take_split_turn(self) -> bool:
        """Routes on one connection while it claims on another, so Postgres can use two cores."""
        halves = await asyncio.gather(
            self._poll(self._sweeper.routing_floor, wants=[], declined=None, warm=False),
            self._poll(routing_floor=None, wants=self._wants(), declined=None),
            return_exceptions=True,  # so that neither outlives the turn
        )
        for half in halves:
            if isinstance(half, BaseException):
                raise half
        return any(halves)

    async def _poll(
        self,
        routing_floor: int | None,  # None routes no new event
        wants: list[_Want],
        declined: list[int] | None,  # None claims nothing but the wants
        warm: bool = True,
    ) -> bool:
        token = self._leases.next_token()
        request = self._fixed | {
            "token": token,
            "held_since": self._leases.held_since,
            "held": self._leases.held_tokens,
            "routing_floor": routing_floor,
            "wants": wants,
            "large_bytes": _TOTAL_BYTES - self._dispatcher.held_bytes,
            "declined": declined,
        }
        asked = [self._lines.ready.pop(want.subscription) for want in wants]
        started = monotonic()
        try:
            report, rows, payloads, *_ = await self._database.call(
                "poll", json.encode(request).decode(), warm=warm
            )
        except BaseException:
            for line in asked:
                self._lines.mark_ready(line)
            raise

        routed, unmatched, prospects = astuple(_REPORT.decode(report))
        self._stats.unmatched += unmatched
        floors = {want.subscription: want.floor for want in wants}
        for prospect in prospects or ():
            line = self._lines.get(prospect.subscription)
            self._opener.note_version(line, prospect.version)
            if line.floor == floors.get(line.number) or not line.used_at:
                line.floor = prospect.floor  # unless something has lowered it meanwhile
            if prospect.wait is not None or line.number in floors:
                self._lines.expect(line, prospect.wait)
        if rows:
            self._hand_over(_ROWS.decode(rows), payloads, token, started)
        return bool(routed)

    def _wants(self) -> list[_Want]:
        settings, ready = self._settings, self._lines.ready
        if self._settler.is_behind:
            return []
        wants, room, now = [], settings.claim_size, monotonic()
        sharing = max(1, len(ready), len(self._dispatcher.holding))
        # Among very many lines, a few rows each keep the cost of a claim per row down.
        share = max(2 * settings.claim_size // sharing, 8 if sharing <= 2000 else 2)
        for line in ready.values():
            if len(line.queue) > line.low_water or line.room <= 0:
                continue
            if line.tripped or line.unusable_until > now:
                continue
            window = line.window(settings.max_concurrent_per_host, share)
            line.low_water = max(window // 2, window - _WORTH_CLAIMING)
            if len(line.queue) > line.low_water:
                continue
            count = min(window - len(line.queue), settings.claim_size * line.claim_factor)
            wants.append(_Want(line.number, count, line.room, line.floor))
            if (room := room - count) <= 0:
                break
        return wants

    def _declined(self) -> list[int] | None:
        """Newly routed work is claimed in the same call, for lines that have nothing queued."""
        holding, ready = self._dispatcher.holding, self._lines.ready
        if len(holding) + len(ready) > 64 or self._settler.is_behind:
            return None
        stocked = [line for line in holding if line.queue or line.room <= 0]
        return [*(line.number for line in stocked), *ready]

    def _hand_over(
        self, rows: list[ClaimedRow], payloads: list[bytes], token: int, started: float
    ) -> None:
        deadline = started + self._lease * LEASE_SHARE
        by_line = defaultdict(list)
        self._leases.note_claim(token)
        for row, payload in zip(rows, payloads, strict=True):
            fields: Any = (*astuple(row), payload, len(payload), token, started, deadline)
            delivery = Delivery(*fields)
            by_line[delivery.subscription].append(delivery)
        lines: list[Line] = [self._lines.get(number) for number in by_line]
        for line in lines:
            self._dispatcher.enqueue(line, by_line[line.number])
        self._opener.open(lines)
        self._dispatcher.start_senders()
