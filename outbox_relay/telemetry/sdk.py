"""Sets up the OpenTelemetry SDK for `outbox-relay run`, from the standard OTEL_* variables."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace

from outbox_relay.errors import InvalidInput
from outbox_relay.version import VERSION

_FLUSH_SECONDS = 5
_OTLP = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}


@contextmanager
def tracing_from_environment() -> Iterator[None]:
    """Off unless an exporter or endpoint is named. An application's own provider is kept."""
    names = _exporter_names()
    if not names or not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        yield
        return
    provider = _make_provider(names)
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        # On a thread that can be left behind: exporters retry a dead collector for a long time.
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _variable(*names: str) -> str:
    return next(filter(None, (os.getenv(f"OTEL_{name}", "").strip().lower() for name in names)), "")


def _exporter_names() -> list[str]:
    if _variable("SDK_DISABLED") == "true":
        return []
    has_endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    names = _variable("TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    return [name.strip() for name in names.split(",") if name.strip() not in ("", "none")]


def _make_provider(names: list[str]) -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = Resource.create({"service.name": "outbox-relay", "service.version": VERSION})
    provider = TracerProvider(
        resource=ours.merge(OTELResourceDetector().detect()),
        shutdown_on_exit=False,
        span_limits=SpanLimits(max_links=None if _variable("SPAN_LINK_COUNT_LIMIT") else 1000),
    )
    # The SDK's own queue holds two seconds of a busy relay's spans.
    queue_size = None if _variable("BSP_MAX_QUEUE_SIZE") else 16384
    for name in names:
        provider.add_span_processor(BatchSpanProcessor(_exporter(name), max_queue_size=queue_size))
    return provider


def _exporter(name: str) -> Any:
    if name == "otlp":
        protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL")
        if (protocol := protocol or "http/protobuf") not in _OTLP:
            raise InvalidInput("OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf")
        name = _OTLP[protocol]
    installed = entry_points(group="opentelemetry_traces_exporter")
    name = "zipkin_json" if name == "zipkin" else name
    if name not in installed.names:
        raise InvalidInput(
            f"OTEL_TRACES_EXPORTER: {name} is not installed; "
            f"these are: {', '.join(sorted(installed.names))}"
        )
    return installed[name].load()()
