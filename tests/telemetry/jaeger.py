"""Reads a trace back from a real Jaeger 1.x, fed through its Zipkin port.

python -m tests.telemetry.jaeger [--screenshot FILE] [EMULATOR] PATH/TO/jaeger-all-in-one
"""

import argparse
import json
import tempfile
from pathlib import Path

from outbox_relay.testing.postgres import ThrowawayPostgres, free_port
from tests.support.compose import compose_up
from tests.support.outbox import Outbox, http, wait_until

PORT_FLAGS = [
    "query.http-server.host-port", "collector.zipkin.host-port", "query.grpc-server.host-port",
    "collector.grpc-server.host-port", "collector.http-server.host-port", "admin.http.host-port",
    "http-server.host-port", "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port", "processor.zipkin-compact.server-host-port",
]  # fmt: skip
EXPECTED = [
    "shop: POST /orders",
    "  shop: send order.paid",
    *["    outbox-relay: deliver order.paid", "      warehouse: POST /webhooks"] * 2,
]


def tree(trace, parent=None, depth=0):
    for span in sorted(trace["spans"], key=lambda span: span["startTime"]):
        if next((reference["spanID"] for reference in span["references"]), None) == parent:
            service = trace["processes"][span["processID"]]["serviceName"]
            yield f"{'  ' * depth}{service}: {span['operationName']}"
            yield from tree(trace, span["spanID"], depth + 1)


def main(command, screenshot):
    addresses = {flag: f"127.0.0.1:{free_port()}" for flag in PORT_FLAGS}
    ui, zipkin = (f"http://{addresses[flag]}" for flag in PORT_FLAGS[:2])
    with (
        ThrowawayPostgres() as server,
        tempfile.TemporaryDirectory() as directory,
        Outbox(server.url, None, Path(directory)) as outbox,
    ):
        flags = [f"--{flag}={address}" for flag, address in addresses.items()]
        collector = f"--reporter.grpc.host-port={addresses['collector.grpc-server.host-port']}"
        outbox.launch(*command, *flags, collector, JAEGER_DISABLED="true")
        wait_until(lambda: http(f"{ui}/api/services")[0] == 200, 120)
        exporter = {
            "OTEL_TRACES_EXPORTER": "zipkin_json",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"{zipkin}/api/v2/spans",
        }
        compose_up(outbox, server.url, zipkin, **exporter)

        def retried_order():
            traces = json.loads(http(f"{ui}/api/traces?service=shop")[1])["data"] or []
            return next((trace for trace in traces if list(tree(trace)) == EXPECTED), None)

        trace = wait_until(retried_order, 90)
        print(f"Jaeger has trace {trace['traceID']}:", *tree(trace), sep="\n")
        if screenshot:
            from tests.support.browser import open_page

            with open_page(viewport={"width": 1200, "height": 566}) as page:
                page.goto(f"{ui}/trace/{trace['traceID']}")
                page.get_by_text("deliver order.paid").first.click()
                page.screenshot(path=screenshot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot")
    parser.add_argument("command", nargs="+")
    main(**vars(parser.parse_args()))
