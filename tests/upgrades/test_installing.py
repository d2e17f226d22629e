"""`migrate` on a database that has no schema yet."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from yarl import URL

from outbox_relay import emit_in_tx, receive_in_tx
from outbox_relay.testing import install_schema
from tests.support.outbox import data_of, wait_until
from tests.upgrades.databases import ALL_VERSIONS, psql, run, versions


def test_three_migrations_at_once_and_one_runs(blank):
    with ThreadPoolExecutor(3) as threads, blank.connect() as holder:
        holder.execute("create schema outbox")  # all can find that there is none, and must wait
        found = [threads.submit(blank.admin.migrate) for _ in range(3)]
        blank.wait_until_blocked(3)
        holder.rollback()
    assert sorted(version.result() for version in found) == [0, *ALL_VERSIONS[-1:] * 2]
    assert versions(blank.url) == ALL_VERSIONS


@pytest.fixture
def schema_owner_url(empty_url, roles):
    """Of a role that owns an empty schema, and may create nothing in the database."""
    run(empty_url, f"create schema outbox authorization {roles.names['owner']}")
    url = roles.url("owner", empty_url)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        run(url, "create schema if not exists outbox")
    return url


def test_the_owner_of_a_database_can_migrate_it(blank, roles):
    blank.ok("migrate", database_url=roles.hand_over(blank.url))
    assert versions(blank.url) == ALL_VERSIONS


def test_the_owner_of_an_empty_schema_can_do_everything(blank, receiver, schema_owner_url):
    for command in (
        ["migrate", "--inbox"],
        ["migrate"],
        ["subscription", "add", receiver.url],
        ["emit", "a", "1"],
        ["run", "--drain"],
    ):
        blank.ok(*command, database_url=schema_owner_url)
    assert data_of(receiver.requests) == [1]


def test_the_owner_of_an_empty_schema_can_run_the_printed_sql(blank, postgres, schema_owner_url):
    psql(postgres, schema_owner_url, blank.ok("migrate", "--sql", "--inbox"), "-1")
    with psycopg.connect(schema_owner_url) as conn:
        assert receive_in_tx(conn, "me", "id")
    psql(postgres, schema_owner_url, blank.ok("migrate", "--sql", database_url=None), "-1")
    assert versions(schema_owner_url) == ALL_VERSIONS


def test_a_migration_gives_way_to_a_lock_and_tries_again(outbox, empty_url):
    outbox.ok("migrate", "--inbox", database_url=empty_url)
    holder, other = outbox.connect(empty_url), outbox.connect(empty_url, autocommit=True)
    holder.execute("insert into outbox.inbox values ('a', '1')")
    with ThreadPoolExecutor(1) as thread:
        migrating = thread.submit(install_schema, empty_url)
        waiting = "select from pg_locks where relation = 'outbox.inbox'::regclass and not granted"
        wait_until(lambda: other.execute(waiting).rowcount)
        other.execute("set statement_timeout = '10s'; insert into outbox.inbox values ('a', '2')")
        holder.commit()
        migrating.result()
    assert versions(empty_url) == ALL_VERSIONS


def database_in(outbox, encoding):
    name = f"encoded_{uuid.uuid4().hex}"
    outbox.db.execute(f"create database {name} template template0 locale 'C' encoding '{encoding}'")
    return str(URL(outbox.url).with_path(name))


def test_a_database_that_cannot_hold_every_character_is_refused(outbox):
    refused = outbox.cli("migrate", database_url=database_in(outbox, "LATIN1"))
    assert "encoding UTF8, not LATIN1" in refused.stderr


def test_sql_ascii_works_and_takes_only_utf_8(outbox, receiver):
    url = database_in(outbox, "SQL_ASCII")
    outbox.ok("migrate", database_url=url)
    outbox.ok("subscription", "add", receiver.url, database_url=url)
    conn = outbox.connect(url)
    emit_in_tx(conn, "a", "é", key="é")
    assert [receive_in_tx(conn, "me", "id") for _ in "12"] == [True, False]
    conn.commit()
    with pytest.raises(psycopg.DataError):
        conn.execute(b"select outbox.emit('a', '\"\xe9\"')")
    outbox.ok("run", "--drain", database_url=url)
    assert [(r.json["key"], r.json["data"]) for r in receiver.requests] == [("é", "é")]
