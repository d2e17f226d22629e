"""Producers and a sender at the same time."""

import random
import re
import statistics
import subprocess
import time
from contextlib import contextmanager, nullcontext

from benchmarks.rig import PEER_INSERT, cpu_seconds, wait_until

BODY = '{"pad":"' + "x" * 490 + '"}'
PLAIN_TABLE = "create table plain (id bigserial primary key, payload json)"
STATEMENTS = {
    "relay": "select outbox.emit('order.paid', {})",
    "insert": "insert into outbox.events (type, payload) values ('order.paid', ({})::json)",
    "pgqueuer": PEER_INSERT + "convert_to({}, 'UTF8')",
    "plain": "insert into plain (payload) values (({})::json)",
}
BACKLOGS = {
    "relay": "select count(*) + (select count(*) from outbox.pending) from outbox.unrouted",
    "pgqueuer": "select count(*) from pgqueuer",
}


@contextmanager
def running(rig, who, path="/ok"):
    """Its sender, warmed up and idle."""
    if who == "plain":
        rig.db.execute(PLAIN_TABLE)
    elif who == "relay":
        rig.subscribe(path, event_types="order.paid")
    with {"relay": rig.relay, "pgqueuer": lambda: rig.peer(path), "plain": nullcontext}[who]() as p:
        if p:
            send_timed(rig, who, 20, 0.01)
        yield p


def send_timed(rig, who, count, gap):
    """One event a transaction, at random times a mean `gap` apart. Returns their latencies."""
    rig.ask("/reset")
    statement, due = STATEMENTS[who].format("%s::text"), time.monotonic()
    for _ in range(count):
        due += gap * random.uniform(0.5, 1.5)
        time.sleep(max(0, due - time.monotonic()))
        rig.db.execute(statement, [f'{{"sent":{time.time():.6f},"pad":"{"x" * 465}"}}'])
    wait_until(lambda: rig.ask()["events"] >= count)
    return rig.ask("/latencies")["latencies"]


def percentiles(latencies):
    cuts = statistics.quantiles(latencies, n=100, method="inclusive")
    return {"p50 ms": cuts[49] * 1000, "p95 ms": cuts[94] * 1000, "p99 ms": cuts[98] * 1000}


def latency(rig, who, count, gap):
    with running(rig, who, "/timed"):
        return percentiles(send_timed(rig, who, rig.scaled(count), gap))


def beside_hanging(rig):
    rig.subscribe("/hang", event_types="stuck")
    rig.fill(rig.scaled(500_000), event_type="'stuck'")
    with running(rig, "relay", "/timed"):
        wait_until(lambda: not rig.value("select exists (select from outbox.unrouted)"))
        return percentiles(send_timed(rig, "relay", rig.scaled(200), 0.08))


def pgbench(rig, who, *arguments):
    return run_pgbench(rig, STATEMENTS[who].format(f"'{BODY}'"), *arguments)


def run_pgbench(rig, statement, clients, seconds, *options):
    """Commits a second. pgbench leaves the two cores to what is being measured."""
    script = rig.files / "script.sql"
    script.write_text(statement)
    command = [rig.postgres.bin / "pgbench", "-n", "-M", "prepared", "-f", script, "-c", clients]
    command += ["-T", seconds, *options, rig.url]
    shown = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(re.search(r"tps = ([\d.]+)", shown.stdout)[1])


def commits(rig, who, by_insert=False):
    """With a log flush of 1 ms, as on a network disk."""
    rig.db.execute("alter role postgres set commit_delay = 1000")
    rig.db.execute("alter role postgres set commit_siblings = 0")
    try:
        with running(rig, who):
            return {"rate": pgbench(rig, "insert" if by_insert else who, 32, 5)}
    finally:
        rig.db.execute("alter role postgres reset all")


def sustained(rig, who):
    """The highest offered rate, found by bisection, that is met and leaves under 0.2 s of work."""
    best, low, high = 0, 500, 9000
    with running(rig, who):
        for _ in range(6):
            offered = (low + high) // 2
            achieved = pgbench(rig, who, 16, 4, "-R", offered)
            if achieved > 0.97 * offered and rig.value(BACKLOGS[who]) < 0.2 * offered:
                best, low = achieved, offered
            else:
                high = offered
            wait_until(lambda: not rig.value(BACKLOGS[who]))
    return {"rate": best}


def idle(rig):
    with running(rig, "relay") as relay:
        time.sleep(2)
        before, seconds = cpu_seconds(relay.pid), 15
        time.sleep(seconds)
        return {"% of a core": (cpu_seconds(relay.pid) - before) / seconds * 100}
