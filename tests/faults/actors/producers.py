"""Applications that commit and roll back. Each event has a `produced` row in its transaction."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import psycopg

from outbox_relay import NewEvent, emit_many_in_tx
from tests.faults.actors.consumers import PAID, PLACED, TENANTS, UNPUBLISHED

KEYS = 50  # for each tenant; few enough that events often join a key that is being settled
TABLES = f"""
create table counters (key integer primary key, last integer not null default 0);
insert into counters select generate_series(0, {KEYS - 1});
create table produced (event_id uuid primary key, tenant text, type text);
"""
_THREADS = 4


def emit(conn, tenant, type, keys):
    """One event for each of `keys`, which may repeat and may be None."""
    numbers = {key: _draw_numbers(conn, key, n) for key, n in Counter(keys).items()}
    # In the payload too, so that the checker does not rely on the relay's envelope.
    facts = {"tenant": tenant, "type": type, "emitted_at": time.monotonic()}
    events = [
        NewEvent(type, facts | {"key": key, "n": next(numbers[key])}, key=key, tenant=tenant)
        for key in keys
    ]
    ids = emit_many_in_tx(conn, events)
    conn.execute("insert into produced select unnest(%s), %s, %s", [ids, tenant, type])
    return ids


def _draw_numbers(conn, key, how_many):
    """A key's numbers come from a locked row, so their order is the order of the commits."""
    if key is None:
        return count()
    bump = "update counters set last = last + %s where key = %s returning last"
    return count(conn.execute(bump, [how_many, key]).fetchone()[0] - how_many)


class Producers:
    """They run flat out up to `quota` events, and slowly beyond it, so no fault finds quiet."""

    def __init__(self, cluster, seed):
        self._cluster, self._seed = cluster, seed
        self._stopping = threading.Event()
        self._committed = [0] * _THREADS
        self.quota = 0

    def __enter__(self):
        self._threads = ThreadPoolExecutor(_THREADS)
        self._results = [self._threads.submit(self._produce, n) for n in range(_THREADS)]
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._threads.shutdown()
        self.raise_any_failure()

    def raise_any_failure(self):
        """Only an outage may fail a producer's transaction."""
        for result in self._results:
            if result.done():
                result.result()

    @property
    def committed(self):
        return sum(self._committed)

    def _produce(self, thread):
        pick = random.Random(f"{self._seed} {thread}")
        while not self._stopping.wait(0.1):
            with (
                suppress(psycopg.OperationalError),
                psycopg.connect(self._cluster.primary.url) as conn,
            ):
                while not self._stopping.wait(0 if self.committed < self.quota else 0.3):
                    self._committed[thread] += _transact(conn, pick)


def _transact(conn, pick):
    """Returns how many events it committed."""
    keys = [pick.choice([None, *pick.sample(range(KEYS), 3)])] * pick.randint(1, 12)
    emit(conn, pick.choice(TENANTS), pick.choice([PLACED, PAID, UNPUBLISHED]), keys)
    if pick.random() < 0.03:
        time.sleep(pick.uniform(0, 0.5))  # commits out of sequence order
    if pick.random() < 0.1:
        conn.rollback()
        return 0
    conn.commit()
    return len(keys)
