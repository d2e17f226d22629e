"""The rows that pass between the relay and its SQL functions."""

from typing import Literal

from msgspec import Struct

UNREADABLE_PAYLOAD = "FILTER_UNREADABLE_PAYLOAD"  # the error code of an `unreadable` row
Verdict = Literal[
    "delivered",
    "retry",
    "dead",
    # These spend no attempt.
    "split",  # its batch failed, so from now on it goes alone
    "regrouped",  # its batch failed, and it joins another
    "later",  # its destination has asked for that
    "released",  # it was not sent
]


class Trace(Struct, array_like=True, frozen=True, gc=False):
    """A W3C trace context. In the order of `outbox.read_trace`."""

    traceparent: str
    tracestate: str | None
    trace_id: str
    sampled: bool


class ClaimedRow(Struct, array_like=True, gc=False):
    """In the order of `outbox.lease`. Fields that a newer schema adds at the end are ignored."""

    event_seq: int
    subscription: int
    id: str
    type: str
    key: str | None
    tenant: str | None
    created_at: str  # RFC 3339, UTC, microseconds
    age: float  # when it was claimed
    trace: Trace | None
    attempts: int  # spent so far
    chunks_sent: int
    size_cap: int
    alone: bool  # it was in a batch that failed, so it joins no other
    unreadable: bool  # its subscription's filter could not read it
    follows: bool  # it is not its key's head, so it may only go in one batch with that
    lost_leases: int  # in a row, with no outcome
    handled: bool = False  # its handler has committed, and only settling is left
    metadata: str | None = None  # JSON
    position: int | None = None  # the same on a retry, and another on a replay


class ClaimRequest(Struct, gc=False):
    """How much to claim for one subscription. Mirrors `outbox.want`."""

    subscription: int
    count: int
    bytes: int
    floor: float  # see ClaimCursor


class WorkLeft(Struct, gc=False):
    """What Postgres has left for one subscription. Mirrors `outbox.prospect`."""

    subscription: int
    version: int | None  # None if it was deleted
    wait: float | None  # seconds until something can be claimed; None if there is nothing
    floor: float
    is_held: bool  # by a Retry-After


class Outcome(Struct, omit_defaults=True, gc=False):
    """What is to become of one delivery. Mirrors `outbox.outcome`."""

    event_seq: int
    subscription: int
    lease: int
    verdict: Verdict
    attempt: int | None = None
    seconds: float | None = None
    status: int | None = None
    trace_id: str | None = None
    error_code: str | None = None
    error: str | None = None
    response: str | None = None
    delay: float | None = None
    chunks_sent: int = 0
    version: int | None = None  # of the subscription, for a dead letter
