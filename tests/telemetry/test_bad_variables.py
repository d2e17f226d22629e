"""No OTEL_* variable stops delivery."""

import json
import sys

import pytest

from outbox_relay.testing import RecordingReceiver
from tests.support.otlp import exported_to


@pytest.fixture
def drain(outbox, receiver):
    """Delivers one event. Returns the warnings, and the spans that were exported."""

    def run(*arguments, **variables):
        outbox.subscribe()
        outbox.emit()
        with RecordingReceiver() as collector:
            variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url} | variables
            result = outbox.cli("run", "--drain", *arguments, **variables)
        assert (result.returncode, len(receiver.requests)) == (0, 1), result.stderr
        logs = [json.loads(line) for line in result.stderr.splitlines()]
        warnings = [log["message"] for log in logs if log["level"] == "warning"]
        return " ".join(warnings), exported_to(collector)

    return run


BAD = {
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
    "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "hush",
    "OTEL_TRACES_EXPORTER": "logging, otlp",
    "OTEL_BSP_MAX_QUEUE_SIZE": "0",
    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "-1",
    "OTEL_BSP_SCHEDULE_DELAY": "-5",
    "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "hush",
    "OTEL_SPAN_EVENT_COUNT_LIMIT": "9" * 30,
    "OTEL_PYTHON_TRACER_PROVIDER": "hush",
    "OTEL_PYTHON_METER_PROVIDER": "hush",
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_named_and_the_rest_still_traces(drain, name):
    warnings, spans = drain(OTEL_SERVICE_NAME="kept", **{name: BAD[name]})
    assert name in warnings
    assert "hush" not in warnings
    assert [span.service for span in spans] == ["kept"]


def test_every_bad_value_at_once_with_workers(drain):
    warnings, spans = drain("--workers", 2, **BAD)
    assert [name for name in BAD if name not in warnings] == []
    assert len(spans) == 1


def test_a_small_queue_is_obeyed(drain):
    warnings, spans = drain(OTEL_BSP_MAX_QUEUE_SIZE=100)
    assert (warnings, len(spans)) == ("", 1)


@pytest.mark.parametrize("name", ["OTEL_TRACES_EXPORTER", "OTEL_PYTHON_TRACER_PROVIDER"])
def test_a_bad_value_with_nothing_to_export_to(drain, name):
    warnings, spans = drain(OTEL_EXPORTER_OTLP_ENDPOINT=None, **{name: "logging"})
    assert (name in warnings, spans) == (True, [])


def test_grpc_without_its_extra_warns_and_names_the_extra(outbox, receiver):
    without_it = (
        "import importlib.metadata as m; from outbox_relay.telemetry import sdk; "
        "every = sdk._installed(); "
        "sdk._installed = lambda: m.EntryPoints(e for e in every if 'grpc' not in e.value); "
        "from outbox_relay.cli import main; main()"
    )
    outbox.subscribe()
    outbox.emit()
    grpc = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
    assert outbox.launch(sys.executable, "-c", without_it, "run", "--drain", **grpc).wait() == 0
    assert "needs outbox-relay's `grpc` extra" in outbox.log.read_text()
    assert "/" in [request.path for request in receiver.requests]
