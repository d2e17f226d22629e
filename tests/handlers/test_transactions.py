"""Exactly once, on every kind of transaction."""

import asyncio
import sys
import threading
import time
from contextvars import ContextVar

import pytest
import sqlalchemy

from outbox_relay import Reject, Relay, RetryLater, emit_in_tx
from outbox_relay.testing import deliver_until_idle
from tests.handlers.conftest import Kind, attempts, done, store
from tests.support.outbox import wait_until

pytestmark = pytest.mark.usefixtures("effects")


def test_changes_and_emits_commit_once_after_failures_and_in_key_order(outbox, kind, effects):
    async def fail_twice(tx, event):
        if event.type == "order.paid":
            await tx.store(event.payload)
            await done(emit_in_tx(tx.given, "handled", event.payload))
            if event.attempt < 3:
                raise ValueError

    outbox.emit_many(range(3), key=lambda _: "k")
    outbox.deliver(kind.relay(fail_twice))
    assert effects() == ["0", "1", "2"]
    assert outbox.count("outbox.events where type = 'handled'") == 3


@pytest.mark.parametrize("name", ["conn", "session-psycopg", "session-psycopg2"])
@pytest.mark.parametrize("outlives", ["time-out", "lease"])
def test_a_thread_that_outlives_its_turn_cannot_commit_later(outbox, effects, name, outlives):
    calls, go_on, ended = [], threading.Event(), threading.Event()

    async def stall_once(tx, event):
        calls.append(threading.current_thread())
        await tx.sql(f"insert into effects values ('call {len(calls)}')")
        if len(calls) == 1:
            go_on.wait(60)
            ended.set()

    outbox.emit()
    timeout = "1s" if outlives == "time-out" else "5m"
    outbox.start(Kind(name, outbox).relay(stall_once, timeout=timeout), lease="2s")
    wait_until(lambda: calls)
    if outlives == "lease":
        outbox.db.execute("update outbox.pending set lease = 1, lease_until = now()")
    outbox.wait_until_idle()
    # Its locks are free while the thread is still stuck.
    open_ones = "pg_stat_activity where state ~ 'in transaction' and datname = current_database()"
    wait_until(lambda: not outbox.count(open_ones))
    go_on.set()
    ended.wait()
    outbox.emit()
    outbox.wait_until_idle()
    assert effects() == ["call 2", "call 3"]
    assert attempts(outbox) == ["HANDLER_TIMEOUT"] * (outlives == "time-out") + [None, None]


@pytest.mark.parametrize("name", ["conn", "session-psycopg", "async-session-psycopg"])
def test_a_handler_that_exits_the_program_only_spends_an_attempt(outbox, effects, name):
    async def exit_once(tx, event):
        await tx.store(event.attempt)
        if event.attempt == 1:
            sys.exit(2)

    outbox.emit()
    outbox.deliver(Kind(name, outbox).relay(exit_once))
    assert (effects(), attempts(outbox)) == (["2"], ["HANDLER_ERROR", None])


def test_a_stolen_lease_fails_the_commit(outbox, kind, effects):
    calls = []

    async def lose_lease_once(tx, event):
        calls.append(event.attempt)
        await tx.store(len(calls))
        if len(calls) == 1:
            with outbox.connect() as thief:
                thief.execute("update outbox.pending set lease = 1, lease_until = now()")

    outbox.emit()
    outbox.deliver(kind.relay(lose_lease_once))
    assert (effects(), calls) == (["2"], [1, 1])


def test_connections_recover_after_the_database_restarts(own_server, kind):
    own_server.db.execute("create table effects (payload text, n serial)")
    kind._outbox = own_server
    options = {}
    if "session" in kind.name:
        pool = sqlalchemy.AsyncAdaptedQueuePool if kind.is_async else sqlalchemy.QueuePool
        options["session"] = kind.sessions(kind.engine(poolclass=pool))
    own_server.start(kind.relay(store, **options))
    for _ in range(2):
        own_server.emit_many(range(20))
        own_server.wait_until_idle()
        own_server.server.stop("fast")
        own_server.server.start()
        own_server.db = own_server.connect(autocommit=True)
    assert (own_server.count("effects"), set(attempts(own_server))) == (40, {None})


def test_a_connection_lost_in_the_handler_costs_no_attempt(outbox, kind, effects):
    calls = []

    async def die_once(tx, event):
        calls.append(event.attempt)
        await tx.store("stored")
        if len(calls) == 1:
            await tx.sql("select pg_terminate_backend(pg_backend_pid())")

    outbox.emit()
    outbox.deliver(kind.relay(die_once))
    assert (effects(), calls) == (["stored"], [1, 1])


def test_what_committed_before_a_crash_is_settled_and_not_run_again(outbox, effects):
    relay = Kind("conn", outbox).relay(store, batch_size=10)
    asyncio.run(relay.with_settings(**outbox.settings).declare())
    outbox.emit_many(range(3), key=lambda _: "k")
    seqs = outbox.route() or outbox.claim(ability="handler:work")
    outbox.db.execute("select outbox.add_receipts(1, %s::bigint[], '{1,1,1}', 0.5)", [seqs])
    outbox.db.execute("update outbox.pending set lease_until = now()")
    calls = []

    async def note(_, events):
        calls.extend(event.payload for event in events)

    outbox.emit("next", key="k")
    outbox.deliver(Kind("conn", outbox).relay(note, batch_size=10))
    assert calls == ["next"]
    assert outbox.count("outbox.deliveries where status = 'delivered' and attempts = 1") == 4
    outbox.admin.prune("0")
    assert outbox.count("outbox.receipts") == 0


