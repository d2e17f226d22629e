"""What one relay has claimed for one subscription, and how that subscription is doing."""

from collections import deque
from itertools import islice, takewhile
from time import monotonic

from outbox_relay.destinations.contract import Delivery
from outbox_relay.relay.sending.batch_limit import BatchLimit
from outbox_relay.relay.sending.circuit import Circuit
from outbox_relay.relay.sending.concurrency import ConcurrencyLimit, Load
from outbox_relay.relay.sending.loaded_subscription import LoadedSubscription
from outbox_relay.relay.sending.rate_limit import RateLimit
from outbox_relay.relay.sending.slots import SlotUser
from outbox_relay.relay.settling.outcome_buffer import Attempt
from outbox_relay.settings import Settings

FIRST_REQUESTS = 8  # claimed for an endpoint that has not yet answered
FIRST_BYTES = 2 * 1024 * 1024
_MOST_BYTES = 24 * 1024 * 1024
_HORIZON = 0.1  # seconds of work to keep: enough to cover a claim, and little to keep from others
_WORTH_CLAIMING = 250  # rows, even for a queue that is still over half full


class SubscriptionQueue:
    """Others read its attributes, and change them only through its methods."""

    def __init__(self, number: int, settings: Settings) -> None:
        self.number, self._settings = number, settings
        self.version: int | None = None
        self.loaded: LoadedSubscription | None = None  # None until that version is loaded
        self.waiting: deque[Delivery] = deque()
        self.slot_user = SlotUser(self)
        self.concurrency = ConcurrencyLimit()
        self.is_answering = False  # or else it is untried, has timed out, or has slowed right down
        self.refilled_at = monotonic()
        self._circuit = Circuit(settings.failure_threshold)
        self._rate_limit = RateLimit()
        self._batch_limit = BatchLimit(1)
        self._host = ""
        self._bytes = 0  # of the payloads that wait or are in flight
        self._refill_below = 0

    # Its subscription.

    def expect_version(self, version: int | None) -> None:
        self.version, self.loaded = version, None
        self._circuit.forget_failures()

    def open(self, loaded: LoadedSubscription) -> None:
        self.loaded, destination = loaded, loaded.destination
        self._rate_limit.change(loaded.settings["rate_limit"], monotonic())
        self._batch_limit = BatchLimit(loaded.subscription.batch_size)
        if destination.host != self._host:
            self._host, self.is_answering = destination.host, False
            self.concurrency.start_afresh()
        ceilings = (
            self._settings.max_concurrent_per_host,
            self._settings.max_concurrent_deliveries,
            destination.host_slots,
            loaded.ceiling,
        )
        self.concurrency.configure(min(filter(None, ceilings)), loaded.subscription.timeout)

    # Claiming.

    @property
    def batch_size(self) -> int:
        return self._batch_limit.size

    @property
    def bytes_left(self) -> int:
        """A claim may pass it by one payload."""
        return (_MOST_BYTES if self.is_answering else FIRST_BYTES) - self._bytes

    @property
    def is_low(self) -> bool:
        return len(self.waiting) <= self._refill_below

    def set_refill_mark(self, fair_rows: int) -> int:
        """Decides anew how full to keep the queue, and returns how many deliveries to claim now."""
        if not self.is_low or self.bytes_left <= 0 or self._circuit.is_tripped:
            return 0
        factor = min(4, self.batch_size)  # requests that carry many events empty a queue sooner
        most = max(fair_rows * factor, self.concurrency.limit * self.batch_size)
        wanted = min(self._soon_sent(), most)
        self._refill_below = max(wanted // 2, wanted - _WORTH_CLAIMING)
        if len(self.waiting) > self._refill_below:
            return 0
        return min(wanted - len(self.waiting), self._settings.claim_size * factor)

    def _soon_sent(self) -> int:
        if not self.loaded:
            return FIRST_REQUESTS
        requests = float(FIRST_REQUESTS)
        if self.is_answering:
            rounds = max(1, _HORIZON / max(self.concurrency.answer_seconds or _HORIZON, 1e-4))
            requests = max(requests, self.concurrency.limit * rounds)
        if rate_limit := self.loaded.settings["rate_limit"]:
            requests = min(requests, 1 + 2 * rate_limit * _HORIZON)
        return int(requests) * self.batch_size

    def add(self, deliveries: list[Delivery], size: int) -> None:
        self.waiting.extend(deliveries)
        self._bytes += size
        self.refilled_at = deliveries[0].claimed_at

    # Sending.

    @property
    def is_idle(self) -> bool:
        return not self.waiting and not self.slot_user.used

    @property
    def is_stopped(self) -> bool:
        return self._circuit.is_tripped or bool(self.loaded and not self.loaded.settings["active"])

    def rate_limit_wait(self, now: float) -> float:
        return self._rate_limit.wait(now)

    def may_replace_request(self, loaded: LoadedSubscription) -> bool:
        """Whether another request can take the place of the one that has just ended."""
        return (
            self.loaded is loaded
            and self.is_answering
            and self.concurrency.in_flight < self.concurrency.limit
            and not (self._circuit.is_tripped or self._rate_limit.is_set)
            and bool(self.waiting)
        )

    def start_request(self, loaded: LoadedSubscription, now: float) -> tuple[list[Delivery], int]:
        """Its deliveries, and the ticket to end it with."""
        waiting = self.waiting
        if (size := self._batch_limit.size) == 1:
            batch = [waiting.popleft()]
        else:
            count = loaded.fit(takewhile(_may_be_batched, islice(waiting, size)))
            batch = [waiting.popleft() for _ in range(count)]
        if self._rate_limit.is_set:
            self._rate_limit.note_start(now)
        return batch, self.concurrency.start(now, bool(waiting))

    def end_request(self, ticket: int, attempt: Attempt | None, load: Load) -> None:
        """With no attempt, nothing was sent, or it was sent under settings that have changed."""
        if not attempt:
            self.concurrency.answered(ticket, None, monotonic(), load)
            return
        result, now = attempt.result, attempt.ended_at
        self.is_answering = not result.timed_out
        self._circuit.note(result)
        if result.verdict == "overloaded":
            self.concurrency.refused(ticket, now, result.hold_seconds)
        elif result.timed_out:
            self.concurrency.timed_out(ticket, now, load)
        else:  # a failure is often quicker than real work
            seconds = None if result.error_code else attempt.seconds
            self.concurrency.answered(ticket, seconds, now, load)
        if result.halves_batch:
            if len(attempt.batch) > 1:
                self._batch_limit.halve(len(attempt.batch))
        elif not result.error_code:
            self._batch_limit.note_success()

    def note_failures_settled(self) -> None:
        self._circuit.reset()

    def note_slowed_down(self) -> None:
        self.is_answering = False

    def has_slowed_down(self, now: float) -> bool:
        """So much that other relays should have the work that waits here."""
        needed = 2 * max(FIRST_REQUESTS, self.slot_user.used) * self.batch_size
        return len(self.waiting) > needed and self.waiting[0].claimed_at < now - 10 * _HORIZON

    def take_left_behind(self) -> list[Delivery]:
        """Followers that did not fit into the batch of their lane's head, and must wait for it."""
        left = []
        while self.waiting and self.waiting[0].follows:
            left.append(self.waiting.popleft())
        return left

    def take_all(self) -> list[Delivery]:
        taken = list(self.waiting)
        self.waiting.clear()
        return taken

    def put_first(self, delivery: Delivery) -> None:
        self.waiting.appendleft(delivery)

    def free_bytes(self, size: int) -> None:
        self._bytes -= size


def _may_be_batched(delivery: Delivery) -> bool:
    return not (delivery.alone or delivery.unreadable or delivery.handled)
