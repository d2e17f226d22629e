"""What `Admin` returns: dicts, whose keys a type checker knows."""

from datetime import datetime
from typing import Any, Literal, NotRequired, TypeAlias
from uuid import UUID

from typing_extensions import TypedDict

from outbox_relay.subscriptions.model import ShownSettings

Health: TypeAlias = Literal["stopped", "disabled", "circuit open", "failing", "paused", "healthy"]
DeliveryStatus: TypeAlias = Literal["pending", "delivered", "failed", "discarded"]


class SubscriptionName(TypedDict):
    id: UUID
    name: str | None
    tenant: str | None


class _Condition(TypedDict):
    health: Health
    concurrency: int | None  # requests allowed at once, over the relays that have lately served it
    limited_by: str | None  # why it is allowed no more
    held_until: datetime | None  # by a Retry-After
    pending: int
    unrouted: int  # of the 2,000 oldest unrouted events, those whose type and tenant fit it
    oldest_due_seconds: float | None
    dead_letters: int
    consecutive_failures: int
    last_error: str | None  # of those failures
    auto_disabled_reason: str | None
    fault: str | None


class SubscriptionHealth(SubscriptionName, _Condition):
    url: str


class Subscription(ShownSettings, _Condition):
    id: UUID
    kind: str
    header_names: list[str]
    option_names: list[str]
    public_key: str | None  # with Ed25519
    old_secrets_until: list[datetime]  # when each replaced secret stops signing
    failing_since: datetime | None
    next_probe_at: datetime | None
    auto_disabled_at: datetime | None
    operator_limits: dict[str, float]  # that its tenant cannot loosen; a pause is `active: 0`
    created_at: datetime
    cursor: int
    secret: NotRequired[str]  # only from the call that set it


class _Answer(TypedDict):
    status: int | None
    seconds: float
    error_code: str | None
    error: str | None
    response: str | None


class TestResult(_Answer):
    delivered: bool


class Attempt(_Answer):
    attempt: int
    started_at: datetime
    trace_id: str | None
    is_replay: bool  # the first of a replay


class Delivery(TypedDict):
    subscription_id: UUID | None  # None only if 0.1.0 removed it
    kind: str | None  # None if the subscription was removed
    subscription_name: str | None
    status: DeliveryStatus
    attempts: int
    last_error: str | None
    error_code: str | None  # why it failed or was discarded
    next_attempt_at: datetime | None
    delivered_at: datetime | None
    dead_letter_id: NotRequired[int | None]  # the portal's API leaves it out
    waiting: str | None  # why it is still pending
    history: list[Attempt]


class Event(TypedDict):
    id: UUID
    seq: NotRequired[int]  # the portal's API leaves it out
    type: str
    key: str | None
    tenant: str | None
    idempotency_key: str | None
    created_at: datetime
    deliver_at: datetime | None
    trace_id: str | None
    status: Literal["unrouted", "unmatched"] | DeliveryStatus


class Story(Event):
    note: str | None
    payload: str  # the stored JSON text, unchanged
    metadata: dict[str, str] | None  # never shown to a tenant
    deliveries: list[Delivery]


class LoggedDelivery(TypedDict):
    event_id: UUID
    type: str
    key: str | None
    tenant: str | None
    subscription_id: UUID
    subscription_name: str | None
    status: DeliveryStatus
    attempts: int
    last_error: str | None
    error_code: str | None
    next_attempt_at: datetime | None
    at: datetime  # when it ended; or, while it is pending, when its event was emitted
    cursor: NotRequired[str]  # the portal's API leaves it out


class SentRequest(TypedDict):
    to: str  # a URL or a topic
    headers: dict[str, str]
    body: str


class DeliveryStory(Delivery):
    event: Event
    request: SentRequest | None  # as the present settings make it; a handler has none


class Resent(TypedDict):
    status: DeliveryStatus
    waiting: str | None  # what it still waits for, if anything
    last_error: str | None


class RecentFailure(_Answer):
    event_id: UUID
    type: str
    attempt: int
    started_at: datetime
    trace_id: str | None


class RecentAttempts(TypedDict):
    attempts: int
    failed: int
    median_seconds: float | None
    p95_seconds: float | None
    failures: list[RecentFailure]  # the newest few


class Change(TypedDict):
    action: Literal["add", "update", "remove"]
    what: Literal["subscription", "event type"]
    name: str
    fields: dict[str, tuple[Any, Any]]  # before and after, with secrets hidden
    secret: NotRequired[str]  # that was generated


class DeadLetter(TypedDict):
    id: NotRequired[int]  # the portal's API leaves it out
    event_id: UUID
    type: str
    key: str | None
    tenant: str | None
    subscription_id: UUID
    subscription_name: str | None
    attempts: int
    error_code: str
    error: str | None
    created_at: datetime
    replayed_at: datetime | None


class DeadLetterStory(DeadLetter):
    event: Story


class EventType(TypedDict):
    name: str
    description: str | None
    schema: Any
    example: Any
    published_at: datetime


class RunningRelay(TypedDict):
    id: UUID
    host: str
    pid: int
    version: str
    handlers: list[str]
    listening: bool
    started_at: datetime


class Status(TypedDict):
    backlog: int
    dead_letters: int
    oldest_due_seconds: float | None
    subscription_count: int
    troubled_count: int  # those that are not healthy, or have dead letters
    subscriptions: list[SubscriptionHealth]
    # A tenant's status has none of these.
    unrouted: NotRequired[int]
    delivered_per_second: NotRequired[float]
    failed_per_second: NotRequired[float]
    mean_latency_seconds: NotRequired[float | None]
    relays: NotRequired[list[RunningRelay]]


class HistoryStep(TypedDict):
    at: datetime
    delivered: int
    failed: int
    mean_latency_seconds: float | None


class Finding(TypedDict):
    check: str
    ok: bool
    detail: str | None
    mend: str | None
