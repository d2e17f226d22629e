"""Decides what a result means for a delivery. No state, no I/O."""

import random

from outbox_relay.db.rows import UNREADABLE_PAYLOAD, Outcome
from outbox_relay.destinations.contract import Delivery
from outbox_relay.relay.settling.outcome_buffer import Attempt

_LONGEST_RETRY_AFTER = 3600


def judge(attempt: Attempt, delivery: Delivery) -> Outcome:
    result, subscription, number = attempt.result, attempt.subscription, delivery.attempts + 1
    outcome = Outcome(
        delivery.event_seq,
        delivery.subscription,
        delivery.lease,
        "delivered",
        number,
        attempt.seconds,
        result.status,
        attempt.trace.trace_id if attempt.trace else None,
    )
    if result.verdict == "done":
        return outcome

    outcome.error_code, outcome.error = result.error_code, result.error
    outcome.response, outcome.chunks_sent = result.response, delivery.chunks_sent
    outcome.delay = retry_delay(subscription.retry_schedule, number, result.retry_after)
    if len(attempt.batch) > 1:
        outcome.verdict = "split"  # any member may be to blame, so each gets attempts of its own
    elif result.verdict == "gone":
        outcome.verdict = "retry"  # once the subscription is resumed
    elif result.verdict == "rejected" or number >= subscription.max_attempts:
        outcome.verdict, outcome.version = "dead", subscription.version
    else:
        outcome.verdict = "retry"
    return outcome


def retry_delay(schedule: list[float], attempt_number: int, asked_for: float) -> float:
    step = schedule[min(attempt_number, len(schedule)) - 1]
    return max(random.uniform(0, step), min(asked_for, _LONGEST_RETRY_AFTER))


def released(delivery: Delivery) -> Outcome:
    """Hands a delivery back with no attempt spent."""
    return Outcome(
        delivery.event_seq,
        delivery.subscription,
        delivery.lease,
        "released",
        chunks_sent=delivery.chunks_sent,
    )


def unreadable(delivery: Delivery) -> Outcome:
    reason = "the payload cannot be read as jsonb, so the filter cannot be applied"
    return _dead_unsent(delivery, UNREADABLE_PAYLOAD, reason)


def deadly(delivery: Delivery) -> Outcome:
    return _dead_unsent(delivery, "RELAY_DIED", "the relay died each time that it ran this event")


def _dead_unsent(delivery: Delivery, error_code: str, error: str) -> Outcome:
    outcome = released(delivery)
    outcome.verdict, outcome.attempt = "dead", delivery.attempts
    outcome.error_code, outcome.error = error_code, error
    return outcome
