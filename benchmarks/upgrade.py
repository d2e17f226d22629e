"""The migration from schema version 1, under producers and a relay of release 0.1.0."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import psycopg

from benchmarks.operations import timed
from benchmarks.rig import wait_until
from outbox_relay import emit_in_tx, migration_statements
from tests.upgrades.releases import unpack_first_release

PRODUCERS = 4
# Written directly, to save minutes. The first `kept` events are delivered, and the rest pending.
STATE = """
insert into outbox.subscriptions (url, event_types) values (%(url)s, '{order.paid}');
insert into outbox.subscriptions (url, tenant)
select %(url)s, n from generate_series(1, %(tenants)s) n;
delete from outbox.unrouted; delete from outbox.backfills;
select setval('outbox.routed_mark', max(seq)) from outbox.events;
insert into outbox.attempt_log (event_seq, finished_at, subscription, attempt, seconds, status)
select seq, created_at, 1, 1, 0.01, 200 from outbox.events where seq <= %(kept)s;
insert into outbox.pending (event_seq, subscription, size, lane, position, due)
select seq, 1, 500, outbox.lane(tenant, key, null), 0, created_at
from outbox.events where seq > %(kept)s and type = 'order.paid';
analyze
"""
NOTICES = """
set local outbox.announcing = on;
insert into outbox.events (type, tenant, payload)
select 'outbox.delivery.dead', n, json_build_object('subscription_id', gen_random_uuid())
from generate_series(1, %(count)s) n
"""


def store(rig, tenants, notices):
    rig.db.execute("drop schema outbox cascade")
    with rig.db.transaction():
        for statement in migration_statements(0, 1):
            rig.db.execute(statement)
    kept, cursor = rig.scaled(1_000_000), psycopg.ClientCursor(rig.db)
    rig.fill(2 * kept, key="'order-' || n")
    cursor.execute(NOTICES, {"count": round(notices * rig.scale)})
    given = {"url": rig.http + "/ok", "kept": kept, "tenants": round(tenants * rig.scale)}
    cursor.execute(STATE, given)
    rig.db.execute("checkpoint")


def produce(url, stopping):
    """Returns the longest that one transaction took."""
    longest = 0
    with psycopg.connect(url) as conn:
        while not stopping.wait(0.005):
            started = time.perf_counter()
            emit_in_tx(conn, "order.paid", {"pad": "x" * 490})
            conn.commit()
            longest = max(longest, time.perf_counter() - started)
    return longest


def migration(rig, tenants=0, notices=0):
    """With a million events kept and a million pending."""
    store(rig, tenants, notices)
    stopping = Event()
    with (
        tempfile.TemporaryDirectory() as directory,
        rig.relay(**unpack_first_release(Path(directory)).variables),
        ThreadPoolExecutor(PRODUCERS) as threads,
    ):
        wait_until(lambda: rig.ask()["events"])
        producers = [threads.submit(produce, rig.url, stopping) for _ in range(PRODUCERS)]
        try:
            time.sleep(1)
            _, seconds = timed(rig.admin.migrate)
            time.sleep(1)
        finally:
            stopping.set()
        longest = max(producer.result() for producer in producers)
    return {"migration s": seconds, "longest producer wait s": longest}
