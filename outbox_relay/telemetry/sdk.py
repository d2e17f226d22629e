"""Sets up the OpenTelemetry SDK for `outbox-relay run`, from the standard OTEL_* variables."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from opentelemetry import trace

from outbox_relay.db.rows import Trace
from outbox_relay.errors import InvalidInput
from outbox_relay.telemetry.context import to_context
from outbox_relay.version import VERSION

log = logging.getLogger(__name__)
_FLUSH_SECONDS = 5
_OTLP = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
# These choose the exporters, and so which of the other variables are read at all.
_CHOOSERS = ("_SDK_DISABLED", "_ENDPOINT", "_TRACES_EXPORTER", "_PROTOCOL")


@contextmanager
def tracing_from_environment() -> Iterator[None]:
    """Off unless an exporter or endpoint is named. An application's own provider is kept."""
    for name in _exporter_names():
        if not _is_installed(name):
            known = ", ".join(sorted(_installed().names))
            log.warning("OTEL_TRACES_EXPORTER: ignoring %s; installed are: %s", name, known)
    try:
        provider = _make_provider()
    except Exception:
        _unset_bad_variables()
        provider = _make_provider()
    if not provider:
        yield
        return
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        # On a thread that can be left behind: exporters retry a dead collector for a long time.
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _unset_bad_variables() -> None:
    """The SDK reads the environment itself, and its errors seldom say which variable is at fault.

    So the variables are put back one at a time, and each that breaks the set-up is left out.
    """
    given = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OTEL_")}
    for name in sorted(sorted(given), key=_turn):
        os.environ[name] = given[name]
        try:
            if trial := _make_provider():
                trial.shutdown()
        except Exception as error:
            del os.environ[name]
            # Another library's message could quote a credential.
            reason = error if isinstance(error, InvalidInput) else type(error).__name__
            log.warning("ignoring %s, since tracing cannot start with it: %s", name, reason)


def _turn(name: str) -> int:
    return next((n for n, end in enumerate(_CHOOSERS) if name.endswith(end)), len(_CHOOSERS))


def _variable(*names: str) -> str:
    return next(filter(None, (os.getenv(f"OTEL_{name}", "").strip().lower() for name in names)), "")


def _number(name: str, default: int) -> int:
    return int(_variable(name) or default)


def _exporter_names() -> list[str]:
    if _variable("SDK_DISABLED") == "true":
        return []
    has_endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    given = _variable("TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    names = [name.strip() for name in given.split(",")]
    return [
        "zipkin_json" if name == "zipkin" else name for name in names if name not in ("", "none")
    ]


def _installed() -> EntryPoints:
    return entry_points(group="opentelemetry_traces_exporter")


def _is_installed(name: str) -> bool:
    return name == "otlp" or name in _installed().names  # that one is whichever protocol is set


def _make_provider() -> Any:
    names = list(filter(_is_installed, _exporter_names()))
    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider) or not names:
        return None

    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = Resource.create({"service.name": "outbox-relay", "service.version": VERSION})
    provider = TracerProvider(
        resource=ours.merge(OTELResourceDetector().detect()),
        shutdown_on_exit=False,
        span_limits=SpanLimits(max_links=_number("SPAN_LINK_COUNT_LIMIT", 1000)),
    )
    # Some limits fail only in a span. This one goes nowhere, since no exporter is attached yet.
    parent = to_context(Trace(f"00-{1:032x}-{1:016x}-01", None, f"{1:032x}", True))
    provider.get_tracer(__name__).start_span("trial", parent).end()

    # The SDK's own queue holds two seconds of a busy relay's spans.
    queue = _number("BSP_MAX_QUEUE_SIZE", 16384)
    batch = min(_number("BSP_MAX_EXPORT_BATCH_SIZE", 512), queue)
    for exporter in [_exporter(name) for name in names]:
        provider.add_span_processor(
            BatchSpanProcessor(exporter, max_queue_size=queue, max_export_batch_size=batch)
        )
    return provider


def _exporter(name: str) -> Any:
    if name == "otlp":
        protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL")
        if (protocol := protocol or "http/protobuf") not in _OTLP:
            raise InvalidInput("the protocol must be grpc or http/protobuf")
        name = _OTLP[protocol]
        if not _is_installed(name):
            raise InvalidInput("exporting over gRPC needs outbox-relay's `grpc` extra")
    return _installed()[name].load()()
