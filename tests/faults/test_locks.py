"""Whoever waits for a user's lock holds up nobody else."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.types.json import Json

from outbox_relay import OutboxError, Relay
from tests.support.outbox import data_of, wait_until

TABLES = """
create table parents (id integer primary key);
create table children (parent integer references parents deferrable initially deferred);
insert into parents values (1);
create function lock_parent() returns void language sql as 'select from parents for update';
"""
ADD_CHILD = "insert into children values (1)"


def relay_that_runs(statement):
    relay = Relay()

    @relay.handler("work")
    async def handle(conn, _):
        await conn.execute(statement)

    return relay


def holding(outbox, statement):
    holder = outbox.connect()
    holder.execute(statement)
    return holder


def wait_until_it_blocks(outbox, holder):
    blocked = f"pg_stat_activity where {holder.info.backend_pid} = any(pg_blocking_pids(pid))"
    wait_until(lambda: outbox.count(blocked))


def fail_once(outbox, count=1):
    """Leaves retries that are due in an hour."""
    outbox.receiver.respond = lambda _: 500
    outbox.subscribe(name="s", retry_schedule="1h")
    ids = outbox.emit_many(range(count))
    outbox.ok("run", "--drain")
    outbox.receiver.respond = lambda _: 200
    return ids


def test_a_handlers_deferred_constraint_holds_up_no_key(outbox, receiver):
    outbox.db.execute(TABLES)
    outbox.subscribe("handler:work", event_types="work", timeout="5m")
    outbox.subscribe(event_types="order.*")
    outbox.start(relay_that_runs(ADD_CHILD), lease="5m")
    with holding(outbox, "select lock_parent()") as holder:
        outbox.emit(type="work", key="k")
        wait_until_it_blocks(outbox, holder)
        outbox.emit_many(range(3), key=lambda _: "k")
        assert data_of(receiver.wait_for(3)) == [0, 1, 2]
    wait_until(lambda: outbox.count("children") == 1)


def test_a_deferred_constraint_is_part_of_the_handlers_time(outbox):
    outbox.db.execute(TABLES)
    outbox.subscribe("handler:work", timeout="300ms", max_attempts=1)
    outbox.emit()
    with holding(outbox, "select lock_parent()"):
        outbox.deliver(relay_that_runs(ADD_CHILD))
    assert outbox.rows("select error_code from outbox.dead_letters") == [("HANDLER_TIMEOUT",)]


def test_a_handlers_holdable_cursor_does_not_run_at_commit(outbox):
    outbox.db.execute(TABLES)
    outbox.subscribe("handler:work")
    outbox.emit(key="k")
    with holding(outbox, "select lock_parent()"):
        outbox.deliver(relay_that_runs("declare c cursor with hold for select lock_parent()"))
    assert outbox.rows("select error_code from outbox.attempts") == [(None,)]


@pytest.mark.parametrize(
    ("key", "verdict", "waits"),
    [(None, "delivered", False), ("k", "delivered", True), (None, "dead", True)],
)
def test_only_lanes_and_dead_letters_wait_for_the_lanes_lock(outbox, key, verdict, waits):
    outbox.subscribe()
    outbox.emit(key=key)
    (seq,) = outbox.route() or outbox.claim()
    outcomes = Json([{"event_seq": seq, "subscription": 1, "lease": 1, "verdict": verdict}])
    outbox.db.execute("set lock_timeout = '50ms'")
    with holding(outbox, "select outbox.lock_lanes(exclusive => true)"):
        if waits:
            with pytest.raises(psycopg.errors.LockNotAvailable):
                outbox.rows("select outbox.apply_outcomes(%s)", outcomes)
        else:
            outbox.rows("select outbox.apply_outcomes(%s)", outcomes)
    assert outbox.count("outbox.pending") == waits


@pytest.mark.parametrize(
    "change",
    [
        "update outbox.subscriptions set active = true",
        "update outbox.subscriptions set url = url || 'moved'",
        "delete from outbox.subscriptions",
    ],
)
def test_an_uncommitted_change_of_a_subscription_does_not_hold_up_erasure(outbox, change):
    ids = fail_once(outbox)
    with holding(outbox, change) as holder:
        assert len(outbox.rows("select from outbox.pending for update nowait")) == 1
        assert outbox.admin.events.erase(ids) == 1
        holder.rollback()


def test_a_drain_sends_the_retries_that_were_hastened(outbox, receiver):
    fail_once(outbox, 2)
    outbox.db.execute("update outbox.subscriptions set active = true")
    outbox.ok("run", "--drain")
    assert (len(receiver.requests), outbox.count("outbox.pending")) == (4, 0)


def test_hastening_goes_in_slices_and_leaves_what_has_failed_since(outbox):
    outbox.subscribe(name="s")
    outbox.emit_many(range(2500))
    wait_until(lambda: outbox.route() or not outbox.count("outbox.unrouted"))
    outbox.db.execute("update outbox.pending set attempts = 1, due = now() + '1 hour'")
    outbox.admin.subscriptions.retry("s")
    outbox.db.execute(
        "insert into outbox.attempt_log (event_seq, subscription, finished_at, attempt, seconds) "
        "values (7, 1, now(), 1, 0)"
    )
    assert outbox.value("call outbox.hasten()")
    assert 0 < outbox.count("outbox.pending where due <= now()") < 2499
    wait_until(lambda: not outbox.value("call outbox.hasten()"))
    assert outbox.rows("select event_seq from outbox.pending where due > now()") == [(7,)]


@pytest.mark.parametrize(
    ("lock", "operation"),
    [
        ("delete from outbox.events", lambda admin, ids: admin.events.erase(ids)),
        ("update outbox.events set payload = '1'", lambda admin, ids: admin.events.erase(ids)),
        ("select from outbox.dead for update", lambda admin, ids: admin.dead_letters.replay(ids)),
        ("select from outbox.dead for update", lambda admin, ids: admin.dead_letters.discard(ids)),
        ("select from outbox.dead for update", lambda admin, ids: admin.events.replay(ids)),
    ],
)
def test_an_operation_gives_way_and_is_tried_again(outbox, receiver, lock, operation):
    receiver.respond = lambda request: 500 if request.json["data"] == "bad" else 200
    outbox.subscribe(max_attempts=1)
    ids = [outbox.emit("bad")]
    outbox.start()
    wait_until(lambda: outbox.count("outbox.dead"))
    with ThreadPoolExecutor(1) as thread, holding(outbox, lock) as holder:
        done = thread.submit(operation, outbox.admin, ids)
        wait_until_it_blocks(outbox, holder)
        outbox.emit_many(range(3), key=lambda _: "k")
        assert data_of(receiver.wait_for(4))[1:] == [0, 1, 2]
        holder.rollback()
        assert done.result() == 1


def test_an_operation_that_runs_out_of_patience_names_the_session(outbox, monkeypatch):
    monkeypatch.setattr("outbox_relay.admin.access.PATIENCE_SECONDS", 0)
    ids = [outbox.emit()]
    with (
        holding(outbox, "delete from outbox.events") as holder,
        pytest.raises(OutboxError, match=f"process {holder.info.backend_pid} .* outbox.events"),
    ):
        outbox.admin.events.erase(ids)


def test_pruning_gives_way_and_the_log_and_doctor_name_the_session(outbox, receiver):
    outbox.emit("old")
    outbox.route()
    outbox.subscribe()
    with holding(outbox, "update outbox.events set payload = '1'") as holder:
        outbox.spawn(retention="1ms")
        wait_until_it_blocks(outbox, holder)
        outbox.emit_many(range(3), key=lambda _: "k")
        assert data_of(receiver.wait_for(3)) == [0, 1, 2]
        culprit = f"process {holder.info.backend_pid} "
        wait_until(lambda: culprit in outbox.log.read_text())
        assert culprit in outbox.cli("doctor").stdout
    wait_until(lambda: not outbox.count("outbox.events"))
    assert "lost the database" not in outbox.log.read_text()
