"""Makes one request, and passes its result to the outcome buffer."""

import logging
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from time import monotonic

from msgspec.structs import replace

from outbox_relay.db.pool import OUTAGE
from outbox_relay.destinations.contract import Delivery, Result
from outbox_relay.relay.sending.loaded_subscription import LoadedSubscription
from outbox_relay.relay.sending.quarantine import GUILTY, Quarantine
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.relay.sending.spans import DeliverySpans, end_spans
from outbox_relay.relay.sending.subscription_queue import SubscriptionQueue
from outbox_relay.relay.settling import policy
from outbox_relay.relay.settling.outcome_buffer import Attempt, OutcomeBuffer
from outbox_relay.telemetry.logs import frames_of

log = logging.getLogger(__name__)


class Sender:
    def __init__(self, queues: Queues, outcomes: OutcomeBuffer, quarantine: Quarantine) -> None:
        self._queues, self._outcomes = queues, outcomes
        self._quarantine, self._spans = quarantine, DeliverySpans()

    def send(
        self, queue: SubscriptionQueue, loaded: LoadedSubscription, batch: list[Delivery]
    ) -> Awaitable[Attempt | None]:
        """Gives the attempt, if one was made and the subscription has not changed meanwhile."""
        first = batch[0]
        if first.unreadable or loaded.destination.may_crash(first):
            return self._send_with_care(queue, loaded, batch)
        return self._send(queue, loaded, batch)

    async def _send_with_care(
        self, queue: SubscriptionQueue, loaded: LoadedSubscription, batch: list[Delivery]
    ) -> Attempt | None:
        first = batch[0]
        if first.handled:  # settling finds the receipt
            self._queues.release(queue, batch)
            return None
        if first.unreadable or first.lost_leases >= GUILTY:
            outcome = policy.unreadable(first) if first.unreadable else policy.deadly(first)
            self._outcomes.add_unsent(first, outcome)
            self._queues.finish(queue, batch)
            return None
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._quarantine.admit(first))
            except BaseException as error:
                self._queues.release(queue, batch)
                if not isinstance(error, OUTAGE):
                    raise
                return None
            return await self._send(queue, loaded, batch)

    async def _send(
        self, queue: SubscriptionQueue, loaded: LoadedSubscription, batch: list[Delivery]
    ) -> Attempt | None:
        first, started = batch[0], monotonic()
        deadline = first.deadline if len(batch) == 1 else min([d.deadline for d in batch])
        if started > deadline:  # the process was frozen, or the database is away
            self._queues.release(queue, batch)
            return None

        spans, trace = self._spans.start(batch, loaded)
        result = None  # stays so if the request is abandoned
        try:
            result = await loaded.destination.send(batch, trace)
        except Exception as error:  # a bug in one destination must not stop the others
            result = _broken(error, loaded)
        finally:
            if spans:
                end_spans(spans, loaded, result)
            if not result or result.verdict == "postponed":
                self._queues.release(queue, batch)
        if result.verdict == "postponed":
            return None
        now, is_current = monotonic(), queue.loaded is loaded
        attempt = Attempt(loaded.subscription, batch, result, trace, now - started, now)
        if not result.parts:
            self._conclude(queue, attempt, is_current)
        for deliveries, part in result.parts or ():
            if part.verdict == "postponed":
                self._queues.release(queue, deliveries)
            else:
                self._conclude(queue, replace(attempt, batch=deliveries, result=part), is_current)
        return attempt if is_current or result.hold_seconds else None  # an edit ends no hold

    def _conclude(self, queue: SubscriptionQueue, attempt: Attempt, is_current: bool) -> None:
        result, batch = attempt.result, attempt.batch
        # With nothing queued, a retry or the next event of a key waits for this very outcome.
        is_awaited = not queue.waiting and (result.error_code or any(d.key for d in batch))
        is_urgent = bool(is_awaited or result.hold_seconds)
        self._outcomes.add_attempt(attempt, is_urgent)

        if result.verdict != "more":
            self._queues.finish(queue, batch)
            return
        batch[0].chunks_sent += 1
        if is_current:
            queue.put_first(batch[0])  # each chunk waits for a slot and the rate limit
        else:
            self._queues.release(queue, batch)


def _broken(error: Exception, loaded: LoadedSubscription) -> Result:
    """The exception's message could quote a payload, so only its class is kept."""
    said = f"the destination raised {type(error).__name__}"
    log.error(said, extra={"subscription_id": loaded.subscription.id, "frames": frames_of(error)})
    return Result("retry", error_code="RELAY_ERROR", error=said)
