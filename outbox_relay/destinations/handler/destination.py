"""Runs one subscription's handler within its time-out, and says what came of that."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile

import psycopg
from opentelemetry.trace import SpanKind

from outbox_relay.db.connections import describe
from outbox_relay.db.rows import Trace
from outbox_relay.destinations.contract import DONE, POSTPONED, Delivery, Destination, Result
from outbox_relay.destinations.handler.run import Run, sqlstate_of
from outbox_relay.destinations.handler.runner import Runner
from outbox_relay.handlers.definition import Handler
from outbox_relay.handlers.signals import Reject, RetryLater
from outbox_relay.subscriptions.loading import Subscription
from outbox_relay.telemetry.logs import hide_exception_message
from outbox_relay.values.text import excerpt

log = logging.getLogger("outbox_relay.handlers")
log.addFilter(hide_exception_message)
_TIMED_OUT = Result(
    "retry", error_code="HANDLER_TIMEOUT", error="the handler timed out", timed_out=True
)
_NOT_OURS = "OB001"  # see `outbox.add_receipts`
_FREE_LOSSES = 3
_OUTAGE_PAUSE = 0.25


class HandlerDestination(Destination):
    span_kind = SpanKind.CONSUMER

    def __init__(self, subscription: Subscription, handler: Handler, runner: Runner) -> None:
        self._timeout, self._handler, self._runner = subscription.timeout, handler, runner
        self.host, self.host_slots = runner.slots(handler)
        self._losses: Counter[int] = Counter()
        self._postponed_for: str | None = None

    def may_crash(self, delivery: Delivery) -> bool:
        return True

    def fit(self, deliveries: Iterable[Delivery]) -> int:
        if not self._handler.is_batched:
            return 1
        return max(1, len([*takewhile(lambda delivery: not delivery.is_suspect, deliveries)]))

    async def send(self, batch: list[Delivery], trace: Trace | None) -> Result:
        run = Run(self._handler, batch, trace, self._timeout)
        try:
            async with (limit := asyncio.timeout(self._timeout)):
                await self._runner.run(run)
        except BaseException as error:  # sys.exit too
            if cut_off := run.abandon():
                threading.Thread(target=cut_off, daemon=True).start()
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None  # the relay has abandoned it
            if not run.has_begun:
                return await self._postpone(error)
            is_late = limit.expired() or run.is_overdue
            return _TIMED_OUT if is_late else self._judge(error, run, batch[0])
        self._postponed_for = None
        self._losses.pop(batch[0].event_seq, None)
        return DONE

    async def _postpone(self, error: BaseException) -> Result:
        """It got no transaction, which is not the handler's failure."""
        if (reason := _describe(error)) != self._postponed_for:
            log.warning("the handler %s has no connection: %s", self._handler.name, reason)
        self._postponed_for = reason
        await asyncio.sleep(_OUTAGE_PAUSE)
        return POSTPONED

    def _judge(self, error: BaseException, run: Run, first: Delivery) -> Result:
        if isinstance(error, RetryLater):
            return Result("later", retry_after=error.delay.total_seconds())
        if isinstance(error, Reject):
            code, reason = error.error_code, excerpt(str(error))
            return Result("rejected", None, code, reason, summary=code, blames_event=True)
        if (run.is_lost or sqlstate_of(error) == _NOT_OURS) and self._forgive(first):
            return POSTPONED
        details = {"event_id": first.id, "handler": self._handler.name}
        log.error("handler raised %s", type(error).__name__, exc_info=error, extra=details)
        said = _describe(error)
        return Result("retry", error_code="HANDLER_ERROR", error=said, summary="HANDLER_ERROR")

    def _forgive(self, delivery: Delivery) -> bool:
        """The database's failure costs no attempt, unless this very event keeps bringing it on."""
        self._losses[delivery.event_seq] += 1
        if self._losses[delivery.event_seq] <= _FREE_LOSSES:
            return True
        del self._losses[delivery.event_seq]
        return False


def _describe(error: BaseException) -> str:
    """Of a database's error only the first line, since the rest quotes rows and parameters."""
    if isinstance(error, psycopg.Error):
        message = describe(error)
    else:
        message = str(error).partition("\n")[0] if sqlstate_of(error) else str(error)
    return excerpt(f"{type(error).__name__}: {message}")
