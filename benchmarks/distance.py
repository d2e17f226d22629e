"""A database that is not on the relay's machine. One key pays for every round trip."""

import statistics
from contextlib import contextmanager, suppress

import psycopg

from benchmarks.draining import drain
from benchmarks.operations import timed
from benchmarks.rig import wait_until
from outbox_relay.testing.postgres import free_port


def one_key(rig, env=None):
    return drain(rig, 1500, key="'one'", env=env, limit=30)


@contextmanager
def far_away(rig):
    """The database's URL, through a proxy that adds 5 ms to a round trip."""
    port = free_port()
    url = rig.url.replace(f":{rig.postgres.port}/", f":{port}/")
    with rig.process("benchmarks.delaying_proxy", port, rig.postgres.port, 5):
        wait_until(lambda: round_trip_ms(url), 30)
        yield url


def one_key_far_away(rig):
    with far_away(rig) as url:
        measured = {"round trip ms": round_trip_ms(url)}
        return one_key(rig, {"OUTBOX_DATABASE_URL": url}) | measured


def round_trip_ms(url):
    """None until the proxy is up."""
    with suppress(psycopg.OperationalError), psycopg.connect(url, autocommit=True) as conn:
        return statistics.median(timed(lambda: conn.execute("select"))[1] for _ in range(30)) * 1000
