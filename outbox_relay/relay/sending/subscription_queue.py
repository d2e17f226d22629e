"""What one relay has claimed for one subscription, and how that subscription is doing."""

from collections import deque
from itertools import islice, takewhile
from time import monotonic

from outbox_relay.destinations.contract import Delivery, Result
from outbox_relay.relay.sending.circuit import Circuit
from outbox_relay.relay.sending.endpoint import Endpoint
from outbox_relay.relay.sending.rate_limit import RateLimit
from outbox_relay.relay.sending.slots import Share
from outbox_relay.settings import Settings

FIRST_REQUESTS = 8  # claimed for an endpoint that has not yet answered
FIRST_BYTES = 2 * 1024 * 1024
_MOST_BYTES = 24 * 1024 * 1024
_HORIZON = 0.1  # seconds of work to hold: enough to cover a claim, little to hoard
_WORTH_CLAIMING = 250  # rows, even for a queue that is still over half full


class SubscriptionQueue:
    """Others read its attributes, and change them only through its methods."""

    def __init__(self, number: int, settings: Settings) -> None:
        self.number, self._settings = number, settings
        self.version: int | None = None
        self.endpoint: Endpoint | None = None  # None until that version is loaded
        self.waiting: deque[Delivery] = deque()
        self.circuit = Circuit(settings.failure_threshold)
        self.rate_limit = RateLimit()
        self.share = Share(self)
        self.refilled_at = monotonic()
        self._bytes = 0  # of the payloads that wait or are in flight
        self._refill_below = 0
        self._request_seconds = 0.0  # a moving average

    @property
    def batch_size(self) -> int:
        return self.endpoint.batch_size if self.endpoint else 1

    @property
    def bytes_left(self) -> int:
        """A claim may pass it by one payload."""
        return (_MOST_BYTES if self.share.is_answering else FIRST_BYTES) - self._bytes

    @property
    def is_low(self) -> bool:
        return len(self.waiting) <= self._refill_below

    @property
    def is_idle(self) -> bool:
        return not self.waiting and not self.share.in_flight

    def expect_version(self, version: int | None) -> None:
        self.version, self.endpoint = version, None
        self.circuit.forget_failures()

    def open(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.rate_limit.change(endpoint.rate_limit, monotonic())

    def plan_refill(self, share: int) -> int:
        """How many deliveries to claim now, given a fair share of the rows of a claim."""
        if not self.is_low or self.bytes_left <= 0 or self.circuit.is_tripped:
            return 0
        factor = min(4, self.batch_size)  # requests that carry many events empty a queue sooner
        wanted = min(self._soon_sent(), max(share * factor, self.batch_size))
        self._refill_below = max(wanted // 2, wanted - _WORTH_CLAIMING)
        if not self.is_low:
            return 0
        return min(wanted - len(self.waiting), self._settings.claim_size * factor)

    def _soon_sent(self) -> int:
        if not (endpoint := self.endpoint):
            return FIRST_REQUESTS
        requests = float(FIRST_REQUESTS)
        if self.share.is_answering:
            slots = self._settings.max_concurrent_per_host
            rounds = max(1, _HORIZON / max(self._request_seconds, 1e-4))
            requests = min(slots, endpoint.max_in_flight or slots) * rounds
        if endpoint.rate_limit:
            requests = min(requests, 1 + 2 * endpoint.rate_limit * _HORIZON)
        return int(requests) * endpoint.batch_size

    def add(self, deliveries: list[Delivery], size: int) -> None:
        if self.endpoint:
            self.endpoint.destination.prepare(deliveries)
        self.waiting.extend(deliveries)
        self._bytes += size
        self.refilled_at = deliveries[0].claimed_at

    def take(self, endpoint: Endpoint) -> list[Delivery]:
        """The deliveries for the next request."""
        waiting = self.waiting
        if endpoint.batch_size == 1:
            return [waiting.popleft()]
        count = endpoint.destination.fit(
            takewhile(_can_share, islice(waiting, endpoint.batch_size))
        )
        return [waiting.popleft() for _ in range(count)]

    def take_stranded(self) -> list[Delivery]:
        """Those that did not fit into the batch of their key's head, and must wait for it."""
        stranded = []
        while self.waiting and self.waiting[0].follows:
            stranded.append(self.waiting.popleft())
        return stranded

    def take_all(self) -> list[Delivery]:
        taken = list(self.waiting)
        self.waiting.clear()
        return taken

    def put_first(self, delivery: Delivery) -> None:
        self.waiting.appendleft(delivery)

    def free_bytes(self, size: int) -> None:
        self._bytes -= size

    def note_result(self, result: Result, seconds: float) -> None:
        weight = 0.1 if self.share.is_answering else 1
        self._request_seconds += (seconds - self._request_seconds) * weight
        self.share.is_answering = not result.timed_out
        self.circuit.note(result)

    def note_if_hoarding(self, now: float) -> bool:
        """Whether the endpoint has slowed down so much that other relays should have its work."""
        needed = 2 * max(FIRST_REQUESTS, self.share.in_flight) * self.batch_size
        if len(self.waiting) <= needed or self.waiting[0].claimed_at > now - 10 * _HORIZON:
            return False
        self.share.is_answering = False
        return True


def _can_share(delivery: Delivery) -> bool:
    return not (delivery.alone or delivery.unreadable)
