"""One `deliver` span an attempt."""

import time
from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.trace import Span, StatusCode

from outbox_relay.db.rows import Trace
from outbox_relay.destinations.contract import Delivery, Result
from outbox_relay.relay.sending.loaded_subscription import LoadedSubscription
from outbox_relay.telemetry.context import (
    messaging_attributes,
    to_context,
    to_span_context,
    to_trace,
)
from outbox_relay.version import VERSION

Spans = Sequence[tuple[Span, Delivery]]


class DeliverySpans:
    def __init__(self) -> None:
        provider = trace.get_tracer_provider()
        self._on = not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
        self._tracer = provider.get_tracer("outbox_relay", VERSION)

    def start(
        self, batch: list[Delivery], loaded: LoadedSubscription
    ) -> tuple[Spans, Trace | None]:
        """The spans that are recorded, and the context for the request to carry."""
        if not loaded.destination.has_span_per_event:
            span, context = self._start_one(batch, loaded)
            return [(span, batch[0])] if span else (), context
        spans = []
        for delivery in batch if self._on else ():
            span, delivery.trace = self._start_one([delivery], loaded)
            if span:
                spans.append((span, delivery))
        return spans, None

    def _start_one(
        self, batch: list[Delivery], loaded: LoadedSubscription
    ) -> tuple[Span | None, Trace | None]:
        first = batch[0]
        parent = first.trace
        members: Sequence[Trace] = ()
        if len(batch) > 1:
            stored = dict.fromkeys(delivery.trace for delivery in batch if delivery.trace)
            members = [member for member in stored if member.sampled]
            # A span has one parent. Taking a member's keeps the producers' sampling decision.
            parent = next(iter(members or stored), None)
        if not self._on or (parent and not parent.sampled):
            return None, parent

        event_type = first.type if all(d.type == first.type for d in batch) else None
        span = self._tracer.start_span(
            f"deliver {event_type or 'events'}",
            context=to_context(parent),
            kind=loaded.destination.span_kind,
            links=[trace.Link(to_span_context(member)) for member in members],
        )
        if not span.is_recording():
            return None, to_trace(span.get_span_context())
        span.set_attributes(_attributes(batch, event_type, loaded))
        return span, to_trace(span.get_span_context())


def _attributes(
    batch: list[Delivery], event_type: str | None, loaded: LoadedSubscription
) -> dict[str, str | int | float]:
    first = batch[0]
    attributes = messaging_attributes("deliver", event_type, len(batch))
    attributes["messaging.destination.subscription.name"] = loaded.subscription.id
    attributes["outbox.attempt"] = first.attempts + 1
    attributes["outbox.waited_seconds"] = round(first.age + time.monotonic() - first.claimed_at, 4)
    if len(batch) == 1:
        attributes["messaging.message.id"] = first.id
    return attributes


def end_spans(spans: Spans, loaded: LoadedSubscription, result: Result | None) -> None:
    """No result means that the request was abandoned."""
    parts = (result and result.parts) or ()
    own = {delivery.event_seq: part for deliveries, part in parts for delivery in deliveries}
    for span, first in spans:
        _end(span, first, loaded, own.get(first.event_seq, result))


def _end(span: Span, first: Delivery, loaded: LoadedSubscription, result: Result | None) -> None:
    if not result or result.verdict == "postponed":
        span.set_attribute("error.type", "ABANDONED")
        span.set_status(StatusCode.ERROR, "ABANDONED")
    elif result.error_code:
        span.set_attribute("error.type", result.error_code)
        span.set_status(StatusCode.ERROR, result.summary or result.error)
    span.set_attributes(loaded.destination.span_attributes(first, result))
    span.end()
