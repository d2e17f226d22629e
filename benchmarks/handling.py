"""Python handlers that insert one row for each event, against a PgQueuer job that does the same."""

import asyncio
import os
import time
from functools import partial

from sqlalchemy import create_engine, make_url, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from benchmarks.distance import far_away
from benchmarks.rig import cpu_seconds
from outbox_relay import Relay

TABLE = "create table effects (id text, at timestamptz default clock_timestamp())"
_INSERT = text("insert into effects values (:id)")
_URL = make_url(os.environ.get("OUTBOX_DATABASE_URL", "postgresql://")).set(
    drivername="postgresql+psycopg"
)


async def store(conn, event):
    await conn.execute("insert into effects values (%s)", [str(event.id)])


def store_blocking(conn, event):
    conn.execute("insert into effects values (%s)", [str(event.id)])


async def store_batch(conn, events):
    ids = ",".join([str(event.id) for event in events])
    await conn.execute("insert into effects select string_to_table(%s, ',')", [ids])


def store_in_session(session, event):
    session.execute(_INSERT, {"id": str(event.id)})


async def store_in_async_session(session, event):
    await session.execute(_INSERT, {"id": str(event.id)})


async def wait(event):
    await asyncio.sleep(0.05)


def wait_blocking(event):
    time.sleep(0.05)


def relay_with(function, **options):
    relay = Relay()
    relay.handler("work", types="*", **options)(function)
    return relay


plain, blocking = relay_with(store), relay_with(store_blocking)
batches = relay_with(store_batch, batch_size=500)
session = relay_with(store_in_session, session=sessionmaker(create_engine(_URL)))
async_session = relay_with(
    store_in_async_session, session=async_sessionmaker(create_async_engine(_URL))
)
waiting = relay_with(wait, transactional=False)
waiting_blocking = relay_with(wait_blocking, transactional=False)


def _rate(rig, sender, count, table="effects", column="at"):
    before = rig.postgres_cpu_seconds()
    with sender as child:
        while rig.value(f"select count(*) from {table}") < count:
            rig.check_running(child)
            time.sleep(0.5)
        spent = cpu_seconds(child.pid)
    seconds = rig.value(f"select date_part('epoch', max({column}) - min({column})) from {table}")
    return {
        "rate": count / seconds,
        "sender µs": spent / count * 1e6,
        "postgres µs": (rig.postgres_cpu_seconds() - before) / count * 1e6,
    }


def handled(rig, app, count=20_000, env=None, **where):
    rig.db.execute(TABLE)
    rig.fill(count := rig.scaled(count))
    return _rate(rig, rig.relay("--app", f"{__name__}:{app}", **env or {}), count, **where)


def handled_far_away(rig):
    with far_away(rig) as url:
        return handled(rig, "plain", 8000, {"OUTBOX_DATABASE_URL": url})


def pgqueuer(rig):
    rig.db.execute(TABLE)
    rig.fill_peer(count := rig.scaled(20_000))
    return _rate(rig, rig.process("benchmarks.peers", "inserting", rig.url, "", 50, 200), count)


_waited = partial(handled, count=40_000, table="outbox.attempt_log", column="finished_at")
CASES = {
    "async def": partial(handled, app="plain"),
    "pgqueuer": pgqueuer,
    "batches of 500": partial(handled, app="batches", count=150_000),
    "def": partial(handled, app="blocking", count=10_000),
    "Session": partial(handled, app="session", count=5000),
    "AsyncSession": partial(handled, app="async_session", count=5000),
    "async def, 5 ms away": handled_far_away,
    "no transaction, 50 ms": partial(_waited, app="waiting"),
    "the same, def": partial(_waited, app="waiting_blocking"),
}
