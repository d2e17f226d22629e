"""W3C trace context, to and from the two columns that store it. Baggage is never carried."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, trace
from opentelemetry.trace import SpanContext, TraceFlags, TraceState

from outbox_relay.db.rows import Trace


def to_trace(span: SpanContext) -> Trace | None:
    if not span.is_valid:
        return None
    trace_id = f"{span.trace_id:032x}"
    traceparent = f"00-{trace_id}-{span.span_id:016x}-{span.trace_flags:02x}"
    state = span.trace_state.to_header() if span.trace_state else None
    return Trace(traceparent, state, trace_id, span.trace_flags.sampled)


def to_span_context(carried: Trace) -> SpanContext:
    _, trace_id, span_id, flags = carried.traceparent.split("-")
    return SpanContext(
        int(trace_id, 16),
        int(span_id, 16),
        is_remote=True,
        trace_flags=TraceFlags(int(flags, 16)),
        trace_state=TraceState.from_header([carried.tracestate]) if carried.tracestate else None,
    )


def to_context(carried: Trace | None) -> context.Context:
    if not carried:
        return context.Context()
    span = trace.NonRecordingSpan(to_span_context(carried))
    return trace.set_span_in_context(span, context.Context())


@contextmanager
def continued(carried: Trace | None) -> Iterator[None]:
    """Spans started inside join this trace, and no other."""
    token = context.attach(to_context(carried))
    try:
        yield
    finally:
        context.detach(token)


def messaging_attributes(
    operation: str, event_type: str | None, count: int
) -> dict[str, str | int | float]:
    attributes: dict[str, str | int | float] = {
        "messaging.system": "outbox",
        "messaging.operation.name": operation,
        "messaging.operation.type": "send" if operation == "send" else "process",
    }
    if event_type:
        attributes["messaging.destination.name"] = str.__str__(event_type)
    if count != 1:
        attributes["messaging.batch.message_count"] = count
    return attributes
