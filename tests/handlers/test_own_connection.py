import asyncio
import sys
from contextlib import suppress

import psycopg
import pytest

from outbox_relay import Relay, emit_in_tx
from outbox_relay.testing import deliver_until_idle
from tests.support.outbox import data_of, wait_until

app = Relay()


@app.handler("work")
async def store(conn, event):
    await conn.execute("insert into effects values (%s)", [str(event.payload)])


def relay_that(after_storing):
    relay = Relay()

    @relay.handler("work")
    async def handle(conn, event):
        await store(conn, event)
        await after_storing(conn, event)

    return relay


pytestmark = pytest.mark.usefixtures("effects")


def test_changes_and_new_events_commit_only_with_a_success(outbox, receiver, effects, caplog):
    async def fail_once(conn, event):
        await emit_in_tx(conn, "handled", event.payload, key=event.key)
        if event.attempt == 1:
            raise ValueError(f"cannot take {event.payload}")

    outbox.subscribe("handler:work", event_types="order.*")
    outbox.subscribe(event_types="handled")
    outbox.emit_many(["card-1", "card-2"], key=lambda _: "k")
    outbox.deliver(relay_that(fail_once))
    assert effects() == data_of(receiver.requests) == ["card-1", "card-2"]
    assert outbox.count("outbox.attempts where error = 'ValueError: cannot take card-1'") == 1
    assert "ValueError" in caplog.text
    assert "card-1" not in caplog.text
    tracked = [record.exc_info[1] for record in caplog.records if record.levelname == "ERROR"]
    assert [str(error) for error in tracked] == ["cannot take card-1", "cannot take card-2"]


async def swallow_failure(conn, _):
    with suppress(psycopg.Error):
        await conn.execute("select 1 / 0")


async def swallow_commit(conn, _):
    with suppress(psycopg.Error):
        await conn.execute("commit")
    await conn.execute("insert into effects values ('after')")


async def roll_back_then_commit(conn, _):
    with suppress(psycopg.Error):
        await conn.rollback()
    await conn.execute("insert into effects values ('after')")
    await conn.commit()


async def end_then_commit_by_sql(conn, _):
    cursor = conn.cursor()
    for statement in ("rollback", "insert into effects values ('after')", "commit"):
        with suppress(psycopg.Error):
            await cursor.execute(statement)


async def swallow_commit_then_start_afresh(conn, _):
    with suppress(psycopg.Error):
        await conn.execute("commit")
    async with conn.transaction():
        await conn.execute("insert into effects values ('after')")


async def swallow_time_out(*_):
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(60)


async def exit_the_program(*_):
    sys.exit(2)


async def interrupt(*_):
    raise KeyboardInterrupt


async def cancel_itself(*_):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("mischief", "code"),
    [
        (lambda conn, _: conn.commit(), "HANDLER_ERROR"),
        (lambda conn, _: conn.rollback(), "HANDLER_ERROR"),
        (lambda conn, _: conn.close(), "HANDLER_ERROR"),
        (lambda conn, _: conn.execute("select pg_terminate_backend(pg_backend_pid())"), None),
        (swallow_commit, "HANDLER_ERROR"),
        (roll_back_then_commit, "HANDLER_ERROR"),
        (end_then_commit_by_sql, "HANDLER_ERROR"),
        (swallow_commit_then_start_afresh, "HANDLER_ERROR"),
        (lambda conn, _: conn.execute("rollback"), "HANDLER_ERROR"),
        (lambda conn, _: conn.execute("set transaction read only"), None),
        (lambda conn, _: conn.execute("do $$ begin raise internal_error; end $$"), None),
        (swallow_failure, "HANDLER_ERROR"),
        (cancel_itself, "HANDLER_ERROR"),
        (exit_the_program, "HANDLER_ERROR"),
        (interrupt, "HANDLER_ERROR"),
        (lambda *_: asyncio.sleep(60), "HANDLER_TIMEOUT"),
        (lambda conn, _: conn.execute("select pg_sleep(60)"), "HANDLER_TIMEOUT"),
        (swallow_time_out, "HANDLER_TIMEOUT"),
    ],
)
def test_a_handler_cannot_end_its_transaction_or_outstay_it(outbox, effects, mischief, code):
    tries = []

    async def once(conn, event):
        tries.append(event.attempt)
        if len(tries) == 1:
            await mischief(conn, event)

    outbox.subscribe("handler:work", timeout="1s")
    outbox.emit(1)
    outbox.deliver(relay_that(once))
    assert effects() == ["1"]
    assert outbox.value("select max(error_code) from outbox.attempts") == code
    assert tries == [1, 2 if code else 1]  # a lost connection is not the handler's failure


def test_a_handler_may_roll_back_to_a_savepoint(outbox, effects):
    async def undo_a_step(conn, event):
        async with conn.transaction(force_rollback=True):
            await store(conn, event)
        await conn.execute("savepoint step")
        await store(conn, event)
        await conn.execute("rollback to savepoint step")

    outbox.subscribe("handler:work")
    outbox.emit(1)
    outbox.deliver(relay_that(undo_a_step))
    assert effects() == ["1"]


