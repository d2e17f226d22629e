"""`Admin(connection=…)`: every operation follows the caller's commit, and holds up nobody."""

from contextlib import closing

import psycopg
import psycopg2
import pytest

from outbox_relay import Admin, InvalidInput, NotInTransaction
from tests.support.outbox import KEY, data_of, wait_until


@pytest.fixture(params=[psycopg, psycopg2], ids=lambda driver: driver.__name__)
def conn(request, outbox):
    with closing(request.param.connect(outbox.url)) as opened:
        yield opened


def admin_on(conn, **options):
    return Admin(connection=conn, encryption_key=KEY, allow_networks="127.0.0.0/8", **options)


def with_dead_letters(outbox, count):
    outbox.receiver.respond = 500
    outbox.subscribe(name="s", max_attempts=1)
    ids = outbox.emit_many(range(count), metadata={"a": "b"})
    outbox.deliver()
    outbox.receiver.respond = 200
    outbox.receiver.requests.clear()
    return ids


def test_it_reads_the_same_as_on_a_connection_of_its_own(outbox, conn):
    (event_id,) = with_dead_letters(outbox, 1)
    outbox.admin.event_types.publish("a", schema={"type": "object"}, example=[1])

    def readings(admin):
        return [
            admin.subscriptions.list(),
            admin.events.search("order.paid"),
            admin.events.story(event_id),
            admin.dead_letters.list([event_id], since="1h"),
            admin.event_types.list(),
            admin.status()["subscriptions"],
            len(admin.history()),
            admin.subscriptions.test("s")["status"],
        ]

    assert readings(admin_on(conn)) == readings(outbox.admin)


def test_changes_to_subscriptions_follow_the_commit(outbox, conn):
    outbox.subscribe(name="gone")
    subscriptions = admin_on(conn).subscriptions
    subscriptions.add(outbox.receiver.url, name="s", headers={"A": "b"})
    for operation in ("pause", "resume", "retry", "rotate_secret", "pause"):
        getattr(subscriptions, operation)("s")
    subscriptions.remove("gone")
    assert [row["name"] for row in outbox.admin.subscriptions.list()] == ["gone"]
    conn.commit()
    assert [(r["name"], r["health"]) for r in outbox.admin.subscriptions.list()] == [
        ("s", "paused")
    ]


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_work_on_the_queue_waits_for_the_commit_and_holds_no_lock(outbox, receiver, conn, ending):
    replayed, discarded, erased, again = with_dead_letters(outbox, 4)
    outbox.start(tick="1h")
    admin = admin_on(conn)
    assert admin.dead_letters.replay([replayed]) == admin.dead_letters.discard([discarded]) == 1
    assert admin.events.erase([erased]) == admin.events.replay([again], new_ids=True) == 1
    outbox.emit_many(["keyed", "too"], key=lambda _: "k")
    assert data_of(receiver.wait_for(2)) == ["keyed", "too"]
    getattr(conn, ending)()
    wait_until(lambda: not outbox.count("outbox.errands") and outbox.is_idle())
    is_done = ending == "commit"
    assert sorted(data_of(receiver.requests[2:])) == ([0, 3] if is_done else [])
    assert len(outbox.admin.dead_letters.list()) == (0 if is_done else 4)
    assert outbox.count(f"outbox.events where id = '{erased}'") == (not is_done)


def test_a_tenants_calls_leave_the_transaction_as_the_operators(outbox, conn):
    operator, acme = admin_on(conn), admin_on(conn, tenant="acme")
    operator.event_types.publish("*")
    added = acme.subscriptions.add(outbox.receiver.url)
    operator.subscriptions.pause(added["id"])
    with pytest.raises(InvalidInput, match="operator has paused"):
        acme.subscriptions.resume(added["id"])
    conn.commit()
    kept, erased = outbox.emit_many("ab", tenant="acme")
    assert acme.events.erase([erased]) == 1
    conn.commit()
    outbox.ok("run", "--drain")
    assert [event["id"] for event in acme.events.search()] == [kept]
    assert len(operator.event_types.unpublish("*", force=True)) == 1
    conn.commit()
    outbox.ok("run", "--drain")
    assert outbox.count("outbox.pending") == 0


def test_it_leaves_the_sessions_settings_alone(outbox, conn):
    (cursor := conn.cursor()).execute("set local intervalstyle = iso_8601")
    admin_on(conn).subscriptions.add(outbox.receiver.url)
    cursor.execute(
        "select current_setting('intervalstyle'), "
        "current_setting('idle_in_transaction_session_timeout')"
    )
    assert cursor.fetchone() == ("iso_8601", "0")


@pytest.mark.parametrize("operation", ["migrate", "prune", "rekey", "doctor"])
def test_what_needs_its_own_connection_is_refused(conn, operation):
    with pytest.raises(InvalidInput, match=f"{operation} cannot run inside"):
        getattr(admin_on(conn), operation)()


def test_autocommit_is_refused(conn):
    conn.autocommit = True
    with pytest.raises(NotInTransaction):
        admin_on(conn).subscriptions.list()


def test_a_rollback_does_not_refund_a_tenants_test(outbox, receiver):
    outbox.admin.event_types.publish("*")
    outbox.tenant("t").subscriptions.add(receiver.url, name="s")
    with outbox.db.transaction(force_rollback=True):
        Admin(**outbox.settings, connection=outbox.db, tenant="t").subscriptions.test("s")
    assert outbox.count("outbox.allowances where action = 'tests'") == 1
