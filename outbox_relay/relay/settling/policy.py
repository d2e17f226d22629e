"""Decides what a result means for a delivery. No state, no I/O."""

import random

from outbox_relay.db.rows import UNREADABLE_PAYLOAD, Outcome, Verdict
from outbox_relay.destinations.contract import LONGEST_WAIT, Delivery, Result
from outbox_relay.relay.settling.outcome_buffer import Attempt

_REGROUP_SECONDS = 1  # the longest wait before a batch that spends no attempt goes again


def judge(attempt: Attempt) -> list[Outcome]:
    """One for each delivery of the attempt."""
    result, trace_id = attempt.result, attempt.trace.trace_id if attempt.trace else None
    seconds, status = attempt.seconds, result.status
    outcomes = [
        Outcome(
            d.event_seq,
            d.subscription,
            d.lease,
            "delivered",
            d.attempts + 1,
            seconds,
            status,
            trace_id or (d.trace.trace_id if d.trace else None),
        )
        for d in attempt.batch
    ]
    if result.verdict == "done":
        return outcomes
    if result.verdict == "later":
        for outcome in outcomes:
            outcome.verdict, outcome.delay = "later", result.retry_after
            outcome.error_code, outcome.error = result.error_code, result.error
            outcome.seconds = seconds if result.error_code else None  # only a failure is recorded
        return outcomes

    # One verdict and one wait for a whole batch, so that it can come back as one.
    number = max(delivery.attempts for delivery in attempt.batch) + 1
    is_last = number >= attempt.subscription.max_attempts
    delay = retry_delay(attempt.subscription.retry_schedule, number, result.retry_after)
    verdict: Verdict = "regrouped"
    if result.verdict != "unavailable":
        verdict = _of_batch(result, is_last) if len(outcomes) > 1 else _of_one(result, is_last)
    if verdict == "split" and result.blames_event:
        delay = 0  # the destination is well
    for delivery, outcome in zip(attempt.batch, outcomes, strict=True):
        outcome.verdict, outcome.chunks_sent = verdict, delivery.chunks_sent
        outcome.error_code, outcome.error = result.error_code, result.error
        outcome.response = result.response
        outcome.delay = min(delay, _REGROUP_SECONDS) if verdict == "regrouped" else delay
        outcome.version = attempt.subscription.version if verdict == "dead" else None
    return outcomes


def _of_one(result: Result, is_last: bool) -> Verdict:
    if result.verdict == "gone":
        return "retry"  # once the subscription is resumed
    return "dead" if is_last or result.verdict == "rejected" else "retry"


def _of_batch(result: Result, is_last: bool) -> Verdict:
    """Nothing dies in a batch, since any one member may be to blame."""
    if result.halves_batch:
        return "regrouped"
    if result.verdict != "overloaded":
        return "split"
    if not is_last:
        return "retry"
    # A gateway's error can come from one bad event, and the last attempt is the time to find it.
    return "regrouped" if result.refused else "split"


def retry_delay(schedule: list[float], attempt_number: int, asked_for: float) -> float:
    step = schedule[min(attempt_number, len(schedule)) - 1]
    return max(random.uniform(0, step), min(asked_for, LONGEST_WAIT))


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
