"""Runs the sample stack against a real Jaeger 2, over OTLP, and reads a trace back from its API.

Without a path to Jaeger, it builds one with Go, which takes some minutes the first time.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from outbox_relay import Admin
from outbox_relay.testing.postgres import ThrowawayPostgres, free_port
from outbox_relay.web import console_app
from tests.support.browser import follow, open_browser, open_page, shows
from tests.support.compose import compose_up
from tests.support.outbox import Outbox, http, wait_until
from tests.support.web import serving

PROGRAM, RELEASE = (
    "github.com/jaegertracing/jaeger/cmd/jaeger",
    "v1.75.0",
)  # Jaeger 2 shares its module with version 1
EXPECTED = [
    "shop: POST /orders",
    "  shop: send order.paid",
    *["    outbox-relay: deliver order.paid", "      warehouse: POST /webhooks"] * 2,
]


def build(directory):
    for step in (
        ["mod", "init", "scratch"],
        ["get", "-tool", f"{PROGRAM}@{RELEASE}"],
        ["build", PROGRAM],
    ):
        subprocess.run(["go", *step], cwd=directory, check=True)
    return directory / "jaeger"


def configuration(otlp, query):
    """All in memory, and on loopback."""
    storage = {"backends": {"memory": {"memory": {"max_traces": 1000}}}}
    servers = {"http": {"endpoint": query}, "grpc": {"endpoint": f"127.0.0.1:{free_port()}"}}
    return {
        "extensions": {
            "jaeger_storage": storage,
            "jaeger_query": {"storage": {"traces": "memory"}, **servers},
        },
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": otlp}}}},
        "exporters": {"jaeger_storage_exporter": {"trace_storage": "memory"}},
        "service": {
            "extensions": ["jaeger_storage", "jaeger_query"],
            "pipelines": {
                "traces": {"receivers": ["otlp"], "exporters": ["jaeger_storage_exporter"]}
            },
            "telemetry": {"metrics": {"level": "none"}},
        },
    }


def tree(trace, parent=None, depth=0):
    for span in sorted(trace["spans"], key=lambda span: span["startTime"]):
        if next((reference["spanID"] for reference in span["references"]), None) == parent:
            service = trace["processes"][span["processID"]]["serviceName"]
            yield f"{'  ' * depth}{service}: {span['operationName']}"
            yield from tree(trace, span["spanID"], depth + 1)


def open_link(outbox, jaeger_url, trace_id):
    admin = Admin(**outbox.settings, trace_url=f"{jaeger_url}/trace/{{trace_id}}")
    event_id = outbox.value(
        "select id from outbox.events where strpos(traceparent, %s) > 0", trace_id
    )
    with (
        serving(console_app(admin, "t")) as url,
        open_browser() as browser,
        open_page(browser) as page,
    ):
        page.goto(f"{url}/#token=t")
        shows(page, "Overview")
        page.goto(f"{url}/events/{event_id}")
        with page.expect_response(f"{jaeger_url}/trace/{trace_id}") as answer:
            follow(page, trace_id)
        assert answer.value.ok
        print(f"The console's link opens {answer.value.url}")


def main(jaeger):
    otlp, query = (f"127.0.0.1:{free_port()}" for _ in range(2))
    with (
        ThrowawayPostgres() as server,
        tempfile.TemporaryDirectory() as directory,
        Outbox(server.url, None, Path(directory)) as outbox,
    ):
        config = Path(directory, "jaeger.yaml")
        config.write_text(json.dumps(configuration(otlp, query)))
        outbox.launch(
            jaeger or build(Path(directory)), "--config", config, OTEL_TRACES_SAMPLER="always_off"
        )
        wait_until(lambda: http(f"http://{query}/api/services")[0] == 200)
        compose_up(outbox, server.url, f"http://{otlp}")

        def retried_order():
            traces = json.loads(http(f"http://{query}/api/traces?service=shop")[1])["data"] or []
            return next((trace for trace in traces if list(tree(trace)) == EXPECTED), None)

        trace = wait_until(retried_order, 90)
        tags = [tag for span in trace["spans"] for tag in span["tags"]]
        statuses = sorted(tag["value"] for tag in tags if tag["key"] == "http.response.status_code")
        assert statuses == [204, 503]
        print(
            f"Jaeger has trace {trace['traceID']}, with answers {statuses}:", *tree(trace), sep="\n"
        )
        open_link(outbox, f"http://{query}", trace["traceID"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jaeger", nargs="?")
    main(**vars(parser.parse_args()))
