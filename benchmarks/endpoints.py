"""A backlog for an endpoint that takes time to answer. Peers are tuned, and the relay is not."""

from functools import partial

from benchmarks import draining, graphile

EVENTS = 56_000  # seven seconds at 8,000 a second
LIMIT = 20  # seconds
# Each endpoint's path, and PgQueuer's tuning for it.
ENDPOINTS = {
    "50 ms": ("/50ms", {"batch_size": 200, "tasks": 1000}),
    "varied": ("/varied", {"batch_size": 200, "tasks": 1000}),
    "250 ms": ("/250ms", {"batch_size": 500, "tasks": 2000}),
}
GRAPHILE_TUNING = {"concurrency": 2000, "local_queue": 2001}


def cases():
    for name, (path, pgqueuer_tuning) in ENDPOINTS.items():
        work = {"count": EVENTS, "path": path, "limit": LIMIT}
        yield f"relay, {name}", partial(draining.drain, **work)
        yield f"pgqueuer, {name}", partial(draining.pgqueuer, **work, **pgqueuer_tuning)
        yield f"graphile worker, {name}", partial(graphile.drain, **work, **GRAPHILE_TUNING)