def test_retry_later_spends_no_attempt_and_keeps_its_key_waiting(outbox, kind, effects):
    calls = []

    async def put_off(tx, event):
        await tx.store(event.payload)
        calls.append((event.payload, event.attempt, time.monotonic()))
        if len(calls) <= 3:
            raise RetryLater("1h" if len(calls) == 3 else 0.2)

    first, _ = outbox.emit_many(["a", "b"], key=lambda _: "k")
    outbox.start(kind.relay(put_off, max_attempts=1), failure_threshold=1, tick="50ms")
    wait_until(lambda: outbox.count("outbox.pending where due > now() + '59 minutes'"))
    assert (
        "asked to try again later" in outbox.admin.events.story(first)["deliveries"][0]["waiting"]
    )
    assert outbox.value("select outbox.follow_clock(0, 9)") == 0
    assert outbox.admin.subscriptions.show("work")["health"] == "healthy"
    outbox.admin.subscriptions.retry("work")
    outbox.wait_until_idle()
    assert [call[:2] for call in calls] == [("a", 1)] * 4 + [("b", 1)]
    assert calls[1][2] - calls[0][2] >= 0.2
    assert effects() == ["a", "b"]


def test_reject_makes_a_dead_letter_now_and_opens_no_circuit(outbox, kind, effects):
    async def reject(tx, event):
        await tx.store(event.payload)
        if event.payload < 12:
            raise Reject("no such\norder")

    outbox.emit_many(range(13), key=lambda _: "k")
    outbox.deliver(kind.relay(reject), disable_after="0")
    letters = "select distinct attempts, error_code, error from outbox.dead_letters"
    assert outbox.rows(letters) == [(1, "HANDLER_REJECTED", "no such order")]
    assert effects() == ["12"]


@pytest.mark.parametrize("failure", [ValueError, Reject])
def test_one_bad_event_in_a_batch_becomes_a_dead_letter_alone(outbox, kind, effects, failure):
    sizes = []

    async def load(tx, events):
        sizes.append(len(events))
        for event in events:
            await tx.store(event.payload)
            if event.payload == 17:
                raise failure("bad")

    outbox.emit_many(range(40), key=lambda n: n % 4)
    outbox.deliver(kind.relay(load, batch_size=20, max_attempts=2))
    stored = [*map(int, effects())]
    assert sorted(stored) == [n for n in range(40) if n != 17]
    assert all(
        [n for n in stored if n % 4 == key] == sorted(n for n in stored if n % 4 == key)
        for key in range(4)
    )
    assert outbox.count("outbox.dead_letters") == 1
    assert 1 < max(sizes) <= 20


@pytest.mark.parametrize("is_async", [False, True])
def test_handlers_without_a_transaction_outnumber_the_connections(outbox, is_async):
    relay, inside, most = Relay(), set(), {"held": 0, "free": 0}

    async def wait(name, event):
        inside.add((name, event.id))
        most[name] = max(most[name], len([n for n, _ in [*inside] if n == name]))
        await asyncio.sleep(0.05)
        inside.discard((name, event.id))

    async def free(event):
        await wait("free", event)

    async def held(_, event):
        await wait("held", event)

    if is_async:
        relay.handler("free", types="free", transactional=False)(free)
        relay.handler("held", types="held")(held)
    else:
        relay.handler("free", types="free", transactional=False)(lambda e: asyncio.run(free(e)))
        relay.handler("held", types="held")(lambda c, e: asyncio.run(held(c, e)))
    outbox.emit_many(range(600), type="free")
    outbox.emit_many(range(20), type="held")
    outbox.deliver(relay, handler_connections=3)
    assert most["held"] == 3 < 10 < most["free"]
    assert outbox.count("outbox.deliveries where status = 'delivered'") == 620


def test_a_task_group_that_fails_spends_an_attempt_and_no_context_outlives_its_event(outbox):
    relay, tenant, inherited = Relay(), ContextVar("tenant", default=None), []

    async def fail():
        await asyncio.sleep(0)
        raise ValueError

    @relay.handler("work", types="*", max_attempts=2, transactional=False)
    async def handle(event):
        inherited.append(tenant.get())
        tenant.set("acme")
        if event.payload == 0:
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())

    outbox.emit_many(range(50))
    outbox.deliver(relay)
    assert inherited == [None] * 51
    assert outbox.rows("select attempts from outbox.dead_letters") == [(2,)]


def test_a_time_out_is_one_even_if_the_loops_timer_is_early(outbox):
    relay = Relay()

    @relay.handler("work", types="*", timeout="20ms", max_attempts=1, transactional=False)
    async def hang(_):
        await asyncio.Event().wait()

    outbox.emit_many(range(30))
    key = outbox.settings["encryption_key"]
    deliver_until_idle(outbox.url, relay, encryption_key=key, failure_threshold=99)  # on uvloop
    assert attempts(outbox) == ["HANDLER_TIMEOUT"] * 30
