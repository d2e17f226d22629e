import gzip
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from yarl import URL

from outbox_relay import InvalidInput, emit_in_tx, migration_statements, receive_in_tx, verify
from outbox_relay.db.schema import SCHEMA_VERSION
from outbox_relay.testing import install_schema
from tests.support.outbox import ROOT, Outbox, data_of, wait_until


def version(url):
    with psycopg.connect(url) as conn:
        conn.execute("select outbox.emit('a', '1')")
        return conn.execute("select array_agg(version) from outbox.migrations").fetchone()[0]


def restore(postgres, url, script):
    psql = [postgres.bin / "psql", "-Xq1", "-vON_ERROR_STOP=1", "-f-", url]
    subprocess.run(psql, input=script, check=True)


def test_six_migrations_at_once_and_one_runs(outbox, empty_url):
    with ThreadPoolExecutor(6) as threads:
        said = list(threads.map(lambda _: outbox.ok("migrate", database_url=empty_url), range(6)))
    assert sorted("now at" in line for line in said) == [False] * 5 + [True]
    assert version(empty_url) == [1, SCHEMA_VERSION]


def test_an_owner_who_is_no_superuser_can_do_everything(outbox, receiver, empty_url):
    role, url = f"owner_{uuid.uuid4().hex}", URL(empty_url)
    outbox.db.execute(
        f"create role {role} login password 'p'; alter database {url.name} owner to {role}"
    )
    as_owner = {"database_url": str(url.with_user(role).with_password("p"))}
    for command in (
        ["migrate"],
        ["subscription", "add", receiver.url],
        ["emit", "a", "1"],
        ["run", "--drain"],
    ):
        outbox.ok(*command, **as_owner)
    assert data_of(receiver.requests) == [1]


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
    assert version(empty_url) == [1, SCHEMA_VERSION]


def test_a_newer_schema_is_refused_even_by_a_running_relay(outbox):
    running = outbox.spawn()
    outbox.db.execute("insert into outbox.migrations values (99)")
    for command in ("run", "migrate", "status"):
        assert "is version 99" in outbox.cli(command).stderr
    assert running.wait(20) == 1
    assert "upgrade outbox-relay" in outbox.log.read_text()


def test_exported_statements_give_way_too_and_leave_the_time_out_as_it_was(outbox, empty_url):
    def run_all():
        with conn.transaction():
            conn.execute("set local lock_timeout = '1h'")
            for statement in migration_statements(0, 1):
                conn.execute(statement)
            return conn.execute("show lock_timeout").fetchone()[0]

    outbox.ok("migrate", "--inbox", database_url=empty_url)
    holder, conn = outbox.connect(empty_url), outbox.connect(empty_url)
    holder.execute("insert into outbox.inbox values ('a', '1')")
    with pytest.raises(psycopg.errors.LockNotAvailable):
        run_all()
    holder.commit()
    assert run_all() == "1h"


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


def test_migrations_only_go_forward():
    assert migration_statements(SCHEMA_VERSION, SCHEMA_VERSION) == []
    for versions in ((1, 0), (-1, 1), (0, SCHEMA_VERSION + 1)):
        with pytest.raises(InvalidInput):
            migration_statements(*versions)


def test_the_printed_sql_installs_the_schema(outbox, postgres, empty_url):
    restore(postgres, empty_url, outbox.ok("migrate", "--sql", database_url=None).encode())
    assert version(empty_url) == [1, SCHEMA_VERSION]
    assert not outbox.ok("migrate", "--sql", "--from", SCHEMA_VERSION).strip()


@pytest.mark.parametrize(
    ("dialect", "template"), [("psycopg", "generic"), ("psycopg2", "generic"), ("asyncpg", "async")]
)
def test_a_real_alembic_migration(empty_url, tmp_path, dialect, template):
    def alembic(*arguments):
        subprocess.run([sys.executable, "-m", "alembic", *arguments], cwd=tmp_path, check=True)

    alembic("init", "-t", template, "migrations")
    ini, url = tmp_path / "alembic.ini", empty_url.replace("postgresql:", f"postgresql+{dialect}:")
    ini.write_text(ini.read_text().replace("driver://user:pass@localhost/dbname", url))
    (tmp_path / "migrations/versions/outbox.py").write_text(
        "from alembic import op\nfrom outbox_relay import migration_statements\n"
        "revision, down_revision = 'outbox', None\n"
        "def upgrade():\n    for statement in migration_statements(0, 1):\n"
        "        op.execute(statement)\n"
        "    for statement in migration_statements(1, 2):\n        op.execute(statement)\n"
    )
    alembic("upgrade", "head")
    assert version(empty_url) == [1, 2]


def test_a_database_from_schema_version_1_opens_and_delivers(
    postgres, empty_url, receiver, tmp_path
):
    """The dump is never regenerated: every later migration is held to it."""
    restore(
        postgres, empty_url, gzip.decompress((ROOT / "tests/dumps/version_1.sql.gz").read_bytes())
    )
    with Outbox(empty_url, receiver, tmp_path) as outbox:
        outbox.ok("migrate")
        assert outbox.count("outbox.deliveries where status = 'delivered'") == 1
        outbox.admin.subscriptions.update("shop", url=receiver.url, active=True)
        assert outbox.admin.dead_letters.replay(all=True) == 1
        outbox.emit("new", key="k", tenant="t")
        outbox.deliver(retention="36500d")
    assert data_of(receiver.requests) == ["held", "behind it", "unrouted", "new"]
    for request in receiver.requests:
        verify(request.body, request.headers, "second secret")
        assert request.headers["X-Token"] == "sealed header"
