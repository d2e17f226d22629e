"""What has finished here, and Postgres has yet to hear of."""

import asyncio
from collections.abc import Iterator

from msgspec import Struct

from outbox_relay.db.rows import Outcome, Trace
from outbox_relay.destinations.contract import Delivery, Result
from outbox_relay.runtime.waiting import until_set
from outbox_relay.subscriptions.loading import Subscription


class Attempt(Struct, gc=False):
    """One finished request."""

    subscription: Subscription
    batch: list[Delivery]
    result: Result
    trace: Trace | None
    seconds: float
    ended_at: float


class OutcomeBuffer:
    """Attempts wait here until the settler judges them, and outcomes until it has written them."""

    def __init__(self) -> None:
        self._attempts: list[Attempt] = []
        self._judged: list[tuple[Delivery, Outcome]] = []
        self._failing: set[int] = set()  # subscriptions with a failure among the attempts
        self._has_news = asyncio.Event()
        self._is_urgent = asyncio.Event()  # something waits for one of them

    @property
    def count(self) -> int:
        return len(self._attempts) + len(self._judged)

    @property
    def is_written(self) -> bool:
        return not self._has_news.is_set()

    async def wait(self, linger: float) -> None:
        """Until there is news, and then a little for more, unless it is urgent."""
        await self._has_news.wait()
        if linger and not self._is_urgent.is_set():
            await until_set(self._is_urgent, linger)
        self._is_urgent.clear()

    def note_written(self) -> None:
        if not self.count:
            self._has_news.clear()

    def deliveries(self) -> Iterator[Delivery]:
        """Their leases must be kept until they are written."""
        for attempt in self._attempts:
            yield from attempt.batch
        for delivery, _ in self._judged:
            yield delivery

    def add_attempt(self, attempt: Attempt, urgent: bool) -> None:
        if not self._attempts:
            self._has_news.set()
        self._attempts.append(attempt)
        if attempt.result.is_failure:
            self._failing.add(attempt.subscription.number)
        if urgent:
            self._is_urgent.set()

    def add_unsent(self, delivery: Delivery, outcome: Outcome) -> None:
        self._judged.append((delivery, outcome))
        self._has_news.set()
        self._is_urgent.set()

    def has_failure_of(self, subscription: int) -> bool:
        return subscription in self._failing

    def take_attempts(self) -> list[Attempt]:
        taken, self._attempts = self._attempts, []
        self._failing.clear()
        return taken

    def add_judged(self, delivery: Delivery, outcome: Outcome) -> None:
        self._judged.append((delivery, outcome))

    def oldest(self, count: int) -> list[Outcome]:
        return [outcome for _, outcome in self._judged[:count]]

    def with_waiting_lanes(self, most: int) -> set[int]:
        """The subscriptions whose lanes these outcomes free, if they are few and all successes."""
        if len(self._judged) > most or any(o.verdict != "delivered" for _, o in self._judged):
            return set()
        return {delivery.subscription for delivery, _ in self._judged if delivery.key}

    def drop_oldest(self, count: int) -> None:
        del self._judged[:count]
