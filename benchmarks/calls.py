"""What one call costs the application, through each driver."""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import asyncpg
import django
import psycopg
import psycopg2
import sqlalchemy
from django.conf import settings
from django.db import connection, transaction
from sqlalchemy.orm import Session

from benchmarks.live import PLAIN_TABLE, pgbench
from outbox_relay import NewEvent, emit_in_tx, emit_many_in_tx, receive_in_tx

PAYLOAD = {"id": 42, "status": "paid", "lines": [{"sku": "x" * 60, "count": n} for n in range(6)]}
INSERT = "insert into outbox.events (type, payload) values ('order.paid', {})"
ROUNDS, CALLS = 15, 100


@contextmanager
def _psycopg(rig):
    with psycopg.connect(rig.url) as conn:
        yield conn, lambda text: conn.execute(INSERT.format("%s"), [text])


@contextmanager
def _psycopg2(rig):
    conn = psycopg2.connect(rig.url)
    yield conn, lambda text: conn.cursor().execute(INSERT.format("%s"), [text])
    conn.close()


@contextmanager
def _sqlalchemy(rig):
    engine = sqlalchemy.create_engine(rig.url.replace("postgresql:", "postgresql+psycopg:"))
    insert = sqlalchemy.text(INSERT.format(":text"))
    with Session(engine) as session:
        yield session, lambda text: session.execute(insert, {"text": text})
    engine.dispose()


@contextmanager
def _django(rig):
    if not settings.configured:
        database = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "postgres",
            "USER": "postgres",
        }
        server = {"HOST": "127.0.0.1", "PORT": rig.postgres.port, "PASSWORD": rig.postgres.password}
        settings.configure(DATABASES={"default": database | server})
        django.setup()
    with transaction.atomic():
        yield connection, lambda text: connection.cursor().execute(INSERT.format("%s"), [text])
    connection.close()


DRIVERS = {"psycopg": _psycopg, "psycopg2": _psycopg2, "sqlalchemy": _sqlalchemy, "django": _django}


async def _compare(by_hand, emit):
    """Microseconds a call, in alternating rounds, inside one transaction."""
    times = {by_hand: [], emit: []}
    for _ in range(ROUNDS):
        for call, samples in times.items():
            started = time.perf_counter()
            for _ in range(CALLS):
                if asyncio.iscoroutine(result := call()):
                    await result
            samples.append((time.perf_counter() - started) / CALLS * 1e6)
    insert, ours = (statistics.median(samples) for samples in times.values())
    return {"emit µs": ours, "INSERT µs": insert, "ratio": ours / insert}


def emit_cost(rig, driver, subscriptions=1):
    rig.subscribe_many(subscriptions, "'order.paid'")
    if driver == "asyncpg":
        return asyncio.run(_asyncpg_cost(rig))
    with DRIVERS[driver](rig) as (tx, insert):
        comparison = _compare(
            lambda: insert(json.dumps(PAYLOAD)), lambda: emit_in_tx(tx, "order.paid", PAYLOAD)
        )
        try:  # with no event loop, which Django would refuse; nothing here suspends
            comparison.send(None)
        except StopIteration as finished:
            return finished.value


async def _asyncpg_cost(rig):
    conn = await asyncpg.connect(rig.url)
    async with conn.transaction():
        result = await _compare(
            lambda: conn.execute(INSERT.format("$1::json"), json.dumps(PAYLOAD)),
            lambda: emit_in_tx(conn, "order.paid", PAYLOAD),
        )
    await conn.close()
    return result


def emit_cpu_in_postgres(rig):
    """One event a transaction, in alternating rounds. No relay runs, so only emitting counts."""
    rig.db.execute(PLAIN_TABLE)
    costs, seconds = {"relay": [], "plain": []}, max(1, round(3 * rig.scale))
    for _ in range(3):
        for who, samples in costs.items():
            before = rig.postgres_cpu_seconds()
            commits = pgbench(rig, who, 4, seconds) * seconds
            time.sleep(0.2)  # a backend that is exiting could be counted twice, or not at all
            samples.append((rig.postgres_cpu_seconds() - before) / commits * 1e6)
    ours, plain = (statistics.median(samples) for samples in costs.values())
    return {"emit µs": ours, "plain insert µs": plain, "ratio": ours / plain}


def emit_many(rig):
    events = [NewEvent("order.paid", PAYLOAD) for _ in range(rig.scaled(20_000))]
    started = time.perf_counter()
    with rig.db.transaction():
        emit_many_in_tx(rig.db, events)
    return {"rate": len(events) / (time.perf_counter() - started)}


def inbox(rig):
    count, started = rig.scaled(5000), time.perf_counter()
    with rig.db.transaction():
        for number in range(count):
            receive_in_tx(rig.db, "bench", number)
    return {"µs": (time.perf_counter() - started) / count * 1e6}


def start_up(rig):
    def best(*arguments):
        return min(_seconds([sys.executable, *arguments]) for _ in range(7)) * 1000

    driver = best("-c", "import psycopg")
    return {
        "import ms": best("-c", "import psycopg; from outbox_relay import emit_in_tx") - driver,
        "--help ms": best("-m", "outbox_relay", "--help"),
    }


def _seconds(command):
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started
