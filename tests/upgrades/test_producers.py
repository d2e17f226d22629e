"""Producers go on working through a migration, and none of them makes it fail."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from outbox_relay import NewEvent, emit_in_tx, emit_many_in_tx, migration_statements
from tests.support.outbox import data_of, wait_until
from tests.upgrades.databases import CURRENT, Producer, add_handler, handled, run

EMIT = "select outbox.emit('a', '1')"
ANNOUNCE = (
    "select outbox.announce('outbox.delivery.dead', s, 'k', '{}') from outbox.subscriptions s"
)


def start_migrating(outbox):
    """As a user's own migration does: one transaction, which nobody tries again."""
    thread = outbox.enter_context(ThreadPoolExecutor(1))
    return thread.submit(run, f"{outbox.url}?application_name=migration", *migration_statements(1))


def wait_until_the_migration_waits(outbox, kinds=("Lock", "Timeout")):
    waiting = "select from pg_stat_activity where application_name = 'migration'"
    here = "datname = current_database()"
    wait_until(lambda: outbox.rows(f"{waiting} and {here} and wait_event_type = any(%s)", [*kinds]))


def test_metadata_is_never_dropped_by_schema_version_1(old):
    for emit in (old.emit, lambda **labels: old.emit_many([1], **labels)):
        with pytest.raises(psycopg.ProgrammingError, match="metadata"):
            emit(metadata={"a": "b"})
    old.admin.migrate()


def test_this_release_emits_on_schema_version_1(old, receiver):
    old.db.execute("insert into outbox.subscriptions (url) values (%s)", [receiver.url])
    with old.db.transaction():
        first = emit_in_tx(old.db, "a", 1, key=7, idempotency_key="once")
        assert emit_in_tx(old.db, "a", 1, key=7, idempotency_key="once") == first
        emit_many_in_tx(old.db, [NewEvent("a", 2, key=7), NewEvent("a", 3, key=7)])
    old.admin.migrate()
    old.deliver()
    assert data_of(receiver.requests) == [1, 2, 3]


@pytest.mark.parametrize("statement", [EMIT, "select from outbox.subscriptions"])
def test_nobody_waits_while_a_migration_waits_for_a_long_transaction(old, statement):
    with psycopg.connect(old.url) as slow:
        slow.execute(statement)
        migrating = start_migrating(old)
        wait_until_the_migration_waits(old)
        impatient = old.connect(autocommit=True, options="-c lock_timeout=1")
        for _ in range(50):
            impatient.execute(f"{EMIT}, pg_sleep(0.01)")
            impatient.execute("select from outbox.subscriptions, outbox.pending")
        assert not migrating.done()
    migrating.result()


@contextmanager
def caught_by_the_migration(outbox, statement):
    """A transaction that began while a migration was waiting, and whose lock it now asks for."""
    with psycopg.connect(outbox.url) as late, psycopg.connect(outbox.url) as early:
        early.execute("select from outbox.migrations")
        migrating = start_migrating(outbox)
        wait_until_the_migration_waits(outbox)
        late.execute(statement)
        early.commit()
        wait_until_the_migration_waits(outbox, kinds=["Lock"])
        yield late
    migrating.result()


def test_a_migration_gives_way_to_a_producer_that_goes_on_to_other_tables(old):
    with caught_by_the_migration(old, EMIT) as producer:
        producer.execute("insert into outbox.subscriptions (url) values ('handler:a')")
        old.db.execute(EMIT)  # queues behind the migration, until that gives way
    assert old.count("outbox.subscriptions where needs = '{handler:a}'") == 1


def test_a_migration_gives_way_to_an_operator_who_goes_on_to_emit(old):
    with caught_by_the_migration(old, "select from outbox.subscriptions") as operator:
        operator.execute(EMIT)
    assert old.count("outbox.unrouted") == 1


def test_notices_that_commit_during_the_migration_are_hidden_too(old):
    old.db.execute("insert into outbox.subscriptions (url, tenant) values ('handler:a', 'acme')")
    with psycopg.connect(old.url) as reader, psycopg.connect(old.url) as slow:
        reader.execute("select from outbox.migrations")
        slow.execute(ANNOUNCE)
        old.db.execute(ANNOUNCE)
        migrating = start_migrating(old)
        wait_until_the_migration_waits(old)
        slow.commit()
        has_looked = (
            "relation = 'outbox.subscriptions'::regclass and application_name = 'migration'"
        )
        wait_until(
            lambda: old.count(f"pg_locks join pg_stat_activity using (pid) where {has_looked}")
        )
        wait_until_the_migration_waits(old)
        old.db.execute(ANNOUNCE)
    migrating.result()
    assert len(old.admin.events.search(tenant="acme")) == 3
    assert old.tenant("acme").events.search() == []


def test_handlers_that_emit_neither_fail_nor_stop_the_migration(old, first_release):
    add_handler(old)
    # No time-out is left to end a deadlock, so it is the migration that has to give way.
    old.db.execute("update outbox.subscriptions set timeout = '1 hour'")
    old.db.execute(f"alter database {old.db.info.dbname} set deadlock_timeout = '1h'")
    old.emit_many(range(-1500, 0))
    relay = old.spawn("--app", "handlers:relay", lease="1h", **first_release.variables)
    producer = Producer(old, first_release)
    wait_until(lambda: old.count("handled"))
    start_migrating(old).result()
    assert old.count("handled") < 1500, "the handlers were to be busy throughout"
    emitted = producer.stop()
    assert relay.wait(30) == 1
    old.db.execute("update outbox.pending set lease_until = now() where lease is not null")
    old.spawn("--app", "handlers:relay", **CURRENT.variables)
    old.wait_until_idle()
    assert old.rows("select error from outbox.dead") == []
    assert handled(old) == [*range(-1500, 0), *emitted]
