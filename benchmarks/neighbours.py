"""What one tenant's trouble costs another. A latency of `inf` means over the time limit."""

import math
import statistics
import time
from contextlib import contextmanager

from benchmarks.draining import drain
from benchmarks.receiver import HOSTS
from benchmarks.rig import PAYLOAD, holds_within

LIMIT = 40  # seconds
FILTERS = 5000


def latencies(rig, count=1, gap=0):
    """Of the quiet tenant's events, in milliseconds."""
    rig.ask("/reset")
    deadline = time.monotonic() + LIMIT
    for _ in range(count):
        payload = f'{{"sent":{time.time():.6f}}}'
        rig.db.execute("select outbox.emit('order.paid', %s::text, tenant => 'quiet')", [payload])
        time.sleep(gap)
    holds_within(
        lambda: len(rig.ask("/latencies")["latencies"]) >= count, deadline - time.monotonic()
    )
    arrived = [seconds * 1000 for seconds in rig.ask("/latencies")["latencies"]]
    return arrived + [math.inf] * (count - len(arrived))


@contextmanager
def two_tenants(rig, noisy_urls):
    """A running relay, which has so far delivered one event, to the quiet tenant."""
    rig.subscribe("/timed", tenant="quiet")
    rig.db.execute(
        "insert into outbox.subscriptions (url, tenant) select unnest(%s::text[]), 'noisy'",
        [noisy_urls],
    )
    with rig.relay() as relay:
        latencies(rig)
        yield
        rig.check_running(relay)


def after_burst(rig):
    with two_tenants(rig, [rig.http + "/ok"]):
        rig.fill(rig.scaled(500_000), tenant="'noisy'")
        return {"ms": latencies(rig)[0]}


def beside_hanging(rig, urls, events_each):
    with two_tenants(rig, urls):
        rig.fill(events_each, tenant="'noisy'")
        time.sleep(1)  # for their requests to take the slots
        # For longer than a time-out, since slots come free when the first requests end.
        each = latencies(rig, count=24, gap=rig.scaled_seconds(12) / 24)
        return {"p50 ms": statistics.median(each), "worst ms": max(each)}


def beside_hanging_hosts(rig):
    urls = [f"http://{host}:{rig.port}/hang" for host in HOSTS[: rig.scaled(len(HOSTS))]]
    return beside_hanging(rig, urls, events_each=10)


def beside_hanging_paths(rig):
    return beside_hanging(rig, [f"{rig.http}/hang/{n}" for n in range(40)], events_each=200)


def many_filters(rig):
    """All are on one type, and each event matches one."""
    rig.db.execute(
        "insert into outbox.subscriptions (url, event_types, filter) "
        "select %s, '{order.paid}', jsonb_build_object('shop', n) "
        "from generate_series(0, %s - 1) n",
        [rig.http + "/ok", filters := rig.scaled(FILTERS)],
    )
    payload = f"""'{{"shop":' || mod(n, {filters}) || ',' || substr({PAYLOAD}, 2)"""
    return drain(rig, path=None, payload=payload, size=488, limit=20)
