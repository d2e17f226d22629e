"""The relay's main loop: route new events, and claim what the senders can start soon."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Sequence
from time import monotonic
from uuid import UUID

from msgspec import Struct, json

from outbox_relay.records import Delivery
from outbox_relay.relay.database import Database
from outbox_relay.relay.dispatcher import Dispatcher
from outbox_relay.relay.line import FIRST_BYTES, FIRST_WINDOW, Line
from outbox_relay.relay.lines import Lines, Prospect
from outbox_relay.relay.listener import Listener
from outbox_relay.relay.opener import Opener
from outbox_relay.relay.settler import Settler
from outbox_relay.relay.sweeper import Sweeper
from outbox_relay.settings import Settings
from outbox_relay.telemetry.stats import Stats

LEASE_SHARE = 0.9  # of a lease may be used; the rest is a margin for abandoning a request
_TOTAL_BYTES = 48 * 1024 * 1024
_MOST_UNSETTLED = 5000
_FLAT_OUT = 2000  # deliveries a second
_BUSY_POLL, _QUIET_AFTER, _SLOW_POLL = 0.001, 0.02, 0.05
_DELIVERIES = json.Decoder(list[Delivery])
_REPORT = json.Decoder(tuple[bool, int, list[Prospect] | None])


class _Want(Struct, gc=False):
    """Mirrors `outbox.want`."""

    subscription: int
    count: int
    bytes: int
    floor: float


class Claimer:
    def __init__(
        self,
        relay_id: UUID,
        settings: Settings,
        handlers: Sequence[str],
        database: Database,
        listener: Listener,
        lines: Lines,
        sweeper: Sweeper,
        opener: Opener,
        dispatcher: Dispatcher,
        settler: Settler,
        stats: Stats,
    ) -> None:
        self._settings, self._database, self._listener = settings, database, listener
        self._lines, self._sweeper, self._opener = lines, sweeper, opener
        self._dispatcher, self._settler, self._stats = dispatcher, settler, stats
        self._lease = settings.lease.total_seconds()
        self._fixed = {
            "relay": relay_id,
            "lease": f"{self._lease:f} s",
            "timeout": f"{settings.total_timeout.total_seconds():f} s",
            "size_cap": settings.payload_size_cap,
            "handlers": handlers,
            "first_want": _Want(0, min(FIRST_WINDOW, settings.claim_size), FIRST_BYTES, 0),
        }
        self._routed_at = self._pace = 0.0
        self._finished = 0
        self.turned_at = monotonic()

    async def run(self) -> None:
        while not self._dispatcher.closed:
            self._lines.wake.clear()
            self._measure_pace()
            was_asleep = self._listener.asleep
            await self._turn()
            await self._let_work_gather()
            await self._rest(was_asleep)

    def _measure_pace(self) -> None:
        """Deliveries a second, averaged over the last 50 ms or so."""
        now, finished = monotonic(), self._dispatcher.finished
        self._pace = (self._pace * 0.05 + finished - self._finished) / (0.05 + now - self.turned_at)
        self.turned_at, self._finished = now, finished

    async def _turn(self) -> None:
        wants = self._wants()
        token = random.getrandbits(63)
        request = self._fixed | {
            "token": token,
            "routing_floor": self._sweeper.routing_floor,
            "wants": wants,
            "large_bytes": _TOTAL_BYTES - self._dispatcher.held_bytes,
            "declined": self._declined(),
        }
        asked = [self._lines.ready.pop(want.subscription) for want in wants]
        started = monotonic()
        try:
            report, rows, payloads = await self._database.call(
                "poll", json.encode(request).decode()
            )
        except BaseException:
            for line in asked:
                self._lines.mark_ready(line)
            raise

        routed, unmatched, prospects = _REPORT.decode(report)
        self._stats.unmatched += unmatched
        if routed:
            self._routed_at = monotonic()
        floors = {want.subscription: want.floor for want in wants}
        for prospect in prospects or ():
            line = self._lines.get(prospect.subscription)
            self._opener.note_version(line, prospect.version)
            if line.floor == floors.get(line.number) or not line.used_at:
                line.floor = prospect.floor  # unless something has lowered it meanwhile
            if prospect.wait is not None or line.number in floors:
                self._lines.expect(line, prospect.wait)
        if rows:
            self._hand_over(_DELIVERIES.decode(rows), payloads, token, started)

    def _wants(self) -> list[_Want]:
        settings, ready = self._settings, self._lines.ready
        if len(self._settler.unsettled) > _MOST_UNSETTLED:
            return []
        wants, room, now = [], settings.claim_size, monotonic()
        sharing = max(1, len(ready), len(self._dispatcher.holding))
        # Among very many lines, a few rows each keep the cost of a claim per row down.
        share = max(2 * settings.claim_size // sharing, 8 if sharing <= 2000 else 2)
        for line in ready.values():
            window = line.window(settings.max_concurrent_per_host, share)
            line.low_water = window // 2
            if len(line.queue) > line.low_water or line.room <= 0:
                continue
            if line.tripped or line.unusable_until > now:
                continue
            count = min(window - len(line.queue), settings.claim_size * line.claim_factor)
            wants.append(_Want(line.number, count, line.room, line.floor))
            if (room := room - count) <= 0:
                break
        return wants

    def _declined(self) -> list[int] | None:
        """Newly routed work is claimed in the same call, for lines that have nothing queued."""
        holding, ready = self._dispatcher.holding, self._lines.ready
        if len(holding) + len(ready) > 64 or len(self._settler.unsettled) > _MOST_UNSETTLED:
            return None
        stocked = [line for line in holding if line.queue or line.room <= 0]
        return [*(line.number for line in stocked), *ready]

    def _hand_over(
        self, deliveries: list[Delivery], payloads: list[bytes], token: int, started: float
    ) -> None:
        deadline = started + self._lease * LEASE_SHARE
        by_line = defaultdict(list)
        for delivery, payload in zip(deliveries, payloads, strict=True):
            delivery.payload, delivery.lease = payload, token
            delivery.claimed_at, delivery.deadline = started, deadline
            by_line[delivery.subscription].append(delivery)
        lines: list[Line] = [self._lines.get(number) for number in by_line]
        for line in lines:
            self._dispatcher.enqueue(line, by_line[line.number])
        self._opener.open(lines)
        self._dispatcher.start_senders()

    async def _let_work_gather(self) -> None:
        """With the senders flat out, fewer and larger turns are cheaper."""
        # Batches drain faster than Postgres can supply them, so there a pause is time lost.
        batching = any(line.claim_factor > 1 for line in self._lines.ready.values())
        if self._pace > _FLAT_OUT and not batching:
            queued = self._dispatcher.held - sum(map(len, self._dispatcher.senders.values()))
            least = 0.01 if self._routed_at > self.turned_at else 0
            await asyncio.sleep(min(0.03, max(least, queued / self._pace / 4)))

    async def _rest(self, was_asleep: bool) -> None:
        """Polls while events keep coming, then asks producers to notify, and sleeps."""
        # Up to when it last looked: a pause of its own is no sign that producers have stopped.
        quiet = self.turned_at - max(self._routed_at, self._listener.notified_at)
        self._listener.want_sleep(quiet > _QUIET_AFTER)
        if quiet <= _QUIET_AFTER:
            pause = _BUSY_POLL
        elif was_asleep and self._listener.asleep and not self._lines.ready:
            # That turn began after producers started to notify, so it has missed nothing.
            pause = self._settings.tick.total_seconds()
        else:
            pause = min(_SLOW_POLL, quiet / 2)
        alarm = asyncio.get_running_loop().call_later(pause, self._lines.wake.set)
        try:
            await self._lines.wake.wait()
        finally:
            alarm.cancel()
