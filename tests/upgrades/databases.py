"""Roles with the least privileges, Postgres's own tools, and the load that runs during upgrades."""

import re
import subprocess
import sys
import uuid
from subprocess import PIPE

import psycopg
from yarl import URL

from outbox_relay import migration_statements
from tests.support.outbox import wait_until
from tests.upgrades.releases import PROGRAMS, Release

CURRENT = Release()
VERSION = len(list(CURRENT.root.glob("sql/migrations/0*")))
ALL_VERSIONS = list(range(1, VERSION + 1))


class Roles:
    """An owner, a producer and a relay, none of them a superuser."""

    def __init__(self, url):
        self.names = {name: f"{name}_{uuid.uuid4().hex}" for name in ("owner", "shop", "relay")}
        for role in self.names.values():
            run(url, f"create role {role} login password 'p'")

    def url(self, name, url):
        return str(URL(url).with_user(self.names[name]).with_password("p"))

    def hand_over(self, url):
        """Returns the owner's URL."""
        run(url, f"alter database {URL(url).name} owner to {self.names['owner']}")
        return self.url("owner", url)

    def grant(self, url, release):
        """By the scripts of that release's manual."""
        owner = self.url("owner", url)
        run(owner, "revoke execute on all routines in schema outbox from public")
        for script, name in (("producer", "shop"), ("relay", "relay")):
            text = (release.root / f"docs/examples/{script}_grants.sql").read_text()
            run(owner, text.replace(f"to {name};", f"to {self.names[name]};"))


def run(url, *statements):
    with psycopg.connect(url) as conn:
        for statement in statements:
            conn.execute(statement)


def install_version_1(url):
    run(url, *migration_statements(0, 1))


def versions(url):
    """Those recorded, once the schema has taken an event."""
    with psycopg.connect(url) as conn:
        conn.execute("select outbox.emit('a', '1')")
        return [v for (v,) in conn.execute("select version from outbox.migrations order by 1")]


def psql(postgres, url, script, *options):
    command = [postgres.bin / "psql", "-Xq", "-vON_ERROR_STOP=1", *options, "-f-", url]
    result = subprocess.run(command, input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def dump_schema(postgres, url):
    command = [postgres.bin / "pg_dump", "--schema-only", url]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.sub(r"(?m)^\\(un)?restrict .*\n", "", text)  # these lines hold a random key


def differences_from_source(url, release=CURRENT):
    """The routines and types that are not, or not only, what `sql/functions/` says."""
    routines = """
        select oid::regprocedure::text, pg_get_functiondef(oid) from pg_proc
        where pronamespace = 'outbox'::regnamespace and (%s or xmin = pg_current_xact_id()::xid)
    """
    types = """
        select relname,
               array_agg((attname, atttypid, atttypmod, attcollation)::text order by attnum)
        from pg_class c join pg_attribute on attrelid = c.oid
        where relnamespace = %s::regnamespace and relkind = 'c' group by relname
    """
    with psycopg.connect(url) as conn, conn.transaction(force_rollback=True):
        found = dict([*conn.execute(routines, [True]), *conn.execute(types, ["outbox"])])
        conn.execute("create schema source")
        for path in release.root.glob("sql/functions/*.sql"):
            text = re.sub(r"(?m)^ *--.*\n", "", path.read_text())
            text = re.sub(r"(?m)^create type outbox", "create type source", text)
            conn.execute(re.sub(r"(?m)^create (?=function|procedure)", "create or replace ", text))
        wanted = dict([*conn.execute(routines, [False]), *conn.execute(types, ["source"])])
    return sorted(name for name in found | wanted if found.get(name) != wanted.get(name))


class Producer:
    """A process that emits 0, 1, 2, … as `order.paid`, under four keys."""

    def __init__(self, outbox, release, **settings):
        self._outbox = outbox
        command = (sys.executable, PROGRAMS / "producer.py")
        self._process = outbox.launch(*command, stdout=PIPE, **release.variables, **settings)
        self.wait_for_more()

    def wait_for_more(self):
        def emitted():
            assert self._process.poll() is None, self._outbox.log.read_text()
            return self._outbox.count("outbox.events where type = 'order.paid'")

        before = emitted()
        wait_until(lambda: emitted() >= before + 20)

    def stop(self):
        """Returns all that it has emitted."""
        self.wait_for_more()
        self._process.terminate()
        count, _ = self._process.communicate(timeout=30)
        assert self._process.returncode == 0, self._outbox.log.read_text()
        return list(range(int(count)))


def add_handler(outbox):
    """For `programs/handlers.py`. With one attempt, any failure shows as a dead letter."""
    outbox.db.execute("create table handled (number integer); grant insert on handled to public")
    outbox.db.execute(
        "insert into outbox.subscriptions (url, event_types, max_attempts) "
        "values ('handler:record', '{order.paid}', 1)"
    )


def handled(outbox):
    """What the handler has done. Each of those must have emitted one event, too."""
    numbers = [n for (n,) in outbox.rows("select number from handled order by 1")]
    assert outbox.count("outbox.events where type = 'order.recorded'") == len(numbers)
    return numbers
