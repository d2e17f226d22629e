"""Sends claimed deliveries as slots allow, and passes their outcomes to the settler."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from time import monotonic
from typing import Any

from outbox_relay import records
from outbox_relay.records import Answer, Delivery, Outcome
from outbox_relay.relay import policy
from outbox_relay.relay.line import Line, Opened
from outbox_relay.relay.settler import Settler
from outbox_relay.relay.slots import Host, Rotation
from outbox_relay.settings import Settings
from outbox_relay.telemetry.spans import DeliverySpans, end_span
from outbox_relay.telemetry.stats import Stats

log = logging.getLogger(__name__)
HANDLER_SLOTS = 10  # each takes a database connection
_TIMEOUTS = (records.TIMEOUT, records.HANDLER_TIMEOUT)

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
Request = tuple[Line, Host, Opened, list[Delivery]]


class Dispatcher:
    def __init__(
        self,
        settings: Settings,
        settler: Settler,
        stats: Stats,
        spawn: Spawn,
        want_more: Callable[[Line], None],
    ) -> None:
        self._settler, self._stats, self._spawn, self._want_more = settler, stats, spawn, want_more
        self._threshold = settings.failure_threshold
        self._spans = DeliverySpans()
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
        size = sum([len(delivery.payload) for delivery in deliveries])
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
                self._want_more(line)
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
                try:
                    await self._send(line, opened, batch)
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

    async def _send(self, line: Line, opened: Opened, batch: list[Delivery]) -> None:
        first, subscription = batch[0], opened.subscription
        started = monotonic()
        if started > first.deadline or (
            len(batch) > 1 and started > min(d.deadline for d in batch)
        ):
            self._release(line, batch)  # the process was frozen, or the database is away
            return
        if first.unreadable:
            self._finish(line, first, policy.unreadable(first))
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
        if answer.postponed:
            return

        now = monotonic()
        self._stats.count_request(opened.label, now - started, answer)
        self._note_health(line, answer, now - started)
        if answer.more_chunks:
            first.chunks_sent += 1
            if line.opened is opened:
                line.queue.appendleft(first)  # each chunk waits for a slot and the rate limit
            else:
                self._release(line, batch)
            return
        seconds, trace_id = now - started, trace.trace_id if trace else None
        for delivery in batch:
            outcome = policy.judge(
                answer, delivery, subscription, len(batch) > 1, seconds, trace_id
            )
            self._stats.count_outcome(opened.label, delivery, outcome.verdict, now)
            self._finish(line, delivery, None if answer.settled else outcome)
        if answer.error_code:
            _log_failure(opened, first, answer, outcome)
        elif answer.settled and first.key:
            self._settler.announce_change(line.number)  # its lane may have a new head

    def _note_health(self, line: Line, answer: Answer, seconds: float) -> None:
        line.request_seconds += (seconds - line.request_seconds) * (0.1 if line.answering else 1)
        line.answering = answer.error_code not in _TIMEOUTS
        if not answer.error_code:
            line.failures = 0
            self._settler.note_success(line.number)
            return
        line.failures += 1
        gone = answer.status == policy.GONE
        self._settler.note_failure(line.number, gone)
        if gone or line.failures >= self._threshold:
            line.tripped = True
            self.give_back(line)

    def _release(self, line: Line, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            self._finish(line, delivery, policy.released(delivery))
        self._note_if_idle(line)

    def _finish(self, line: Line, delivery: Delivery, outcome: Outcome | None) -> None:
        size = len(delivery.payload)
        line.held_bytes -= size
        self.held_bytes -= size
        self.held -= 1
        self.finished += 1
        delivery.payload, delivery.chunks = b"", None
        if outcome:
            # With nothing queued, the next event of a key waits for this very outcome.
            urgent = not line.queue and (delivery.key is not None or outcome.verdict != "delivered")
            self._settler.add(delivery, outcome, urgent)

    def _note_if_idle(self, line: Line) -> None:
        if not line.queue and not line.in_flight:
            self.holding.discard(line)
            self._want_more(line)


def _log_failure(opened: Opened, first: Delivery, answer: Answer, outcome: Outcome) -> None:
    log.log(
        logging.ERROR if outcome.verdict == "dead" else logging.WARNING,
        "%s: %s",
        "dead letter" if outcome.verdict == "dead" else "attempt failed",
        answer.summary,
        extra={
            "event_id": first.id,
            "subscription_id": opened.subscription.id,
            "attempt": outcome.attempt,
            "error_code": answer.error_code,
            "trace_id": outcome.trace_id,
        },
    )
