"""Judges finished attempts, and writes their outcomes to Postgres in batches."""

import logging

from msgspec import json

from outbox_relay.db.rows import Outcome
from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.claiming.claimer import Claimer
from outbox_relay.relay.database import Database
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.relay.settling import policy
from outbox_relay.relay.settling.health import Health, HealthReports
from outbox_relay.relay.settling.outcome_buffer import Attempt, OutcomeBuffer
from outbox_relay.settings import Settings
from outbox_relay.telemetry.stats import Stats

log = logging.getLogger(__name__)
_LINGER = 0.02  # what a crash can repeat, beyond the requests in flight
_MOST = 1000  # in one call
_FEW = 64  # outcomes; with more, a round trip matters less than claiming beside settling


class Settler:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        buffer: OutcomeBuffer,
        queues: Queues,
        backlog: Backlog,
        claimer: Claimer,
        stats: Stats,
    ) -> None:
        self._database, self._buffer, self._stats = database, buffer, stats
        self._queues, self._backlog, self._claimer = queues, backlog, claimer
        self._limits = settings.failure_threshold, settings.disable_after
        self._health = HealthReports()

    @property
    def is_idle(self) -> bool:
        return self._buffer.is_written

    async def run(self) -> None:
        buffer = self._buffer
        while True:
            await buffer.wait(linger=_LINGER if buffer.count < _MOST else 0)
            # Many at a time, which takes half as long as judging each between requests.
            for attempt in buffer.take_attempts():
                self._judge(attempt)
            await self._write()
            if not self._health:
                buffer.note_written()

    def _judge(self, attempt: Attempt) -> None:
        subscription, result, stats = attempt.subscription, attempt.result, self._stats
        label = stats.subscriber(subscription.id)
        stats.count_request(label, attempt.seconds, result.timed_out, result.tls_reason)
        self._health.note(attempt)
        if result.verdict == "more":
            return
        for delivery, outcome in zip(attempt.batch, policy.judge(attempt), strict=True):
            age = delivery.age + attempt.ended_at - delivery.claimed_at
            stats.count_outcome(label, outcome.verdict, delivery.size, age)
            self._buffer.add_judged(delivery, outcome)
        if result.error_code:
            _log_failure(attempt, outcome)

    async def _write(self) -> None:
        outcomes, reports = self._buffer.oldest(_MOST), self._health.take()
        settling = json.encode(outcomes).decode(), json.encode(reports).decode(), *self._limits
        try:
            if waiting := self._buffer.with_waiting_lanes(_FEW):
                changed, deferred = await self._claimer.settle_and_claim(settling, waiting)
            else:
                changed, deferred, *_ = await self._database.call("settle", *settling)
        except BaseException:
            self._health.put_back(reports)
            raise
        self._buffer.drop_oldest(len(outcomes))
        self._note_claimable(outcomes, changed)
        for report in reports:
            self._follow_up(report, is_deferred=report.subscription in deferred)

    def _note_claimable(self, outcomes: list[Outcome], changed: list[int]) -> None:
        verdicts = {(o.subscription, o.verdict) for o in outcomes if o.verdict != "delivered"}
        for number, verdict in verdicts:
            if verdict == "released":  # it keeps its old due time
                self._backlog.lower_cursor(number, 0)
            self._backlog.mark_due(number)
        for number in changed:
            self._backlog.mark_due(number)

    def _follow_up(self, report: Health, is_deferred: bool) -> None:
        if is_deferred:  # the subscription's row was locked
            report.lease = None  # it was valid then, and has been settled since
            report.hold = 0  # that is recorded apart from the row
            self._health.put_back([report])
        elif report.troubled and not self._buffer.has_failure_of(report.subscription):
            self._queues.get(report.subscription).note_failures_settled()
            self._backlog.mark_due(report.subscription)


def _log_failure(attempt: Attempt, outcome: Outcome) -> None:
    log.log(
        logging.ERROR if outcome.verdict == "dead" else logging.WARNING,
        "dead letter: %s" if outcome.verdict == "dead" else "attempt failed: %s",
        attempt.result.summary or attempt.result.error,
        extra={
            "event_id": attempt.batch[0].id,
            "subscription_id": attempt.subscription.id,
            "attempt": outcome.attempt,
            "error_code": outcome.error_code,
            "trace_id": outcome.trace_id,
        },
    )
