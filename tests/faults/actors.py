"""The fault run's producers, receiver and handler. Each records what it really did, in Postgres."""

import asyncio
import random
import time
from contextlib import suppress

import psycopg
from aiohttp import web

from outbox_relay import NewEvent, Relay, emit_many_in_tx, receive_in_tx, verify

KEYS = 200
TABLES = """
create table counters (key integer primary key, last integer not null default 0);
insert into counters select generate_series(0, 199);
create table produced (event_id uuid primary key, key integer, n integer);
create table effects (place bigserial, consumer text, event_id uuid, key integer, n integer);
"""
EFFECT = "insert into effects (consumer, event_id, key, n) values (%s, %s, %s, %s)"
relay = Relay()


def produce(url, seed, may_go_on):
    """A key's numbers come from a locked row, so their order is the order of the commits."""
    pick = random.Random(seed)
    while may_go_on(0):
        with suppress(psycopg.OperationalError), psycopg.connect(url) as conn:
            while may_go_on(_transact(conn, pick)):
                pass
        time.sleep(0.1)


def _transact(conn, pick):
    key, count = pick.choice([None, *pick.sample(range(KEYS), 3)]), pick.randint(1, 12)
    bump = "update counters set last = last + %s where key = %s returning last"
    last = count if key is None else conn.execute(bump, [count, key]).fetchone()[0]
    numbers = list(range(last - count + 1, last + 1))
    kind = pick.choice(["to.webhook", "to.webhook", "to.both"]) if key is None else _kind(key)
    ids = emit_many_in_tx(conn, [NewEvent(kind, {"key": key, "n": n}, key=key) for n in numbers])
    conn.execute("insert into produced select unnest(%s), %s, unnest(%s)", [ids, key, numbers])
    if pick.random() < 0.03:
        time.sleep(pick.uniform(0, 0.5))  # commits out of sequence order
    if pick.random() < 0.1:
        conn.rollback()
        return 0
    conn.commit()
    return count


def _kind(key):
    return "to.both" if key % 3 == 0 else "to.webhook"


class Receiver:
    """Fails, stalls, and loses answers after it has applied them."""

    def __init__(self, url, seed, secret, use_inbox):
        self._url, self._secret, self._use_inbox = url, secret, use_inbox
        self._pick, self._conn, self.requests = random.Random(seed), None, 0

    async def handle(self, request):
        body, dice = await request.read(), self._pick.random()
        verify(body, request.headers, self._secret)
        self.requests += 1
        if dice < 0.02:
            return web.Response(status=500)
        if dice < 0.022:
            await asyncio.sleep(self._pick.uniform(0, 3))
        try:
            self._apply(request.match_info["consumer"], await request.json())
        except psycopg.OperationalError:
            self._conn = None
            return web.Response(status=503)
        if dice > 0.99 and request.transport:
            request.transport.abort()
        return web.Response(status=204)

    def _apply(self, consumer, body):
        conn = self._conn = self._conn or psycopg.connect(self._url, autocommit=True)
        with conn.transaction():
            for event in body if isinstance(body, list) else [body]:
                if receive_in_tx(conn, consumer, event["id"]) or not self._use_inbox:
                    data = event["data"]
                    conn.execute(EFFECT, [consumer, event["id"], data["key"], data["n"]])


@relay.handler("ledger")
async def handle(conn, event):
    dice = random.Random(f"{event.id} {event.attempt}").random()
    await conn.execute(EFFECT, ["handler", event.id, event.payload["key"], event.payload["n"]])
    if dice < 0.02:
        raise RuntimeError("a random failure")
    await asyncio.sleep(0.8 if random.random() < 0.02 else 0)
