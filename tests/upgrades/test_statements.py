"""`migration_statements` and `migrate --sql`, for users' own migration tools."""

import hashlib
import json
import re
import subprocess
import sys

import psycopg
import pytest

from outbox_relay import InvalidInput, migration_statements
from tests.upgrades.databases import ALL_VERSIONS, VERSION, differences_from_source, psql, versions

RELEASED = {
    1: "e55e1970aafec5fad3a053b786b851e5f410a9b0c9a277c8164a1e1c2ff02185",
    2: "714bf0b7ee2730d742d6937c4326481ddde99dfe19f2a95448c455366b24a354",
}


@pytest.mark.parametrize("version", RELEASED)
def test_a_released_migration_never_changes(version):
    statements = json.dumps(migration_statements(version - 1, version))
    assert hashlib.sha256(statements.encode()).hexdigest() == RELEASED[version]


def test_no_statement_has_what_a_driver_would_take_for_a_parameter():
    text = "\n".join(migration_statements())
    assert re.findall(r".*(?:%|(?<![:\w\\]):\w).*", text) == []


def test_migrations_only_go_forward():
    assert migration_statements(VERSION, VERSION) == []
    for pair in ((1, 0), (-1, 1), (0, VERSION + 1)):
        with pytest.raises(InvalidInput):
            migration_statements(*pair)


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


def test_an_upgrade_leaves_the_sessions_settings_as_they_were(old):
    with old.db.transaction():
        old.db.execute("set local lock_timeout = '1h'")
        for statement in migration_statements(1):
            old.db.execute(statement)
        assert old.value("show lock_timeout") == "1h"
    assert not old.value("select current_setting('outbox.privileges')")


@pytest.mark.parametrize("options", [["--single-transaction"], []])
def test_the_printed_sql_upgrades_through_psql(old, postgres, options):
    psql(postgres, old.url, old.ok("migrate", "--sql", "--from", 1, database_url=None), *options)
    assert versions(old.url) == ALL_VERSIONS
    assert differences_from_source(old.url) == []


def test_nothing_is_printed_from_the_newest_version(blank):
    assert not blank.ok("migrate", "--sql", "--from", VERSION).strip()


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
        "    for statement in migration_statements(1):\n        op.execute(statement)\n"
    )
    alembic("upgrade", "head")
    assert versions(empty_url) == ALL_VERSIONS
