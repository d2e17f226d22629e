"""Runs the cases in turn, several times over, and prints medians and ratios."""

import argparse
import statistics
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import (
    brokers,
    calls,
    chart,
    debezium,
    distance,
    endpoints,
    graphile,
    handling,
    live,
    neighbours,
    operations,
    pages,
    upgrade,
    weak,
)
from benchmarks import draining as d
from benchmarks.rig import Rig, Unavailable

drain = d.drain
# Each group's cases, and the ratios to print: (case, case it is divided by, figure).
GROUPS = {
    "drain": (
        {
            "relay": drain,
            "two workers": partial(drain, arguments=["--workers", "2"]),
            "pgqueuer": d.pgqueuer,
            "graphile worker": graphile.drain,
            "bare aiohttp": d.bare,
            "batches of 100": partial(
                drain, count=200_000, path="/batch", fields={"batch_size": 100}
            ),
        },
        [(name, "pgqueuer", "rate") for name in ("relay", "bare aiohttp", "batches of 100")]
        + [(name, "graphile worker", "rate") for name in ("relay", "two workers")],
    ),
    "endpoints": (
        dict(endpoints.cases()),
        [
            (f"relay, {endpoint}", f"{peer}, {endpoint}", "rate")
            for endpoint in endpoints.ENDPOINTS
            for peer in ("pgqueuer", "graphile worker")
        ],
    ),
    "weak": (
        {
            "2 workers behind a queue": weak.queueing,
            "8 at a time, else 429": partial(weak.refusing, relays=1),
            "the same, three relays": partial(weak.refusing, relays=3),
            "capacity halves, then returns": weak.halving,
        },
        [],
    ),
    "neighbours": (
        {
            "after a burst of 500,000": neighbours.after_burst,
            "beside 2,000 hanging hosts": neighbours.beside_hanging_hosts,
            "beside 40 hanging paths": neighbours.beside_hanging_paths,
            "no filters": partial(drain, limit=20),
            "5,000 filters": neighbours.many_filters,
        },
        [("5,000 filters", "no filters", "rate")],
    ),
    "distance": (
        {"1 key": distance.one_key, "1 key, 5 ms away": distance.one_key_far_away},
        [("1 key, 5 ms away", "1 key", "rate")],
    ),
    "handlers": (
        handling.CASES,
        [(name, "pgqueuer", "rate") for name in ("async def", "batches of 500")],
    ),
    **{name: brokers.group(name) for name in brokers.COUNTS},
    "debezium": (debezium.CASES, debezium.RATIOS),
    "commits": (
        {
            "outbox.emit": partial(live.commits, who="relay"),
            "INSERT into the outbox": partial(live.commits, who="relay", by_insert=True),
            "pgqueuer": partial(live.commits, who="pgqueuer"),
            "a plain table": partial(live.commits, who="plain"),
        },
        [
            (n, "pgqueuer", "rate")
            for n in ("outbox.emit", "INSERT into the outbox", "a plain table")
        ],
    ),
    "latency": (
        {
            f"{who} {load}": partial(live.latency, who=who, count=count, gap=gap)
            for load, count, gap in (("idle", 100, 0.08), ("at 1000/s", 4000, 0.001))
            for who in ("relay", "pgqueuer")
        },
        [(f"pgqueuer {load}", f"relay {load}", "p50 ms") for load in ("idle", "at 1000/s")],
    ),
    "sustained": (
        {f"{who} sustained": partial(live.sustained, who=who) for who in live.BACKLOGS},
        [("relay sustained", "pgqueuer sustained", "rate")],
    ),
    "shapes": (
        {
            "relay": drain,
            "1,000 keys": partial(drain, key="mod(n, 1000)"),
            "32 keys": partial(drain, count=15_000, key="mod(n, 32)"),
            "1 key": partial(drain, count=1500, key="'one'"),
            "10,000 idle subscriptions": d.beside_idle,
            "1,000 busy subscriptions": d.many_busy,
            "one event to 1,000": d.fan_out,
        },
        None,
    ),
    "backlog": (
        {
            "100,000": partial(drain, count=100_000),
            "a million": partial(drain, count=1_000_000),
            "500,000 under a snapshot": d.under_snapshot,
            "most requests in flight": d.most_in_flight,
            "200 of 8 MiB": partial(drain, count=200, size=8 * 1024 * 1024),
        },
        [(name, "100,000", "rate") for name in ("a million", "500,000 under a snapshot")],
    ),
    "isolation": (
        {
            "alone": partial(live.latency, who="relay", count=200, gap=0.08),
            "beside a hanging endpoint": live.beside_hanging,
            "idle relay": live.idle,
        },
        [("beside a hanging endpoint", "alone", "p95 ms")],
    ),
    "features": (
        {
            "relay": drain,
            "HTTPS": partial(d.secure, mutual=False),
            "mTLS": partial(d.secure, mutual=True),
            "20 KB payloads": partial(drain, count=10_000, size=20_000),
            "256 KB payloads": partial(drain, count=1000, size=256_000),
            "chunks of 256 KB": d.chunks,
            "a filter": partial(drain, fields={"filter": {}}),
            "a tenth fail": partial(drain, path="/flaky", env={"OUTBOX_RETRY_SCHEDULE": "100ms"}),
            "unsampled traces": partial(d.traced, one_in=10**9),
            "1% traced": partial(d.traced, one_in=100),
            "100% traced": partial(d.traced, one_in=1),
            "two workers": partial(drain, arguments=["--workers", "2"]),
            "pruning meanwhile": partial(drain, env={"OUTBOX_RETENTION": "1s"}),
        },
        None,
    ),
    "calls": (
        {name: partial(calls.emit_cost, driver=name) for name in (*calls.DRIVERS, "asyncpg")}
        | {
            "psycopg, 10,000 subscriptions": partial(
                calls.emit_cost, driver="psycopg", subscriptions=10_000
            ),
            "CPU in Postgres": calls.emit_cpu_in_postgres,
            "emit_many_in_tx": calls.emit_many,
            "receive_in_tx": calls.inbox,
            "start-up": calls.start_up,
        },
        [],
    ),
    "operations": ({"lookups": operations.lookups, "bulk": operations.bulk}, []),
    "pages": ({"pages": pages.pages, "beside a flood": pages.flood}, []),
    "requests": (
        {
            "relay": drain,
            "OAuth2": d.with_oauth2,
            "CloudEvents": partial(drain, fields={"envelope": "cloudevents"}),
            "Ed25519": partial(drain, fields={"signing": "ed25519"}),
            "a transform": partial(drain, fields={"transform": "{text: type, order: data}"}),
            "expire_after": partial(drain, fields={"expire_after": "1d"}),
            "HTTPS": partial(d.secure, mutual=False),
            "HTTPS through tinyproxy": d.through_proxy,
        },
        None,
    ),
    "upgrade": (
        {
            "migration": upgrade.migration,
            "10,000 tenants, 100,000 notices": partial(
                upgrade.migration, tenants=10_000, notices=100_000
            ),
        },
        [],
    ),
}


