"""An application's usual OpenTelemetry set-up. Nothing here is particular to the outbox."""

import os
import signal
import sys
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


def start_tracing(service):
    name = os.environ.get("OTEL_TRACES_EXPORTER", "otlp_proto_http")
    exporter = entry_points(group="opentelemetry_traces_exporter")[name].load()()
    provider = TracerProvider(resource=Resource.create({"service.name": service}))
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=500))
    trace.set_tracer_provider(provider)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that spans are flushed
    return trace.get_tracer(service)
