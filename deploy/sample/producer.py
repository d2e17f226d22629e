"""A shop that takes an order a second."""

import os
import time

import psycopg
from opentelemetry.trace import SpanKind
from tracing import start_tracing

from outbox_relay import Admin, emit_in_tx

tracer = start_tracing("shop")
subscriptions = Admin().subscriptions
if not subscriptions.list("warehouse"):
    subscriptions.add(
        os.environ["RECEIVER_URL"],
        name="warehouse",
        secret=os.environ["WEBHOOK_SECRET"],
        retry_schedule="200ms,1s,5s",
    )

with psycopg.connect(os.environ["OUTBOX_DATABASE_URL"], autocommit=True) as conn:
    conn.execute("create table if not exists orders (id serial primary key)")
    while True:
        with tracer.start_as_current_span("POST /orders", kind=SpanKind.SERVER), conn.transaction():
            (order_id,) = conn.execute("insert into orders default values returning id").fetchone()
            emit_in_tx(conn, "order.paid", {"id": order_id}, key=f"order-{order_id}")
        time.sleep(1)
