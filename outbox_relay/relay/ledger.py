"""Turns finished requests into outcomes, endpoint health, counters and log lines."""

import logging

from msgspec import Struct

from outbox_relay.records import Answer, Delivery, Outcome, Trace
from outbox_relay.relay import policy
from outbox_relay.relay.line import Opened
from outbox_relay.telemetry.stats import Stats

log = logging.getLogger(__name__)


class Attempt(Struct, gc=False):
    """One finished request."""

    opened: Opened
    batch: list[Delivery]
    answer: Answer
    trace: Trace | None
    seconds: float
    ended_at: float


class Health(Struct, gc=False):
    """Mirrors `outbox.health`."""

    subscription: int
    version: int
    succeeded: bool = False
    failures: int = 0
    several_failed: bool = False
    gone: bool = False
    event_seq: int = 0
    lease: int | None = None
    seconds: float = 0
    troubled: bool = False  # it has failed, even if it has succeeded since


class Ledger:
    """What the database has yet to hear."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self.deliveries: list[Delivery] = []
        self.outcomes: list[Outcome] = []  # one for each of those
        self.health: dict[tuple[int, int], Health] = {}  # by subscription and version

    def enter(self, delivery: Delivery, outcome: Outcome) -> None:
        self.deliveries.append(delivery)
        self.outcomes.append(outcome)

    def enter_attempt(self, attempt: Attempt) -> None:
        opened, batch, answer = attempt.opened, attempt.batch, attempt.answer
        self._stats.count_request(opened.label, attempt.seconds, answer)
        self._note_health(attempt)
        if answer.more_chunks:
            return
        trace_id = attempt.trace.trace_id if attempt.trace else None
        for delivery in batch:
            outcome = policy.judge(
                answer, delivery, opened.subscription, len(batch) > 1, attempt.seconds, trace_id
            )
            self._stats.count_outcome(opened.label, delivery, outcome.verdict, attempt.ended_at)
            if not answer.settled:
                self.enter(delivery, outcome)
        if answer.error_code:
            _log_failure(attempt, outcome)

    def put_back(self, earlier: Health) -> None:
        """The database did not take it, so it goes before whatever has happened since."""
        later = self.health.setdefault((earlier.subscription, earlier.version), earlier)
        if later is not earlier:
            if earlier.failures and not later.succeeded:
                later.failures += earlier.failures
                later.several_failed |= earlier.several_failed
                later.several_failed |= earlier.event_seq != later.event_seq
            later.succeeded |= earlier.succeeded
            later.gone |= earlier.gone
            later.troubled |= earlier.troubled

    def _note_health(self, attempt: Attempt) -> None:
        answer, first = attempt.answer, attempt.batch[0]
        key = first.subscription, attempt.opened.subscription.version
        health = self.health.get(key) or self.health.setdefault(key, Health(*key))
        if answer.error_code:
            health.several_failed |= health.failures > 0 and health.event_seq != first.event_seq
            health.failures += 1
            health.gone |= answer.status == policy.GONE
            health.troubled = True
        else:
            health.succeeded, health.failures, health.several_failed = True, 0, False
        health.event_seq, health.seconds = first.event_seq, attempt.seconds
        health.lease = None if answer.settled else first.lease


def _log_failure(attempt: Attempt, outcome: Outcome) -> None:
    log.log(
        logging.ERROR if outcome.verdict == "dead" else logging.WARNING,
        "%s: %s",
        "dead letter" if outcome.verdict == "dead" else "attempt failed",
        attempt.answer.summary,
        extra={
            "event_id": attempt.batch[0].id,
            "subscription_id": attempt.opened.subscription.id,
            "attempt": outcome.attempt,
            "error_code": outcome.error_code,
            "trace_id": outcome.trace_id,
        },
    )
