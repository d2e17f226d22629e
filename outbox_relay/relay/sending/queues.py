"""All of a relay's subscription queues, and the totals of what they hold."""

from outbox_relay.destinations.contract import Delivery
from outbox_relay.relay.sending.subscription_queue import SubscriptionQueue
from outbox_relay.relay.settling import policy
from outbox_relay.relay.settling.outcome_buffer import OutcomeBuffer
from outbox_relay.settings import Settings


class Queues:
    """A delivery comes in by `add`, and goes out by `finish` or `release`."""

    def __init__(self, settings: Settings, outcomes: OutcomeBuffer) -> None:
        self._settings, self._outcomes = settings, outcomes
        self._all: dict[int, SubscriptionQueue] = {}
        self.busy: set[SubscriptionQueue] = set()  # with deliveries waiting or in flight
        self.count = self.bytes = 0  # of those deliveries
        self.finished = 0  # ever

    def __contains__(self, number: int) -> bool:
        return number in self._all

    def get(self, number: int) -> SubscriptionQueue:
        if not (queue := self._all.get(number)):
            queue = self._all[number] = SubscriptionQueue(number, self._settings)
        return queue

    def is_low(self, number: int) -> bool:
        return number not in self._all or self._all[number].is_low

    @property
    def waiting(self) -> int:
        return sum([len(queue.waiting) for queue in self.busy])

    def longest_timeout(self) -> float:
        return max((q.loaded.subscription.timeout for q in self.busy if q.loaded), default=0)

    def add(self, queue: SubscriptionQueue, deliveries: list[Delivery]) -> None:
        size = sum([delivery.size for delivery in deliveries])
        if queue.loaded:
            queue.loaded.prepare(deliveries)
        queue.add(deliveries, size)
        self.count += len(deliveries)
        self.bytes += size
        self.busy.add(queue)

    def finish(self, queue: SubscriptionQueue, deliveries: list[Delivery]) -> None:
        """Their results are in the outcome buffer, so their payloads can go."""
        size = 0
        for delivery in deliveries:
            size += delivery.size
            delivery.payload, delivery.prepared = b"", None
        queue.free_bytes(size)
        self.bytes -= size
        self.count -= len(deliveries)
        self.finished += len(deliveries)

    def release(self, queue: SubscriptionQueue, deliveries: list[Delivery]) -> None:
        """Hands them back to Postgres, with no attempt spent."""
        for delivery in deliveries:
            self._outcomes.add_unsent(delivery, policy.released(delivery))
        self.finish(queue, deliveries)

    def drop_if_idle(self, queue: SubscriptionQueue) -> bool:
        if queue.is_idle:
            self.busy.discard(queue)
        return queue.is_idle

    def in_use_since(self, cutoff: float) -> list[SubscriptionQueue]:
        return [
            q for q in self._all.values() if q.loaded and (q.refilled_at > cutoff or q in self.busy)
        ]

    def forget_unused_since(self, cutoff: float) -> None:
        for queue in [queue for queue in self._all.values() if queue.refilled_at < cutoff]:
            # A long wait under a rate limit must be remembered.
            if queue.is_idle and not queue.rate_limit_wait(cutoff):
                del self._all[queue.number]
