"""The producer's span, whose context is stored with the event."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from outbox_relay.drivers.contract import Parameters
from outbox_relay.version import VERSION


def traced(
    parameters: Parameters, event_type: str | None, count: int
) -> AbstractContextManager[Parameters]:
    """Adds `traceparent` and `tracestate` to the parameters of an emit."""
    # An application that has not imported OpenTelemetry has no trace, and should not load it.
    if trace := sys.modules.get("opentelemetry.trace"):
        configured = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
        if configured or trace.get_current_span() is not trace.INVALID_SPAN:
            return _in_span(parameters, event_type, count)
    return nullcontext((*parameters, None, None))


@contextmanager
def _in_span(parameters: Parameters, event_type: str | None, count: int) -> Iterator[Parameters]:
    from opentelemetry import trace

    from outbox_relay.telemetry.context import messaging_attributes, to_trace

    attributes = messaging_attributes("send", event_type, count)
    name = f"send {attributes.get('messaging.destination.name', 'events')}"
    tracer = trace.get_tracer("outbox_relay", VERSION)
    # A database error can quote the payload, so the span gets only the error's class.
    with tracer.start_as_current_span(
        name,
        kind=trace.SpanKind.PRODUCER,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        carried = to_trace(span.get_span_context())
        stored = (carried.traceparent, carried.tracestate) if carried else (None, None)
        try:
            yield (*parameters, *stored)
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise
