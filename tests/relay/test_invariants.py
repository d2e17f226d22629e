"""Races and other people's SQL must not break the queue, and what is broken is repaired."""

import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.types.json import Json

from tests.support.outbox import ROOT, Gate, data_of, wait_until

ORPHANED_LETTER = """
insert into outbox.dead (event_seq, subscription, attempts, error_code) values (9, 1, 1, 'X')
"""


def settle(conn, seq):
    outcome = {"event_seq": seq, "subscription": 1, "lease": 1, "verdict": "delivered"}
    conn.execute("select outbox.apply_outcomes(%s)", [Json([outcome])])


def renew(conn, seq):
    conn.execute("select outbox.extend_leases(null, '1h', %s)", [Json([[seq, 1, 1]])])


def problems(outbox):
    return {row["check"]: row["detail"] for row in outbox.admin.doctor() if not row["ok"]}


@pytest.mark.parametrize("meanwhile", [renew, settle])
def test_a_lane_gets_its_head_while_the_follower_is_being_written(outbox, meanwhile):
    outbox.subscribe(batch_size=2)
    outbox.emit_many([1, 2, 3], key=lambda _: "k")
    outbox.route()
    assert outbox.claim(2) == [1, 2]
    other, settler = outbox.connect(), outbox.connect(autocommit=True)
    meanwhile(other, 2)
    with ThreadPoolExecutor(1) as thread:
        settling = thread.submit(settle, settler, 1)
        wait_until(lambda: outbox.value("select pg_blocking_pids(%s)", settler.info.backend_pid))
        other.commit()
        settling.result()
    settle(settler, 2)
    assert outbox.rows("select event_seq, due is not null from outbox.pending") == [(3, True)]


@pytest.mark.parametrize(
    ("damage", "rule", "said", "arrives"),
    [
        ("update outbox.pending set due = null", "no head", "keys are stuck", [1, 2]),
        ("update outbox.pending set due = now()", "second head", "could overtake", [1, 2]),
        ("delete from outbox.events where seq = 1", "no event", "have no event", [2]),
        (ORPHANED_LETTER, "dead letter with no event", "dead letters have no", [1, 2]),
        ("update outbox.pending set subscription = 9", "no subscription", "no subscription", []),
    ],
)
def test_damage_is_reported_then_repaired_and_logged(
    outbox, receiver, caplog, damage, rule, said, arrives
):
    outbox.subscribe(name="s", active=False)
    outbox.emit_many([1, 2], key=lambda _: "k")
    outbox.route()
    outbox.db.execute(damage)
    assert said in problems(outbox)["queue"]
    outbox.start()
    wait_until(lambda: f"repaired the queue: {rule}" in caplog.text)
    assert "queue" not in problems(outbox)
    outbox.admin.subscriptions.resume("s")
    outbox.wait_until_idle()
    assert data_of(receiver.requests) == arrives


def test_a_drain_repairs_a_stuck_key_behind_a_long_queue(outbox, receiver):
    outbox.subscribe(event_types="order.paid", active=False)
    outbox.subscribe(event_types="stuck")
    outbox.emit_many(range(4500))
    outbox.emit("stuck", "stuck", key="k")
    for _ in range(5):
        outbox.route()
    outbox.db.execute("update outbox.pending set due = null where lane is not null")
    outbox.ok("run", "--drain")
    assert data_of(receiver.requests) == ["stuck"]


@pytest.mark.parametrize(
    "emptying",
    [
        "truncate outbox.events restart identity cascade",
        "delete from outbox.events; alter table outbox.events alter seq restart",
    ],
)
def test_a_reused_event_number_never_meets_old_state(outbox, receiver, emptying):
    outbox.emit_many(range(5))  # so that the subscriptions start at a number that comes again
    receiver.respond = 500
    outbox.subscribe("/a", name="a", tenant="a", max_attempts=1)
    outbox.subscribe("/b", name="b", tenant="b")
    outbox.emit("dead", tenant="a")
    outbox.ok("run", "--drain")
    outbox.emit_many(["queued"] * 3, tenant="a", key=lambda _: "k")
    outbox.route()
    outbox.emit_many(["unrouted"] * 2, tenant="a")
    outbox.db.execute(emptying)
    outbox.emit_many(range(10), tenant="b", key=lambda _: "k")
    outbox.emit("new", tenant="a", key="k")
    receiver.respond = 200
    receiver.requests.clear()
    assert outbox.claim() == []
    outbox.deliver()
    arrived = sorted(((r.path, r.json["data"]) for r in receiver.requests), key=lambda r: r[0])
    assert arrived == [("/a", "new"), *(("/b", number) for number in range(10))]
    assert outbox.admin.dead_letters.list() == []
    assert outbox.count("outbox.attempts") == 11


def test_after_the_numbering_restarts_a_subscription_starts_at_the_first_event(outbox, receiver):
    outbox.subscribe(starting_seq=50)
    outbox.db.execute("truncate outbox.events restart identity")
    outbox.db.execute(
        "insert into outbox.events (type, payload, created_at) values ('a', '1', 'epoch')"
    )
    outbox.deliver()
    assert data_of(receiver.requests) == [1]


def test_a_stale_delivery_is_not_taken_for_a_new_event_of_the_same_tenant(outbox, receiver):
    outbox.subscribe(event_types="wanted")
    outbox.emit(type="wanted")
    outbox.route()
    outbox.db.execute("delete from outbox.events; alter table outbox.events alter seq restart")
    outbox.emit(type="unwanted")
    assert outbox.violations() == [("no event", 1)]
    assert outbox.claim() == []
    outbox.deliver()
    assert receiver.requests == []


@pytest.mark.parametrize(
    "emptying",
    [
        "truncate outbox.subscriptions restart identity cascade",
        "delete from outbox.subscriptions; alter sequence outbox.subscription_numbers restart",
    ],
)
def test_a_new_subscription_never_gets_an_old_ones_queue(outbox, receiver, emptying):
    outbox.subscribe("/old", active=False)
    outbox.emit("old")
    outbox.route()
    outbox.db.execute(emptying)
    outbox.subscribe("/new")
    outbox.emit("new")
    outbox.deliver()
    assert data_of(receiver.requests) == ["new"]


def test_a_relay_goes_on_after_a_teardown_that_truncates_every_table(outbox, receiver):
    tables = outbox.value(
        "select string_agg('outbox.' || tablename, ', ') from pg_tables where schemaname = 'outbox'"
    )
    relay = outbox.spawn(lease="1s", tick="100ms")
    for count, name in enumerate("ab", 1):
        outbox.subscribe(f"/{name}", tenant=name)
        outbox.emit(name, tenant=name)
        receiver.wait_for(count)
        outbox.wait_until_idle()
        relay.send_signal(signal.SIGSTOP)  # a TRUNCATE of many tables can deadlock with any reader
        outbox.db.execute(f"truncate {tables} restart identity cascade")
        relay.send_signal(signal.SIGCONT)
    assert [(r.path, r.json["data"]) for r in receiver.requests] == [("/a", "a"), ("/b", "b")]


def test_events_copied_back_under_their_old_numbers_are_found(outbox, receiver):
    outbox.subscribe()
    outbox.emit_many(["copied", "other"])
    outbox.start(tick="100ms")
    outbox.wait_until_idle()
    wait_until(lambda: outbox.count("outbox.relays where routing_floor = 3"))
    with outbox.db.cursor().copy(
        "copy (table outbox.events order by seq limit 1) to stdout"
    ) as out:
        row = b"".join(out)
    outbox.admin.prune("0")
    with outbox.db.transaction():
        outbox.db.execute("set constraints all immediate")
        with outbox.db.cursor().copy("copy outbox.events from stdin") as copy:
            copy.write(row)
        assert outbox.rows("select rule from outbox.violations()") == [("below a floor",)]
    assert data_of(receiver.wait_for(3))[2] == "copied"


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("deliver_at", "now()"),
        ("deliver_at", "null"),
        ("tenant", "'other'"),
        ("key", "'other'"),
        ("type", "'other'"),
        ("id", "gen_random_uuid()"),
        ("seq", "default"),
    ],
)
def test_what_routing_has_read_cannot_be_changed(outbox, column, value):
    outbox.emit(deliver_at=datetime.now(UTC) + timedelta(days=1))
    with pytest.raises(psycopg.errors.CheckViolation, match=f"the {column} of an event cannot"):
        outbox.db.execute(f"update outbox.events set {column} = {value}")
    assert outbox.db.execute("update outbox.events set payload = '0', type = type").rowcount == 1


@pytest.fixture
def relay_url(outbox):
    return outbox.role("relay", (ROOT / "docs/examples/relay_grants.sql").read_text())


def hide(outbox, table):
    outbox.db.execute(
        f"alter table outbox.{table} enable row level security; "
        f"create policy per_tenant on outbox.{table} using (current_setting('app.t', true) = 'a')"
    )


@pytest.mark.parametrize("table", ["events", "subscriptions", "routes", "unrouted", "pending"])
def test_a_row_policy_stops_the_relay_by_name_and_loses_nothing(outbox, receiver, relay_url, table):
    outbox.subscribe()
    outbox.emit("routed")
    outbox.route()
    outbox.emit("unrouted")
    hide(outbox, table)
    assert "per_tenant" in outbox.cli("run", database_url=relay_url).stderr
    (finding,) = [row for row in outbox.admin.doctor() if not row["ok"]]
    assert f"outbox.{table} may hide rows" in finding["detail"]
    assert "per_tenant" in finding["detail"]
    outbox.db.execute(finding["mend"].partition(", and")[0])
    outbox.ok("run", "--drain", database_url=relay_url)
    assert sorted(data_of(receiver.requests)) == ["routed", "unrouted"]


@pytest.mark.parametrize("step", ["route", "backfill", "claim", "repair"])
def test_no_step_finishes_an_event_that_it_cannot_read(outbox, relay_url, step):
    outbox.subscribe()
    outbox.emit()
    if step != "route":
        outbox.route()
    if step == "backfill":
        outbox.subscribe(starting_seq=0)
    hide(outbox, "events")
    conn = outbox.connect(relay_url, autocommit=True)
    statement = "call outbox.repair(null)" if step == "repair" else "select outbox.route(0)"
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="per_tenant"):
        outbox.claim(conn=conn) if step == "claim" else conn.execute(statement)
    assert not outbox.is_idle()


def test_no_notification_stops_a_relay(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe()
    relay = outbox.spawn(tick="1h")
    outbox.emit(1)
    receiver.wait_for(1)
    outbox.wait_until_asleep()
    stranger = outbox.connect(outbox.role("stranger"), autocommit=True)
    sender = '"00000000-0000-0000-0000-000000000000"'
    for rest in ("0,[99999999999]", "-1e300,[1]", "1e300,[2]", "0,[-1]", "1e10,[1,7]", "[" * 7000):
        stranger.execute("select pg_notify('outbox', %s)", [f"[{sender},{rest}]"])
    gate.open()
    outbox.emit(2)
    outbox.wait_until_idle()
    assert (data_of(receiver.requests), relay.poll()) == ([1, 2], None)
