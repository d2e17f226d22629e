"""Takes in claimed deliveries, decides whose request starts next, and runs each on a task."""

import asyncio
from collections.abc import Iterator, Mapping
from time import monotonic

from outbox_relay.destinations.contract import Delivery
from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.sending.admission import Admission
from outbox_relay.relay.sending.loaded_subscription import LoadedSubscription
from outbox_relay.relay.sending.loop_load import LoopLoad
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.relay.sending.sender import Sender
from outbox_relay.relay.sending.slots import Pool, Slots
from outbox_relay.relay.sending.subscription_queue import SubscriptionQueue
from outbox_relay.relay.tasks import Tasks
from outbox_relay.settings import Settings

Request = tuple[SubscriptionQueue, Pool, LoadedSubscription, list[Delivery], int]
_REVIEW_SECONDS = 0.5


class Dispatcher:
    def __init__(
        self, settings: Settings, queues: Queues, backlog: Backlog, sender: Sender, tasks: Tasks
    ) -> None:
        self._queues, self._backlog, self._sender, self._tasks = queues, backlog, sender, tasks
        self._slots: Slots[SubscriptionQueue] = Slots(
            settings.max_concurrent_per_host, settings.max_concurrent_deliveries
        )
        self._load, self._admission = LoopLoad(), Admission(self._start_requests)
        self._in_flight: dict[asyncio.Task[None], list[Delivery]] = {}
        self._timers: dict[SubscriptionQueue, asyncio.TimerHandle] = {}  # of rate limits
        self._closed = False

    @property
    def is_idle(self) -> bool:
        return not self._in_flight

    def deliveries(self) -> Iterator[Delivery]:
        """Those in flight."""
        for batch in self._in_flight.values():
            yield from batch

    def accept(self, claimed: Mapping[int, list[Delivery]]) -> None:
        for number, deliveries in claimed.items():
            queue = self._queues.get(number)
            self._queues.add(queue, deliveries)
            self._line_up(queue)
        self._start_requests()

    def resume(self, queue: SubscriptionQueue) -> None:
        """Its subscription has been loaded, or its wait under a rate limit is over."""
        if timer := self._timers.pop(queue, None):
            timer.cancel()
        self._line_up(queue)
        self._start_requests()

    def release_waiting(self, queue: SubscriptionQueue) -> None:
        self._queues.release(queue, queue.take_all())
        self._line_up(queue)

    def abandon_expired(self, now: float) -> None:
        """Cancels the requests whose leases are about to end."""
        for task, batch in self._in_flight.items():
            if any(delivery.deadline < now for delivery in batch):
                task.cancel()

    async def keep_releasing_slow_queues(self) -> None:
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            now = monotonic()
            for queue in [queue for queue in self._queues.busy if queue.has_slowed_down(now)]:
                queue.note_slowed_down()
                self.release_waiting(queue)
            self._start_requests()  # a task that was abandoned has left its slot free

    def close(self) -> None:
        self._closed = True
        for queue in list(self._queues.busy):
            self._line_up(queue)

    def _line_up(self, queue: SubscriptionQueue) -> None:
        """Has the queue wait for a slot if it may start a request, and otherwise not."""
        if queue.waiting and (self._closed or queue.is_stopped):
            self._queues.release(queue, queue.take_all())
        loaded, concurrency = queue.loaded, queue.concurrency
        if queue.waiting and loaded and concurrency.in_flight < concurrency.limit:
            if not (wait := queue.rate_limit_wait(monotonic())):
                to = loaded.destination
                self._slots.join(
                    queue.slot_user, to.host, to.host_slots, queue.is_answering, to.is_alone_on_host
                )
                return
            if queue not in self._timers:
                loop = asyncio.get_running_loop()
                self._timers[queue] = loop.call_later(max(wait, 0.001), self.resume, queue)
        self._slots.leave(queue.slot_user)
        if self._queues.drop_if_idle(queue):
            self._backlog.note_room(queue.number)

    def _start_requests(self) -> None:
        while self._admission.room > 0 and (request := self._next_request()):
            self._admission.note_start()
            # With no batch yet: a task cancelled before its first step would never free its slot.
            self._in_flight[self._tasks.start(self._keep_sending(request))] = []
        if self._slots.has_ready:
            self._admission.await_turn()

    def _next_request(self) -> Request | None:
        if not (slot := self._slots.acquire()):
            return None
        queue, host = slot
        assert queue.loaded
        request = self._take(queue, host, queue.loaded)
        self._line_up(queue)
        return request

    def _take(self, queue: SubscriptionQueue, host: Pool, loaded: LoadedSubscription) -> Request:
        batch, ticket = queue.start_request(loaded, monotonic())
        if queue.waiting and queue.waiting[0].follows:
            self._queues.release(queue, queue.take_left_behind())
        if queue.is_low:
            self._backlog.note_room(queue.number)
        self._load.watch()
        return queue, host, loaded, batch, ticket

    async def _keep_sending(self, request: Request | None) -> None:
        """A task lives as long as there is work for it, so a request costs no new one."""
        task = asyncio.current_task()
        assert task
        try:
            while request:
                queue, host, loaded, batch, ticket = request
                self._in_flight[task], attempt = batch, None
                try:
                    attempt = await self._sender.send(queue, loaded, batch)
                finally:
                    queue.end_request(ticket, attempt, self._load)
                    may_go_on = self._admission.note_answer()
                    # A handler can swallow a cancellation.
                    must_end = task.cancelling() or not may_go_on
                    keeps_slot = not must_end and self._may_keep_slot(queue, host, loaded)
                    if not keeps_slot:
                        self._slots.release(queue.slot_user, host)
                        self._line_up(queue)
                if keeps_slot:
                    request = self._take(queue, host, loaded)
                    concurrency = queue.concurrency
                    if queue.slot_user.waiting_in or concurrency.in_flight < concurrency.limit:
                        self._line_up(queue)
                elif must_end:
                    break
                elif request := self._next_request():
                    self._start_requests()
        finally:
            del self._in_flight[task]

    def _may_keep_slot(
        self, queue: SubscriptionQueue, host: Pool, loaded: LoadedSubscription
    ) -> bool:
        """The usual case under load, which skips the sharing out of slots."""
        is_free = not (self._closed or self._slots.is_contended(queue.slot_user, host))
        return is_free and queue.may_replace_request(loaded)
