"""Has release 0.1.0 store every kind of state. Run with a step's name and the receiver's URL.

Each subscription has a name that is also its path and its event type.
"""

import asyncio
import os
import sys
from datetime import UTC, datetime, timedelta

import psycopg

from outbox_relay import Admin, Relay, emit_in_tx, receive_in_tx

step, receiver = sys.argv[1:]
admin = Admin()
db = psycopg.connect(os.environ["OUTBOX_DATABASE_URL"], autocommit=True)


def subscribe(name, by=admin, **fields):
    defaults = {"url": f"{receiver}/{name}", "event_types": [name], "secret": "secret"}
    by.subscriptions.add(name=name, **defaults | fields)


def emit(type, *payloads, **labels):
    with db.transaction():
        for payload in payloads:
            emit_in_tx(db, type, payload, **labels)


def drain():
    relay = Relay(retry_schedule="1h", failure_threshold=4, payload_size_cap=1024)

    @relay.handler("private")
    async def fail(conn, event):
        raise RuntimeError

    asyncio.run(relay.run(drain=True))


def store_outcomes():
    subscribe("delivered")
    emit("delivered", "once", idempotency_key="first")
    subscribe("retried")
    emit("retried", "bad", "behind it", key="k")
    subscribe("batched", batch_size=10)
    emit("batched", "bad", "behind it", key="k")
    subscribe("chunked", envelope="event")
    emit("chunked", ["a" * 500, "bad" * 170, "c" * 500])
    subscribe("held", max_attempts=1, hold_on_dead_letter=True)
    emit("held", "bad", "behind it", key="k")
    subscribe("dead", max_attempts=1)
    for fate in ("open", "replayed", "discarded"):
        emit("dead", f"bad, {fate}", key=fate)
    subscribe("tripped")
    emit("tripped", "bad 1", "bad 2", "bad 3", "bad 4")
    subscribe("disabled")
    emit("disabled", "gone")
    subscribe("scheduled")
    emit("scheduled", "later", deliver_at=datetime.now(UTC) + timedelta(days=1))
    subscribe("paused", active=False)
    emit("paused", 1, 2, key="k")
    subscribe("headless", active=False)
    emit("headless", 1, 2, 3, key="k")
    subscribe("sealed", active=False, secret="old secret", headers={"X-Token": "token"})
    admin.subscriptions.rotate_secret("sealed", secret="secret", grace="1h")
    emit("sealed", 1)
    subscribe("everyone", tenant="*", active=False)
    emit("everyone", 1, tenant="acme")
    emit("backfilled", 1, 2, key="k")

    acme = Admin(tenant="acme")
    subscribe("customer", by=acme, max_attempts=1)
    subscribe("notices", by=acme, event_types=["outbox.delivery.dead"], active=False)
    subscribe("private", tenant="acme", url="handler:private", max_attempts=1)
    emit("customer", "bad", tenant="acme")
    emit("private", 1, tenant="acme")
    subscribe("removed", active=False)
    emit("removed", 1, 2, key="k")
    drain()

    subscribe("leased")
    emit("leased", "hangs", "behind it", key="k")


def store_unfinished_work():
    for fate, action in (("replayed", "replay"), ("discarded", "discard")):
        letter = (
            "select d.id from outbox.dead d join outbox.events on seq = event_seq where key = %s"
        )
        getattr(admin.dead_letters, action)(list(db.execute(letter, [fate]).fetchone()))
    # What a race in this release leaves: the head is settled, and its follower is not promoted.
    db.execute(
        "delete from outbox.pending where due is not null and subscription = "
        "(select number from outbox.subscriptions where name = 'headless')"
    )
    # The longest that an open circuit waits, so that no probe comes in the middle of the test.
    db.execute(
        "update outbox.subscriptions set probe_at = now() + '1 minute' where name = 'tripped'"
    )
    admin.subscriptions.remove("removed", force=True)
    subscribe("backfilled", starting_seq=0)
    db.execute(
        "insert into outbox.subscriptions (name, url, event_types, secret) "
        "values ('unsealed', %s, '{unsealed}', 'secret')",
        [f"{receiver}/unsealed"],
    )
    emit("unsealed", 1)
    emit("customer", "unrouted", tenant="acme")
    emit("scheduled", "now", deliver_at=datetime.now(UTC))
    subscribe("live", event_types=["order.paid"])
    with db.transaction():
        receive_in_tx(db, "consumer", "message")


{"outcomes": store_outcomes, "unfinished work": store_unfinished_work}[step]()
