"""Decides what an answer means for a delivery. No state, no I/O."""

import random

from outbox_relay.records import (
    RELAY_DIED,
    UNREADABLE_PAYLOAD,
    Answer,
    Delivery,
    Outcome,
    Subscription,
)

GONE = 410
_WORTH_RETRYING = (408, 425, 429)
_LONGEST_RETRY_AFTER = 3600


def judge(
    answer: Answer,
    delivery: Delivery,
    subscription: Subscription,
    batched: bool,
    seconds: float,
    trace_id: str | None,
) -> Outcome:
    attempt = delivery.attempts + 1
    outcome = Outcome(
        delivery.event_seq,
        delivery.subscription,
        delivery.lease,
        "delivered",
        attempt,
        seconds,
        answer.status,
        trace_id,
    )
    if not answer.error_code:
        return outcome

    outcome.error_code, outcome.error = answer.error_code, answer.error
    outcome.response, outcome.chunks_sent = answer.response, delivery.chunks_sent
    outcome.delay = _delay(answer, attempt, subscription)
    if batched:
        outcome.verdict = "split"  # any member may be to blame, so each gets attempts of its own
    elif answer.status == GONE:
        outcome.verdict = "retry"
    elif attempt >= subscription.max_attempts or _is_final(answer, subscription):
        outcome.verdict = "dead"
    else:
        outcome.verdict = "retry"
    return outcome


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
    return _dead_unsent(delivery, RELAY_DIED, "the relay died each time that it ran this event")


def _dead_unsent(delivery: Delivery, error_code: str, error: str) -> Outcome:
    outcome = released(delivery)
    outcome.verdict, outcome.attempt = "dead", delivery.attempts
    outcome.error_code, outcome.error = error_code, error
    return outcome


def _is_final(answer: Answer, subscription: Subscription) -> bool:
    client_error = answer.status is not None and 400 <= answer.status < 500
    return (
        client_error
        and answer.status not in _WORTH_RETRYING
        and not subscription.retry_client_errors
    )


def _delay(answer: Answer, attempt: int, subscription: Subscription) -> float:
    schedule = subscription.retry_schedule
    step = schedule[min(attempt, len(schedule)) - 1]
    return max(random.uniform(0, step), min(answer.retry_after, _LONGEST_RETRY_AFTER))
