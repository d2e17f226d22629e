"""What the relay and its destinations agree on."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from opentelemetry.trace import SpanKind

from outbox_relay.db.pool import Pools
from outbox_relay.db.rows import ClaimedRow, Trace
from outbox_relay.handlers.definition import Handler
from outbox_relay.settings import Settings
from outbox_relay.subscriptions.loading import Subscription

LONGEST_WAIT = 3600  # seconds, whatever a destination asks for


class Delivery(ClaimedRow, gc=False):
    """One event, leased for one subscription."""

    payload: bytes = b""  # dropped once it is sent
    size: int = 0  # of the payload
    lease: int = 0
    claimed_at: float = 0  # monotonic, like the deadline
    deadline: float = 0  # no request for it may be under way after this
    prepared: Any = None  # the destination's own, and dropped with the payload

    @property
    def is_suspect(self) -> bool:
        """Of killing relays. As in `outbox.lease`."""
        return self.lost_leases >= 2

    def __repr__(self) -> str:
        return f"<Delivery {self.id}>"


class Result(Struct, frozen=True, gc=False):
    """What came of one request, in terms that fit every kind of destination."""

    verdict: Literal[
        "done",
        "more",  # a chunk has arrived, and the delivery has others to send
        "postponed",  # nothing was tried, so no attempt is spent
        "later",  # the destination wants it after `retry_after`, and no attempt is spent
        "retry",
        "unavailable",  # retry, with no attempt spent: the destination as a whole is away
        "overloaded",  # retry, and the destination wants fewer requests
        "too large",  # retry, and a smaller batch may do
        "rejected",  # no retry would help
        "gone",  # the destination wants no more of anything
    ]
    status: int | None = None  # the destination's own code, which the relay only records
    error_code: str | None = None  # set for the last six verdicts
    error: str | None = None
    response: str | None = None
    summary: str | None = None  # for logs and spans, where `error` has someone else's words
    retry_after: float = 0
    refused: bool = False  # the destination turned it away without looking at its events
    timed_out: bool = False
    tls_reason: str | None = None
    blames_event: bool = False  # and so says nothing against the destination
    # If its deliveries fared differently, how each group did. Successes come last.
    parts: "list[tuple[list[Delivery], Result]] | None" = None

    @property
    def is_failure(self) -> bool:
        """Of the destination: it counts towards opening the circuit."""
        return self.error_code is not None and not self.blames_event

    @property
    def hold_seconds(self) -> float:
        """How long the whole subscription must wait."""
        return min(self.retry_after, LONGEST_WAIT) if self.refused else 0

    @property
    def halves_batch(self) -> bool:
        return self.timed_out or self.verdict == "too large"


DONE, POSTPONED = Result("done"), Result("postponed")


class Destination(ABC):
    """One subscription's way out."""

    host: str  # destinations with the same host share its slots
    host_slots: int | None = None  # the most that host can have, whatever the settings say
    is_alone_on_host = False  # for certain, so none of its slots is kept for others
    span_kind = SpanKind.CLIENT
    has_span_per_event = False  # then `send` finds each one's context in `Delivery.trace`

    @abstractmethod
    def send(self, batch: list[Delivery], trace: Trace | None) -> Awaitable[Result]:
        """Makes one request, within the subscription's time-out. A failure is a `Result`."""

    def prepare(self, deliveries: list[Delivery]) -> None:  # noqa: B027
        """Does what it can ahead of `send`, for deliveries that have just been claimed."""

    def fit(self, deliveries: Iterable[Delivery]) -> int:
        """How many of these, from the first on, can share one request."""
        return 1

    def may_crash(self, delivery: Delivery) -> bool:
        """Whether sending it could kill the process."""
        return False

    def span_attributes(self, first: Delivery, result: Result | None) -> dict[str, str | int]:
        return {}


@dataclass(frozen=True)
class Resources:
    """What a relay lends its destinations."""

    settings: Settings
    pools: Pools
    handlers: Mapping[str, Handler] = field(default_factory=dict)
    sockets: int = 64  # the most to keep open between requests


class Problem(NamedTuple):
    check: str
    detail: str
    mend: str


class Preview(NamedTuple):
    to: str  # a URL or a topic
    headers: Mapping[str, str]
    body: bytes


class Kind(ABC):
    """A kind of destination. A relay has one of each, for what its subscriptions share."""

    checks: tuple[str, ...] = ()  # that `examine` makes
    untestable: str | None = None  # why `subscription test` cannot send to it

    @abstractmethod
    def __init__(self, resources: Resources) -> None: ...

    @property
    @abstractmethod
    def abilities(self) -> list[str]:
        """What this relay can serve, in the words of `outbox.needs`."""

    @abstractmethod
    async def open(self, subscription: Subscription) -> Destination:
        """Raises an `OutboxError` that names the cause if the subscription cannot be used."""

    async def check(self) -> None:  # noqa: B027
        """Before the relay starts. Raises an `OutboxError` if it must not."""

    async def aclose(self) -> None:  # noqa: B027
        """Lets go of its connections."""

    @classmethod  # noqa: B027
    def check_options(cls, options: Mapping[str, Any]) -> None:
        """Raises `InvalidInput`. The table cannot check them, since they reach it sealed."""

    @classmethod
    def preview(cls, subscription: Subscription, delivery: Delivery) -> Preview | None:
        """What would be sent, for the delivery log. The subscription's secrets are hidden."""
        return None

    @classmethod
    def examine(cls, settings: Settings, subscriptions: list[Subscription]) -> Iterator[Problem]:
        """For `doctor`. It may block, and the subscriptions' secrets are sealed."""
        return iter(())
