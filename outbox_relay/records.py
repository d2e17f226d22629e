"""The plain data that passes between the database, the relay and its destinations."""

from collections.abc import MutableMapping
from typing import Literal

from msgspec import Struct


class OldSecret(Struct, frozen=True):
    secret: str
    until: float  # on this machine's clock, in seconds since 1970


class ClientCertificate(Struct, frozen=True):
    cert_pem: str
    key_ref: str
    key_ciphertext: str | None
    until: float = float("inf")


class Subscription(Struct, frozen=True):
    """A subscription with its secrets opened and its defaults filled in. Times are seconds."""

    id: str
    number: int
    version: int
    active: bool
    url: str
    secret: str
    old_secrets: tuple[OldSecret, ...]
    envelope: Literal["standard", "event", "raw"]
    body_signature: Literal["hex", "sha256"] | None
    header_prefix: str | None
    headers: dict[str, str] | None
    batch_size: int
    timeout: float
    max_attempts: int
    retry_schedule: tuple[float, ...]
    retry_client_errors: bool
    rate_limit: float | None
    max_in_flight: int | None
    clients: tuple[ClientCertificate, ...]  # the present one, then its predecessor
    ca_pem: str | None
    pinned_cert_sha256: tuple[str, ...] | None
    fault: str | None

    def __repr__(self) -> str:
        return f"<Subscription {self.id}>"


class Trace(Struct, array_like=True, frozen=True, gc=False):
    """A W3C trace context. In the order of `outbox.read_trace`."""

    traceparent: str
    tracestate: str | None
    trace_id: str
    sampled: bool


class Message(Struct, gc=False):
    """A signed request."""

    signed_at: float
    headers: MutableMapping[str, str]
    body: bytes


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
    alone: bool
    unreadable: bool
    follows: bool  # may only go in one batch with the delivery before it
    lost_leases: int  # in a row, with no outcome


class Delivery(ClaimedRow, gc=False):
    """One event, leased for one subscription."""

    payload: bytes = b""
    size: int = 0  # of the payload, which is dropped once it is sent
    lease: int = 0
    claimed_at: float = 0  # monotonic, like the deadline
    deadline: float = 0  # no request for it may be under way after this
    chunks: list[tuple[str, bytes]] | None = None  # ids and bodies, kept between requests
    message: Message | None = None  # signed ahead of its turn

    def __repr__(self) -> str:
        return f"<Delivery {self.id}>"


class Answer(Struct, frozen=True, gc=False):
    """What came of one request. No `error_code` means success."""

    status: int | None = None
    error_code: str | None = None
    error: str | None = None
    response: str | None = None
    retry_after: float = 0
    tls_reason: str | None = None
    more_chunks: bool = False
    settled: bool = False  # the destination has recorded the outcome itself
    postponed: bool = False  # nothing was tried, so no attempt is spent

    @property
    def summary(self) -> str | None:
        """Safe for logs and spans: none of the endpoint's or the handler's own words."""
        if self.status:
            return f"HTTP {self.status}"
        return self.error_code if self.error_code == HANDLER_ERROR else self.error


class Outcome(Struct, omit_defaults=True, gc=False):
    """Mirrors `outbox.outcome`."""

    event_seq: int
    subscription: int
    lease: int
    verdict: Literal["delivered", "retry", "split", "dead", "released"]
    attempt: int | None = None
    seconds: float | None = None
    status: int | None = None
    trace_id: str | None = None
    error_code: str | None = None
    error: str | None = None
    response: str | None = None
    delay: float | None = None
    chunks_sent: int = 0


TIMEOUT = "WEBHOOK_TIMEOUT"
HTTP_ERROR = "WEBHOOK_HTTP_ERROR"
CONNECTION_ERROR = "WEBHOOK_CONNECTION_ERROR"
DNS_ERROR = "WEBHOOK_DNS_ERROR"
TLS_ERROR = "WEBHOOK_TLS_ERROR"
MTLS_FAILURE = "WEBHOOK_MTLS_FAILURE"
ADDRESS_BLOCKED = "WEBHOOK_ADDRESS_BLOCKED"
HANDLER_ERROR = "HANDLER_ERROR"
HANDLER_TIMEOUT = "HANDLER_TIMEOUT"
UNREADABLE_PAYLOAD = "FILTER_UNREADABLE_PAYLOAD"
RELAY_DIED = "RELAY_DIED"
TIMEOUTS = (TIMEOUT, HANDLER_TIMEOUT)