def run_group(rig, name, runs, only):
    cases, ratios = GROUPS[name]
    if ratios is None:
        ratios = [(case, "relay", "rate") for case in cases if case != "relay"]
    results = {case: [] for case in cases if not only or case in only}
    for _ in range(runs):
        for case, samples in list(results.items()):
            rig.reset()
            try:
                samples.append(cases[case](rig))
            except Unavailable as reason:
                print(f"Skipped {case}: {reason}")
                del results[case]

    print(f"\n{name}")
    medians = {
        case: {figure: statistics.median(run[figure] for run in samples) for figure in samples[0]}
        for case, samples in results.items()
    }
    for case, figures in medians.items():
        shown = [f"{figure} {n:,.{0 if n >= 100 else 2}f}" for figure, n in figures.items()]
        print(f"  {case:<32}{'   '.join(shown)}")
    for top, bottom, figure in ratios:
        if top in results and bottom in results:
            each = [
                a[figure] / b[figure] for a, b in zip(results[top], results[bottom], strict=True)
            ]
            spread = f"({min(each):.2f} to {max(each):.2f})"
            print(
                f"  {top} / {bottom}, {figure}: {statistics.median(each):.2f}x {spread}", flush=True
            )
    return medians


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"all, or some of: {', '.join(GROUPS)}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", action="append", metavar="CASE")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of events")
    parser.add_argument("--chart", type=Path, help="draw the drain group into this SVG file")
    options = parser.parse_args()
    names = list(GROUPS) if options.groups == ["all"] else options.groups or ["drain", "commits"]
    if unknown := set(names) - set(GROUPS):
        parser.error(f"no group is called {unknown.pop()}")
    for name in names:
        with ExitStack() as stack:
            # Debezium needs the larger log, so in its group both sides have it.
            rig = Rig(stack, options.scale, "logical" if name == "debezium" else "replica")
            print(f"Postgres {rig.value('show server_version')}, fsync {rig.value('show fsync')}")
            medians = run_group(rig, name, options.runs, options.only)
        if name == "drain" and options.chart:
            medians.pop("two workers", None)  # the chart is of single processes
            options.chart.write_text(chart.draw({c: m["rate"] for c, m in medians.items()}))


main()
