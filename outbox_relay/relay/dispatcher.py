"""Sends claimed deliveries as slots allow, and passes the answers to the settler."""

import asyncio
from contextlib import AsyncExitStack
from time import monotonic

from outbox_relay.destinations.handler import HANDLER_SLOTS
from outbox_relay.records import Delivery
from outbox_relay.relay import policy
from outbox_relay.relay.ledger import Attempt
from outbox_relay.relay.line import Line, Opened
from outbox_relay.relay.pool import OUTAGE
from outbox_relay.relay.quarantine import GUILTY, Quarantine
from outbox_relay.relay.settler import Settler
from outbox_relay.relay.shared import Shared
from outbox_relay.relay.slots import Host, Rotation
from outbox_relay.telemetry.spans import DeliverySpans, end_span

Request = tuple[Line, Host, Opened, list[Delivery]]


class Dispatcher:
    def __init__(self, shared: Shared, settler: Settler) -> None:
        settings = shared.settings
        self._settler, self._lines, self._spawn = settler, shared.lines, shared.spawn
        self._threshold = settings.failure_threshold
        self._spans, self._quarantine = DeliverySpans(), Quarantine(shared.database)
        self._rotation = Rotation(
            settings.max_concurrent_per_host,
            settings.max_concurrent_deliveries,
            {"handler": min(HANDLER_SLOTS, settings.max_concurrent_per_host)},
        )
        self.senders: dict[asyncio.Task[None], list[Delivery]] = {}
        self.holding: set[Line] = set()  # lines with deliveries queued or in flight
        self.held = 0
        self.held_bytes = 0
        self.finished = 0
        self.closed = False

    def enqueue(self, line: Line, deliveries: list[Delivery]) -> None:
        size = sum([delivery.size for delivery in deliveries])
        if line.opened:
            line.opened.destination.prepare(deliveries)
        line.queue.extend(deliveries)
        line.held_bytes += size
        self.held += len(deliveries)
        self.held_bytes += size
        self.holding.add(line)
        self.review(line)

    def review(self, line: Line) -> None:
        """Puts the line into the rotation if it may start a request, or else takes it out."""
        if line.queue and (self.closed or line.tripped):
            self.give_back(line)
        if not line.opened:
            return
        subscription, host = line.opened.subscription, line.opened.destination.host
        if line.queue and not subscription.active:
            self.give_back(line)
        elif (
            line.queue
            and line.in_flight < (subscription.max_in_flight or 2**31)
            and not line.paused
        ):
            self._rotation.add(line, host)
        else:
            self._rotation.remove(line, host)

    def reopen(self, line: Line) -> None:
        """Its subscription has been loaded, perhaps with a looser rate limit."""
        rate_limit = line.opened and line.opened.subscription.rate_limit
        line.next_start = min(line.next_start, monotonic() + 1 / rate_limit if rate_limit else 0)
        self._resume(line)

    def start_senders(self) -> None:
        while request := self._next_request():
            # With no batch yet: a task cancelled before its first step would never free its slot.
            self.senders[self._spawn(self._keep_sending(request))] = []

    def give_back(self, line: Line) -> None:
        """Releases everything that the line has queued."""
        queued = list(line.queue)
        line.queue.clear()
        self._release(line, queued)
        self.review(line)

    def close(self) -> None:
        self.closed = True
        for line in list(self.holding):
            self.give_back(line)

    def _next_request(self) -> Request | None:
        while slot := self._rotation.acquire():
            line, host = slot
            opened = line.opened
            assert opened
            subscription = opened.subscription
            batch = line.take(subscription.batch_size)
            if line.queue and line.queue[0].follows:
                self._release(line, line.take_stranded())
            if subscription.rate_limit:
                self._space_out(line, 1 / subscription.rate_limit)
            if not line.queue or subscription.rate_limit or subscription.max_in_flight:
                self.review(line)
            if len(line.queue) <= line.low_water:
                self._lines.want_more(line)
            return line, host, opened, batch
        return None

    def _space_out(self, line: Line, gap: float) -> None:
        # Timers run late by a millisecond or so. At high rates, that is made up for.
        slack = 0.002 if gap < 0.02 else 0
        line.next_start = max(line.next_start, monotonic() - slack) + gap
        self._pause_until_next_start(line)

    def _pause_until_next_start(self, line: Line) -> None:
        wait = line.next_start - monotonic()
        line.paused = wait > 0
        if line.paused:
            asyncio.get_running_loop().call_later(max(wait, 0.001), self._resume, line)

    def _resume(self, line: Line) -> None:
        self._pause_until_next_start(line)
        self.review(line)
        self.start_senders()

    async def _keep_sending(self, request: Request | None) -> None:
        """A sender lives as long as there is work for it, so a request costs no new task."""
        task = asyncio.current_task()
        assert task
        try:
            while request:
                line, host, opened, batch = request
                self.senders[task], was_answering = batch, line.answering
                is_risky = opened.destination.runs_user_code or batch[0].size > batch[0].size_cap
                try:
                    await (self._send_with_care if is_risky else self._send)(line, opened, batch)
                finally:
                    self._rotation.release(line, host)
                    if not line.in_rotation:
                        self.review(line)
                        self._note_if_idle(line)
                if task.cancelling():  # a handler swallowed the cancellation
                    break
                request = self._next_request()
                # The same line in the same slot makes no other request possible.
                if request and not (request[0] is line and was_answering):
                    self.start_senders()
        finally:
            del self.senders[task]

    async def _send_with_care(self, line: Line, opened: Opened, batch: list[Delivery]) -> None:
        if batch[0].lost_leases >= GUILTY:
            self._settler.add_unsent(batch[0], policy.deadly(batch[0]))
            self._let_go(line, batch)
            return
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._quarantine.admit(batch[0]))
            except BaseException as error:
                self._release(line, batch)
                if not isinstance(error, OUTAGE):
                    raise
            else:
                await self._send(line, opened, batch)

    async def _send(self, line: Line, opened: Opened, batch: list[Delivery]) -> None:
        first, subscription = batch[0], opened.subscription
        started = monotonic()
        if started > first.deadline or (
            len(batch) > 1 and started > min(d.deadline for d in batch)
        ):
            self._release(line, batch)  # the process was frozen, or the database is away
            return
        if first.unreadable:
            self._settler.add_unsent(first, policy.unreadable(first))
            self._let_go(line, batch)
            return

        span, trace = self._spans.start(batch, subscription, opened.destination.host)
        answer = None
        try:
            answer = await opened.destination.send(batch, trace)
        finally:
            if span:
                end_span(span, first, answer)
            if not answer or answer.postponed:
                self._release(line, batch)
        if not answer.postponed:
            now = monotonic()
            self._conclude(line, Attempt(opened, batch, answer, trace, now - started, now))

    def _conclude(self, line: Line, attempt: Attempt) -> None:
        answer, first = attempt.answer, attempt.batch[0]
        if line.opened is attempt.opened:  # or else it is an answer from the old address
            line.note_answer(answer, attempt.seconds)
            if answer.status == policy.GONE or line.failures >= self._threshold:
                line.tripped = True
                self.give_back(line)
        # With nothing queued, a retry or the next event of a key waits for this very outcome.
        awaited = not line.queue and (answer.error_code or any(d.key for d in attempt.batch))
        self._settler.add_attempt(attempt, urgent=bool(awaited) and not answer.settled)
        if not answer.more_chunks:
            self._let_go(line, attempt.batch)
            if answer.settled and first.key:
                self._lines.note_change(line.number)  # its lane may have a new head
            return
        first.chunks_sent += 1
        if line.opened is attempt.opened:
            line.queue.appendleft(first)  # each chunk waits for a slot and the rate limit
        else:
            self._release(line, attempt.batch)

    def _release(self, line: Line, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            self._settler.add_unsent(delivery, policy.released(delivery))
        self._let_go(line, deliveries)
        self._note_if_idle(line)

    def _let_go(self, line: Line, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            line.held_bytes -= delivery.size
            self.held_bytes -= delivery.size
            delivery.payload, delivery.chunks = b"", None
        self.held -= len(deliveries)
        self.finished += len(deliveries)

    def _note_if_idle(self, line: Line) -> None:
        if not line.queue and not line.in_flight:
            self.holding.discard(line)
            self._lines.want_more(line)
