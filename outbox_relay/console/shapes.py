"""What the API takes and gives. The inputs check requests; all of them describe it in OpenAPI."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from outbox_relay.admin.fields import SubscriptionFields
from outbox_relay.errors import InvalidInput

T = TypeVar("T")


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid")


def read(shape: type[BaseModel], given: Any) -> dict[str, Any]:
    """The given fields, checked, and with the shape's defaults where they are not None."""
    try:
        parsed = shape.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        raise InvalidInput(f"{where}: {first['msg'].removeprefix('Value error, ')}") from None
    return {k: v for k, v in parsed if v is not None or k in parsed.model_fields_set}


class Nothing(Shape):
    pass


class Paging(Shape):
    cursor: int | None = Field(None, ge=0, lt=2**63, description="A page's `next_cursor`.")
    limit: int = Field(50, ge=1, le=1000)


class SubscriptionQuery(Paging):
    search: str | None = None


class EventQuery(Paging):
    text: str | None = Field(None, description="An id, type, key, tenant or idempotency key.")
    type: str | None = None
    key: str | None = None
    tenant: str | None = None


class DeadLetterFilters(Shape):
    subscription: str | None = None
    error_code: str | None = None
    since: str | None = Field(None, description="2027-01-31T09:00Z, or 6h for six hours ago.")
    until: str | None = None


class DeadLetterQuery(Paging, DeadLetterFilters):
    replayed: bool = False


class DeadLetterChoice(DeadLetterFilters):
    ids: list[int | str] | None = None
    all: bool = False
    dry_run: bool = False


class Erasure(Shape):
    ids: list[str] | None = None
    key: str | None = None
    tenant: str | None = None
    dry_run: bool = False


class Replay(Erasure):
    subscription: str | None = None
    type: str | None = None
    since: str | None = None
    until: str | None = None
    all: bool = False
    new_ids: bool = False


class NewSubscription(SubscriptionFields):
    url: str


class SubscriptionChange(SubscriptionFields):
    grace: str | None = Field(None, description="How long an old certificate stays a fallback.")


class Rotation(Shape):
    secret: str | None = None
    grace: str = "24h"


class Removal(Shape):
    force: bool = False


class Page(Shape, Generic[T]):
    items: list[T]
    next_cursor: int | None


class Count(Shape):
    count: int


class Error(Shape):
    error: str


class SubscriptionHealth(Shape):
    id: UUID
    name: str | None
    url: str
    tenant: str | None
    health: Literal["healthy", "failing", "circuit open", "paused", "disabled", "stopped"]
    pending: int
    oldest_due_seconds: float | None
    dead_letters: int
    consecutive_failures: int
    auto_disabled_reason: str | None
    fault: str | None


class Subscription(SubscriptionHealth):
    secret: str | None = Field(None, description="Only in the answer to the call that set it.")
    description: str | None
    self_service: bool
    event_types: list[str] | None
    filter: Any
    starting_seq: int
    active: bool
    envelope: str
    body_signature: str | None
    header_prefix: str | None
    header_names: list[str]
    ordered: bool
    hold_on_dead_letter: bool
    batch_size: int
    timeout: float | None = Field(description="In seconds.")
    max_attempts: int | None
    retry_schedule: list[float] | None
    retry_client_errors: bool
    rate_limit: float | None
    max_in_flight: int | None
    client_cert_pem: str | None
    client_key_ref: str | None
    ca_pem: str | None
    pinned_cert_sha256: list[str] | None
    failing_since: datetime | None
    next_probe_at: datetime | None
    auto_disabled_at: datetime | None
    created_at: datetime
    cursor: int


class Answer(Shape):
    status: int | None
    seconds: float
    error_code: str | None
    error: str | None
    response: str | None


class TestResult(Answer):
    delivered: bool


class Attempt(Answer):
    attempt: int
    started_at: datetime
    trace_id: str | None


class Delivery(Shape):
    subscription_id: UUID
    subscription_name: str | None
    status: Literal["pending", "delivered", "failed", "discarded"]
    attempts: int
    last_error: str | None
    next_attempt_at: datetime | None
    delivered_at: datetime | None
    dead_letter_id: int | None
    waiting: str | None
    history: list[Attempt]


class Event(Shape):
    id: UUID
    seq: int
    type: str
    key: str | None
    tenant: str | None
    idempotency_key: str | None
    created_at: datetime
    deliver_at: datetime | None
    trace_id: str | None
    status: Literal["unrouted", "unmatched", "pending", "delivered", "failed", "discarded"]


class Story(Event):
    note: str | None
    payload: str = Field(description="The stored JSON text, unchanged.")
    deliveries: list[Delivery]


class DeadLetter(Shape):
    id: int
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


class Relay(Shape):
    id: UUID
    host: str
    pid: int
    version: str
    handlers: list[str]
    listening: bool
    started_at: datetime


class Status(Shape):
    backlog: int
    unrouted: int
    oldest_due_seconds: float | None
    dead_letters: int
    delivered_per_second: float
    failed_per_second: float
    mean_latency_seconds: float | None
    relays: list[Relay]
    subscriptions: list[SubscriptionHealth]
