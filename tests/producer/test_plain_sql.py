import uuid
from contextlib import nullcontext

import psycopg
import pytest
from yarl import URL

from outbox_relay import emit_in_tx
from tests.support.outbox import ROOT, data_of


def test_the_function_an_insert_and_copy_all_deliver(outbox, receiver):
    outbox.subscribe()
    outbox.db.execute("select outbox.emit('a', '1', key => 'k')")
    outbox.db.execute("select outbox.emit('a', to_jsonb(2), key => 'k')")
    outbox.db.execute("insert into outbox.events (type, payload, key) values ('a', '3', 'k')")
    with outbox.db.cursor().copy("copy outbox.events (type, payload, key) from stdin") as copy:
        copy.write("a\t4\tk\na\t5\tk\n")
    outbox.deliver()
    assert data_of(receiver.requests) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"type": "a b"}, "type is"),
        ({"type": None}, "type is"),
        ({"type": "outbox.x"}, "reserved"),
        ({"payload": None}, "payload is"),
        ({"payload": f'"{"x" * 8 * 1024 * 1024}"'}, "8 MiB"),
        ({"key": ""}, "1 to 255"),
        ({"tenant": "*"}, "tenant is"),
        ({"deliver_at": "infinity"}, "years"),
    ],
)
def test_the_table_holds_sql_producers_to_the_rules(outbox, bad, cause):
    row = {"type": "a", "payload": '"private"'} | bad
    insert = f"insert into outbox.events ({', '.join(row)}) values ({', '.join(['%s'] * len(row))})"
    with pytest.raises(psycopg.errors.CheckViolation, match=cause) as refused:
        outbox.db.execute(insert, list(row.values()))
    assert "private" not in str(refused.value)


def test_a_prepared_transaction_is_delivered_by_the_tick(outbox, receiver):
    outbox.subscribe()
    outbox.start(tick="200ms")
    outbox.wait_until_asleep()
    conn = outbox.connect()
    conn.tpc_begin("two-phase")
    conn.execute("set local outbox.notify = off")
    emit_in_tx(conn, "a", "prepared")
    conn.tpc_prepare()
    outbox.emit("later")
    receiver.wait_for(1)
    conn.tpc_commit()
    assert data_of(receiver.wait_for(2)) == ["later", "prepared"]


def test_producers_notify_only_while_a_relay_sleeps(outbox):
    ears = outbox.connect(autocommit=True)
    ears.execute("listen outbox")
    outbox.emit()
    outbox.db.execute("select outbox.try_to_sleep()")
    ears.execute("notify outbox, 'asleep'")
    with outbox.connect() as producer:
        emit_in_tx(producer, "a", 1)
    assert [note.payload for note in ears.notifies(timeout=10, stop_after=2)] == ["asleep", ""]


def test_a_sleeping_relay_is_woken_every_time(outbox, receiver):
    outbox.subscribe()
    outbox.start(tick="1h")
    long_transaction = outbox.connect()
    emit_in_tx(long_transaction, "a", "slow")
    for count in range(1, 21):
        outbox.wait_until_asleep()
        outbox.emit()
        receiver.wait_for(count, timeout=5)
    outbox.wait_until_asleep()
    long_transaction.commit()
    assert data_of(receiver.wait_for(21, timeout=5))[-1] == "slow"


def test_emitting_with_triggers_off_is_refused(outbox):
    outbox.db.execute("set session_replication_role = replica")
    for emit in (outbox.emit, outbox.emit_many):
        with pytest.raises(psycopg.Error, match="session_replication_role"):
            emit([1])


@pytest.mark.parametrize(
    ("kind", "key"),
    [("integer", 42), ("bigint", -(2**40)), ("uuid", uuid.uuid4()), ("varchar(9)", "007")],
)
def test_a_trigger_passes_its_rows_key_as_it_is(outbox, kind, key):
    outbox.db.execute(f"""
        create table orders (id {kind});
        create function tell() returns trigger language plpgsql as $$ begin
            perform outbox.emit('a', to_jsonb(new), key => new.id, tenant => 'acme');
            perform outbox.emit('a', '1', new.id);
            return null;
        end $$;
        create trigger tell after insert on orders for each row execute function tell()
    """)
    outbox.db.execute("insert into orders values (%s)", [key])
    outbox.emit(key=key)
    assert outbox.rows("select key from outbox.events") == [(str(key),)] * 3


def test_a_role_is_made_quiet_without_a_superuser(outbox):
    url = outbox.role("shop", (ROOT / "docs/examples/producer_grants.sql").read_text())
    operator = outbox.role("relay", (ROOT / "docs/examples/relay_grants.sql").read_text())
    with outbox.connect(operator) as conn:
        conn.execute("insert into outbox.quiet_roles values (%s)", [URL(url).user])
    outbox.db.execute("select outbox.try_to_sleep()")
    for conn, works in ((outbox.connect(url), True), (outbox.connect(), False)):
        conn.tpc_begin(f"two-phase {uuid.uuid4()}")
        emit_in_tx(conn, "a", 1)
        with nullcontext() if works else pytest.raises(psycopg.Error, match="NOTIFY"):
            conn.tpc_prepare()
        if works:
            conn.tpc_commit()
    assert outbox.count("outbox.unrouted") == 1
