"""Emits 0, 1, 2, … in each of the three ways, until SIGTERM. Then prints how many."""

import os
import signal
import threading

import psycopg

from outbox_relay import NewEvent, emit_in_tx, emit_many_in_tx

stopping = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopping.set())
count = 0
with psycopg.connect(os.environ["OUTBOX_DATABASE_URL"], prepare_threshold=0) as conn:
    while not stopping.is_set():
        if count % 3:
            once = f"order-{count}" if count % 3 == 1 else None
            emit_in_tx(conn, "order.paid", count, key=count % 4, idempotency_key=once)
        else:
            emit_many_in_tx(conn, [NewEvent("order.paid", count, key=count % 4)])
        conn.commit()
        count += 1
        conn.execute("select pg_sleep(0.005)")
print(count)