def test_an_event_that_always_breaks_the_connection_ends_as_a_dead_letter(outbox):
    outbox.subscribe("handler:work", max_attempts=1)
    outbox.emit(1)
    kill = "select pg_terminate_backend(pg_backend_pid())"
    outbox.deliver(relay_that(lambda conn, _: conn.execute(kill)))
    assert outbox.count("outbox.dead_letters") == 1


def test_a_lost_lease_rolls_the_changes_back(outbox, effects):
    thefts = []

    async def lose_lease_once(*_):
        if not thefts:
            thefts.append(outbox.connect(autocommit=True).execute(
                "update outbox.pending set lease = 1, lease_until = now()"
            ))  # fmt: skip

    outbox.subscribe("handler:work")
    outbox.emit(1)
    outbox.deliver(relay_that(lose_lease_once))
    assert effects() == ["1"]
    assert outbox.count("outbox.attempts") == 1


def test_only_a_replica_with_the_handler_claims_and_it_is_told_at_once(outbox, effects):
    outbox.subscribe("handler:work")
    event_id = outbox.emit(0)
    outbox.start(tick="1h")
    outbox.wait_until_routed()
    wait_until(lambda: outbox.count("outbox.live_relays"))
    assert "has the handler work" in outbox.admin.events.story(event_id)["deliveries"][0]["waiting"]
    (shown,) = outbox.admin.status()["subscriptions"]
    assert (shown["health"], shown["fault"]) == ("stopped", "no running relay has the handler work")
    outbox.start(app, tick="1h")
    for number in range(1, 10):
        outbox.emit(number)
        wait_until(lambda count=number + 1: len(effects()) == count, 5)
    wait_until(lambda: outbox.health(shown) == "healthy")


def test_the_command_and_the_test_helper_run_an_apps_handlers(outbox, effects):
    outbox.subscribe("handler:work")
    outbox.emit("by command")
    outbox.ok("run", "--drain", "--app", "tests.handlers.test_own_connection:app")
    outbox.emit("by helper")
    deliver_until_idle(outbox.url, app, encryption_key=outbox.settings["encryption_key"])
    assert effects() == ["by command", "by helper"]


async def test_cancelling_run_finishes_the_work_in_hand(outbox, effects):
    entered = asyncio.Event()

    async def linger(*_):
        entered.set()
        await asyncio.to_thread(wait_until, lambda: not relay.report().ready)

    outbox.subscribe("handler:work")
    outbox.emit(1)
    relay = relay_that(linger).with_settings(**outbox.settings)
    running = asyncio.create_task(relay.run())
    await entered.wait()
    assert relay.report().ready
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert effects() == ["1"]


def test_a_replay_runs_a_handler_again_only_with_new_ids(outbox, effects):
    outbox.subscribe("handler:work")
    outbox.emit("once")
    outbox.deliver(app)
    assert outbox.admin.events.replay(all=True) == 0
    assert outbox.admin.events.replay(all=True, new_ids=True) == 1
    outbox.deliver(app)
    assert effects() == ["once", "once"]


def test_what_one_handler_sets_does_not_reach_the_next(outbox):
    seen = []

    async def look_then_set(conn, _):
        cursor = await conn.execute("select pg_backend_pid(), current_setting('app.tenant', true)")
        seen.append(await cursor.fetchone())
        await conn.execute("set app.tenant = 'acme'")
        conn.row_factory = psycopg.rows.dict_row

    outbox.subscribe("handler:work")
    outbox.emit_many(range(4), key=lambda _: "k")
    outbox.deliver(relay_that(look_then_set))
    backends, tenants = zip(*seen, strict=True)
    assert len(set(backends)) < 4
    assert not any(tenants)


def test_under_a_backlog_no_transaction_is_left_open_or_shared(outbox, effects):
    transactions = set()

    async def note(conn, event):
        cursor = await conn.execute("select txid_current(), current_setting('app.n', true)")
        transaction, left_over = await cursor.fetchone()
        await conn.execute(f"set app.n = {event.payload}")
        if left_over or (event.payload % 7 == 0 and event.attempt == 1):
            raise ValueError
        transactions.add(transaction)

    outbox.subscribe("handler:work", max_attempts=2)
    outbox.emit_many(range(300))
    outbox.start(relay_that(note))
    outbox.wait_until_idle()
    assert sorted(map(int, effects())) == [*range(300)]
    assert len(transactions) == 300
    open_ones = "pg_stat_activity where state ~ 'in transaction' and datname = current_database()"
    wait_until(lambda: not outbox.count(open_ones), 5)


def test_the_commands_log_shows_where_a_handler_failed_and_no_payload(outbox):
    outbox.subscribe("handler:work", max_attempts=1)
    outbox.db.execute("alter table effects add check (payload = '')")
    outbox.emit("card-1")
    log = outbox.cli("run", "--drain", "--app", "tests.handlers.test_own_connection:app").stderr
    assert ("CheckViolation" in log, "in store" in log, "card-1" in log) == (True, True, False)
