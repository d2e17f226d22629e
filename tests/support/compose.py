"""Runs deploy/compose.yaml's own commands and environment as plain processes on loopback."""

import sys

import yaml

from outbox_relay.testing.postgres import free_port
from tests.support.outbox import ROOT, wait_until
from tests.support.pgbouncer import is_open

SERVICES = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]


def compose_up(outbox, database_url, collector_url):
    """Only addresses change. Returns the ports of the relays' metrics."""
    receiver_port, metrics_ports = free_port(), []
    addresses = {
        "postgresql://postgres:sample@postgres:5432/postgres": database_url,
        "http://jaeger:4318": collector_url,
        "receiver:8000": f"127.0.0.1:{receiver_port}",
        "172.28.14.0/24": "127.0.0.1/32",
        "0.0.0.0": "127.0.0.1",
        "/sample/": f"{ROOT}/deploy/sample/",
    }
    programs = {"python": [sys.executable], "outbox-relay": [sys.executable, "-m", "outbox_relay"]}

    def local(text):
        for theirs, ours in addresses.items():
            text = text.replace(theirs, ours)
        return text

    def start(name):
        program, *arguments = map(local, SERVICES[name]["command"])
        environment = {key: local(value) for key, value in SERVICES[name]["environment"].items()}
        unset = dict.fromkeys(outbox.settings)
        return outbox.launch(*programs[program], *arguments, **unset, **environment)

    assert start("migrate").wait() == 0
    start("receiver")
    for _ in range(SERVICES["relay"]["deploy"]["replicas"]):
        metrics_ports.append(free_port())
        addresses["127.0.0.1:9464"] = f"127.0.0.1:{metrics_ports[-1]}"
        start("relay")
    wait_until(lambda: all(map(is_open, [receiver_port, *metrics_ports])))
    start("producer")
    return metrics_ports
