"""A backlog is there when the sender starts. Routing it is part of the relay's time."""

import shutil
import time

import psycopg

from benchmarks.receiver import HOSTS
from benchmarks.rig import (
    Unavailable,
    cpu_seconds,
    holds_within,
    peak_megabytes,
    wait_until,
    with_children,
)
from outbox_relay.testing.postgres import free_port

EVENTS = 50_000
FIRST_ARRIVAL_LIMIT = 30  # seconds
LONGEST_START_UP = 5  # a longer wait for the first arrival is slow routing, and is on the clock


def drain(
    rig, count=EVENTS, path="/ok", copies=1, fields=None, arguments=(), env=None, limit=None,
    **events,
):  # fmt: skip
    count = rig.scaled(count)
    if path:
        rig.subscribe(path, **fields or {})
    rig.fill(count, **events)
    before, launched = rig.postgres_cpu_seconds(), time.time()
    with rig.relay(*arguments, **env or {}) as relay:
        holds_within(lambda: rig.ask()["events"] or relay.poll() is not None, FIRST_ARRIVAL_LIMIT)
        rig.check_running(relay)
        processes = with_children(relay.pid)
        started, early = sum(map(cpu_seconds, processes)), rig.ask()["events"]
        rate = rig.rate(count * copies, limit, clock_starts_by=launched + LONGEST_START_UP)
        rig.check_running(relay)
        spent = sum(map(cpu_seconds, processes)) - started
        arrived = min(rig.ask()["events"], count * copies)
        return {
            "rate": rate,
            "MB": sum(map(peak_megabytes, processes)),
            "relay µs": spent / max(1, arrived - early) * 1e6,
            "postgres µs": (rig.postgres_cpu_seconds() - before) / max(1, arrived) * 1e6,
        }


def peer_rate(rig, sender, count, limit):
    with sender as child:
        wait_until(lambda: rig.ask()["events"] or child.poll() is not None, FIRST_ARRIVAL_LIMIT)
        rig.check_running(child)
        rate = rig.rate(count, limit)
        rig.check_running(child)
        return {"rate": rate}


def pgqueuer(rig, count=EVENTS, path="/ok", size=500, limit=None, **tuning):
    rig.fill_peer(count := rig.scaled(count), size)
    return peer_rate(rig, rig.peer(path, **tuning), count, limit)


def bare(rig):
    with rig.process("benchmarks.peers", "bare", count := rig.scaled(EVENTS), rig.http + "/ok"):
        return {"rate": rig.rate(count)}


def beside_idle(rig):
    rig.subscribe_many(10_000, "'idle.' || n")
    with rig.relay("--drain") as sealing:  # of the secrets that plain SQL has left
        sealing.wait()
    return drain(rig)


def many_busy(rig):
    rig.subscribe_many(1000, "'busy.' || n")
    return drain(rig, path=None, event_type="'busy.' || mod(n, 1000)")


def fan_out(rig):
    rig.subscribe_many(1000, "'order.paid'")
    return drain(rig, EVENTS // 1000, path=None, copies=1000)


def most_in_flight(rig):
    """Several hosts, so that only the limit over all hosts holds the relay back."""
    hosts = HOSTS[:8]
    for n, host in enumerate(hosts):
        rig.subscribe(f"http://{host}:{rig.port}/1s", event_types=f"host.{n}")
    event_type = f"'host.' || mod(n, {len(hosts)})"
    figures = drain(rig, 80_000, path=None, event_type=event_type, limit=25)
    return figures | {"most at once": rig.ask()["most_at_once"]}


def under_snapshot(rig):
    with psycopg.connect(rig.url) as holder:
        holder.execute("set transaction isolation level repeatable read; select txid_current()")
        return drain(rig, 500_000)


def secure(rig, mutual, env=None):
    fields = {"ca_pem": rig.ca.cert_pem.bytes().decode()}
    if mutual:
        client = rig.ca.issue_cert("relay.test")
        client.private_key_pem.write_to_path(rig.files / "client.key")
        fields["client_cert_pem"] = client.cert_chain_pems[0].bytes().decode()
        fields["client_key_ref"] = f"file://{rig.files}/client.key"
    return drain(rig, 30_000, rig.https + "/ok", fields=fields, env=env)


def through_proxy(rig):
    if not shutil.which("tinyproxy"):
        raise Unavailable("tinyproxy is not installed")
    port, config = free_port(), rig.files / "proxy.conf"
    config.write_text(f"Port {port}\nListen 127.0.0.1\nMaxClients 2000\nLogLevel Critical\n")
    with rig.program("tinyproxy", "-d", "-c", config):
        return secure(rig, False, {"OUTBOX_PROXY_URL": f"http://127.0.0.1:{port}"})


def with_oauth2(rig):
    client = {"token_url": rig.http + "/token", "client_id": "a", "client_secret": "b"}
    return drain(rig, fields={"oauth2": client})


def chunks(rig):
    """A megabyte of 500-byte items goes out as four chunks."""
    items = "(select json_agg(repeat(md5(i::text), 15)) from generate_series(1, 2000) i)"
    return drain(rig, 300, copies=4, fields={"envelope": "event"}, payload=items)


def traced(rig, one_in):
    """One event in `one_in` is sampled. The receiver is the collector too."""
    flags = f"case when mod(n + 1, {one_in}) = 0 then '-01' else '-00' end"
    environment = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": rig.http + "/spans"}
    parent = f"'00-' || md5(n::text) || '-' || left(md5(n::text), 16) || {flags}"
    return drain(rig, 20_000 if one_in == 1 else EVENTS, env=environment, trace=parent)
