"""Decides which queue's request starts next, and runs each on a task."""

import asyncio
from time import monotonic

from outbox_relay.destinations.contract import Delivery
from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.sending.endpoint import Endpoint
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.relay.sending.sender import Sender
from outbox_relay.relay.sending.slots import Host, Slots
from outbox_relay.relay.sending.subscription_queue import SubscriptionQueue
from outbox_relay.relay.tasks import Tasks
from outbox_relay.settings import Settings

Request = tuple[SubscriptionQueue, Host, Endpoint, list[Delivery]]


class Dispatcher:
    def __init__(
        self, settings: Settings, queues: Queues, backlog: Backlog, sender: Sender, tasks: Tasks
    ) -> None:
        self._queues, self._backlog, self._sender, self._tasks = queues, backlog, sender, tasks
        self._slots: Slots[SubscriptionQueue] = Slots(
            settings.max_concurrent_per_host, settings.max_concurrent_deliveries
        )
        self._timers: dict[SubscriptionQueue, asyncio.TimerHandle] = {}  # of rate limits
        self._closed = False
        self.in_flight: dict[asyncio.Task[None], list[Delivery]] = {}

    def review(self, queue: SubscriptionQueue) -> None:
        """Has the queue wait for a slot if it may start a request, and otherwise not."""
        endpoint = queue.endpoint
        is_stopped = self._closed or queue.circuit.is_tripped or (endpoint and not endpoint.active)
        if queue.waiting and is_stopped:
            self._queues.release(queue, queue.take_all())
        if queue.waiting and endpoint and self._is_within_limits(queue, endpoint):
            destination = endpoint.destination
            self._slots.join(queue.share, destination.host, destination.host_slots)
            return
        self._slots.leave(queue.share)
        if queue.is_idle:
            self._queues.note_idle(queue)
            self._backlog.note_room(queue.number)

    def resume(self, queue: SubscriptionQueue) -> None:
        """Its subscription has been loaded, or its wait under a rate limit is over."""
        if timer := self._timers.pop(queue, None):
            timer.cancel()
        self.review(queue)
        self.start_requests()

    def start_requests(self) -> None:
        while request := self._next_request():
            # With no batch yet: a task cancelled before its first step would never free its slot.
            self.in_flight[self._tasks.start(self._keep_sending(request))] = []

    def give_back(self, queue: SubscriptionQueue) -> None:
        """Releases everything that waits in the queue."""
        self._queues.release(queue, queue.take_all())
        self.review(queue)

    def give_back_hoards(self, now: float) -> None:
        for queue in [queue for queue in self._queues.busy if queue.note_if_hoarding(now)]:
            self.give_back(queue)
        self.start_requests()

    def close(self) -> None:
        self._closed = True
        for queue in list(self._queues.busy):
            self.review(queue)

    def _is_within_limits(self, queue: SubscriptionQueue, endpoint: Endpoint) -> bool:
        if endpoint.rate_limit and (wait := queue.rate_limit.wait(monotonic())):
            if queue not in self._timers:
                loop = asyncio.get_running_loop()
                self._timers[queue] = loop.call_later(max(wait, 0.001), self.resume, queue)
            return False
        return not endpoint.max_in_flight or queue.share.in_flight < endpoint.max_in_flight

    def _next_request(self) -> Request | None:
        if not (slot := self._slots.acquire()):
            return None
        queue, host = slot
        endpoint = queue.endpoint
        assert endpoint
        batch = queue.take(endpoint)
        if queue.waiting and queue.waiting[0].follows:
            self._queues.release(queue, queue.take_stranded())
        if endpoint.rate_limit:
            queue.rate_limit.note_start(monotonic())
        if not queue.waiting or endpoint.rate_limit or endpoint.max_in_flight:
            self.review(queue)
        if queue.is_low:
            self._backlog.note_room(queue.number)
        return queue, host, endpoint, batch

    async def _keep_sending(self, request: Request | None) -> None:
        """A task lives as long as there is work for it, so a request costs no new one."""
        task = asyncio.current_task()
        assert task
        try:
            while request:
                queue, host, endpoint, batch = request
                self.in_flight[task], was_answering = batch, queue.share.is_answering
                try:
                    await self._sender.send(queue, endpoint, batch)
                finally:
                    self._slots.release(queue.share, host)
                    if not queue.share.waiting_at or queue.circuit.is_tripped:
                        self.review(queue)
                if task.cancelling():  # a handler swallowed the cancellation
                    break
                request = self._next_request()
                # The same queue in the same slot makes no other request possible.
                if request and not (request[0] is queue and was_answering):
                    self.start_requests()
        finally:
            del self.in_flight[task]
